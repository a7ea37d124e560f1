//! The default limits are Linux's, can be reached, and cost little until they are.

use std::collections::HashSet;
use std::ptr::NonNull;
use uhca::model::Fabric;

use memmap2::MmapOptions;
use uhca::{Access, Attributes, Cq, Gid, Inline, Options, Qp, QpOptions, QpState, Rc, Request};
use uhca::{Status, Trigger, Ud};
use uhca_fw_cmds::Family;
use uhca_tests::{FAMILIES, MAX_WAIT, Pair, card_spec, contents, move_to, post};

use crate::card::{Card, cards, move_data};

fn small() -> QpOptions {
    QpOptions::default().send_depth(1).receive_depth(1)
}

fn pairs() -> impl Iterator<Item = Pair> {
    FAMILIES.into_iter().map(Pair::stepped)
}

#[test]
fn tables_are_as_large_as_under_linux() {
    for spec in cards() {
        let limits = Card::new(&spec).open().unwrap().info().limits;
        let counts = [
            limits.qps,
            limits.cqs,
            limits.srqs,
            limits.registrations,
            limits.groups,
        ];
        // The firmware and the driver keep a few of each.
        let logs = counts.map(|count| count.next_power_of_two().ilog2());
        assert!(
            counts
                .iter()
                .zip(logs)
                .all(|(count, log)| count * 16 >= 15 << log)
        );
        match spec.family {
            Family::Mthca => assert_eq!(logs, [16, 16, 10, 17, 13]),
            Family::Mlx4 => assert_eq!(logs, [18, 16, 16, 19, 13]),
        }
    }
}

#[test]
fn an_open_card_locks_little_more_than_with_tiny_tables() {
    let tiny = Options::default().qps(1).cqs(1).srqs(1).regions(1);
    for spec in cards() {
        let [usual, tiny] = [Options::default(), tiny.groups(1).translations(256)].map(|options| {
            let card = Card::new(&spec);
            let _device = card.open_with(options).unwrap();
            card.slot.mapped_bytes() >> 10
        });
        println!("{usual} KiB, against {tiny}");
        assert!(usual <= tiny + 1536 && usual <= 18 << 10);
    }
}

/// More than the first EQ serves, and on InfiniHost than one UAR has records for.
#[test]
fn thousands_of_cqs_can_notify_at_once_and_the_last_queues_work() {
    for spec in FAMILIES.map(card_spec) {
        let card = Card::new(&spec);
        let device = card.open().unwrap();
        let pd = device.create_pd().unwrap();
        let channel = device.create_channel().unwrap();
        let make = |_| {
            let mut cq = channel.create_cq(1).unwrap();
            let qp: Qp = pd.create_qp(&cq, &cq, &small()).unwrap();
            cq.arm(Trigger::Any);
            (qp, cq)
        };
        let mut queues: Vec<(Qp, Cq)> = (0..9000).map(make).collect();
        for (qp, _) in &mut queues {
            qp.post_receive((), 0).unwrap();
            move_to(qp, QpState::Error);
        }
        let heard: HashSet<_> = (queues.iter().map(|_| channel.wait(MAX_WAIT).unwrap())).collect();
        assert!(queues.iter().all(|(_, cq)| heard.contains(&cq.id())));
        move_data(&device, 1);

        // An SRQ and a QP of the last, with a CQ of the first.
        let (first, mut srq) = (&mut queues[0].1, pd.create_srq(1, 1).unwrap());
        first.resize(3).unwrap();
        assert_eq!(first.wait(MAX_WAIT).unwrap().status, Status::Flushed);
        let mut qp: Qp = pd.create_qp_with_srq(first, first, &srq, &small()).unwrap();
        qp.connect(&qp.endpoint().unwrap()).unwrap();
        srq.post((), 7).unwrap();
        post!(qp.send((), Request::new(8).signalled(false)));
        assert_eq!(first.wait(MAX_WAIT).unwrap().ok().unwrap().id, 7);
        drop((qp, srq, queues, channel, pd));
        card.close(device);
    }
}

#[test]
fn a_card_with_no_eq_to_spare_has_as_many_cqs() {
    let mut spec = card_spec("connectx3");
    spec.limits.reserved_eqs = 30;
    let card = Card::new(&spec);
    let device = card.open().unwrap();
    let cqs = Vec::from_iter((0..5000).map(|_| device.create_cq(1).unwrap()));
    move_data(&device, 1);
    drop(cqs);
    card.close(device);
}

#[test]
fn every_group_fits_though_all_collide() {
    for mut spec in FAMILIES.map(card_spec) {
        spec.multicast_hash_mask = 0;
        let card = Card::new(&spec);
        let device = card.open().unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(1).unwrap());
        let qp: Qp<Ud> = pd.create_qp(&cq, &cq, &small()).unwrap();
        let attach = |group: u128| qp.attach(Gid((0xff12 << 112 | group).to_be_bytes())).ok();
        let attached = Vec::from_iter((0..).map_while(attach));
        assert_eq!(attached.len(), device.info().limits.groups as usize);
        drop((attached, qp, cq, pd));
        card.close(device);
    }
}

