//! Random requests over random QPs on a bad fabric, against a plain reference memory.
//!
//! `UHCA_SEEDS=FIRST..END` chooses the seeds.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use uhca::model::{Fabric, LinkFaults};
use uhca::{Attributes, Completion, Mr, Mtu, Options, Psn, Qp, Remote, Request, Status};
use uhca_tests::{MAX_WAIT, Pair, cards, contents, for_each_seed, pattern};

const MEMORY_BYTES: usize = 4096;
const MAX_MESSAGE_BYTES: usize = 1500;
const MAX_REQUESTS: u64 = 40;

/// One connection, with memory of its own: between QPs there is no order to check.
struct Link {
    a: Qp,
    b: Qp,
    memory: Mr,
    /// What the memory holds once every request so far has run.
    reference: Vec<u8>,
    /// What it holds before each request.
    history: Vec<Vec<u8>>,
    /// Each request's id, what its buffer must hold at the end, and whether its key is wrong.
    requests: VecDeque<(u64, Vec<u8>, bool)>,
    /// What the peer's receives must hold, and their immediates.
    messages: VecDeque<(Vec<u8>, Option<u32>)>,
    /// How many of those belong to requests before each one.
    messages_before: Vec<usize>,
    /// The receives that belong to writes with an immediate and a wrong key.
    refused_immediates: Vec<u64>,
    failure: Option<u64>,

    /// Whether a read or atomic may be unanswered. A retried read would see later writes.
    needs_fence: bool,
}

impl Link {
    fn new(pair: &Pair, random: &mut Rng) -> Self {
        let psn = Psn::new(if random.bool() {
            random.u32(..)
        } else {
            0xff_ffff - random.u32(..60)
        });
        let depth = 1 << random.u32(..=2);
        let attributes = Attributes::default()
            .mtu(Mtu::ALL[random.usize(..3)])
            .timeout(random.u8(5..12))
            .sq_psn(psn)
            .rq_psn(psn)
            .max_rd_atomic(depth)
            .max_dest_rd_atomic(depth)
            .min_rnr_timer(random.u8(1..8));
        let (a, b) = pair.rc_with(attributes);
        let reference = pattern(random.u64(..), MEMORY_BYTES);
        Self {
            a,
            b,
            memory: pair.b.region_of(&reference),
            reference,
            history: Vec::new(),
            requests: VecDeque::new(),
            messages: VecDeque::new(),
            messages_before: Vec::new(),
            refused_immediates: Vec::new(),
            failure: None,
            needs_fence: false,
        }
    }

    fn post(&mut self, pair: &Pair, random: &mut Rng, signalled: bool) {
        let (id, kind) = (self.messages_before.len() as u64, random.u8(..6));
        self.messages_before.push(self.messages.len());
        self.history.push(self.reference.clone());
        let len = if kind >= 4 {
            8
        } else {
            random.usize(1..=MAX_MESSAGE_BYTES)
        };
        let start = random.usize(..=MEMORY_BYTES - len) & if kind >= 4 { !7 } else { !0 };
        let wrong_key = kind != 0 && random.u16(..400) == 0;
        let remote = self.memory.remote().offset(start as u64);
        let remote = Remote {
            rkey: remote.rkey ^ u32::from(wrong_key) << 30,
            ..remote
        };

        let mut data = pattern(random.u64(..), len);
        let (buffer, target) = (pair.a.buffer_of(&data), &mut self.reference[start..][..len]);
        let mut request = Request::new(id).signalled(signalled);
        if matches!(kind, 1 | 2 | 4 | 5) && std::mem::take(&mut self.needs_fence) {
            request = request.fenced();
        }
        let mut batch = self.a.batch();
        match kind {
            0 => {
                self.messages.push_back((data.clone(), None));
                batch.send(buffer, request)
            }
            1 | 2 => {
                target.copy_from_slice(&data);
                if kind == 2 {
                    self.refused_immediates
                        .extend(wrong_key.then_some(self.messages.len() as u64));
                    self.messages.push_back((Vec::new(), Some(id as u32)));
                    request = request.immediate(id as u32);
                }
                batch.write(buffer, remote, request)
            }
            3 => {
                (data, self.needs_fence) = (target.to_vec(), true);
                batch.read(buffer, remote, request)
            }
            _ => {
                data = target.to_vec();
                let old = u64::from_ne_bytes(target.try_into().unwrap());
                let operand = random.u64(..);
                let expected = old ^ u64::from(random.bool());
                let new = if kind == 4 {
                    old.wrapping_add(operand)
                } else if expected == old {
                    operand
                } else {
                    old
                };
                target.copy_from_slice(&new.to_ne_bytes());
                if kind == 4 {
                    batch.fetch_add(buffer, remote, operand, request)
                } else {
                    batch.compare_swap(buffer, remote, expected, operand, request)
                }
            }
        }
        .unwrap();
        batch.submit();
        self.requests.push_back((id, data, wrong_key));
    }

