//! From what the two ends saw to the figures of one size.

use super::plan::Plan;
use super::samples::Latency;
use super::test::{Metric, Operation};
use super::timeline::rate;
use super::traffic::Tally;

pub struct Row {
    pub bytes: u32,
    /// On all QPs, one way.
    pub iterations: u64,
    pub figures: Figures,
    /// For sends that can be lost, both ways together.
    pub delivery: Option<Delivery>,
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

/// perftest does not tell its count.
#[derive(Clone, Copy)]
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
        plan.may_lose() && plan.test.operation() == Operation::Send
    }

    pub fn lost(self) -> Option<u64> {
        Some(self.sent?.saturating_sub(self.received?))
    }
}

impl Bandwidth {
    pub fn sent(by: &Tally) -> Self {
        Self {
            average: Some(rate(by.sent, by.sending)),
            peak: by.peak,
        }
    }

    pub fn received(by: &Tally) -> Self {
        Self {
            average: Some(rate(by.received, by.receiving)),
            peak: None,
        }
    }

    /// Only what arrived counts, and the time of whichever end took longer.
    fn between(plan: &Plan, from: &Tally, to: &Tally) -> Self {
        if !plan.counts_arrivals() {
            return Self::sent(from);
        }
        Self {
            average: Some(rate(
                from.sent.min(to.received),
                from.sending.max(to.receiving),
            )),
            peak: from.peak.filter(|_| to.received >= from.sent),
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
    /// `None` if no round trip was timed.
    pub fn of(plan: &Plan, bytes: u32, [client, server]: [Tally; 2]) -> Option<Self> {
        let delivery = Delivery {
            sent: Some(client.sent.saturating_add(server.sent)),
            received: Some(client.received.saturating_add(server.received)),
        };
        let iterations = [client.sent, server.sent][plan.leader() as usize];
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
            figures,
            delivery: Delivery::is_reported(plan).then_some(delivery),
        })
    }
}
