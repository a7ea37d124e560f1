//! Where the links' thread spins while one-sided requests come, if anywhere.
//!
//! Spinning saves each request a wakeup, but only on a core that the thread gets at once. So each
//! place is on trial: it earns credit by the requests that it serves, and loses some whenever one
//! had to wait or none came. When both places have failed, the thread sleeps for a number of wakeups.

use std::ops::RangeInclusive;

/// The credit of a place: at the start of its trial, and at most.
const CREDIT: RangeInclusive<u32> = 32..=1024;
/// What it costs that a request waited for another thread's time slice: about as many wakeups.
const LATE: u32 = 128;
/// What it costs to spin until the end and find nothing.
const IN_VAIN: u32 = 8;
/// The wakeups before the next trial. They grow with each failure.
const PAUSE: RangeInclusive<u32> = 64..=1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Core {
    /// Wherever the scheduler has put the thread, which suits a program that sleeps.
    Own,
    /// The one on which the requester polls for its completion, and so can yield.
    Requesters,
}

/// Why a spin ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The thread has its sockets to look at, or may leave the links to the program.
    Pause,
    /// No more requests came.
    Quiet,
    /// A request waited while another thread had the core, or the core was not to be had.
    Late,
}

pub struct SpinPolicy {
    core: Core,
    credit: u32,
    /// The wakeups that are left before it spins again.
    paused_for: u32,
    next_pause: u32,
}

impl SpinPolicy {
    pub fn new() -> Self {
        Self {
            core: Core::Own,
            credit: *CREDIT.start(),
            paused_for: 0,
            next_pause: *PAUSE.start(),
        }
    }

    /// Whether to spin, now that a one-sided request has come.
    pub fn is_due(&mut self) -> bool {
        self.paused_for = self.paused_for.saturating_sub(1);
        self.paused_for == 0
    }

    pub fn core(&self) -> Core {
        self.core
    }

    /// Notes a spin that found requests so many times.
    pub fn note(&mut self, served: u32, end: End) {
        let cost = match end {
            End::Pause => 0,
            End::Quiet => IN_VAIN,
            End::Late => LATE,
        };
        match (self.credit + served).checked_sub(cost) {
            Some(credit) if credit >= *CREDIT.end() => {
                (self.credit, self.next_pause) = (*CREDIT.end(), *PAUSE.start());
            }
            Some(credit) => self.credit = credit,
            None if self.core == Core::Own => {
                (self.core, self.credit) = (Core::Requesters, *CREDIT.start());
            }
            None => {
                *self = Self {
                    paused_for: self.next_pause,
                    next_pause: (self.next_pause * 8).min(*PAUSE.end()),
                    ..Self::new()
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The spins in 100,000 wakeups, each of which goes as `spin` says.
    fn spins(spin: impl Fn(u32, Core) -> (u32, End)) -> Vec<Core> {
        let mut policy = SpinPolicy::new();
        let wake = |count| {
            let core = policy.is_due().then(|| policy.core())?;
            let (served, end) = spin(count, core);
            policy.note(served, end);
            Some(core)
        };
        (0..100_000).filter_map(wake).collect()
    }

    #[test]
    fn a_free_core_is_kept_though_it_is_taken_now_and_then() {
        let spins = spins(|count, _| (64, [End::Pause, End::Late][usize::from(count % 9 == 8)]));
        assert_eq!(spins, [Core::Own; 100_000]);
    }

    #[test]
    fn a_program_that_spins_on_memory_keeps_one_request_waiting() {
        let spins = spins(|_, core| match core {
            Core::Own => (1, End::Late),
            Core::Requesters => (64, End::Pause),
        });
        assert_eq!(spins[0], Core::Own);
        assert_eq!(spins[1..], [Core::Requesters; 99_999]);
    }

    #[test]
    fn a_busy_host_and_requests_that_come_alone_are_seldom_spun_for() {
        assert!(spins(|_, _| (1, End::Late)).len() < 20);
        assert!(spins(|_, _| (0, End::Quiet)).len() < 100);
    }
}
