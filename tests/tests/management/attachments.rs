//! The card's multicast table.

use std::collections::BTreeMap;

use uhca::model::{Fabric, Fault};
use uhca::{
    Attachment, CommandStatus, Error, Group, JoinOptions, JoinState, Membership, Options, QpOptions,
};
use uhca_tests::{MAX_WAIT, Node, assert_says, card_spec, cards, mgid};

use crate::subnet::{Subnet, listener, multicast, received_ids, send};

/// A subnet whose node `b` is a card with this hash mask and room for `groups`.
fn subnet(card: &str, hash_mask: u16, groups: u32) -> Subnet {
    let mut subnet = Subnet::unmanaged(Fabric::stepped_with, card);
    let mut spec = card_spec(card);
    spec.multicast_hash_mask = hash_mask;
    let slot = subnet.fabric.add_card(spec);
    let node = Node::open(slot, &Options::default().groups(groups));
    subnet.b = Node {
        port: subnet.b.port,
        ..node
    };
    subnet.start_sm(Default::default());
    subnet
}

fn join(node: &Node, number: u64, state: JoinState) -> (Group, Membership) {
    let options = JoinOptions::of(mgid(number)).port(node.port).state(state);
    let membership = node.device.join(&options).unwrap();
    (membership.wait().unwrap(), membership)
}

#[test]
fn each_group_reaches_exactly_its_qps_however_the_groups_collide_come_and_go() {
    const GROUPS: u64 = 5;
    for (card, hash_mask) in cards().flat_map(|card| [(card, 0), (card, 1)]) {
        let Subnet { a, b, .. } = &mut subnet(card, hash_mask, GROUPS as u32);
        let groups: Vec<_> = (0..GROUPS)
            .map(|number| {
                (
                    join(a, number, JoinState::SendOnlyFull),
                    join(b, number, JoinState::Full),
                )
            })
            .collect();
        let mut qps = [0, 1].map(|id| listener(b, id));
        let mut attached: BTreeMap<(u64, u64), Attachment> = BTreeMap::new();
        let mut sender = a.ud_qp(QpOptions::default());
        let mut spare = b.pd.buffers(256, 64).unwrap();
        let mut rng = fastrand::Rng::with_seed(hash_mask.into());
        for _ in 0..25 {
            // The second QP is seldom attached, so that groups often empty.
            let (number, id) = (rng.u16(..GROUPS as u16).into(), u64::from(rng.u8(..4) == 0));
            if attached.remove(&(number, id)).is_none() {
                attached.insert((number, id), qps[id as usize].attach(mgid(number)).unwrap());
            }
            for (number, ((group, _), _)) in (0..).zip(&groups) {
                send(a, &mut sender, group);
                let expected = attached
                    .keys()
                    .filter(|key| key.0 == number)
                    .map(|key| key.1);
                let ids = received_ids(b);
                assert_eq!(ids, expected.collect::<Vec<_>>(), "group {number}");
                for id in ids {
                    qps[id as usize]
                        .post_receive(spare.pop().unwrap(), id)
                        .unwrap();
                }
            }
        }
    }
}

#[test]
fn a_qp_that_is_attached_twice_gets_one_copy_until_both_are_dropped() {
    for card in cards() {
        let Subnet { a, b, .. } = &mut subnet(card, 0, 1);
        let ((group, _sender), _receiver) =
            (join(a, 1, JoinState::Full), join(b, 1, JoinState::Full));
        let qp = listener(b, 1);
        let mut attachments = vec![qp.attach(mgid(1)).unwrap(), qp.attach(mgid(1)).unwrap()];
        for expected in [&[1][..], &[1], &[]] {
            multicast(a, &group);
            assert_eq!(received_ids(b), expected);
            attachments.pop();
        }
    }
}

#[test]
fn a_full_table_is_named_and_a_detach_makes_room() {
    for card in cards() {
        let subnet = subnet(card, 0, 8);
        let b = &subnet.b;
        b.device.wait_until_active(b.port, MAX_WAIT).unwrap();
        let new_qp = || b.ud_qp(QpOptions::default().send_depth(1).receive_depth(1));
        let (qp, limits) = (new_qp(), b.device.info().limits);
        let mut held: Vec<Attachment> = (0..8)
            .map(|number| qp.attach(mgid(number)).unwrap())
            .collect();
        let error = qp.attach(mgid(8)).unwrap_err();
        assert!(matches!(error, Error::TableFull { .. }));
        let phrases = ["multicast groups is full, at 8", "Options::groups"];
        assert_says(&error, &phrases);

        // The SA had let it in, and is told otherwise.
        let membership = qp.join(&JoinOptions::of(mgid(8))).unwrap();
        assert_says(&membership.wait().unwrap_err(), &phrases);
        let methods = subnet.requests().into_iter().map(|request| request.0);
        assert_eq!(Vec::from_iter(methods), [0x02, 0x15]);
        drop(held.remove(0));
        qp.join(&JoinOptions::of(mgid(8))).unwrap().wait().unwrap();

        // As in Linux's tables.
        let most = if card.starts_with("connectx") {
            248
        } else {
            56
        };
        assert_eq!((limits.groups, limits.group_qps), (8, most));
        held.extend((1..most).map(|_| new_qp().attach(mgid(1)).unwrap()));
        assert_says(
            &new_qp().attach(mgid(1)).unwrap_err(),
            &["QPs in one multicast group is full"],
        );
    }
}

#[test]
fn a_write_to_the_table_that_fails_stops_the_card() {
    for card in cards() {
        let Subnet { b, .. } = &subnet(card, 0, 8);
        let (qp, status) = (listener(b, 1), CommandStatus::INTERNAL_ERROR);
        b.slot.inject(Fault::CommandFails { after: 0, status });
        assert_says(&qp.attach(mgid(1)).unwrap_err(), &["MGID_HASH"]);
        let _first = qp.attach(mgid(1)).unwrap();
        // The hash, the new entry, and then the link to it.
        b.slot.inject(Fault::CommandFails { after: 2, status });
        assert_says(&qp.attach(mgid(2)).unwrap_err(), &["WRITE_MGM"]);
        assert_says(&b.device.port(1).unwrap_err(), &["stopped", "WRITE_MGM"]);
    }
}
