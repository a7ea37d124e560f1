//! One size against perftest, which tells only some of what it saw.

use anyhow::{Result, ensure};

use super::Session;
use crate::bench::Interrupted;
use crate::bench::kind::Metric;
use crate::bench::peer::{Peer, Summary};
use crate::bench::row::{Bandwidth, Delivery, Figures, Row};
use crate::bench::traffic::Pass;

impl Session<'_> {
    pub(super) fn measure_with_perftest(
        &mut self,
        warm_up: &Pass,
        pass: &Pass,
        place: usize,
    ) -> Result<Option<Row>> {
        let (plan, side, bytes) = (self.plan, self.ends[0].side(), pass.bytes);
        if plan.warm_up > 0 {
            self.play(warm_up, None)?;
        }
        ensure!(!self.watch.heed_signals(), Interrupted);
        if let Peer::Perftest(rounds) = &mut self.watch.peer {
            rounds.begin_size(plan)?;
        }
        let own = self.play(pass, Some(place))?.remove(0);
        let sends = plan.makes_requests(side);
        let receives = plan.counts_arrivals() && plan.makes_requests(side.other());
        ensure!(
            !receives || own.received > 0 || self.watch.is_halted,
            "no message arrived"
        );
        ensure!(
            own.received <= plan.total(plan.length).unwrap_or(u64::MAX),
            "more messages arrived than -n allows for"
        );
        let summary = |messages, bandwidth| Summary {
            bytes: bytes.into(),
            messages,
            bandwidth,
        };
        let out = sends.then(|| summary(own.sent, Bandwidth::sent(&own)));
        let ours = out.unwrap_or(summary(0, Bandwidth::default()));
        let told = match &mut self.watch.peer {
            Peer::Perftest(rounds) if !self.watch.is_halted => {
                rounds.end_size(plan, &ours, self.unit)?
            }
            _ => None,
        };
        let back =
            told.or((own.received > 0).then(|| summary(own.received, Bandwidth::received(&own))));

        // The server of a one-sided test has only what the client tells it.
        let directions = || out.into_iter().chain(back);
        let figures = match plan.test.metric() {
            Metric::Latency => own.latency.clone().map(Figures::Latency),
            Metric::Bandwidth => directions()
                .map(|way| way.bandwidth)
                .reduce(Bandwidth::plus)
                .map(Figures::Bandwidth),
        };
        let delivery = match receives {
            true => Delivery {
                sent: plan.total(plan.length).filter(|_| !self.watch.is_halted),
                received: Some(own.received),
            },
            false => Delivery {
                sent: Some(own.sent),
                received: None,
            },
        };
        let row = figures.zip(directions().next());
        Ok(row.map(|(figures, first)| Row {
            bytes,
            iterations: first.messages,
            pushed: own.pushed,
            figures,
            delivery: Delivery::is_reported(plan).then_some(delivery),
        }))
    }
}
