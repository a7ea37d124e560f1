//! Long use leaves memory, descriptors and threads flat.
//!
//! `UHCA_SOAK=10m` sets how long the mixed run lasts, and opens each card 1,000 times. This watches
//! the whole process, so it is the only test of its binary.

use std::time::{Duration, Instant};

use uhca::cm::{Event, ServiceId, Terms};
use uhca::model::{Fabric, LinkFaults};
use uhca::{
    Access, Attributes, Device, Group, Inline, JoinOptions, Qp, QpOptions, QpState, Status,
};
use uhca_tests::process::{Handles, status_kib};
use uhca_tests::{
    FAMILIES, MAX_WAIT, Pair, cards, connect, contents, heap, mgid, move_to, pattern, post,
};

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

/// Caches and pools may still grow by this much once they are warm.
const HEAP_SLACK_BYTES: usize = 64 << 10;
const RESIDENT_SLACK_KIB: usize = 4 << 10;

/// Calls `step` until `progress`, given the steps so far, reaches 1, and compares the last third of
/// the run with the second. The least that was held counts, since things in flight only add to it.
fn assert_flat(what: &str, progress: impl Fn(u64) -> f64, mut step: impl FnMut()) {
    let (handles, mut steps) = (Handles::now(), 0);
    let [_warm_up, before, after] = [1.0, 2.0, 3.0].map(|thirds| {
        let mut least = [usize::MAX; 2];
        while least[0] == usize::MAX || progress(steps) < thirds / 3.0 {
            step();
            steps += 1;
            least[0] = least[0].min(heap::bytes_held());
            least[1] = least[1].min(status_kib("VmRSS"));
        }
        handles.assert_unchanged();
        least
    });
    println!(
        "{what}, {steps} times: [heap bytes, resident KiB] {before:?} to {after:?}, {handles:?}"
    );
    assert!(after[0] <= before[0] + HEAP_SLACK_BYTES, "the heap grew");
    assert!(after[1] <= before[1] + RESIDENT_SLACK_KIB, "memory grew");
}

fn open_and_close(card: &str) {
    let device = Device::open(&format!("model:{card}")).unwrap();
    device.wait_until_active(1, MAX_WAIT).unwrap();
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(16).unwrap());
    let qp: Qp = pd.create_qp(&cq, &cq, &QpOptions::default()).unwrap();
    drop((qp, cq, pd));
    device.close().unwrap();
}

/// A write, a read, an atomic and a send, each checked.
fn exchange(pair: &mut Pair, (a, b): &mut (Qp, Qp), round: u64) {
    let data = pattern(round, 8 + round as usize * 997 % 20_000);
    let region = pair.b.region_of(&vec![0; data.len()]);
    let [read, fetched] = [data.len(), 8].map(|bytes| pair.a.buffer(bytes));
    b.post_receive(pair.b.buffer(data.len()), 5).unwrap();
    post!(
        a,
        write(pair.a.buffer_of(&data), region.remote(), 1),
        read(read, region.remote(), 2),
        fetch_add(fetched, region.remote(), 0, 3),
        send(pair.a.buffer_of(&data), 4)
    );
    for (id, expected) in (1..).zip([&data[..], &data, &data[..8], &data]) {
        assert_eq!(*pair.a.succeed(id).buffer.unwrap(), *expected);
    }
    assert_eq!(*pair.b.succeed(5).buffer.unwrap(), data);
    assert_eq!(contents(&region), data);
}

/// A connection through the CM, used and ended.
fn connect_and_disconnect(pair: &mut Pair, round: u64) {
    let (service, terms) = (ServiceId::tcp(round as u16), Terms::default());
    let mut qps = [&pair.a, &pair.b].map(|node| node.qp(QpOptions::default()));
    let listener = pair.b.device.listen(1, service, 1).unwrap();
    let path = pair.a.path_to(&pair.b);
    let outgoing = pair.a.device.connect(&path, service, &qps[0], &[], &terms);
    let request = listener.wait(MAX_WAIT).unwrap();
    let incoming = request.accept(&mut qps[1], &[], &terms).unwrap();
    let outgoing = outgoing.unwrap();
    outgoing.establish(&mut qps[0], MAX_WAIT).unwrap();
    incoming.establish(&mut qps[1], MAX_WAIT).unwrap();
    let mut qps = qps.into();
    exchange(pair, &mut qps, round);
    outgoing.disconnect(&mut qps.0, &[]).unwrap();
    assert!(matches!(
        incoming.wait(MAX_WAIT),
        Ok(Event::Disconnected(_))
    ));
    incoming.disconnect(&mut qps.1, &[]).unwrap();
}

