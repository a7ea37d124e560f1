//! From what the two ends saw to the figures of one size.

use std::ops::Range;
use std::time::Duration;

use super::kind::{Metric, Operation};
use super::plan::Plan;
use super::traffic::{Latency, Stats, rate};

pub struct Row {
    pub bytes: u32,
    /// On all QPs, one way.
    pub iterations: u64,
    pub figures: Figures,
    /// For messages that can be lost, both ways together.
    pub delivery: Option<Delivery>,
    /// The requests that went by BlueFlame, both ways together.
    pub blueflame_requests: u64,
}

pub enum Figures {
    Bandwidth(Bandwidth),
    Latency(Latency),
}

/// In messages a second, where measured.
#[derive(Clone, Copy, Default)]
pub struct Bandwidth {
    pub average: Option<f64>,
    pub peak: Option<f64>,
}

/// The messages sent and received. perftest does not tell its count, which is then `None`.
#[derive(Clone, Copy, Default)]
pub struct Delivery {
    pub sent: Option<u64>,
    pub received: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Unit {
    MebibytesPerSecond,
    GigabitsPerSecond,
}

impl Unit {
    pub fn of(self, messages_per_second: f64, bytes: u64) -> f64 {
        let scale = match self {
            Self::MebibytesPerSecond => f64::from(1 << 20),
            Self::GigabitsPerSecond => 1e9 / 8.0,
        };
        messages_per_second * bytes as f64 / scale
    }
}

impl Delivery {
    pub fn is_reported(plan: &Plan) -> bool {
        plan.may_lose() && plan.test.operation() == Operation::Send || plan.counts_writes()
    }

    pub fn lost(self) -> Option<u64> {
        Some(self.sent?.saturating_sub(self.received?))
    }
}

/// The rate of `messages` that took `time`, which a peer may have told us.
fn rate_over(messages: u64, time: &Range<Duration>) -> f64 {
    rate(messages, time.end.saturating_sub(time.start))
}

impl Bandwidth {
    pub fn sent(by: &Stats) -> Self {
        Self {
            average: Some(rate_over(by.sent, &by.sending)),
            peak: by.peak,
        }
    }

    /// The first arrival only starts the clock, so one alone has no rate.
    pub fn received(by: &Stats) -> Self {
        Self {
            average: (by.received > 1).then(|| rate_over(by.received - 1, &by.receiving)),
            peak: None,
        }
    }

    /// Only what arrived counts, at the pace of the slower end.
    fn between(plan: &Plan, from: &Stats, to: &Stats) -> Self {
        if !plan.counts_arrivals() {
            return Self::sent(from);
        }
        let sent = rate_over(from.sent.min(to.received), &from.sending);
        let received = Self::received(to).average.unwrap_or(sent);
        Self {
            average: Some(sent.min(received)),
            peak: from.peak,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        let sum = |one: Option<f64>, other: Option<f64>| Some(one? + other?);
        Self {
            average: sum(self.average, other.average),
            peak: sum(self.peak, other.peak),
        }
    }
}

impl Row {
    /// The row for two `uhca` ends. `None` if no round trip was timed.
    pub fn of(plan: &Plan, bytes: u32, [client, server]: [Stats; 2]) -> Option<Self> {
        let delivery = Delivery {
            sent: Some(client.sent.saturating_add(server.sent)),
            received: Some(client.received.saturating_add(server.received)),
        };
        let iterations = [client.sent, server.sent][plan.initiator() as usize];
        let out = Bandwidth::between(plan, &client, &server);
        let figures = match plan.test.metric() {
            Metric::Latency => Figures::Latency(client.latency.or(server.latency)?),
            _ if plan.bidirectional => {
                Figures::Bandwidth(out.plus(Bandwidth::between(plan, &server, &client)))
            }
            _ => Figures::Bandwidth(out),
        };
        Some(Self {
            bytes,
            iterations,
            blueflame_requests: client
                .blueflame_requests
                .saturating_add(server.blueflame_requests),
            figures,
            delivery: Delivery::is_reported(plan).then_some(delivery),
        })
    }
}
