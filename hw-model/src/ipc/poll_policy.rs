//! Whether a process's links are left to its program, which polls, or to a thread that is woken.
//!
//! A wakeup costs the sender a system call, so after a number of them the thread turns passive on
//! trial. It stays so while the program polls, and takes over when an interval passes without a
//! poll. It has to try: a thread that is woken may always beat a program that would have polled.

use std::ops::RangeInclusive;
use std::time::Duration;

/// How often a passive thread checks. A program that stops polling waits for one or two, once.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// The wakeups before a trial. They grow whenever one has kept a program waiting, so a program that
/// blocks or spins on memory seldom pays.
const WAKEUPS: RangeInclusive<u32> = 64..=1 << 15;
/// How many wakeups one counts for, if the program had done the work already.
const NEEDLESS: u32 = 8;
/// The wakeups that a trial must save to be worth the wait at its end. A program that got so far
/// does poll, and has most likely only lost its processor.
const WORTHWHILE: u32 = 128;

/// What happened on the links while the thread slept.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// The program made an empty poll.
    pub polled: bool,
    /// How often another thread took a record or credits.
    pub worked: u32,
    /// Whether records or credits still wait.
    pub has_work: bool,
}

impl Activity {
    pub fn work(&mut self, times: u32) {
        self.worked = self.worked.saturating_add(times);
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            polled: self.polled || other.polled,
            worked: self.worked.saturating_add(other.worked),
            has_work: self.has_work || other.has_work,
        }
    }
}

pub struct PollPolicy {
    wakeups: u32,
    needed: u32,
    is_passive: bool,
    /// The wakeups that this trial has saved.
    saved: u32,
}

impl PollPolicy {
    pub fn new() -> Self {
        Self {
            wakeups: 0,
            needed: *WAKEUPS.start(),
            is_passive: false,
            saved: 0,
        }
    }

    /// Whether the program's last trial kept a record waiting.
    pub fn has_failed_trial(&self) -> bool {
        !self.is_passive && self.needed > *WAKEUPS.start()
    }

    /// Leaves the links to the program now, as it is expected to poll.
    pub fn start_trial(&mut self) {
        self.is_passive = true;
    }

    /// Returns whether the links are left to the program, each time that the thread wakes.
    pub fn leaves_to_program(&mut self, activity: Activity) -> bool {
        if !self.is_passive {
            self.wakeups += if activity.worked > 0 { NEEDLESS } else { 1 };
            self.is_passive = self.wakeups >= self.needed;
        } else if activity.polled || activity.worked > 0 {
            self.saved = self.saved.saturating_add(activity.worked);
        } else {
            if self.saved >= WORTHWHILE {
                self.needed = *WAKEUPS.start();
            } else if activity.has_work {
                self.needed = (self.needed * 8).min(*WAKEUPS.end());
            }
            (self.is_passive, self.wakeups, self.saved) = (false, 0, 0);
        }
        self.is_passive
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLLING: Activity = Activity {
        polled: true,
        worked: 1,
        has_work: false,
    };
    const WAITING: Activity = Activity {
        polled: false,
        worked: 0,
        has_work: true,
    };

    #[test]
    fn a_program_that_polls_soon_needs_no_waking() {
        let mut policy = PollPolicy::new();
        let woken = (0..1000).filter(|_| !policy.leaves_to_program(POLLING));
        assert!(woken.count() < 10);
        assert!(!policy.leaves_to_program(Activity::default()));
    }

    #[test]
    fn a_program_that_the_thread_always_beats_gets_its_chance() {
        let mut policy = PollPolicy::new();
        assert!((0..100).any(|_| policy.leaves_to_program(WAITING)));
        assert!((0..1000).all(|_| policy.leaves_to_program(POLLING)));
    }

    #[test]
    fn a_program_that_polls_between_losing_its_processor_is_soon_trusted_again() {
        let mut policy = PollPolicy::new();
        let busy = Activity {
            worked: 300,
            ..POLLING
        };
        for _slice in 0..100 {
            assert!((0..64).any(|_| policy.leaves_to_program(WAITING)));
            assert!(policy.leaves_to_program(busy) && !policy.leaves_to_program(WAITING));
        }
    }

    #[test]
    fn a_program_that_never_polls_seldom_waits_for_a_trial() {
        let mut policy = PollPolicy::new();
        let trials = (0..100_000).filter(|_| policy.leaves_to_program(WAITING));
        assert!(trials.count() < 10);
    }

    #[test]
    fn a_program_that_polls_and_then_spins_on_memory_seldom_waits_for_a_trial() {
        let (mut policy, mut trials) = (PollPolicy::new(), 0);
        for _message in 0..100_000 {
            if policy.leaves_to_program(POLLING) {
                assert!(policy.leaves_to_program(POLLING) && !policy.leaves_to_program(WAITING));
                trials += 1;
            }
        }
        assert!(trials < 100, "{trials}");
    }
}
