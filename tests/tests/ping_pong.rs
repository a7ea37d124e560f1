//! Two cards that answer each other's writes, as between two processes that spin on memory.

use std::thread;
use std::time::{Duration, Instant};

use uhca::{Completion, Inline, QpOptions, Rc, Status};
use uhca_tests::{Node, between_processes, contents, post};

/// Only a run that fails takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        assert!(Instant::now() < deadline, "it has not come");
        match found() {
            Some(found) => return found,
            None => thread::yield_now(),
        }
    }
}

fn assert_completes(node: &mut Node, polled: Option<Completion>, id: u64) {
    let done = polled.unwrap_or_else(|| until(|| node.cq.poll().unwrap()));
    assert_eq!((done.id, done.status), (id, Status::Success));
}

#[test]
fn a_write_completes_together_with_its_answer_and_also_when_none_comes() {
    between_processes(|pair, _| {
        let (mut a, mut b) = pair.connect::<Rc>(QpOptions::default().inline_bytes(8));
        let [at_a, at_b] = [&pair.a, &pair.b].map(|node| node.region_of(&[0; 8]));
        let received = |node: &Node| node.slot.counters().packets_received;
        let (start, mut kept_back) = (Instant::now(), 0);
        for round in (1u64..).take_while(|_| start.elapsed() < PATIENCE) {
            let (bytes, before) = (round.to_ne_bytes(), received(&pair.a));
            post!(a.write(Inline(&bytes), at_b.remote(), round));
            let polled = pair.a.cq.poll().unwrap();
            until(|| (contents(&at_b) == bytes).then_some(()));
            // The card has sent its ACK by the time that its counters can be read.
            let before_its_ack = received(&pair.b);
            let polled = polled.or_else(|| pair.a.cq.poll().unwrap());
            // In the first rounds the ACK may be on its way through the switch.
            let is_kept_back = received(&pair.a) == before && round > 1000;
            kept_back = if is_kept_back { kept_back + 1 } else { 0 };
            if kept_back == 10 {
                return assert_completes(&mut pair.a, polled, round);
            }
            post!(b.write(Inline(&bytes), at_a.remote(), round));
            assert_completes(&mut pair.a, polled, round);
            until(|| (contents(&at_a) == bytes).then_some(()));
            // With no empty poll, this end keeps no ACK back.
            until(|| (received(&pair.b) > before_its_ack).then_some(()));
            assert_completes(&mut pair.b, None, round);
        }
        panic!("no poll has waited for an answer");
    });
}
