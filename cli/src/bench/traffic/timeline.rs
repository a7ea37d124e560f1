//! When requests were posted and completed, and the best rate that this shows.

use std::ops::Range;
use std::time::Duration;

use crate::bench::clock::Clock;

/// In messages a second.
pub fn rate(messages: u64, time: Duration) -> f64 {
    messages as f64 / time.max(Duration::from_nanos(1)).as_secs_f64()
}

#[derive(Clone, Copy)]
enum Mark {
    /// More are about to be posted, after this many.
    Posting(u64),
    Completed(u64),
}

/// The times of posts and completions. Without the peak, only the first and last are taken.
pub struct Timeline {
    has_peak: bool,
    marks: Vec<(Mark, Duration)>,
}

impl Timeline {
    pub fn new(has_peak: bool) -> Self {
        Self {
            has_peak,
            marks: Vec::with_capacity(if has_peak { 1 << 12 } else { 2 }),
        }
    }

    #[inline(always)]
    pub fn posting(&mut self, so_far: u64, clock: &Clock) {
        if self.has_peak || so_far == 0 {
            self.marks.push((Mark::Posting(so_far), clock.now()));
        }
    }

    #[inline(always)]
    pub fn completed(&mut self, so_far: u64, is_last: bool, clock: &Clock) {
        if self.has_peak || is_last {
            self.marks.push((Mark::Completed(so_far), clock.now()));
        }
    }

    pub fn span(&self) -> Range<Duration> {
        match self.marks[..] {
            [(_, first), .., (_, last)] => first..last,
            _ => Range::default(),
        }
    }

    /// The best rate of messages that were both posted and completed within some stretch.
    ///
    /// Each round takes the stretch that is furthest ahead of the best rate so far, which ends in
    /// a few rounds (Dinkelbach's method) where trying every stretch would take quadratic time.
    pub fn peak(&self) -> Option<f64> {
        let mut best = 0.0;
        while let Some(better) = self.furthest_ahead_of(best).filter(|&rate| rate > best) {
            best = better;
        }
        (self.has_peak && best > 0.0).then_some(best)
    }

    fn furthest_ahead_of(&self, pace: f64) -> Option<f64> {
        let lead = |count: u64, time: Duration| count as f64 - pace * time.as_secs_f64();
        let (mut start, mut most, mut found) = (None, 0.0, None);
        for &(mark, time) in &self.marks {
            match (mark, start) {
                (Mark::Posting(count), _)
                    if start
                        .is_none_or(|(first, began)| lead(count, time) < lead(first, began)) =>
                {
                    start = Some((count, time));
                }
                (Mark::Completed(count), Some((first, began))) if count > first => {
                    let ahead = lead(count - first, time - began);
                    if ahead > most {
                        (most, found) = (ahead, Some(rate(count - first, time - began)));
                    }
                }
                _ => {}
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_the_best_of_every_stretch() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut posted, mut completed, mut now) = (0, 0, Duration::ZERO);
            let (mut timeline, mut starts, mut best) = (Timeline::new(true), Vec::new(), 0f64);
            for _ in 0..100 {
                timeline.marks.push((Mark::Posting(posted), now));
                starts.push((posted, now));
                posted += random.u64(1..50);
                now += Duration::from_micros(random.u64(1..100));
                completed = random.u64(completed..=posted);
                timeline.marks.push((Mark::Completed(completed), now));
                for &(first, began) in &starts {
                    best = best.max(rate(completed.saturating_sub(first), now - began));
                }
            }
            let peak = timeline.peak().unwrap();
            assert!(
                (peak / best - 1.0).abs() < 1e-9,
                "seed {seed}: {peak}, not {best}"
            );
        }
    }
}
