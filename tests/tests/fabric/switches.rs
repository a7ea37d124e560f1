//! Switches: their agents, their tables and their traps.

use std::time::Duration;

use uhca::model::{Fabric, Manager, Topology};
use uhca::{Inline, Lid, Mad, MadAddress, Path, PortState, QpOptions, QpState, Qpn, Rc};
use uhca_ib_wire::mad::{
    LftBlock, MftBlock, NodeInfo, Notice, PkeyTable, PortCounters, PortInfo, SwitchInfo,
};
use uhca_tests::mad::{Recorder, ask, ask_along, change, get};
use uhca_tests::{Node, Pair, SECOND, connect, contents, move_to, post};

use crate::{QKEY, pair_on, send};

/// Each card on port 1 of a leaf of its own, whose ports 2 and 3 lead to two spines.
fn diamond() -> Topology {
    Topology::fat_tree(2, 2, 1).unwrap()
}

/// The counters of all ports of the switch at the end of `route`, summed.
fn counters(from: &Node, route: &[u8]) -> PortCounters {
    let switch = Lid(get::<PortInfo>(from, route, 0).lid.get());
    let mut all: PortCounters = Mad::get::<PortCounters>(0).value();
    all.port = 0xff;
    (ask(from, switch, Mad::get::<PortCounters>(0).carrying(&all)).unwrap()).value()
}

#[test]
fn directed_routes_cross_switches_before_anyone_has_a_lid() {
    let Pair { a, b, .. } = &pair_on(&diamond(), Manager::None);
    let seen = |route: &[u8]| {
        let info: NodeInfo = get(a, route, 0);
        (info.node_type, info.ports, info.local_port)
    };
    assert_eq!(seen(&[1]), (2, 3, 1));
    assert_eq!(seen(&[1, 3]), (2, 2, 1));
    assert_eq!(seen(&[1, 3, 2]), (2, 3, 3));
    let far: NodeInfo = get(a, &[1, 3, 2, 1], 0);
    assert_eq!(far.node_guid.get(), b.device.info().node_guid.0);
    for nowhere in [&[1, 4][..], &[1, 3, 2, 1, 1]] {
        ask_along(a, nowhere, Mad::get::<NodeInfo>(0)).unwrap_err();
    }
    let beyond = [
        Mad::get::<PortInfo>(4),
        Mad::get::<LftBlock>(768),
        Mad::get::<LftBlock>(u32::MAX),
        Mad::get::<MftBlock>(128),
        Mad::get::<MftBlock>(1 << 28),
    ];
    for request in beyond {
        assert_eq!(ask_along(a, &[1], request).unwrap().outcome(), 0x1c);
    }
}

#[test]
fn traffic_goes_round_each_cable_that_is_pulled() {
    let (topology, options) = (diamond(), QpOptions::default());
    let mut pair = pair_on(&topology, Manager::BuiltIn);
    let (mut a, _b) = pair.connect::<Rc>(options);
    let (region, leaf) = (pair.b.region_of(b"-"), topology.switches().nth(2).unwrap());
    for port in [2, 3] {
        assert!(pair.fabric.unplug(leaf, port));
        post!(a.write(Inline(&[port]), region.remote(), 1));
        pair.a.succeed(1);
        assert_eq!(contents(&region), [port]);
        assert!(pair.fabric.plug(leaf, port));
        pair.fabric.run_for(SECOND);
    }
}

#[test]
fn a_forwarding_loop_ends_and_is_counted() {
    let mut pair = pair_on(&diamond(), Manager::BuiltIn);
    let (stray, group) = (Lid(63), Lid(0xc01f));
    for (route, exit) in [(&[1][..], 2), (&[1, 2], 2), (&[1, 2, 2], 3), (&[1, 3], 1)] {
        change(&pair.a, route, 0, |info: &mut SwitchInfo| {
            info.linear_top.set(stray.0)
        });
        change(&pair.a, route, 0, |table: &mut LftBlock| {
            table.ports[63] = exit
        });
        change(&pair.a, route, 0, |table: &mut MftBlock| {
            table.masks[31].set(0b1110)
        });
    }
    let dropped = |pair: &Pair| -> u16 {
        let routes = [&[1][..], &[1, 2], &[1, 2, 2], &[1, 3]];
        (routes.iter())
            .map(|route| counters(&pair.a, route).relay_errors.get())
            .sum()
    };
    let (mut qp, before) = (pair.a.ud_qp(QpOptions::default()), dropped(&pair));
    send(&mut pair.a, &mut qp, Path::to(stray), Qpn::new(9));
    assert_eq!(dropped(&pair) - before, 1);
    // It circles both ways, and passes the other card on each lap.
    send(&mut pair.a, &mut qp, Path::to(group), Qpn::MULTICAST);
    assert_eq!(dropped(&pair) - before, 3);
    assert!(pair.b.slot.port_counters(1).unwrap().received_multicast > 2);
}

