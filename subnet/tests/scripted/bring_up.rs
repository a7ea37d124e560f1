//! Discovery, LIDs, routes, and what happens when cables and nodes come and go.

use std::time::Duration;

use uhca_ib_wire::mad::*;
use uhca_ib_wire::{Lid, Mtu};
use uhca_subnet::{Cause, MAX_SWITCHES, SmEvent, SmOptions, SmState};

use crate::fabric::{Fabric, MS, SECOND, sweeping};

const AT_ONCE: Duration = Duration::ZERO;

fn left_out(fabric: &mut Fabric, node: usize) -> Vec<(String, Cause)> {
    let causes = fabric
        .events(node)
        .into_iter()
        .filter_map(|event| match event {
            SmEvent::LeftOut(route, cause) => Some((route.to_string(), cause)),
            _ => None,
        });
    causes.collect()
}

/// As the model has them for its built-in manager.
fn brief_holds() -> SmOptions {
    let mut options = SmOptions::default();
    options.hold = 2 * MS;
    options
}

#[test]
fn a_switch_and_its_cards_come_up_at_once_and_then_all_is_idle() {
    let mut fabric = Fabric::star(3);
    fabric.assert_up();
    assert_eq!(fabric.manager(0).next_deadline(), None);
    assert_eq!(fabric.lid((0, 0)), Lid(1));
    for card in 1..=3 {
        let info = *fabric.info((card, 1));
        assert_eq!(
            (info.sm_lid.get(), info.gid_prefix.get()),
            (1, 0xfe80 << 48)
        );
        assert_eq!(fabric.nodes[card].ports[1].pkeys.pkeys[0], 0xffff);
        assert_eq!(fabric.nodes[card].ports[1].reregistered, 0);
    }
    let events: Vec<String> = fabric.events(0).iter().map(SmEvent::to_string).collect();
    let expected = [
        "no other manager: managing the subnet",
        "switch 0000:0000:0000:0100 has LID 1",
        "port 0000:0000:0000:0201 is active, LID 2",
        "port 0000:0000:0000:0301 is active, LID 3",
        "port 0000:0000:0000:0401 is active, LID 4",
    ];
    assert_eq!(events, expected);
}

#[test]
fn one_cable_makes_a_subnet_of_two_cards_or_of_one() {
    for far in [(1, 1), (0, 2)] {
        let mut fabric = Fabric::default();
        let (card, _) = (fabric.card(2), fabric.card(2));
        fabric.start(card);
        fabric.run(SECOND);
        assert_eq!(fabric.role(card), SmState::Discovering);
        for _ in 0..2 {
            fabric.plug((card, 1), far);
            fabric.run(100 * MS);
            fabric.assert_up();
            assert_eq!((fabric.lid((card, 1)), fabric.lid(far)), (Lid(1), Lid(2)));
            fabric.unplug(far);
        }
    }
}

#[test]
fn both_ends_of_a_cable_get_what_the_lesser_can_do() {
    let mut fabric = Fabric::star(1);
    let card = fabric.card(1);
    fabric.info((card, 1)).set_max_mtu(Mtu::B2048.code());
    fabric.info((card, 1)).set_vl_cap(3);
    fabric.plug((card, 1), (0, 2));
    fabric.run(AT_ONCE);
    for (end, expected) in [((card, 1), (4, 3)), ((0, 2), (4, 3)), ((1, 1), (5, 4))] {
        let info = fabric.info(end);
        assert_eq!((info.mtu(), info.operational_vls()), expected);
    }
}

#[test]
fn a_card_s_link_is_reset_once_for_each_change_of_its_mtu_or_vls() {
    let mut fabric = Fabric::star(3);
    let resets = |fabric: &Fabric, card: usize| fabric.nodes[card].ports[1].resets.clone();
    assert_eq!(resets(&fabric, 1), [(5, 4)]);
    assert!(fabric.nodes[0].ports.iter().all(|p| p.resets.is_empty()));
    fabric.unplug((1, 1));
    fabric.plug((1, 1), (0, 1));
    fabric.run(AT_ONCE);
    assert_eq!(left_out(&mut fabric, 0), []);

    // Another manager has left two active links with less than they can do.
    for end in [(2, 1), (0, 2)] {
        fabric.info(end).set_mtu(Mtu::B1024.code());
    }
    for end in [(3, 1), (0, 3)] {
        fabric.info(end).set_operational_vls(1);
    }
    fabric.start(0);
    fabric.run(AT_ONCE);
    fabric.assert_up();
    assert_eq!([1, 2, 3].map(|card| resets(&fabric, card).len()), [1, 2, 2]);
    for end in [(2, 1), (3, 1), (0, 2), (0, 3)] {
        let info = fabric.info(end);
        assert_eq!((info.mtu(), info.operational_vls()), (5, 4));
    }
    assert_eq!(left_out(&mut fabric, 0), []);
}