    /// Checks a completion against the oldest request.
    fn check(&mut self, done: Completion) {
        let (id, data, wrong_key) = self.requests.pop_front().expect("a completion too many");
        assert_eq!(done.id, id);
        match done.status {
            status if self.failure.is_some() => assert_eq!(status, Status::Flushed),
            Status::Success => assert!(!wrong_key && *done.buffer.unwrap() == data, "request {id}"),
            // Eight losses in a row happen. So does the loss of a failed responder's only NAK.
            Status::RetriesExceeded => self.failure = Some(id),
            Status::RemoteAccess if wrong_key => self.failure = Some(id),
            status => panic!("request {id}: {status}"),
        }
    }

    /// Checks the peer's side, once every request has completed.
    fn check_peer(&self, received: Vec<&Completion>) {
        let least = self
            .failure
            .map_or(self.messages.len(), |id| self.messages_before[id as usize]);
        assert!(
            (least..=self.messages.len()).contains(&received.len()),
            "{} messages arrived",
            received.len()
        );
        for ((place, done), (bytes, immediate)) in (0..).zip(received).zip(&self.messages) {
            assert_eq!((done.id, done.immediate), (place, *immediate));
            assert!(
                immediate.is_some()
                    || done.buffer.as_ref().unwrap()[..done.bytes as usize] == *bytes
            );
        }
        // Every request before a failure has run. Any part of the later ones may have.
        let unsure = self
            .failure
            .map_or(&[][..], |id| &self.history[id as usize..]);
        for (place, byte) in contents(&self.memory).into_iter().enumerate() {
            assert!(
                unsure
                    .iter()
                    .chain([&self.reference])
                    .any(|state| state[place] == byte),
                "byte {place}"
            );
        }
    }
}

/// Returns how many links there were, how many of them failed, and the retransmissions.
fn run(seed: u64) -> [u64; 3] {
    let mut random = Rng::with_seed(seed);
    let cards = [(); 2].map(|()| random.choice(cards().collect::<Vec<_>>()).unwrap());
    let fabric = if seed.is_multiple_of(2) {
        Fabric::stepped()
    } else {
        Fabric::stepped().with_seed(seed)
    };
    let mut pair = Pair::with(fabric, cards, &Options::default().cqs(8));
    let mut links: Vec<Link> = (0..random.usize(1..=4))
        .map(|_| Link::new(&pair, &mut random))
        .collect();
    let mut faults = LinkFaults::default();
    (faults.seed, faults.drop, faults.duplicate, faults.reorder) = (seed, 0.1, 0.1, 0.1);
    faults.delay = Duration::from_nanos(random.u64(..3000));
    pair.fabric.set_link_faults(faults);

    for link in &mut links {
        for left in (0..random.u64(1..=MAX_REQUESTS)).rev() {
            let signalled = left == 0 || random.bool();
            link.post(&pair, &mut random, signalled);
            pair.fabric
                .run_for(Duration::from_nanos(random.u64(..2000)));
        }
    }
    // The receives come late, so that sends also meet a peer that is not ready.
    for link in &mut links {
        let buffers = (pair.b.pd).buffers(MAX_REQUESTS as usize + 1, MAX_MESSAGE_BYTES);
        for (id, buffer) in (0..).zip(buffers.unwrap()) {
            link.b.post_receive(buffer, id).unwrap();
        }
    }
    while links.iter().any(|link| !link.requests.is_empty()) {
        let done = pair.a.cq.wait(MAX_WAIT).unwrap();
        links
            .iter_mut()
            .find(|link| link.a.qpn() == done.qpn)
            .unwrap()
            .check(done);
    }
    // Stragglers must change nothing.
    pair.fabric.run_for(Duration::from_millis(20));
    assert!(pair.a.cq.poll().unwrap().is_none());

    let received: Vec<Completion> = std::iter::from_fn(|| pair.b.cq.poll().unwrap()).collect();
    for link in &links {
        let (good, bad): (Vec<_>, Vec<_>) = received
            .iter()
            .filter(|done| done.qpn == link.b.qpn())
            .partition(|done| done.status == Status::Success);
        for (place, done) in bad.iter().enumerate() {
            // A refused write with an immediate takes its receive with it.
            let refused = place == 0 && link.refused_immediates.contains(&done.id);
            assert!(link.failure.is_some());
            assert!(
                done.status == Status::Flushed || refused && done.status == Status::LocalAccess
            );
        }
        link.check_peer(good);
    }
    let failed = links.iter().filter(|link| link.failure.is_some()).count();
    [
        links.len() as u64,
        failed as u64,
        pair.a.slot.counters().retransmissions,
    ]
}

#[test]
fn every_request_completes_once_in_order_with_the_right_bytes_or_the_right_status() {
    let mut totals = [0; 3];
    for_each_seed(0..300, |seed| {
        let counts = run(seed);
        totals = std::array::from_fn(|index| totals[index] + counts[index]);
    });
    let [links, failed, retransmissions] = totals;
    println!("{links} connections, {failed} failed, {retransmissions} retransmissions");
    // Failing every request would pass the checks above. About one link in 25 has a wrong key.
    assert!(links < 100 || failed < links / 10 && retransmissions > links);
}

#[test]
fn a_seed_repeats_exactly() {
    assert_eq!([1, 2, 3].map(run), [1, 2, 3].map(run));
}
