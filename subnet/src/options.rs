//! What an SM's host can choose.

use core::time::Duration;

/// How a [`Manager`](crate::Manager) behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SmOptions {
    /// How often to read every port again, in case a trap was lost. By default never.
    pub sweep_every: Option<Duration>,
    /// Whether groups can have send-only full members. By default they can.
    pub send_only_full_members: bool,
    /// How long to wait for a first answer: 100 ms. Each retry waits twice as long, up to a second.
    pub timeout: Duration,
    /// How often to ask again: 5 times.
    pub retries: u8,
    /// How long an unanswered SMP counts as one of the four in flight, unless it times out first:
    /// 200 ms, as in opensm. Less spares other nodes the wait for a silent one, but may overrun a
    /// slow switch.
    pub hold: Duration,
}

impl Default for SmOptions {
    fn default() -> Self {
        Self {
            sweep_every: None,
            send_only_full_members: true,
            timeout: Duration::from_millis(100),
            retries: 5,
            hold: Duration::from_millis(200),
        }
    }
}
