//! Seeded loss, lies and rubbish. The fabric's `run` fails if the manager never rests.

use fastrand::Rng;
use uhca_ib_wire::mad::*;
use uhca_ib_wire::{Lid, MadAddress, Qpn};
use uhca_subnet::SmOptions;
use zerocopy::{FromZeros, IntoBytes};

use crate::fabric::{Fabric, MS, SECOND, sweeping};
use crate::node::Node;

fn tree(manager: usize, options: SmOptions) -> Fabric {
    let mut fabric = Fabric::default();
    (0..3).for_each(|_| _ = fabric.switch(6));
    for switch in 0..3 {
        fabric.plug((switch, 1), ((switch + 1) % 3, 2));
        fabric.card_on((switch, 3));
        fabric.card_on((switch, 4));
    }
    fabric.start_with(manager, options);
    fabric
}

#[test]
fn the_subnet_comes_up_though_answers_are_lost_and_cables_pulled() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let mut fabric = tree(random.usize(..9), sweeping());
        for node in &mut fabric.nodes {
            let mut random = random.fork();
            node.delay = random.u32(..3) * MS;
            node.tamper = Box::new(move |_, answer| (random.u8(..5) > 0).then_some(answer));
        }
        for _ in 0..10 {
            let end = (random.usize(..3), random.u8(1..=4));
            let peer = fabric.nodes[end.0].ports[usize::from(end.1)].peer.unwrap();
            fabric.unplug(end);
            fabric.run(random.u32(..2) * random.u32(..500) * MS);
            fabric.plug(end, peer);
            fabric.run(random.u32(..2000) * MS);
        }
        fabric.nodes.iter_mut().for_each(Node::recover);
        fabric.run(25 * SECOND);
        println!("seed {seed}");
        fabric.assert_up();
    }
}

#[test]
fn it_needs_no_sweep_to_come_up_after_most_answers_were_lost() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let mut fabric = tree(random.usize(..9), SmOptions::default());
        for node in &mut fabric.nodes {
            let mut random = random.fork();
            node.tamper = Box::new(move |_, answer| (random.u8(..4) == 0).then_some(answer));
        }
        fabric.run(60 * SECOND);
        fabric.nodes.iter_mut().for_each(Node::recover);
        fabric.run(25 * SECOND);
        println!("seed {seed}");
        fabric.assert_up();
        for node in &fabric.nodes {
            assert_eq!(
                node.ports[usize::from(node.addressed(1))].pkeys.pkeys[0],
                0xffff
            );
        }
    }
}

#[test]
fn lies_do_no_harm_that_a_new_start_does_not_mend() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let manager = random.usize(..9);
        let mut fabric = tree(manager, sweeping());
        let one_in = random.u32(1..40);
        for node in &mut fabric.nodes {
            let mut random = random.fork();
            node.tamper = Box::new(move |_, mut answer| {
                if random.u32(..one_in) == 0 {
                    let small = random.u8(..8);
                    answer.data_mut()[random.usize(..42)] =
                        if random.bool() { small } else { random.u8(..) };
                }
                Some(answer)
            });
        }
        fabric.run(25 * SECOND);
        fabric.nodes.iter_mut().for_each(Node::recover);
        fabric.start(manager);
        fabric.run(SECOND);
        println!("seed {seed}");
        fabric.assert_up();
    }
}

#[test]
fn rubbish_gets_at_most_one_answer_and_breaks_nothing() {
    let mut random = Rng::with_seed(1);
    let mut fabric = tree(0, sweeping());
    fabric.run(SECOND);
    let ports = fabric.card_ports();
    let mut accepted = 0;
    for _ in 0..5_000 {
        let mut mad = Mad::new_zeroed();
        random.fill(mad.as_mut_bytes());
        let from = ports[random.usize(..ports.len())];
        if random.u8(..8) > 0 {
            mad.class = random.choice([1, 3, 3, 3]).unwrap();
            (mad.base_version, mad.class_version) = (1, class::version(mad.class));
            mad.method = random
                .choice([0x01, 0x02, 0x02, 0x05, 0x12, 0x15, 0x81])
                .unwrap();
            mad.attribute.set(
                random
                    .choice([1, 2, 0x11, 0x12, 0x18, 0x20, 0x35, 0x38, 0x38])
                    .unwrap(),
            );
            mad.sa_mut().rmpp.set_active(random.u8(..8) == 0);
            let sparse = random.u64(..) & random.u64(..) & random.u64(..1 << 22);
            mad.sa_mut()
                .mask
                .set(sparse | random.choice([0, McMemberRecord::TO_CREATE]).unwrap());
            let mut member: McMemberRecord = mad.value();
            (member.mgid, member.port_gid) = ([0; 16], fabric.gid(from).0);
            (member.mgid[0], member.mgid[15]) = (0xff, random.u8(..100));
            member.pkey.set(0xffff);
            mad = mad.carrying(&member);
        }
        let (now, peer) = (fabric.now, MadAddress::to(fabric.lid(from)));
        fabric.manager(0).receive(now, &mad, peer);
        fabric.run(random.u32(..10) * MS);
        let answers = fabric
            .sent
            .drain(..)
            .filter(|(sent, _)| sent.transaction == mad.transaction);
        let answers: Vec<_> = answers.collect();
        assert!(answers.len() <= usize::from(!mad.is_response()));
        accepted += answers
            .iter()
            .filter(|(sent, _)| sent.outcome() == 0)
            .count();
    }
    assert!(accepted > 200, "{accepted}");
    fabric.assert_up();
}

#[test]
fn a_flood_that_nobody_drains_is_not_kept() {
    let mut fabric = Fabric::star(1);
    for request in [Mad::get::<SmInfo>(0), Mad::get::<ClassPortInfo>(0)] {
        for _ in 0..10_000 {
            fabric
                .manager(0)
                .receive(MS, &request, MadAddress::to(Lid(2)));
        }
        assert_eq!(
            std::iter::from_fn(|| fabric.manager(0).poll(MS)).count(),
            4096
        );
    }
}

#[test]
fn a_flood_of_traps_leaves_no_backlog_of_smps() {
    let mut fabric = tree(0, sweeping());
    fabric.run(SECOND);
    let stranger = Lid(999);
    for from in [fabric.lid((1, 0)), stranger] {
        let (now, before) = (fabric.now, fabric.smps);
        let (trap, peer) = (
            Notice::link_changed(from).trap(),
            MadAddress::to(from).qpn(Qpn::QP0),
        );
        for _ in 0..10_000 {
            fabric.manager(0).receive(now, &trap, peer);
            while fabric.manager(0).poll(now).is_some() {}
        }
        fabric.run(SECOND);
        assert!(fabric.smps - before < 200, "{}", fabric.smps - before);
        fabric.assert_up();
    }
}
