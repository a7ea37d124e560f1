//! Cables that are pulled, that flap, and that join two cards.

use std::time::Duration;

use uhca::model::{Fabric, Fault, Manager, Topology};
use uhca::{Attributes, Error, Event, Inline, Mtu, PortState, QpOptions, Rc, Status};
use uhca_ib_wire::mad::{NodeInfo, PortInfo};
use uhca_tests::mad::{change, get};
use uhca_tests::{MAX_WAIT, Node, Pair, SECOND, assert_err, contents, on_every_pair, post};

use crate::{MIXED, pair_on};

fn state(node: &Node) -> PortState {
    node.query_port().state
}

fn link_events(node: &Node) -> Vec<Event> {
    let is_of_link = |event: &Event| matches!(event, Event::PortActive(_) | Event::PortDown(_));
    node.events().into_iter().filter(is_of_link).collect()
}

/// Eight tries, 67 ms apart.
fn retrying() -> Attributes {
    Attributes::default().timeout(14).retries(7)
}

#[test]
fn a_write_outlasts_a_short_flap() {
    on_every_pair(|pair| {
        let (mut a, _b) = pair.rc_with(retrying());
        let (region, before) = (pair.b.region_of(b"----"), pair.b.lid());
        let (start, port) = (pair.fabric.now(), pair.b.port);
        assert!(pair.b.slot.flap(port, Duration::from_millis(150)));
        assert_eq!(state(&pair.b), PortState::Down);
        post!(a.write(Inline(b"late"), region.remote(), 1));
        pair.a.succeed(1);

        assert!(pair.fabric.now() - start > Duration::from_millis(150));
        assert_eq!(
            (&contents(&region)[..], pair.b.lid()),
            (&b"late"[..], before)
        );
        assert_eq!(
            link_events(&pair.b),
            [Event::PortDown(port), Event::PortActive(port)]
        );
        assert_eq!(link_events(&pair.a), []);
        assert_eq!(pair.b.slot.port_counters(port).unwrap().link_downs, 1);
    });
}

#[test]
fn a_long_flap_exhausts_the_retries_and_a_new_connection_works() {
    on_every_pair(|pair| {
        let (mut a, _b) = pair.rc_with(retrying());
        let (region, port) = (pair.b.region_of(b"----"), pair.a.port);
        pair.a.slot.flap(port, 5 * SECOND);
        post!(a.write(Inline(b"lost"), region.remote(), 1));
        pair.a.expect(1, Status::RetriesExceeded);
        assert_eq!(pair.a.slot.port_counters(port).unwrap().send_discards, 8);

        pair.a.device.wait_until_active(port, MAX_WAIT).unwrap();
        let (mut a, _b) = pair.rc();
        post!(a.write(Inline(b"anew"), region.remote(), 2));
        pair.a.succeed(2);
        assert_eq!(contents(&region), b"anew");
    });
}

#[test]
fn a_pulled_cable_stays_out_until_it_is_put_back() {
    let Pair { a, fabric, .. } = &pair_on(&Topology::default(), Manager::BuiltIn);
    a.slot.flap(1, SECOND);
    assert!(a.slot.unplug(1));
    fabric.run_for(10 * SECOND);
    let waited = a.device.wait_until_active(1, SECOND);
    assert_err!(waited, Error::NoLink { .. });
    assert_eq!(a.device.port(2).unwrap().state, PortState::Active);
    assert!(a.slot.plug(1));
    a.device.wait_until_active(1, SECOND).unwrap();
    assert!(!a.slot.unplug(0) && !a.slot.flap(3, SECOND) && a.slot.port_counters(3).is_none());
}

#[test]
fn on_a_live_fabric_a_flap_ends_by_itself() {
    let pair = Pair::new(Fabric::live(), MIXED);
    pair.a.slot.flap(1, Duration::from_millis(20));
    assert_eq!(pair.a.events.wait(MAX_WAIT).unwrap(), Event::PortDown(1));
    pair.a.device.wait_until_active(1, MAX_WAIT).unwrap();
}

#[test]
fn without_an_sm_a_port_stays_in_init_as_a_real_one_does() {
    let Pair { a, b, fabric } = &pair_on(&Topology::default(), Manager::None);
    fabric.run_for(10 * SECOND);
    for node in [a, b] {
        let info: PortInfo = get(node, &[], 0);
        assert_eq!(
            (info.port_state(), info.physical_state()),
            (PortState::Init, 5)
        );
        assert_eq!((info.lid.get(), info.sm_lid.get()), (0, 0));
        assert_eq!((info.mtu(), node.events()), (Mtu::B512.code(), vec![]));
    }
}

