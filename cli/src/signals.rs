//! Waits that end at a deadline, or at Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

/// How long a signal may go unnoticed.
pub const SLICE: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub struct Signals(Arc<AtomicBool>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, flag.clone()).context("cannot catch signals")?;
        }
        Ok(Self(flag))
    }

    pub fn is_interrupted(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Splits `time` into waits of at most a [`SLICE`], until a signal. There is always a first.
    pub fn slices(&self, time: Duration) -> impl Iterator<Item = Duration> {
        let start = Instant::now();
        let later = std::iter::from_fn(move || time.checked_sub(start.elapsed()));
        let later = later.take_while(|_| !self.is_interrupted());
        std::iter::once(Duration::ZERO).chain(later.map(|left| left.min(SLICE)))
    }

    pub fn sleep(&self, time: Duration) {
        self.slices(time).for_each(std::thread::sleep);
    }
}
