//! How often the runner reads the clock and polls the peer, and how long it has been idle.

use std::time::Duration;

/// The clock is read about this often, however long an iteration takes.
const CLOCK_INTERVAL: Duration = Duration::from_micros(200);
const MAX_ITERATIONS: u32 = 1 << 10;
/// Polling the peer and drawing the progress bar cost system calls, so they are rarer while
/// messages flow.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A longer gap between readings means that this thread was not running, and says nothing of the
/// link.
const LONGEST_GAP: Duration = Duration::from_millis(20);

pub struct Pacer {
    /// The iterations to run before the clock is next read.
    pub iterations: u32,
    /// How long there has been no progress for.
    pub idle: Duration,
    clock_read: Duration,
    peer_polled: Duration,
}

impl Pacer {
    pub fn starting(now: Duration) -> Self {
        Self {
            iterations: 1,
            idle: Duration::ZERO,
            clock_read: now,
            peer_polled: now,
        }
    }

    /// Records what the last iterations took, and says whether to poll the peer.
    pub fn update(&mut self, now: Duration, has_progress: bool) -> bool {
        let gap = now - std::mem::replace(&mut self.clock_read, now);
        self.iterations = match gap < CLOCK_INTERVAL {
            true => MAX_ITERATIONS.min(2 * self.iterations),
            false => 1.max(self.iterations / 8),
        };
        self.idle = match has_progress {
            true => Duration::ZERO,
            false => self.idle + gap.min(LONGEST_GAP),
        };
        let is_busy = self.idle < IDLE_POLL_INTERVAL;
        let is_due = now - self.peer_polled
            >= if is_busy {
                BUSY_POLL_INTERVAL
            } else {
                IDLE_POLL_INTERVAL
            };
        if is_due {
            self.peer_polled = now;
        }
        is_due
    }
}
