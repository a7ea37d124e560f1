//! The deadline of a loop that spins.

use std::time::{Duration, Instant};

/// Ample for a card under emulation.
const LEAST: Duration = Duration::from_secs(30);
/// Long messages get as long again as they would take at this rate.
const SLOWEST_BYTES_PER_SECOND: u32 = 16 << 20;
const SPINS_PER_LOOK: u32 = 1 << 12;

/// Notices that a loop has stalled. A loop that makes progress never has it read the clock.
#[derive(Clone)]
pub struct Patience {
    limit: Duration,
    spins: u32,
    since: Option<Instant>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "nothing happened for {0:?}; check that the ports are on one subnet, and on UC or UD, which \
     never resend, that it drops no packets"
)]
pub struct Stalled(Duration);

impl Patience {
    pub fn for_messages_of(bytes: u32) -> Self {
        Self::of(LEAST + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND).into()))
    }

    pub fn of(limit: Duration) -> Self {
        Self {
            limit,
            spins: 0,
            since: None,
        }
    }

    /// Notes one turn of the loop.
    #[inline(always)]
    pub fn turn(&mut self, progressed: bool) -> Result<(), Stalled> {
        self.spins = if progressed { 0 } else { self.spins + 1 };
        if !progressed && self.spins.is_multiple_of(SPINS_PER_LOOK) {
            return self.look();
        }
        Ok(())
    }

    /// Spins until `done`.
    #[inline(always)]
    pub fn until(&mut self, mut done: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
        while !done()? {
            self.turn(false)?;
        }
        Ok(self.turn(true)?)
    }

    #[cold]
    fn look(&mut self) -> Result<(), Stalled> {
        if self.spins == SPINS_PER_LOOK {
            self.since = Some(Instant::now());
        }
        // Counting on from here neither overflows nor looks like a new stall.
        self.spins = SPINS_PER_LOOK;
        match self.since {
            Some(since) if since.elapsed() > self.limit => Err(Stalled(self.limit)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_nothing_ends() {
        let waited = Patience::of(Duration::from_millis(1)).until(|| Ok(false));
        assert!(waited.unwrap_err().is::<Stalled>());
    }

    #[test]
    fn progress_renews_it() {
        let mut patience = Patience::of(Duration::ZERO);
        for spin in 1..10 * SPINS_PER_LOOK {
            patience.turn(spin % SPINS_PER_LOOK == 0).unwrap();
        }
    }
}
