//! A link with a rate or a delay holds its senders back, and loses nothing.

use std::time::Duration;

use uhca::model::{Manager, Topology};
use uhca::{Attributes, Connected, Mr, Mtu, Qp, QpOptions, Rc, Uc};
use uhca_tests::{MAX_WAIT, Pair, contents, pattern, post};

use crate::pair_on;

const MIB: usize = 1 << 20;

fn pair_with(faults: &str) -> Pair {
    let pair = pair_on(&Topology::default(), Manager::BuiltIn);
    pair.fabric.inject(&format!("link:{faults}"));
    pair
}

/// A mebibyte on each node, with different contents.
fn regions(pair: &Pair) -> (Mr, Mr) {
    (pair.a.region_of(&[1; MIB]), pair.b.region_of(&[2; MIB]))
}

fn connections<T: Connected>(pair: &Pair, count: usize, mtu: Mtu) -> Vec<(Qp<T>, Qp<T>)> {
    let connect = |_| pair.connect_with(QpOptions::default(), Attributes::default().mtu(mtu));
    (0..count).map(connect).collect()
}

#[track_caller]
fn assert_nothing_was_lost(pair: &Pair) {
    for node in [&pair.a, &pair.b] {
        assert_eq!(node.slot.port_counters(1).unwrap().send_discards, 0);
        assert_eq!(node.slot.counters().retransmissions, 0);
    }
}

/// Checks that `bytes` took as long as they need at `rate`, with under 3% for headers.
#[track_caller]
fn assert_took(time: Duration, bytes: usize, rate: f64) {
    let ratio = time.as_secs_f64() / (8.0 * bytes as f64 / rate);
    assert!((1.0..1.03).contains(&ratio), "{time:?} is {ratio} times");
}

#[test]
fn many_qps_share_the_rate_and_none_times_out() {
    // Together they take seven times as long as a QP waits for an acknowledgement.
    const QPS: usize = 60;
    for reads in [false, true] {
        let mut pair = pair_with("rate=1Gb/s");
        let mut qps = connections::<Rc>(&pair, QPS, Mtu::B2048);
        let (near, far) = regions(&pair);
        let start = pair.fabric.now();
        for (qp, _) in &mut qps {
            match reads {
                true => post!(qp.read(near.span(..).unwrap(), far.remote(), 1)),
                false => post!(qp.write(near.span(..).unwrap(), far.remote(), 1)),
            }
        }
        (0..QPS).for_each(|_| _ = pair.a.succeed(1));
        assert_took(pair.fabric.now() - start, QPS * MIB, 1e9);
        assert!(contents(&near) == contents(&far));
        assert_nothing_was_lost(&pair);
    }
}

#[test]
fn long_messages_both_ways_leave_room_for_acknowledgements() {
    let mut pair = pair_with("rate=10Mb/s");
    let (mut a, mut b) = pair.rc();
    let (near, far) = regions(&pair);
    post!(a.write(near.span(..).unwrap(), far.remote(), 1));
    post!(b.write(far.span(..).unwrap(), near.remote(), 2));
    pair.a.succeed(1);
    pair.b.succeed(2);
    assert_nothing_was_lost(&pair);
}

#[test]
fn a_long_read_response_lets_the_responders_own_requests_by() {
    let mut pair = pair_with("rate=1Gb/s");
    let (mut a, mut b) = pair.rc();
    let (near, far) = regions(&pair);
    post!(a.read(near.span(..).unwrap(), far.remote(), 1));
    pair.b.slot.sleep(Duration::from_millis(1));
    post!(b.write(far.span(..8).unwrap(), near.remote(), 2));
    pair.b.succeed(2);
    assert!(pair.a.cq.poll().unwrap().is_none());
    pair.a.succeed(1);
}

#[test]
fn an_unreliable_write_completes_once_it_has_left() {
    let mut pair = pair_with("rate=1Gb/s");
    let (mut a, _b) = pair.connect::<Uc>(QpOptions::default());
    let (near, far) = regions(&pair);
    let start = pair.fabric.now();
    post!(a.write(near.span(..).unwrap(), far.remote(), 1));
    pair.a.succeed(1);
    assert_took(pair.fabric.now() - start, MIB, 1e9);
}

#[test]
fn more_packets_than_a_long_link_holds_all_arrive() {
    const BYTES: usize = 20_000 * 256;
    let mut pair = pair_with("delay=10ms");
    let (mut a, _b) = connections::<Uc>(&pair, 1, Mtu::B256).remove(0);
    let data = pattern(1, BYTES);
    let (near, far) = (pair.a.region_of(&data), pair.b.region_of(&vec![0; BYTES]));
    post!(a.write(near.span(..).unwrap(), far.remote(), 1));
    pair.a.succeed(1);
    pair.b.slot.sleep(Duration::from_millis(20));
    assert!(contents(&far) == data);
    assert_nothing_was_lost(&pair);
}

#[test]
fn senders_that_wait_go_on_when_the_link_is_mended() {
    let mut pair = pair_with("rate=1Mb/s");
    let (mut a, _b) = pair.rc();
    let (near, far) = regions(&pair);
    let start = pair.fabric.now();
    post!(a.write(near.span(..).unwrap(), far.remote(), 1));
    pair.fabric.set_link_faults(Default::default());
    pair.a.cq.wait(MAX_WAIT).unwrap().ok().unwrap();
    assert!(pair.fabric.now() - start < Duration::from_millis(20));
    assert_nothing_was_lost(&pair);
}
