//! Bandwidth: the send queue is kept full.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::end::End;
use super::plan::Plan;
use super::verb::{Flow, Verb};
use super::wire::Wire;

/// As in perftest, a longer run has no peak: finding it takes memory, and quadratic time.
const MOST_ITERATIONS_WITH_PEAK: u64 = 20_000;

/// Rates, in messages a second.
pub struct Bandwidth {
    pub average: f64,
    pub peak: Option<f64>,
}

pub fn stream<T: Wire, V: Verb<T>>(
    plan: &Plan,
    flow: &Flow,
    near: &mut End<T>,
    far: &mut End<T>,
) -> Result<Bandwidth> {
    let (total, group) = (plan.iterations, u64::from(plan.signal_every));
    let (send_depth, receive_depth) = (u64::from(plan.send_depth), u64::from(plan.receive_depth));
    let mut timeline = (total <= MOST_ITERATIONS_WITH_PEAK).then(|| Timeline::new(total, group));
    let mut patience = plan.patience.clone();
    let (mut posted, mut completed, mut group_end) = (0, 0, 0);
    // Messages that take no receive are not waited for.
    let mut received = if flow.sink.is_some() { 0 } else { total };

    let start = Instant::now();
    while completed < total || received < total {
        let before = (completed, received);
        // Never past the receives, for want of which UC and UD would drop a message.
        let room = (completed + send_depth).min(received.saturating_add(receive_depth));
        while posted < room.min(total) {
            if posted == group_end {
                group_end = total.min(posted + group);
                if let Some(timeline) = &mut timeline {
                    timeline.begun.push((posted, start.elapsed()));
                }
            }
            V::post(near, flow, posted, posted + 1 == group_end)?;
            posted += 1;
        }
        while completed < posted
            && let Some(number) = near.poll_send()?
        {
            completed = number + 1;
            if let Some(timeline) = &mut timeline {
                timeline.ended.push((completed, start.elapsed()));
            }
        }
        while let Some(sink) = flow.sink
            && received < posted
            && far.poll_receive(sink)?
        {
            if received + receive_depth < total {
                far.qp.post_receive(sink, received + receive_depth)?;
            }
            received += 1;
        }
        patience
            .turn((completed, received) != before)
            .with_context(|| format!("after {} of {total} messages", completed.min(received)))?;
    }
    Ok(Bandwidth {
        average: rate(total, start.elapsed()),
        peak: timeline.map(|timeline| timeline.peak()),
    })
}

fn rate(messages: u64, time: Duration) -> f64 {
    messages as f64 / time.max(Duration::from_nanos(1)).as_secs_f64()
}

/// When each group of requests, up to a signalled one, began and ended, and the count of messages
/// before that moment.
struct Timeline {
    begun: Vec<(u64, Duration)>,
    ended: Vec<(u64, Duration)>,
}

impl Timeline {
    fn new(messages: u64, group: u64) -> Self {
        let groups = messages.div_ceil(group) as usize;
        Self {
            begun: Vec::with_capacity(groups),
            ended: Vec::with_capacity(groups),
        }
    }

    /// The best rate of any run of groups, from its first post to its last completion.
    fn peak(&self) -> f64 {
        let runs = (self.begun.iter().enumerate()).flat_map(|(index, &(first, begun))| {
            let ends = self.ended.iter().skip(index);
            ends.map(move |&(last, ended)| rate(last - first, ended.saturating_sub(begun)))
        });
        runs.fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_the_best_run_of_groups() {
        let at = |(messages, seconds)| (messages, Duration::from_secs(seconds));
        let timeline = Timeline {
            begun: [(0, 0), (100, 10), (200, 11), (300, 12)].map(at).into(),
            ended: [(100, 10), (200, 13), (300, 14), (350, 30)].map(at).into(),
        };
        assert_eq!(timeline.peak(), 200.0 / 4.0);
    }

    #[test]
    fn a_week_at_line_rate_adds_up() {
        const WEEK: u64 = 7 * 24 * 3600;
        assert_eq!(rate(WEEK * 40_000_000, Duration::from_secs(WEEK)), 40e6);
    }
}
