//! How often a loop looks up from its messages, and how long it has had none.

use std::time::Duration;

/// The clock is read about this often, however long a turn takes.
const LOOK: Duration = Duration::from_micros(200);
const MOST_TURNS_PER_LOOK: u32 = 1 << 10;
/// The peer and the progress bar cost system calls, so they get less while messages flow.
const BUSY_GLANCE: Duration = Duration::from_millis(100);
const IDLE_GLANCE: Duration = Duration::from_millis(1);
/// A longer gap between looks means that this thread was not running, and says nothing of the link.
const LONGEST_GAP: Duration = Duration::from_millis(20);

pub struct Pace {
    /// How many to take before the next look at the clock.
    pub turns: u32,
    /// How long nothing has moved for.
    pub quiet: Duration,
    looked: Duration,
    glanced: Duration,
}

impl Pace {
    pub fn starting(now: Duration) -> Self {
        Self {
            turns: 1,
            quiet: Duration::ZERO,
            looked: now,
            glanced: now,
        }
    }

    /// Notes what the last turns took, and says whether a glance is due.
    pub fn look(&mut self, now: Duration, has_moved: bool) -> bool {
        let gap = now - std::mem::replace(&mut self.looked, now);
        self.turns = match gap < LOOK {
            true => MOST_TURNS_PER_LOOK.min(2 * self.turns),
            false => 1.max(self.turns / 8),
        };
        self.quiet = match has_moved {
            true => Duration::ZERO,
            false => self.quiet + gap.min(LONGEST_GAP),
        };
        let is_busy = self.quiet < IDLE_GLANCE;
        let is_due = now - self.glanced >= if is_busy { BUSY_GLANCE } else { IDLE_GLANCE };
        if is_due {
            self.glanced = now;
        }
        is_due
    }
}
