//! Directed routes, with the hop pointers that Linux's `smi.c` leaves at each step.

use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::*;
use zerocopy::IntoBytes;

fn card(port: u8) -> At {
    At::Adapter { port }
}

fn switch(port: u8) -> At {
    At::Switch { port, ports: 8 }
}

fn along(ports: &[u8]) -> Mad {
    Mad::get::<NodeInfo>(0).along(&DirectedRoute::new(ports).unwrap())
}

#[test]
fn there_and_back_through_two_switches() {
    let mut mad = along(&[1, 5, 7]);
    assert_eq!(mad.as_bytes()[..8], [1, 0x81, 1, 1, 0, 0, 0, 3]);
    assert_eq!(mad.as_bytes()[32..36], [0xff; 4]);
    assert_eq!(mad.as_bytes()[128..133], [0, 1, 5, 7, 0]);
    assert_eq!((mad.depart(card(1)), mad.hop_pointer), (Hop::Out(1), 1));
    assert_eq!((mad.arrive(switch(3)), mad.hop_pointer), (Hop::Out(5), 2));
    assert_eq!((mad.arrive(switch(4)), mad.hop_pointer), (Hop::Out(7), 3));
    assert_eq!((mad.arrive(card(2)), mad.hop_pointer), (Hop::Local, 4));
    assert_eq!(mad.as_bytes()[192..197], [0, 3, 4, 2, 0]);

    let mut mad = mad.refused(status::UNSUPPORTED);
    assert_eq!((mad.status.get(), mad.outcome()), (0x800c, 0x0c));
    assert_eq!((mad.depart(card(2)), mad.hop_pointer), (Hop::Out(2), 3));
    assert_eq!((mad.arrive(switch(7)), mad.hop_pointer), (Hop::Out(4), 2));
    assert_eq!((mad.arrive(switch(5)), mad.hop_pointer), (Hop::Out(3), 1));
    assert_eq!((mad.arrive(card(1)), mad.hop_pointer), (Hop::Local, 0));
}

#[test]
fn no_hops_stay_at_home() {
    for at in [card(1), switch(0)] {
        let mut mad = along(&[]);
        assert_eq!((mad.depart(at), mad.hop_pointer), (Hop::Local, 1));
        let mut mad = mad.refused(0);
        assert_eq!((mad.depart(at), mad.hop_pointer), (Hop::Local, 0));
    }
}

#[test]
fn a_route_may_start_at_a_switch_that_is_reached_by_lid() {
    let mut mad = along(&[6]);
    mad.smp_mut().source.set(9);
    assert_eq!(
        (mad.depart(card(1)), mad.hop_pointer),
        (Hop::AsAddressed, 0)
    );
    assert_eq!(mad.arrive(switch(2)), Hop::Out(6));
    assert_eq!(mad.arrive(card(1)), Hop::Local);
    let mut mad = mad.refused(0);
    assert_eq!(mad.depart(card(1)), Hop::Out(1));
    assert_eq!(mad.arrive(switch(6)), Hop::ToLid(Lid(9)));
    assert_eq!((mad.arrive(card(1)), mad.hop_pointer), (Hop::Local, 0));
}

#[test]
fn routes_that_make_no_sense_are_dropped() {
    assert_eq!(along(&[2]).depart(card(1)), Hop::Drop);
    assert_eq!(along(&[1]).arrive(card(1)), Hop::Drop);
    for (ports, at) in [([1, 2], card(1)), ([1, 9], switch(1)), ([1, 0], switch(1))] {
        let mut mad = along(&ports);
        assert_eq!(mad.depart(card(1)), Hop::Out(1));
        assert_eq!(mad.arrive(at), Hop::Drop);
    }
    assert_eq!(DirectedRoute::new(&[1; 64]), None);
}

#[test]
fn no_pointer_or_count_keeps_a_packet_going_for_ever() {
    for (pointer, count) in
        (0..=255).flat_map(|pointer| (0..=255).map(move |count| (pointer, count)))
    {
        for returning in [false, true] {
            let mut mad = Mad::get::<NodeInfo>(0);
            (mad.class, mad.hop_pointer, mad.hop_count) = (0x81, pointer, count);
            mad.body[8..12].fill(0xff);
            mad.body[104..].fill(1);
            mad.set_returning(returning);
            let senseless = count > 63 || pointer > count + 1;
            let end = (0..64)
                .map(|_| mad.arrive(switch(1)))
                .find(|&hop| hop != Hop::Out(1));
            assert!(end == Some(Hop::Drop) || (end == Some(Hop::Local) && !senseless));
        }
    }
}