#[test]
fn a_card_that_forgets_its_mtu_whenever_its_link_is_reset_still_comes_up() {
    let mut fabric = Fabric::star(0);
    let card = fabric.card_on((0, 1));
    fabric.nodes[card].delay = MS;
    let resets = |fabric: &Fabric| fabric.nodes[card].ports[1].resets.len();
    let retrain = |fabric: &mut Fabric| {
        fabric.unplug((card, 1));
        fabric.info((card, 1)).set_mtu(Mtu::B512.code());
        fabric.run(SECOND);
        fabric.plug((card, 1), (0, 1));
    };
    for _ in 0..200 {
        let before = resets(&fabric);
        fabric.run(MS);
        if resets(&fabric) > before {
            retrain(&mut fabric);
        }
    }
    fabric.assert_up();
    assert_eq!((resets(&fabric), fabric.info((card, 1)).mtu()), (3, 5));

    // Having been active, it has its resets anew.
    retrain(&mut fabric);
    fabric.run(SECOND);
    assert_eq!(resets(&fabric), 4);
}

#[test]
fn other_partitions_are_left_in_a_port_s_table() {
    let mut fabric = Fabric::star(0);
    for (port, before, after) in [
        (1, [0x8001, 0x7fff, 0], [0x8001, 0xffff, 0]),
        (2, [0x8001, 0x8000, 0x8002], [0x8001, 0xffff, 0x8002]),
        (3, [0, 0, 0xffff], [0, 0, 0xffff]),
    ] {
        let card = fabric.card_on((0, port));
        fabric.nodes[card].ports[1].pkeys.pkeys[..3].copy_from_slice(&before.map(Into::into));
        fabric.run(AT_ONCE);
        assert_eq!(fabric.nodes[card].ports[1].pkeys.pkeys[..3], after);
    }
}

#[test]
fn lids_that_are_set_are_kept_unless_they_clash() {
    let mut fabric = Fabric::default();
    let switch = fabric.switch(8);
    for (port, lid) in (1..).zip([0, 1, 700, 700, 0xc001]) {
        let card = fabric.card_on((switch, port));
        fabric.info((card, 1)).lid.set(lid);
    }
    fabric.start(switch);
    fabric.run(AT_ONCE);
    fabric.assert_up();
    assert_eq!((fabric.lid((2, 1)), fabric.lid((3, 1))), (Lid(1), Lid(700)));
    assert!(fabric.lid((5, 1)).is_unicast());
}

#[test]
fn a_port_that_returns_gets_its_lid_back_wherever_it_is_plugged_in() {
    let mut fabric = Fabric::star(2);
    let (guid, lid) = (fabric.guid((1, 1)), fabric.lid((1, 1)));
    fabric.unplug((1, 1));
    fabric.info((1, 1)).lid.set(0);
    fabric.run(AT_ONCE);
    assert_eq!(fabric.events(0).last(), Some(&SmEvent::Lost(guid, lid)));
    assert_eq!(fabric.nodes[0].lft_port(lid), None);
    fabric.card_on((0, 1));
    fabric.run(AT_ONCE);
    fabric.plug((1, 1), (0, 9));
    fabric.run(AT_ONCE);
    fabric.assert_up();
    assert_eq!(fabric.lid((1, 1)), lid);
}

#[test]
fn routes_are_shortest_and_spread_over_the_spines() {
    let mut fabric = Fabric::fat_tree(4, 4);
    for leaf in 4..8 {
        (1..=8).for_each(|port| _ = fabric.card_on((leaf, port)));
    }
    fabric.start(8);
    fabric.run(AT_ONCE);
    fabric.assert_up();
    let mut by_spine = [0; 4];
    for to in fabric.card_ports() {
        match fabric.walk((8, 1), fabric.lid(to)).unwrap()[..] {
            [_, _, (spine, _), _, _] => by_spine[spine] += 1,
            ref way => assert!(way.len() <= 3 && to.0 < 16),
        }
    }
    assert_eq!(by_spine, [6; 4]);
}