#[test]
fn a_switch_port_can_enforce_partitions() {
    let Pair { a, b, .. } = &mut pair_on(&Topology::default(), Manager::BuiltIn);
    let [mut from, mut to] = [&a, &b].map(|node| node.ud_qp(QpOptions::default().qkey(QKEY)));
    to.post_receive(b.buffer(44), 2).unwrap();
    change(a, &[1], 3 << 16, |table: &mut PkeyTable| {
        table.pkeys[0].set(0x8001)
    });
    change(a, &[1], 3, |info: &mut PortInfo| {
        *info = info.unchanged();
        info.set_enforces_outbound(true);
    });
    send(a, &mut from, Path::to(b.lid()), to.qpn());
    b.expect_silence();
    assert_eq!(counters(a, &[1]).send_constraint_errors, 1);
}

#[test]
fn a_disabled_switch_port_has_no_link_until_it_polls_again() {
    let Pair { a, b, .. } = &pair_on(&Topology::default(), Manager::None);
    for (physical, expected) in [(3, PortState::Down), (2, PortState::Init)] {
        change(a, &[1], 3, |info: &mut PortInfo| {
            *info = info.unchanged();
            info.set_physical_state(physical);
        });
        assert_eq!(b.device.port(1).unwrap().state, expected);
    }
}

#[test]
fn a_switch_repeats_its_trap_until_it_is_repressed_and_a_card_sends_one_too() {
    let Pair { a, b, fabric } = &pair_on(&Topology::default(), Manager::None);
    let (sender, traps) = std::sync::mpsc::channel();
    let _role = a.device.host_manager(1, Recorder(sender));
    for (route, lid) in [(&[][..], 1), (&[1], 2), (&[1, 3], 3)] {
        change(a, route, 0, |info: &mut PortInfo| {
            *info = info.unchanged();
            (info.lid, info.sm_lid) = (lid.into(), 1.into());
        });
    }
    change(a, &[1], 0, |table: &mut LftBlock| {
        table.ports[1..4].copy_from_slice(&[1, 0, 3])
    });
    change(a, &[1], 0, |info: &mut SwitchInfo| info.linear_top.set(3));
    assert!(!get::<SwitchInfo>(a, &[1], 0).ports_changed());
    let heard = |time: Duration| -> Vec<Mad> {
        fabric.run_for(time);
        traps.try_iter().map(|(trap, _)| trap).collect()
    };
    let told = |trap: &Mad| {
        let notice: Notice = trap.value();
        (notice.number.get(), notice.issuer.get())
    };

    // A QP in error looks for receives all the while, which must not make time skip a trap.
    let mut failed = b.ud_qp(QpOptions::default());
    move_to(&mut failed, QpState::Error);
    b.slot.unplug(2);
    let repeated = heard(SECOND * 5 / 2);
    assert_eq!(Vec::from_iter(repeated.iter().map(told)), [(128, 2); 3]);
    assert!(get::<SwitchInfo>(a, &[1], 0).ports_changed());
    (a.device
        .send_mad(1, &repeated[0].refused(0), &MadAddress::to(Lid(2))))
    .unwrap();
    assert_eq!(heard(10 * SECOND), []);

    let (sender, _unread) = std::sync::mpsc::channel();
    let _rival = b.device.host_manager(1, Recorder(sender));
    let [trap] = heard(10 * SECOND)[..] else {
        panic!("not one trap");
    };
    assert_eq!(
        (told(&trap), trap.value::<Notice>().capabilities.get() & 2),
        ((144, 3), 2)
    );
}

#[test]
fn the_default_fabric_gains_a_switch_when_one_is_full() {
    let fabric = Fabric::stepped();
    let mut first = Node::new(&fabric, "sinai");
    for _ in 1..5 * 16 - 1 {
        fabric.add_card(first.slot.spec());
    }
    let last = Node::new(&fabric, "connectx2");
    let found: NodeInfo = get(&first, &[1, 33, 33, 32], 0);
    assert_eq!(
        (found.node_guid.get(), found.local_port),
        (last.device.info().node_guid.0, 2)
    );

    let [mut a, mut b] = [&first, &last].map(|node| node.qp::<Rc>(QpOptions::default()));
    connect(&mut a, &mut b, Default::default());
    let region = last.region_of(b"---");
    post!(a.write(Inline(b"far"), region.remote(), 1));
    first.succeed(1);
    assert_eq!(
        (&contents(&region)[..], fabric.broken_rules()),
        (&b"far"[..], vec![])
    );
}
