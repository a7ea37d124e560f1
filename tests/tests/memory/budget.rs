//! What a host that fills its queues can make the model allocate.

use std::ops::Range;

use uhca::model::{self, CardSpec, Fabric};
use uhca::{
    Access, CommandStatus, Cq, Device, Error, Gid, Inline, Options, Pd, Qp, QpOptions, Request, Ud,
};
use uhca_tests::heap::bytes_kept_in;
use uhca_tests::{FAMILIES, Pair, contents, post};

const DEPTH: u32 = 16_000;
/// A card reads at most 32 MiB ahead. A stepped one does so on the caller's thread, which the
/// lower bound confirms.
const SPENT_BYTES: Range<isize> = 1 << 20..33 << 20;

#[test]
fn full_send_queues_cost_little_and_lose_nothing() {
    const BYTES: usize = 400;
    for card in FAMILIES {
        let mut pair = Pair::stepped(card);
        let options = QpOptions::default().inline_bytes(BYTES as u32);
        let mut ends: Vec<_> = (0..10)
            .map(|_| {
                let mut qp: Qp = pair.a.qp(options.send_depth(DEPTH));
                // Until it is connected too, the peer acknowledges nothing.
                let peer: Qp = pair.b.qp(options);
                qp.connect(&peer.endpoint().unwrap()).unwrap();
                (qp, peer, pair.b.region_of(&[0; DEPTH as usize + BYTES]))
            })
            .collect();
        let spent = bytes_kept_in(|| {
            for (qp, _, target) in &mut ends {
                for id in 0..u64::from(DEPTH) {
                    let request = Request::new(id).signalled(id + 1 == u64::from(DEPTH));
                    let place = target.remote().offset(id);
                    post!(qp.write(Inline(&[id as u8; BYTES]), place, request));
                }
            }
        });
        assert!(SPENT_BYTES.contains(&spent), "{spent} bytes on {card}");

        for (qp, peer, _) in &mut ends {
            peer.connect(&qp.endpoint().unwrap()).unwrap();
        }
        for _ in &ends {
            pair.a.succeed(u64::from(DEPTH) - 1);
        }
        for (.., target) in &ends {
            let expected = (0..DEPTH).map(|id| id as u8);
            assert!(expected.zip(contents(target)).all(|(a, b)| a == b));
        }
    }
}

#[test]
fn full_receive_queues_cost_a_seeded_card_little() {
    for card in FAMILIES {
        let fabric = Fabric::stepped().with_seed(1);
        let pair = Pair::new(fabric, [card; 2]);
        let options = (QpOptions::default().receive_depth(DEPTH)).max_recv_sge(24);
        let mut qps: Vec<Qp> = (0..10).map(|_| pair.a.qp(options)).collect();
        let room = pair.a.region_of(&[0; 8]);
        let spent = bytes_kept_in(|| {
            for qp in &mut qps {
                let mut batch = qp.receive_batch();
                (0..DEPTH).for_each(|_| batch.receive(room.span(..).unwrap(), 0).unwrap());
                batch.submit();
            }
        });
        assert!(SPENT_BYTES.contains(&spent), "{spent} bytes on {card}");
    }
}

/// How many things `make` makes before the card refuses one. They are dropped on return.
fn count_until_refused<T>(mut make: impl FnMut() -> uhca::Result<T>) -> usize {
    let mut made = Vec::new();
    loop {
        match make() {
            Ok(object) => made.push(object),
            Err(Error::CommandFailed { status, .. }) if status == CommandStatus::EXCEEDS_LIMIT => {
                return made.len();
            }
            Err(other) => panic!("{other}"),
        }
    }
}

fn cards_with_a_small_budget() -> impl Iterator<Item = (Device, Pd, Cq)> {
    CardSpec::all().map(|mut spec| {
        spec.memory_budget = 240 << 10;
        let slot = Fabric::stepped().add_card(spec);
        let device = model::open(&slot, &Options::default()).unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(1).unwrap());
        (device, pd, cq)
    })
}

#[test]
fn a_card_refuses_objects_past_its_budget_and_gets_back_what_is_dropped() {
    for (device, pd, cq) in cards_with_a_small_budget() {
        let options = QpOptions::default();
        let counts = || {
            [
                count_until_refused(|| pd.region(1, Access::empty())),
                count_until_refused(|| device.create_cq(1)),
                count_until_refused(|| pd.create_srq(1, 1)),
                count_until_refused(|| pd.create_qp::<uhca::Rc>(&cq, &cq, &options)),
            ]
        };
        // mlx4 remembers where regions have been, which the first round adds to.
        counts();
        let first = counts();
        assert!(
            first.iter().all(|count| (8..320).contains(count)),
            "{first:?}"
        );
        assert_eq!(counts(), first);
    }
}

#[test]
fn a_card_refuses_a_group_member_past_its_budget() {
    for (_device, pd, cq) in cards_with_a_small_budget() {
        let qp: Qp<Ud> = pd.create_qp(&cq, &cq, &QpOptions::default()).unwrap();
        let group = Gid([0xff; 16]);
        let regions = Vec::from_iter(std::iter::from_fn(|| pd.region(1, Access::empty()).ok()));
        let Err(Error::CommandFailed { status, .. }) = qp.attach(group) else {
            panic!("the card took it");
        };
        assert_eq!(status, CommandStatus::EXCEEDS_LIMIT);
        drop(regions);
        assert!(qp.attach(group).is_ok());
    }
}
