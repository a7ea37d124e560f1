//! What failed QPs cost a card, which must go on looking for receives to flush.

use std::time::Duration;

use uhca::{Qp, QpOptions, QpState, Status};
use uhca_tests::{FAMILIES, MAX_WAIT, Node, Pair, SECOND, move_to, on_every_pair, post};

fn failed_qp(node: &Node) -> Qp {
    let mut qp: Qp = node.qp(QpOptions::default().send_depth(1).receive_depth(2));
    move_to(&mut qp, QpState::Error);
    qp
}

fn on_each_family(test: impl Fn(&mut Pair)) {
    for card in FAMILIES {
        test(&mut Pair::stepped(card));
    }
}

/// How often the first card polls a failed QP for receives during `work`.
fn flush_polls(pair: &mut Pair, work: impl FnOnce(&mut Pair)) -> u64 {
    let before = pair.a.slot.counters().flush_polls;
    work(pair);
    pair.a.slot.counters().flush_polls - before
}

/// Lets time pass in steps, as a stepped fabric skips a long wait in which nothing can happen.
fn idle(pair: &mut Pair, seconds: u32) {
    (0..4 * seconds).for_each(|_| pair.fabric.run_for(SECOND / 4));
}

#[test]
fn more_idle_failed_qps_take_no_more_work() {
    on_each_family(|pair| {
        let mut qps = Vec::new();
        for count in [300, 600] {
            qps.resize_with(count, || failed_qp(&pair.a));
            idle(pair, 1);
            let each_second = flush_polls(pair, |pair| idle(pair, 4)) / 4;
            assert!(each_second < 8500, "{count} QPs: {each_second} polls");
        }
        drop(qps);
        idle(pair, 1);
        assert_eq!(flush_polls(pair, |pair| idle(pair, 4)), 0);
    });
}

/// Each QP is failed and drained as Linux's `ib_drain_qp` does, and none is destroyed.
#[test]
fn disconnecting_takes_work_and_time_in_proportion() {
    const QPS: u32 = 500;
    on_each_family(|pair| {
        let (start, mut qps) = (pair.fabric.now(), Vec::new());
        let flush_polls = flush_polls(pair, |pair| {
            for _ in 0..QPS {
                let qp = qps.push_mut(failed_qp(&pair.a));
                qp.post_receive((), 1).unwrap();
                pair.a.expect(1, Status::Flushed);
            }
        });
        assert!(flush_polls < 20 * u64::from(QPS), "{flush_polls} polls");
        assert!(pair.fabric.now() - start < Duration::from_millis(2) * QPS);
    });
}

#[test]
fn a_request_is_flushed_however_long_after_the_failure() {
    on_every_pair(|pair| {
        let mut qp = failed_qp(&pair.a);
        for millis in [0, 1, 5, 40, 70, 1000, 10_000] {
            pair.fabric.run_for(Duration::from_millis(millis));
            let start = pair.fabric.now();
            qp.post_receive((), 1).unwrap();
            pair.a.expect(1, Status::Flushed);
            assert!(pair.fabric.now() - start < SECOND / 25, "after {millis} ms");

            pair.fabric.run_for(Duration::from_millis(millis));
            let start = pair.fabric.now();
            post!(qp.send((), 2));
            pair.a.expect(2, Status::Flushed);
            assert!(pair.fabric.now() - start < SECOND / 1000);
        }
    });
}

#[test]
fn draining_long_failed_qps_in_order_takes_work_and_time_in_proportion() {
    const QPS: u32 = 4000;
    for (card, backwards) in [("sinai", false), ("connectx3", true)] {
        let pair = &mut Pair::stepped(card);
        let mut qps = Vec::from_iter((0..QPS).map(|_| failed_qp(&pair.a)));
        if backwards {
            qps.reverse();
        }
        let mut farthest = qps.pop().unwrap();
        idle(pair, 2);
        let (start, mut flushed_after) = (pair.fabric.now(), None);
        let flush_polls = flush_polls(pair, |pair| {
            for (count, qp) in (0..).zip(&mut qps) {
                qp.post_receive((), 1).unwrap();
                while pair.a.cq.wait(MAX_WAIT).unwrap().id != 1 {
                    flushed_after = Some(count);
                }
                if count == 0 {
                    farthest.post_receive((), 2).unwrap();
                }
            }
        });
        assert!(flush_polls < 300 * u64::from(QPS), "{flush_polls} polls");
        assert!(pair.fabric.now() - start < Duration::from_micros(500) * QPS);
        // It must not wait for the others to be done.
        assert!(flushed_after.is_some_and(|count| count < QPS * 3 / 4));
    }
}

#[test]
fn a_qp_that_is_used_again_keeps_its_receives() {
    on_every_pair(|pair| {
        let mut qp = failed_qp(&pair.a);
        pair.fabric.run_for(SECOND);
        move_to(&mut qp, QpState::Reset);
        qp.connect(&qp.endpoint().unwrap()).unwrap();
        qp.post_receive((), 1).unwrap();
        pair.a.expect_silence();
    });
}
