//! Whether a process's links are left to its program, which polls, or to a thread that is woken.
//!
//! Waking costs the sender a system call, so after a number of wakings the thread tries a nap. It
//! naps on while the program polls, and takes over when a nap passes without a poll. It has to try:
//! a thread that is woken may always get there before a program that would have polled.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A program that stops polling waits for one or two of these, once.
pub const NAP: Duration = Duration::from_millis(1);
/// The wakings before a nap. They grow whenever one has kept a program waiting, so one that blocks
/// or spins on memory seldom pays.
const WAKINGS: RangeInclusive<u32> = 64..=1 << 15;
/// What a waking counts for if the program got there first.
const NEEDLESS: u32 = 8;
/// The wakings that a row of naps must save to be worth the wait at its end. A program that got so
/// far does poll, and has most likely only lost its processor.
const WORTHWHILE: u32 = 128;

/// What happened on the links while the thread slept.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// The program made an empty poll.
    pub polled: bool,
    /// How often another thread took a record or credits.
    pub worked: u32,
    /// Some still wait.
    pub news: bool,
}

impl Activity {
    pub fn work(&mut self, times: u32) {
        self.worked = self.worked.saturating_add(times);
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            polled: self.polled || other.polled,
            worked: self.worked.saturating_add(other.worked),
            news: self.news || other.news,
        }
    }
}

pub struct Vigil {
    wakings: u32,
    needed: u32,
    napping: bool,
    /// The wakings that this row of naps has saved.
    saved: u32,
}

impl Vigil {
    pub fn new() -> Self {
        Self {
            wakings: 0,
            needed: *WAKINGS.start(),
            napping: false,
            saved: 0,
        }
    }

    /// The thread has woken. Returns whether the links are left to the program.
    pub fn trusts_program(&mut self, activity: Activity) -> bool {
        if !self.napping {
            self.wakings += if activity.worked > 0 { NEEDLESS } else { 1 };
            self.napping = self.wakings >= self.needed;
        } else if activity.polled || activity.worked > 0 {
            self.saved = self.saved.saturating_add(activity.worked);
        } else {
            if self.saved >= WORTHWHILE {
                self.needed = *WAKINGS.start();
            } else if activity.news {
                self.needed = (self.needed * 8).min(*WAKINGS.end());
            }
            (self.napping, self.wakings, self.saved) = (false, 0, 0);
        }
        self.napping
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLLING: Activity = Activity {
        polled: true,
        worked: 1,
        news: false,
    };
    const WAITING: Activity = Activity {
        polled: false,
        worked: 0,
        news: true,
    };

    #[test]
    fn a_program_that_polls_soon_needs_no_waking() {
        let mut vigil = Vigil::new();
        let woken = (0..1000).filter(|_| !vigil.trusts_program(POLLING));
        assert!(woken.count() < 10);
        assert!(!vigil.trusts_program(Activity::default()));
    }

    #[test]
    fn a_program_that_the_thread_always_beats_gets_its_chance() {
        let mut vigil = Vigil::new();
        assert!((0..100).any(|_| vigil.trusts_program(WAITING)));
        assert!((0..1000).all(|_| vigil.trusts_program(POLLING)));
    }

    #[test]
    fn a_program_that_polls_between_losing_its_processor_is_soon_trusted_again() {
        let mut vigil = Vigil::new();
        let busy = Activity {
            worked: 300,
            ..POLLING
        };
        for _slice in 0..100 {
            assert!((0..64).any(|_| vigil.trusts_program(WAITING)));
            assert!(vigil.trusts_program(busy) && !vigil.trusts_program(WAITING));
        }
    }

    #[test]
    fn a_program_that_never_polls_seldom_waits_for_a_nap() {
        let mut vigil = Vigil::new();
        let naps = (0..100_000).filter(|_| vigil.trusts_program(WAITING));
        assert!(naps.count() < 10);
    }

    #[test]
    fn a_program_that_polls_and_then_spins_on_memory_seldom_waits_for_a_nap() {
        let (mut vigil, mut naps) = (Vigil::new(), 0);
        for _message in 0..100_000 {
            if vigil.trusts_program(POLLING) {
                assert!(vigil.trusts_program(POLLING) && !vigil.trusts_program(WAITING));
                naps += 1;
            }
        }
        assert!(naps < 100, "{naps}");
    }
}
