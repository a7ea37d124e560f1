//! What a seeded card does as late as silicon may.
//!
//! One line keeps the orders that silicon keeps: entries in turn, an event after its completion,
//! an interrupt after its event, and all of them before the next command ends.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use uhca_fw_cmds::cqe::RawEntry;

/// No delay is longer than 2^16 ns, which is far inside any acknowledgement time-out in use.
const LOG_LONGEST_NANOS: u32 = 16;
/// When more than this wait, the oldest waits no longer.
const CAPACITY: usize = 1 << 12;

pub enum Deed {
    /// Lets this QP see its doorbell.
    Start(u32),
    Complete {
        cq: u32,
        qpn: u32,
        entry: RawEntry,
        solicited: bool,
    },
    Raise {
        eq: u32,
        entry: RawEntry,
    },
    Interrupt(u16),
}

pub struct Lateness {
    pub random: Rng,
    pub line: VecDeque<(Duration, Deed)>,
}

impl Lateness {
    pub fn emptied(self) -> Self {
        Self {
            line: VecDeque::new(),
            ..self
        }
    }

    /// Each order of magnitude is as likely as the next, so that races of every scale come up.
    pub fn delay(&mut self) -> Duration {
        let most: u64 = 1 << self.random.u32(..=LOG_LONGEST_NANOS);
        Duration::from_nanos(self.random.u64(..most))
    }

    #[inline(never)]
    pub fn put_off(&mut self, now: Duration, deed: Deed) {
        let last = self.line.back().map_or(now, |(due, _)| *due);
        let due = if self.line.len() < CAPACITY {
            now + self.delay()
        } else {
            now
        };
        self.line.push_back((due.max(last), deed));
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let (due, _) = self.line.front()?;
        Some(if self.is_overfull() {
            Duration::ZERO
        } else {
            *due
        })
    }

    pub fn is_overfull(&self) -> bool {
        self.line.len() > CAPACITY
    }

    /// For a card that can do none of them, while its host goes on ringing.
    pub fn drop_excess(&mut self) {
        self.line.truncate(CAPACITY);
    }
}
