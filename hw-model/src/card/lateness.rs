//! What a seeded card does as late as silicon may.
//!
//! One line keeps the orders that silicon keeps: entries in turn, an event after its completion,
//! an interrupt after its event, and all of them before the next command ends.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use uhca_fw_cmds::cqe::RawEntry;

use super::{Card, Chip};
use crate::fault;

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
    random: Rng,
    line: VecDeque<(Duration, Deed)>,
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

impl Chip {
    /// A damaged copy of `real`.
    pub(super) fn nonsense(&mut self, real: RawEntry) -> RawEntry {
        let unseeded = &mut Rng::with_seed(self.counters.packets_sent);
        fault::nonsense(
            self.lateness
                .as_mut()
                .map_or(unseeded, |late| &mut late.random),
            real,
        )
    }

    /// Settles something that silicon may or may not do: never on an eager card, else by turns.
    pub(super) fn by_chance(&mut self) -> bool {
        self.lateness
            .as_mut()
            .is_some_and(|late| late.random.bool())
    }

    /// Whether it fetches as early, and completes as late, as silicon may.
    #[inline]
    pub fn is_seeded(&self) -> bool {
        self.lateness.is_some()
    }
}

impl Card {
    pub fn seed(&mut self, seed: u64) {
        // Each card has a stream of its own.
        let random = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ self.chip.number as u64);
        let line = VecDeque::new();
        self.chip.lateness = Some(Lateness { random, line });
        self.chip.memory.caches = true;
    }

    /// Does what was put off until `time` or earlier.
    pub(super) fn catch_up(&mut self, time: Duration) {
        while let Some(late) = &mut self.chip.lateness
            && late.next_deadline().is_some_and(|due| due <= time)
            && let Some((_, deed)) = late.line.pop_front()
        {
            match deed {
                Deed::Start(qpn) => {
                    self.with_qp(qpn, |qp, _| qp.requester.may_proceed = true);
                }
                Deed::Complete {
                    cq,
                    qpn,
                    entry,
                    solicited,
                } => {
                    self.chip.write_cqe(cq, entry, solicited);
                    if std::mem::take(&mut self.chip.lost_completion) {
                        self.with_qp(qpn, |qp, chip| qp.fail_fatally(chip));
                    }
                }
                Deed::Raise { eq, entry } => self.chip.write_eqe(eq, entry),
                Deed::Interrupt(vector) => self.chip.interrupts.push(vector),
            }
        }
    }
}