#[test]
fn a_new_card_costs_the_others_nothing() {
    let mut fabric = Fabric::fat_tree(8, 16);
    fabric.start(0);
    fabric.run(AT_ONCE);
    for index in 0..256 {
        let before = fabric.smps;
        let card = fabric.card_on((8 + index / 16, 1 + index as u8 % 16));
        fabric.run(AT_ONCE);
        assert_eq!(fabric.state((card, 1)), PortState::Active);
        // One switch's ports, and a block or two in each switch, there and back.
        assert!(fabric.smps - before < 2 * (37 + 2 * 24 + 20));
    }
    assert_eq!(fabric.nodes[24].asked.len(), fabric.nodes[279].asked.len());
    fabric.assert_up();
}

#[test]
fn a_ring_survives_the_loss_of_any_one_cable() {
    let mut fabric = Fabric::default();
    (0..5).for_each(|_| _ = fabric.switch(8));
    for switch in 0..5 {
        fabric.plug((switch, 1), ((switch + 1) % 5, 2));
        let card = fabric.card(2);
        fabric.plug((card, 1), (switch, 3));
        fabric.plug((card, 2), ((switch + 2) % 5, 4));
    }
    fabric.plug((3, 7), (3, 8));
    fabric.start(5);
    fabric.run(AT_ONCE);
    for switch in 0..5 {
        fabric.assert_up();
        fabric.unplug((switch, 1));
        fabric.run(AT_ONCE);
        fabric.assert_up();
        fabric.plug((switch, 1), ((switch + 1) % 5, 2));
        fabric.run(AT_ONCE);
        assert_eq!(fabric.state((switch, 1)), PortState::Active);
    }
    assert_eq!(left_out(&mut fabric, 5), []);
}

#[test]
fn without_traps_a_sweep_finds_what_changed() {
    let mut fabric = Fabric::star_with(1, sweeping());
    fabric.without_traps = true;
    let card = fabric.card_on((0, 2));
    fabric.run(SECOND);
    assert_eq!(fabric.state((card, 1)), PortState::Init);
    fabric.manager(0).sweep_now();
    fabric.run(AT_ONCE);
    fabric.assert_up();

    fabric.card_on((0, 3));
    fabric.info((1, 1)).lid.set(0);
    fabric.run(10 * SECOND);
    fabric.assert_up();
    let sets = fabric.sets();
    fabric.run(60 * SECOND);
    assert_eq!(fabric.sets(), sets);
}

#[test]
fn a_trap_is_repressed() {
    let mut fabric = Fabric::star(0);
    fabric.card_on((0, 1));
    fabric.run(AT_ONCE);
    let [(repress, to)] = fabric.sent[..] else {
        panic!()
    };
    assert_eq!(
        (repress.method, repress.attribute.get(), to.path.dlid),
        (0x07, 2, Lid(1))
    );
}

#[test]
fn a_slow_switch_never_has_more_than_four_smps_to_answer() {
    let mut fabric = Fabric::default();
    let switch = fabric.switch(36);
    let cards = [1, 2].map(|port| fabric.card_on((switch, port)));
    fabric.nodes[switch].delay = 50 * MS;
    fabric.start(cards[0]);
    let asked = (0..3000).map(|_| {
        fabric.run(MS);
        fabric.nodes[switch].asked.len()
    });
    let asked = Vec::from_iter(asked);
    let unanswered = asked.windows(51).map(|span| span[50] - span[0]);
    assert_eq!(unanswered.max(), Some(4));
    fabric.assert_up();
}

#[test]
fn cards_that_are_known_to_be_silent_do_not_fill_the_window() {
    let mut fabric = Fabric::star(1);
    for port in 2..=33 {
        let card = fabric.card_on((0, port));
        fabric.nodes[card].go_silent();
    }
    fabric.run(20 * SECOND);
    for port in 34..=36 {
        let card = fabric.card_on((0, port));
        fabric.run(10 * MS);
        fabric.assert_connected(&[(1, 1), (card, 1)]);
    }
}

#[test]
fn silent_and_slow_cards_hold_up_nobody() {
    let mut fabric = Fabric::star_with(0, brief_holds());
    for port in 1..=20 {
        let card = fabric.card_on((0, port));
        match port {
            ..=16 => fabric.nodes[card].go_silent(),
            17..=18 => fabric.nodes[card].delay = 900 * MS,
            _ => {}
        }
    }
    fabric.run(10 * MS);
    fabric.assert_connected(&[(19, 1), (20, 1)]);
    fabric.run(10 * SECOND);
    fabric.assert_connected(&[(17, 1), (18, 1), (19, 1)]);

    fabric.nodes[1].recover();
    fabric.run(2 * SECOND);
    fabric.assert_connected(&[(1, 1), (19, 1)]);

    fabric.run(200 * SECOND);
    assert!(fabric.manager(0).only_tries_again());
    let told = left_out(&mut fabric, 0);
    assert_eq!((told.len(), &told[0]), (16, &("0,1".into(), Cause::Silent)));
    fabric.nodes[2].recover();
    fabric.run(SECOND);
    fabric.assert_connected(&[(2, 1), (19, 1)]);
}