#[test]
fn connecting_before_there_is_an_sm_says_so() {
    let Pair { a, b, .. } = &pair_on(&Topology::default(), Manager::None);
    for (near, far) in [(a, b), (b, a)] {
        let [mut near, far] = [near, far].map(|node| node.qp::<Rc>(QpOptions::default()));
        let refusal = near.connect(&far.endpoint().unwrap()).unwrap_err();
        assert!(matches!(refusal, Error::NoManager { .. }), "{refusal}");
    }
}

#[test]
fn back_to_back_a_link_needs_both_ends_and_runs_at_the_slower() {
    let fabric = Fabric::stepped_with(&Topology::back_to_back(), Manager::BuiltIn);
    let fast = Node::new(&fabric, "connectx3");
    assert_eq!(state(&fast), PortState::Down);
    let slow = Node::new(&fabric, "sinai");
    assert_eq!([&fast, &slow].map(state), [PortState::Init; 2]);
    assert_eq!(fast.device.port(2).unwrap().state, PortState::Down);
    assert_eq!(get::<PortInfo>(&fast, &[], 0).lane_mbps(), 2500);
    let peer: NodeInfo = get(&fast, &[1], 0);
    assert_eq!(peer.node_guid.get(), slow.device.info().node_guid.0);

    let third = Node::new(&fabric, "sinai");
    assert_eq!(
        (state(&third), third.slot.unplug(1)),
        (PortState::Down, false)
    );
    slow.slot.inject(Fault::LeavesTheBus);
    assert_eq!(state(&fast), PortState::Down);
    assert_eq!(fabric.broken_rules(), []);
}

#[test]
fn a_seeded_card_takes_up_an_mtu_and_vls_only_with_a_link_reset() {
    // The MTU starts at 512 bytes, and both cards with eight VLs, whose code is 4.
    for (mtu, vls, bytes) in [(Mtu::B2048, 4, 1024), (Mtu::B512, 1, 4)] {
        for resets in [false, true] {
            let fabric = Fabric::stepped_with(&Topology::back_to_back(), Manager::None);
            let mut pair = Pair::new(fabric.with_seed(1), MIXED);
            let reset = resets.then_some(PortState::Down);
            for state in reset
                .into_iter()
                .chain([PortState::Armed, PortState::Active])
            {
                for route in [&[][..], &[1]] {
                    let status = change(&pair.a, route, 0, |info: &mut PortInfo| {
                        *info = info.unchanged();
                        info.lid.set(7 + route.len() as u16);
                        info.set_mtu(mtu.code());
                        info.set_operational_vls(vls);
                        info.set_state(state as u8);
                    });
                    assert_eq!(status, 0);
                }
            }
            let (mut a, _b) = pair.rc();
            let region = pair.b.region_of(&vec![0; bytes]);
            post!(a.write(pair.a.buffer(bytes), region.remote(), 1));
            match resets {
                true => pair.a.succeed(1),
                false => pair.a.expect(1, Status::RetriesExceeded),
            };
        }
    }
}

#[test]
fn back_to_back_data_flows_once_both_ports_are_walked_to_active() {
    let mut pair = pair_on(&Topology::back_to_back(), Manager::None);
    let step = |pair: &Pair, route: &[u8], to: PortState| {
        change(&pair.a, route, 0, |info: &mut PortInfo| {
            *info = info.unchanged();
            info.lid.set(7 + route.len() as u16);
            info.set_mtu(Mtu::B2048.code());
            info.set_state(to as u8);
        })
    };
    assert_eq!(step(&pair, &[], PortState::Active), 0x1c);
    assert_eq!((state(&pair.a), pair.a.lid().0), (PortState::Init, 0));
    assert_eq!(
        [&[][..], &[1]].map(|route| step(&pair, route, PortState::Armed)),
        [0, 0]
    );
    assert_eq!(link_events(&pair.a), []);
    assert_eq!(
        [0; 2].map(|_| step(&pair, &[], PortState::Active)),
        [0, 0x1c]
    );
    assert_eq!(step(&pair, &[1], PortState::Active), 0);

    let (mut a, _b) = pair.rc();
    let region = pair.b.region_of(b"----");
    post!(a.write(Inline(b"near"), region.remote(), 1));
    pair.a.succeed(1);
    assert_eq!(contents(&region), b"near");

    // As opensm does to change an MTU.
    assert_eq!(step(&pair, &[1], PortState::Down), 0);
    assert_eq!([&pair.a, &pair.b].map(state), [PortState::Init; 2]);
    assert_eq!(
        link_events(&pair.a),
        [Event::PortActive(1), Event::PortDown(1)]
    );

    let Pair { a, b, .. } = pair;
    drop((b, _b, region));
    assert_eq!(state(&a), PortState::Down);
}
