//! The delays of a seeded card, which does things as late as silicon may.
//!
//! One queue keeps the orders that silicon keeps: entries in sequence, an event after its CQE, an
//! interrupt after its EQE, and all of them before the next command ends.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use uhca_fw_cmds::cqe::RawEntry;

/// No delay is longer than 2^16 ns, which is far inside any acknowledgement time-out in use.
const LOG_LONGEST_NANOS: u32 = 16;
/// When more than this wait, the oldest waits no longer.
const CAPACITY: usize = 1 << 12;

pub enum Delayed {
    /// Lets this QP see its doorbell.
    Doorbell(u32),
    Cqe {
        cq: u32,
        qpn: u32,
        entry: RawEntry,
        solicited: bool,
    },
    Eqe {
        eq: u32,
        entry: RawEntry,
    },
    Interrupt(u16),
}

pub struct DelayQueue {
    pub random: Rng,
    pub queue: VecDeque<(Duration, Delayed)>,
}

impl DelayQueue {
    pub fn emptied(self) -> Self {
        Self {
            queue: VecDeque::new(),
            ..self
        }
    }

    /// A random delay. Each order of magnitude is as likely as the next, to find races of every
    /// scale.
    pub fn delay(&mut self) -> Duration {
        let most: u64 = 1 << self.random.u32(..=LOG_LONGEST_NANOS);
        Duration::from_nanos(self.random.u64(..most))
    }

    #[inline(never)]
    pub fn defer(&mut self, now: Duration, action: Delayed) {
        let last = self.queue.back().map_or(now, |(due, _)| *due);
        let due = if self.queue.len() < CAPACITY {
            now + self.delay()
        } else {
            now
        };
        self.queue.push_back((due.max(last), action));
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let (due, _) = self.queue.front()?;
        Some(if self.is_overfull() {
            Duration::ZERO
        } else {
            *due
        })
    }

    pub fn is_overfull(&self) -> bool {
        self.queue.len() > CAPACITY
    }

    /// Bounds the queue of a card that cannot work, while its host goes on ringing.
    pub fn drop_excess(&mut self) {
        self.queue.truncate(CAPACITY);
    }
}
