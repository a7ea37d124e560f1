//! Round trips, and the figures that they give.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::bench::clock::Clock;

/// Longer ones count as this.
const LONGEST: Duration = Duration::from_secs(3600);
const SIGNIFICANT_DIGITS: u8 = 3;
const CURVE_POINTS_PER_DECADE: f64 = 40.0;

/// Times, in microseconds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    pub min: f64,
    pub max: f64,
    pub median: f64,
    pub mean: f64,
    pub deviation: f64,
    pub p99: f64,
    pub p99_9: f64,
    /// Round trips a second.
    pub rate: f64,
    /// Percentiles, each by its number of nines: 1 is 90%, and 3 is 99.9%.
    pub curve: Vec<(f64, f64)>,
}

/// A histogram of round trips in nanoseconds, whose memory does not grow with their number. Each
/// begins where the last ended, as in perftest, so nothing that the host does goes untimed.
pub struct Samples {
    histogram: Histogram<u64>,
    total: Duration,
    began: Option<Duration>,
}

impl Samples {
    pub fn new() -> Result<Self> {
        let mut histogram = Histogram::new_with_max(LONGEST.as_nanos() as u64, SIGNIFICANT_DIGITS)?;
        // This takes its page faults now, and not within a sample.
        histogram.clear();
        Ok(Self {
            histogram,
            total: Duration::ZERO,
            began: None,
        })
    }

    pub fn begin(&mut self, clock: &Clock) {
        self.began = Some(clock.now());
    }

    /// Ends a sample, if one has begun, and begins the next.
    #[inline(always)]
    pub fn lap(&mut self, clock: &Clock) {
        let now = clock.now();
        if let Some(began) = self.began.replace(now) {
            self.record(now - began);
        }
    }

    #[inline(always)]
    fn record(&mut self, time: Duration) {
        self.histogram.saturating_record(time.as_nanos() as u64);
        self.total += time;
    }

    /// The time of one of the `legs` that each sample spans.
    pub fn per_leg(&self, legs: u8) -> Option<Latency> {
        let (all, count) = (&self.histogram, self.histogram.len() as f64);
        let micros = |nanos: f64| nanos / (1e3 * f64::from(legs));
        let quantile = |quantile| micros(all.value_at_quantile(quantile) as f64);
        let points = 0..=(count.max(1.0).log10() * CURVE_POINTS_PER_DECADE).ceil() as u32;
        let nines = points.map(|point| f64::from(point) / CURVE_POINTS_PER_DECADE);
        (!all.is_empty()).then(|| Latency {
            min: micros(all.min() as f64),
            max: micros(all.max() as f64),
            median: quantile(0.5),
            mean: micros(self.total.as_nanos() as f64 / count),
            deviation: micros(all.stdev()),
            p99: quantile(0.99),
            p99_9: quantile(0.999),
            rate: super::timeline::rate(all.len(), self.total),
            curve: nines
                .map(|nines| (nines, quantile(1.0 - 0.1f64.powf(nines))))
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_pong_is_halved() -> Result<()> {
        let mut samples = Samples::new()?;
        assert!(samples.per_leg(2).is_none());
        (1..=1000).for_each(|nanos| samples.record(Duration::from_nanos(2 * nanos)));
        let Latency {
            min,
            median,
            mean,
            p99,
            p99_9,
            max,
            ..
        } = samples.per_leg(2).unwrap();
        assert_eq!(
            [min, median, mean, p99, p99_9, max],
            [0.001, 0.5, 0.5005, 0.99, 0.999, 1.0]
        );
        Ok(())
    }
}
