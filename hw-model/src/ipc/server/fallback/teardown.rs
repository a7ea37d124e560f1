//! The MADs that end the connections of clients that have gone, paced so that a QP1 can take them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use uhca_ib_wire::Lid;

use crate::fabric::PortId;
use crate::link::Burst;

/// A port is sent this many in each `INTERVAL`. Linux's QP1 has 512 receives.
const BATCH: usize = 64;
const INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct TeardownQueue {
    /// By destination, each with the switch's port that sends it.
    waiting: BTreeMap<Lid, VecDeque<(PortId, Burst)>>,
    next_batch: Duration,
}

impl TeardownQueue {
    pub fn add(&mut self, from: PortId, mads: impl Iterator<Item = Burst>) {
        for mad in mads {
            let queue = self.waiting.entry(mad.header.dlid).or_default();
            queue.push_back((from, mad));
        }
    }

    /// When [`Self::release`] next has any.
    pub fn deadline(&self, can_go: impl Fn(Lid) -> bool) -> Option<Duration> {
        (self.waiting.keys().copied().any(can_go)).then_some(self.next_batch)
    }

    /// Moves those that are due to `outbox`. They are not repeated, so they wait for room on a link.
    pub fn release(
        &mut self,
        now: Duration,
        can_go: impl Fn(Lid) -> bool,
        outbox: &mut VecDeque<(PortId, Burst)>,
    ) {
        if self.deadline(&can_go).is_some_and(|due| due <= now) {
            self.next_batch = now + INTERVAL;
            self.waiting.retain(|&lid, queue| {
                if can_go(lid) {
                    outbox.extend(queue.drain(..queue.len().min(BATCH)));
                }
                !queue.is_empty()
            });
        }
    }
}