#[test]
fn the_deepest_queues_fill() {
    for mut pair in pairs() {
        let limits = pair.a.device.info().limits;
        let (depth, shared) = (limits.send_depth, limits.srq_depth);
        pair.a.cq.resize(limits.cq_depth).unwrap();
        pair.b.cq.resize(depth).unwrap();
        let options = (small().send_depth(depth)).receive_depth(limits.receive_depth);
        let (mut a, mut b) = pair.connect::<Rc>(options);
        let mut srq = pair.b.pd.create_srq(shared, limits.max_srq_sge).unwrap();
        (0..shared).for_each(|_| srq.post((), 0).unwrap());
        (0..limits.receive_depth).for_each(|id| b.post_receive((), id.into()).unwrap());
        post!(a, send((), u64::from(id)) for id in 0..depth);
        for id in 0..depth.into() {
            pair.a.succeed(id);
            pair.b.succeed(id);
        }
    }
}

#[test]
#[ignore = "takes a while; run it in release mode"]
fn the_deepest_cq_fills() {
    for mut pair in pairs() {
        let (depth, node) = (pair.a.device.info().limits.cq_depth, &mut pair.a);
        node.cq.resize(depth).unwrap();
        let flush = |first: u32| {
            let mut qp: Qp = node.qp(small().receive_depth(1 << 14).max_recv_sge(1));
            for id in (first..depth).take(1 << 14) {
                qp.post_receive((), id.into()).unwrap();
            }
            move_to(&mut qp, QpState::Error);
            qp
        };
        let _qps = Vec::from_iter((0..depth).step_by(1 << 14).map(flush));
        while node.cq.written() < depth {
            pair.fabric.run_for(std::time::Duration::from_millis(1));
        }
        assert_eq!(node.cq.poll_each(usize::MAX, drop).unwrap(), depth as usize);
    }
}

#[test]
fn a_read_can_have_the_sges_that_are_shown_and_no_more() {
    for mut pair in pairs() {
        let limits = pair.a.device.info().limits;
        let (mut a, _b) = pair.connect::<Rc>(small().max_send_sge(limits.max_send_sge));
        let pattern = Vec::from_iter(1..=64);
        let (source, sink) = (pair.b.region_of(&pattern), pair.a.region_of(&[0; 64]));
        let spans = Vec::from_iter((0..64).map(|at| sink.span(at..=at).unwrap()));
        let most = limits.max_sge_rd as usize;
        post!(a.read(&spans[..most], source.remote(), 1));
        pair.a.succeed(1);
        assert_eq!(contents(&sink)[..most], pattern[..most]);
        if limits.max_sge_rd < limits.max_send_sge {
            post!(a.read(&spans[..=most], source.remote(), 2));
            pair.a.expect(2, Status::LocalLength);
        }
    }
}

#[test]
fn a_qp_can_have_as_many_reads_under_way_as_are_shown() {
    for mut pair in pairs() {
        let limits = pair.a.device.info().limits;
        let options = small().send_depth(limits.max_dest_rd_atomic);
        let depths = (Attributes::default().max_rd_atomic(limits.max_rd_atomic))
            .max_dest_rd_atomic(limits.max_dest_rd_atomic);
        let (mut a, _b) = pair.connect_with::<Rc>(options, depths);
        let (source, sink) = (pair.b.region_of(&[7]), pair.a.region_of(&[0]));
        let reads = 0..u64::from(limits.max_dest_rd_atomic);
        post!(a, read(sink.span(..).unwrap(), source.remote(), id) for id in reads.clone());
        reads.for_each(|id| _ = pair.a.succeed(id));
        assert_eq!(contents(&sink), [7]);
    }
}

#[test]
#[allow(unsafe_code)]
fn a_region_of_any_size_and_address_takes_few_mtt_entries() {
    const MOST: usize = 1 << 40;
    let mut pages = (MmapOptions::new().len(MOST).no_reserve_swap().map_anon()).unwrap();
    for card in FAMILIES {
        let options = Options::default().translations(1300);
        let mut pair = Pair::with(Fabric::stepped(), [card; 2], &options);
        let (mut a, _b) = pair.connect::<Rc>(small());
        let mut random = fastrand::Rng::with_seed(1);
        for log_bytes in 0..=MOST.ilog2() {
            let bytes = random.usize(1 << log_bytes..2 << log_bytes).min(MOST);
            let first = random.usize(..=MOST - bytes);
            let address = random.u64(..1 << 50) << 12 | first as u64 & 0xfff;
            let memory = NonNull::from(&mut pages[first..][..bytes]);
            // SAFETY: the pages outlive the region, and are not looked at while it lasts.
            let region = unsafe { pair.b.pd.register_at(memory, address, Access::all(), true) };
            let (region, mark) = (region.unwrap(), random.u8(1..));
            let places = [0, random.usize(..bytes), bytes - 1];
            for place in places {
                post!(a.write(Inline(&[mark]), region.remote().offset(place as u64), 1));
                pair.a.succeed(1);
            }
            drop(region);
            assert_eq!(places.map(|place| pages[first + place]), [mark; 3]);
        }
    }
}

#[test]
fn a_qpn_comes_back_only_after_512_others() {
    for pair in pairs() {
        let qpns = (0..512).map(|_| pair.a.qp::<Rc>(small()).qpn());
        assert_eq!(qpns.collect::<HashSet<_>>().len(), 512);
    }
}
