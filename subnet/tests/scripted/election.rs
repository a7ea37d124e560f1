//! More than one SM, and one that is started again.

use std::time::Duration;

use uhca_ib_wire::mad::*;
use uhca_subnet::SmState;
use zerocopy::FromZeros;

use crate::fabric::{Fabric, MS, SECOND, sweeping};

/// A switch and the cards 1 to 3, with no manager.
fn unmanaged() -> Fabric {
    let mut fabric = Fabric::default();
    let switch = fabric.switch(8);
    (1..=3).for_each(|port| _ = fabric.card_on((switch, port)));
    fabric
}

fn start_foreign_sm(fabric: &mut Fabric, card: usize, state: u8) {
    let mut info = SmInfo::new_zeroed();
    info.guid.set(fabric.guid((card, 1)).0);
    info.set_state(state);
    fabric.nodes[card].foreign_sm = Some(info);
    fabric.set_is_sm(card, true);
}

#[test]
fn a_second_sm_changes_nothing_until_the_first_goes() {
    for (first, second, hangs) in [(1, 2, false), (2, 1, false), (2, 1, true)] {
        let mut fabric = unmanaged();
        fabric.start(first);
        fabric.run(SECOND);
        let (before, lids) = (fabric.sets(), [1, 2, 3].map(|card| fabric.lid((card, 1))));
        fabric.start(second);
        fabric.run(60 * SECOND);
        assert_eq!(fabric.role(first), SmState::Master);
        assert_eq!(
            fabric.role(second),
            SmState::StandingBack(fabric.guid((first, 1)))
        );
        assert_eq!(fabric.sets(), before);

        fabric.stop(first);
        fabric.set_is_sm(first, hangs);
        fabric.run(12 * SECOND);
        assert_eq!(fabric.role(second), SmState::Master);
        fabric.assert_up();
        assert_eq!([1, 2, 3].map(|card| fabric.lid((card, 1))), lids);
        assert_eq!(fabric.info((3, 1)).sm_lid.get(), lids[second - 1].0);
        assert_eq!(fabric.nodes[3].ports[1].reregistered, 1);
    }
}

#[test]
fn of_sms_that_start_together_one_is_master() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fabric = unmanaged();
        let mut cards = [1, 2, 3];
        random.shuffle(&mut cards);
        for node in &mut fabric.nodes {
            node.delay = random.u32(..4) * MS;
        }
        for card in cards {
            fabric.start(card);
            fabric.run(random.u32(..10) * MS);
        }
        fabric.run(20 * SECOND);
        let masters = cards
            .iter()
            .filter(|&&card| fabric.role(card) == SmState::Master);
        assert_eq!(masters.count(), 1, "seed {seed}");
        fabric.assert_up();
    }
}

#[test]
fn two_sms_in_step_do_not_defer_to_each_other_for_ever() {
    for delay in [0, 10, 150] {
        let mut fabric = Fabric::default();
        let cards = [fabric.card(1), fabric.card(1)];
        fabric.plug((0, 1), (1, 1));
        for card in cards {
            fabric.nodes[card].delay = delay * MS;
            fabric.start(card);
        }
        fabric.run(20 * SECOND);
        let roles = cards.map(|card| fabric.role(card));
        assert_eq!(
            roles,
            [SmState::Master, SmState::StandingBack(fabric.guid((0, 1)))],
            "{delay}"
        );
        fabric.assert_up();
    }
}

#[test]
fn a_master_that_is_slow_to_answer_is_waited_for() {
    let mut fabric = unmanaged();
    fabric.start(1);
    fabric.run(SECOND);
    fabric.stop(1);
    start_foreign_sm(&mut fabric, 1, SmInfo::MASTER);
    fabric.nodes[1].delay = 2 * SECOND;
    let before = fabric.sets();
    fabric.start(2);
    fabric.run(60 * SECOND);
    assert_eq!(fabric.role(2), SmState::StandingBack(fabric.guid((1, 1))));
    assert_eq!(fabric.sets(), before);

    // It is no standby, to which the master might hand the subnet, and takes no such gift.
    let answer = fabric.ask((1, 1), Mad::get::<SmInfo>(0))[0];
    assert_eq!(answer.value::<SmInfo>().state(), SmInfo::NOT_ACTIVE);
    let handover = Mad::set(SmInfo::HANDOVER, &SmInfo::new_zeroed());
    assert_eq!(fabric.ask((1, 1), handover)[0].outcome(), 0x1c);
    assert_eq!(fabric.sets(), before);
}

#[test]
fn an_sm_of_another_make_that_comes_later_is_handed_the_subnet() {
    let mut fabric = Fabric::star(2);
    start_foreign_sm(&mut fabric, 2, SmInfo::DISCOVERING);
    fabric.run(SECOND);
    assert_eq!(fabric.role(0), SmState::Master);
    fabric.nodes[2]
        .foreign_sm
        .as_mut()
        .unwrap()
        .set_state(SmInfo::STANDBY);
    fabric.run(SECOND);
    assert_eq!(fabric.role(0), SmState::StandingBack(fabric.guid((2, 1))));
    let is_handover =
        |mad: &Mad| (mad.method, mad.attribute.get(), mad.modifier.get()) == (2, 0x20, 1);
    assert!(fabric.nodes[2].asked.iter().any(is_handover));
}

#[test]
fn an_sm_whose_arrival_raised_no_trap_is_found_by_the_sweep() {
    let mut fabric = Fabric::star_with(3, sweeping());
    fabric.without_traps = true;
    start_foreign_sm(&mut fabric, 3, SmInfo::MASTER);
    let lid = fabric.lid((3, 1));
    (1..=3).for_each(|card| fabric.info((card, 1)).sm_lid.set(lid.0));
    let before = fabric.sets();
    fabric.run(10 * SECOND);
    assert_eq!(fabric.role(0), SmState::StandingBack(fabric.guid((3, 1))));
    assert_eq!(fabric.sets(), before);
}

#[test]
fn two_subnets_that_are_joined_end_with_one_master_and_no_lid_twice() {
    let mut fabric = Fabric::star(2);
    let other = fabric.switch(8);
    (1..=2).for_each(|port| _ = fabric.card_on((other, port)));
    fabric.start(other);
    fabric.run(Duration::ZERO);
    fabric.plug((0, 8), (other, 8));
    fabric.run(10 * SECOND);
    assert!((fabric.role(0) == SmState::Master) != (fabric.role(other) == SmState::Master));
    fabric.assert_up();
}

#[test]
fn an_sm_that_starts_again_keeps_the_lids_and_has_members_join_again() {
    let mut fabric = unmanaged();
    fabric.start(3);
    fabric.run(Duration::ZERO);
    let lids = [1, 2, 3].map(|card| fabric.lid((card, 1)));
    fabric.stop(3);
    fabric.start(3);
    fabric.run(Duration::ZERO);
    fabric.assert_up();
    assert_eq!([1, 2, 3].map(|card| fabric.lid((card, 1))), lids);
    assert_eq!(
        [1, 2, 3].map(|card| fabric.nodes[card].ports[1].reregistered),
        [1; 3]
    );
}