#[test]
fn a_card_whose_driver_listens_late_is_asked_again_soon() {
    let mut fabric = Fabric::star_with(1, brief_holds());
    let card = fabric.card_on((0, 2));
    fabric.nodes[card].go_silent();
    fabric.run(MS);
    fabric.nodes[card].recover();
    fabric.run(MS);
    fabric.assert_up();
}

#[test]
fn a_card_that_refuses_or_ignores_its_settings_is_left_out_until_it_takes_them() {
    let refused = Cause::Refused {
        attribute: 0x15,
        status: 0x1c,
    };
    for cause in [refused, Cause::Inconsistent] {
        let mut fabric = Fabric::star(2);
        let card = fabric.card_on((0, 3));
        let stuck = *fabric.info((card, 1));
        fabric.nodes[card].tamper = Box::new(move |request, answer| {
            Some(
                match request.method == method::SET && request.attribute == PortInfo::ID {
                    true if cause == refused => request.refused(0x1c),
                    true => request.answered(&stuck),
                    false => answer,
                },
            )
        });
        fabric.run(60 * SECOND);
        let before = fabric.nodes[card].sets();
        fabric.run(60 * SECOND);
        // A try every ten seconds, with one Set more in case the state had changed.
        assert_eq!(fabric.nodes[card].sets() - before, 6 * 2);
        assert_eq!(left_out(&mut fabric, 0), [("0,3".into(), cause)]);
        fabric.assert_connected(&[(1, 1), (2, 1)]);

        fabric.nodes[card].recover();
        fabric.run(10 * SECOND);
        fabric.assert_up();
        assert_eq!(fabric.manager(0).next_deadline(), None);
    }
}

#[test]
fn a_second_card_with_one_guid_is_named_and_left_out() {
    let mut fabric = Fabric::star(2);
    let twin = fabric.card_on((0, 3));
    fabric.nodes[twin].info.node_guid = fabric.nodes[1].info.node_guid;
    fabric.run(SECOND);
    let cause = Cause::DuplicateGuid(fabric.guid((1, 0)));
    assert_eq!(left_out(&mut fabric, 0), [("0,3".into(), cause)]);
    assert_eq!(fabric.nodes[twin].sets(), 0);
    fabric.assert_connected(&[(1, 1), (2, 1)]);
}

#[test]
fn a_switch_that_stops_answering_is_routed_around() {
    let mut fabric = Fabric::fat_tree(2, 2);
    let card = fabric.card_on((2, 1));
    fabric.start(card);
    fabric.run(AT_ONCE);
    fabric.nodes[1].go_silent();
    fabric.card_on((3, 1));
    fabric.card_on((3, 2));
    fabric.run(20 * SECOND);
    fabric.assert_up();
}

#[test]
fn a_switch_with_a_second_cable_is_asked_again_what_it_failed_to_answer() {
    let mut fabric = Fabric::star(0);
    let switch = fabric.switch(4);
    (1..=2).for_each(|port| fabric.plug((0, port), (switch, port)));
    fabric.nodes[switch].tamper =
        Box::new(|request, answer| (request.attribute != PkeyTable::ID).then_some(answer));
    fabric.run(3 * SECOND);
    fabric.nodes[switch].recover();
    fabric.run(10 * SECOND);
    assert_eq!(fabric.nodes[switch].ports[0].pkeys.pkeys[0], 0xffff);
}

#[test]
fn a_subnet_that_is_too_large_is_left_alone() {
    let mut wide = Fabric::default();
    wide.switch(4);
    for switch in 1..=MAX_SWITCHES {
        wide.switch(4);
        wide.plug((switch, 1), ((switch - 1) / 2, 2 + switch as u8 % 2));
    }
    let mut deep = Fabric::default();
    deep.switch(2);
    for switch in 1..=64 {
        deep.switch(2);
        deep.plug((switch, 1), (switch - 1, 2));
    }
    for mut fabric in [wide, deep] {
        fabric.start(0);
        fabric.run(SECOND);
        assert_eq!(fabric.role(0), SmState::Discovering);
        assert_eq!(left_out(&mut fabric, 0)[0].1, Cause::TooLarge);
        assert!(fabric.nodes.iter().all(|node| node.sets() == 0));
    }
}
