//! Many laps, many threads, many objects.

use std::sync::atomic::{AtomicBool, Ordering};

use uhca::model::Fabric;
use uhca::{Access, Attributes, Inline, Qp, QpOptions, QpState, Rc, Request, Status};
use uhca_tests::{CheckedFabric, MAX_WAIT, Node, Pair, cards, connect, contents, move_to, post};

/// Sends `messages` numbered messages in batches of `batch`, through queues and CQs of `depth`.
fn stream(card: &str, depth: u32, batch: u64, messages: u64) {
    let mut pair = Pair::stepped(card);
    pair.a.cq.resize(depth).unwrap();
    pair.b.cq.resize(depth).unwrap();
    let options = QpOptions::default()
        .send_depth(depth)
        .receive_depth(depth)
        .max_recv_sge(1);
    let (mut a, mut b) = pair.connect::<Rc>(options);
    for first in (0..messages).step_by(batch as usize) {
        let (mut receives, mut sends) = (b.receive_batch(), a.batch());
        for id in first..first + batch {
            receives.receive((), id).unwrap();
            sends
                .send((), Request::new(id).immediate(id as u32))
                .unwrap();
        }
        receives.submit();
        sends.submit();
        for id in first..first + batch {
            assert_eq!(pair.b.succeed(id).immediate, Some(id as u32));
            pair.a.succeed(id);
        }
    }
}

/// How many times `rings_wrap` takes each ring round. The ignored test does all 100,000.
fn wrap(laps_of_large_rings: u64) {
    for card in cards() {
        let is_mlx4 = card.starts_with("connectx");
        // With its headroom, mlx4's smallest send ring has 64 entries.
        let messages = if is_mlx4 { 64 * laps_of_large_rings } else { 0 };
        stream(card, 1, 1, messages.max(100_000));
        // A depth of 479 fills mlx4's ring of 512, and 512 fills mthca's.
        let depth = if is_mlx4 { 479 } else { 512 };
        for batch in [255, 256, depth] {
            stream(card, depth as u32, batch, 512 * laps_of_large_rings);
        }
    }
}

#[test]
fn rings_wrap_past_their_16_bit_counts_in_batches_of_any_size() {
    wrap(260);
}

#[test]
#[ignore = "takes minutes; run it in release mode"]
fn rings_wrap_100_000_times() {
    wrap(100_000);
}

#[test]
fn eight_threads_post_and_poll_while_another_makes_and_drops_objects() {
    for card in cards() {
        let fabric = CheckedFabric(Fabric::live());
        let node = Node::new(&fabric, card);
        let (device, pd, done) = (&node.device, &node.pd, AtomicBool::new(false));
        let connected = |cq: &uhca::Cq| {
            let [mut a, mut b] =
                [(); 2].map(|()| pd.create_qp::<Rc>(cq, cq, &QpOptions::default()).unwrap());
            connect(&mut a, &mut b, Attributes::default());
            (a, b)
        };
        let work = |thread: u64| {
            let mut cq = device.create_cq(64).unwrap();
            let ((mut a, _b), counter) = (connected(&cq), pd.region(8, Access::all()).unwrap());
            let mut buffer = pd.buffer(8).unwrap();
            for round in 0..2000 {
                post!(a.fetch_add(buffer, counter.remote(), thread, round));
                buffer = cq.wait(MAX_WAIT).unwrap().ok().unwrap().buffer.unwrap();
                assert_eq!(*buffer, (round * thread).to_ne_bytes());
            }
        };
        std::thread::scope(|scope| {
            let churn = scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    let cq = device.create_cq(8).unwrap();
                    let ((mut a, _b), region) =
                        (connected(&cq), pd.region(5000, Access::all()).unwrap());
                    post!(a.write(Inline(&[1]), region.remote(), 0));
                    assert_eq!(contents(&region)[0], 1);
                    drop(pd.create_srq(4, 1).unwrap());
                }
            });
            let workers: Vec<_> = (1..=8)
                .map(|thread| scope.spawn(move || work(thread)))
                .collect();
            let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
            done.store(true, Ordering::Relaxed);
            assert!(outcomes.iter().all(Result::is_ok) && churn.join().is_ok());
        });
    }
}

#[test]
fn qps_come_and_go_on_one_thread_while_another_polls_their_cq() {
    const QPS: u64 = 500;
    for card in cards() {
        let mut pair = Pair::new(Fabric::live(), [card; 2]);
        let region = pair.b.region_of(&[0]);
        let links: Vec<_> = (0..QPS)
            .map(|_| pair.connect::<Rc>(QpOptions::default().send_depth(4).receive_depth(4)))
            .collect();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for (id, (mut a, mut b)) in (0..).step_by(4).zip(links) {
                    post!(a.write((), region.remote(), id));
                    a.post_receive((), id + 1).unwrap();
                    move_to(&mut a, QpState::Reset);
                    move_to(&mut b, QpState::Reset);
                    connect(&mut a, &mut b, Attributes::default());
                    post!(a.write((), region.remote(), id + 2));
                    a.post_receive((), id + 3).unwrap();
                }
            });
            for id in (0..4 * QPS).step_by(2) {
                pair.a.succeed(id);
                pair.a.expect(id + 1, Status::Flushed);
            }
        });
    }
}

#[test]
fn the_halves_of_a_qp_work_on_two_threads() {
    for card in cards() {
        let mut pair = Pair::new(Fabric::live(), [card; 2]);
        let mut qp: Qp = pair
            .a
            .qp(QpOptions::default().send_depth(1000).receive_depth(1000));
        qp.connect_with(
            &qp.endpoint().unwrap(),
            &Attributes::default().min_rnr_timer(1),
        )
        .unwrap();
        let (mut send, mut receive) = qp.split();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..1000).for_each(|id| {
                    post!(send.send((), Request::new(id).immediate(id as u32).signalled(false)))
                })
            });
            scope.spawn(|| (0..1000).for_each(|id| receive.post((), id).unwrap()));
            (0..1000).for_each(|id| assert_eq!(pair.a.succeed(id).immediate, Some(id as u32)));
        });
    }
}

#[test]
fn ten_thousand_qps_and_a_hundred_thousand_regions_fit_one_device() {
    for card in cards() {
        let mut pair = Pair::stepped(card);
        let small = QpOptions::default().send_depth(1).receive_depth(1);
        let mut qps: Vec<Qp> = (0..10_000).map(|_| pair.b.qp(small)).collect();
        let regions: Vec<_> = (0..100_000)
            .map(|_| pair.b.pd.region(64, Access::all()).unwrap())
            .collect();
        assert!(pair.b.slot.mappings() < 1000);

        for (qp, region) in [(0, 99_999), (9_999, 0), (5_000, 54_321)] {
            let mut a: Qp = pair.a.qp(small);
            connect(&mut a, &mut qps[qp], Attributes::default());
            post!(a.write(Inline(&[7; 8]), regions[region].remote().offset(56), 1));
            pair.a.succeed(1);
        }
        let written = regions.iter().filter(|region| contents(region) != [0; 64]);
        assert_eq!(written.count(), 3);
    }
}
