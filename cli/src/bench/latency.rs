//! Latency: one message at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;

use super::end::End;
use super::patience::Patience;
use super::plan::Plan;
use super::verb::{Flow, Verb};
use super::wire::Wire;

/// Longer than any wait is allowed to take.
const LONGEST: Duration = Duration::from_secs(3600);
const SIGNIFICANT_DIGITS: u8 = 3;

/// Times, in microseconds.
pub struct Latency {
    pub min: f64,
    pub max: f64,
    pub median: f64,
    pub mean: f64,
    pub deviation: f64,
    pub p99: f64,
    pub p99_9: f64,
}

/// Round trips in nanoseconds, in memory that does not grow with their number.
struct Samples(Histogram<u64>);

impl Samples {
    fn new() -> Result<Self> {
        let longest = LONGEST.as_nanos() as u64;
        Ok(Self(Histogram::new_with_max(longest, SIGNIFICANT_DIGITS)?))
    }

    fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    /// The time of one of the `legs` that each sample spans.
    fn per_leg(&self, legs: u8) -> Latency {
        let micros = |nanos: f64| nanos / (1e3 * f64::from(legs));
        let quantile = |quantile| micros(self.0.value_at_quantile(quantile) as f64);
        Latency {
            min: micros(self.0.min() as f64),
            max: micros(self.0.max() as f64),
            median: quantile(0.5),
            mean: micros(self.0.mean()),
            deviation: micros(self.0.stdev()),
            p99: quantile(0.99),
            p99_9: quantile(0.999),
        }
    }
}

fn after(number: u64, plan: &Plan) -> String {
    format!("after {number} of {} messages", plan.iterations)
}

/// Reads and atomics: from the post to its completion.
pub fn round_trips<T: Wire, V: Verb<T>>(
    plan: &Plan,
    flow: &Flow,
    near: &mut End<T>,
) -> Result<Latency> {
    let (mut samples, mut patience) = (Samples::new()?, plan.patience.clone());
    for number in 0..plan.iterations {
        let start = Instant::now();
        V::post(near, flow, number, true)?;
        (patience.until(|| Ok(near.poll_send()?.is_some())))
            .with_context(|| after(number, plan))?;
        samples.record(start.elapsed());
    }
    Ok(samples.per_leg(1))
}

/// Sends and writes: half the time from the post to the arrival of the far end's answer.
pub fn ping_pong<T: Wire, V: Verb<T>>(
    plan: &Plan,
    [out, back]: [&Flow; 2],
    near: &mut End<T>,
    far: &mut End<T>,
) -> Result<Latency> {
    let (mut samples, mut patience) = (Samples::new()?, plan.patience.clone());
    let mut exchange = |number| -> Result<()> {
        let start = Instant::now();
        let ping = Leg::travel::<T, V>(out, number, near, far, &mut patience)?;
        let pong = Leg::travel::<T, V>(back, number, far, near, &mut patience)?;
        samples.record(start.elapsed());
        // Two hosts would do this while the other's message is on its way.
        ping.tidy(plan, near, far, &mut patience)?;
        pong.tidy(plan, far, near, &mut patience)
    };
    for number in 0..plan.iterations {
        exchange(number).with_context(|| after(number, plan))?;
    }
    Ok(samples.per_leg(2))
}

/// A message that has arrived.
struct Leg<'a> {
    flow: &'a Flow,
    number: u64,
    /// Whether its sender has seen it complete.
    completed: bool,
}

impl<'a> Leg<'a> {
    #[inline(always)]
    fn travel<T: Wire, V: Verb<T>>(
        flow: &'a Flow,
        number: u64,
        from: &mut End<T>,
        to: &mut End<T>,
        patience: &mut Patience,
    ) -> Result<Self> {
        V::post(from, flow, number, true)?;
        let mut completed = false;
        patience.until(|| {
            let arrived = has_arrived(flow, number, to)?;
            // A request that failed never arrives, and only its completion says why.
            completed |= !arrived && from.poll_send()?.is_some();
            Ok(arrived)
        })?;
        Ok(Self {
            flow,
            number,
            completed,
        })
    }

    /// Makes room for the next request, and replaces the receive that this one took.
    fn tidy<T: Wire>(
        self,
        plan: &Plan,
        from: &mut End<T>,
        to: &mut End<T>,
        patience: &mut Patience,
    ) -> Result<()> {
        patience.until(|| Ok(self.completed || from.poll_send()?.is_some()))?;
        let next = self.number + u64::from(plan.receive_depth);
        if let Some(sink) = self.flow.sink.filter(|_| next < plan.iterations) {
            to.qp.post_receive(sink, next)?;
        }
        Ok(())
    }
}

/// A write gives its target no completion, so as in perftest its last byte is watched.
#[inline(always)]
fn has_arrived<T: Wire>(flow: &Flow, number: u64, at: &mut End<T>) -> Result<bool> {
    if let Some(sink) = flow.sink {
        return at.poll_receive(sink);
    }
    let mut last = [0];
    (at.memory).read(at.landing + flow.bytes as usize - 1, &mut last)?;
    Ok(last == [flow.message(number).last_byte])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_pong_is_halved() -> Result<()> {
        let mut samples = Samples::new()?;
        (1..=1000).for_each(|nanos| samples.record(Duration::from_nanos(2 * nanos)));
        let Latency {
            min,
            median,
            mean,
            p99,
            max,
            ..
        } = samples.per_leg(2);
        assert_eq!(
            [min, median, mean, p99, max],
            [0.001, 0.5, 0.5005, 0.99, 1.0]
        );
        Ok(())
    }
}
