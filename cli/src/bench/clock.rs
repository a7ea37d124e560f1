//! The time that every figure comes from.

use std::hint::black_box;
use std::time::{Duration, Instant};

/// The kernel's monotonic clock: the cycle counter, which the kernel keeps calibrated, read with no
/// system call.
pub enum Clock {
    Wall(Instant),
    /// A stepped fabric's time, multiplied.
    #[cfg(test)]
    Model(uhca::model::Fabric, u32),
}

impl Clock {
    pub fn start() -> Self {
        Self::Wall(Instant::now())
    }

    #[inline(always)]
    pub fn now(&self) -> Duration {
        match self {
            Self::Wall(start) => start.elapsed(),
            #[cfg(test)]
            Self::Model(fabric, speed) => fabric.now() * *speed,
        }
    }

    /// What one reading takes, which each sample of latency includes.
    pub fn cost(&self) -> Duration {
        const READINGS: u32 = 32;
        let trial = |_| {
            let start = self.now();
            (1..READINGS).for_each(|_| _ = black_box(self.now()));
            (self.now() - start) / READINGS
        };
        (0..16).map(trial).min().unwrap_or_default()
    }
}