/// A new group, with one datagram that may be lost.
fn multicast(pair: &mut Pair, round: u64) {
    let mgid = mgid(round + 1);
    let mut sender = pair.b.ud_qp(QpOptions::default());
    let mut receiver = pair.a.ud_qp(QpOptions::default());
    // InfiniHost's MTU is the smaller, so it makes the group.
    let memberships = [&mut receiver, &mut sender].map(|qp| {
        let membership = qp.join(&JoinOptions::of(mgid)).unwrap();
        (membership.wait().unwrap(), membership)
    });
    let group = &memberships[1].0;
    let address = pair.b.ah(group.path);
    receiver.post_receive(pair.a.buffer(64), 1).unwrap();
    post!(sender.send_to(Inline(b"hello"), &address, Group::QPN, group.qkey, 2));
    pair.b.succeed(2);
    move_to(&mut receiver, QpState::Error);
    let done = pair.a.cq.wait(MAX_WAIT).unwrap();
    assert!(matches!(done.status, Status::Success | Status::Flushed));
}

/// A request that fails, against a QP that still has receives on its SRQ.
fn fail(pair: &mut Pair) {
    let (options, node) = (QpOptions::default(), &pair.b);
    let mut srq = node.pd.create_srq(4, 1).unwrap();
    srq.post(node.buffer(64), 1).unwrap();
    let mut a: Qp = pair.a.qp(options);
    let mut b = node.qp_with_srq(&srq, options);
    connect(&mut a, &mut b, Attributes::default().timeout(8));
    let closed = node.pd.region(64, Access::empty()).unwrap();
    post!(a.write(pair.a.buffer(64), closed.remote(), 2));
    // The only NAK may be lost.
    let status = pair.a.cq.wait(MAX_WAIT).unwrap().status;
    assert!(matches!(
        status,
        Status::RemoteAccess | Status::RetriesExceeded
    ));
}

/// Two cards on a lossy fabric, with one connection that lasts.
struct Mix {
    lasting: (Qp, Qp),
    pair: Pair,
    rounds: u64,
}

impl Mix {
    fn new(fabric: Fabric) -> Self {
        let mut pair = Pair::new(fabric, FAMILIES);
        for node in [&pair.a, &pair.b] {
            node.device.wait_until_active(1, MAX_WAIT).unwrap();
        }
        // Tables grow as they are first used, and it takes this many groups to reach each hash bucket.
        (0..1000).for_each(|group| multicast(&mut pair, u64::from(u32::MAX) + group));
        let mut faults = LinkFaults::default();
        (faults.drop, faults.duplicate, faults.reorder) = (0.005, 0.01, 0.01);
        pair.fabric.set_link_faults(faults);
        Self {
            lasting: pair.rc_with(Attributes::default().timeout(8)),
            pair,
            rounds: 0,
        }
    }

    fn round(&mut self) {
        let (pair, round) = (&mut self.pair, self.rounds);
        (0..20).for_each(|step| exchange(pair, &mut self.lasting, round * 20 + step));
        connect_and_disconnect(pair, round);
        multicast(pair, round);
        fail(pair);
        drop((pair.a.events(), pair.b.events()));
        self.rounds += 1;
    }
}

/// Only a live fabric has threads and descriptors. A stepped one gets through far more rounds, as
/// it does not wait out each loss.
fn mixed_run(length: Duration) {
    let (mut live, mut stepped) = (Mix::new(Fabric::live()), Mix::new(Fabric::stepped()));
    let start = Instant::now();
    let progress = |_| start.elapsed().div_duration_f64(length);
    assert_flat("a live round and ten stepped", progress, || {
        live.round();
        (0..10).for_each(|_| stepped.round());
        // Ended connections are kept for their time-wait, which would pass only at some loss.
        for node in [&mut stepped.pair.a, &mut stepped.pair.b] {
            node.cq.wait(Duration::from_secs(60)).unwrap_err();
        }
    });
    let retransmissions = [live, stepped].map(|mix| mix.pair.a.slot.counters().retransmissions);
    println!("{retransmissions:?} retransmissions");
    assert!(retransmissions[1] > 0);
}

#[test]
fn long_use_leaves_memory_descriptors_and_threads_flat() {
    let (opens, length) = match std::env::var("UHCA_SOAK") {
        Ok(length) => (1000.0, humantime::parse_duration(&length).unwrap()),
        Err(_) => (15.0, Duration::from_secs(4)),
    };
    for card in cards() {
        assert_flat(card, |done| done as f64 / opens, || open_and_close(card));
    }
    mixed_run(length);
}
