//! The figures of a row, under perftest's headings.

use serde_json::Value;

use super::Report;
use crate::bench::row::{Bandwidth, Delivery, Figures, Row, Unit};
use crate::bench::traffic::Latency;

/// One figure of a row.
pub struct Cell {
    /// `None` if the table leaves it out.
    pub heading: Option<&'static str>,
    pub key: &'static str,
    decimals: usize,
    /// Null if it was not measured.
    pub value: Value,
}

impl Cell {
    fn new(heading: &'static str, key: &'static str, value: impl Into<Value>) -> Self {
        Self {
            heading: Some(heading),
            key,
            decimals: 2,
            value: value.into(),
        }
    }

    fn shown_if(self, shown: bool) -> Self {
        Self {
            heading: self.heading.filter(|_| shown),
            ..self
        }
    }

    /// With perftest's decimals, or with more where those would show a slow run as 0.
    pub fn text(&self) -> String {
        match self.value.as_f64() {
            None => "-".into(),
            Some(_) if self.value.is_u64() => self.value.to_string(),
            Some(value) => {
                let first_digit = (value > 0.0).then(|| -value.log10().floor() as usize);
                format!("{value:.*}", self.decimals.max(first_digit.unwrap_or(0)))
            }
        }
    }
}

impl Report<'_> {
    /// Every test of bandwidth has the same keys, and so has every test of latency.
    pub(super) fn cells(&self, row: &Row) -> Vec<Cell> {
        let mut cells = vec![
            Cell::new("#bytes    ", "bytes", row.bytes),
            Cell::new("#iterations", "iterations", row.iterations),
        ];
        match &row.figures {
            Figures::Bandwidth(rates) => {
                cells.extend(bandwidth(rates, row.bytes, self.arguments.report_gbits));
            }
            Figures::Latency(times) => {
                cells.extend(latency(times, self.plan.length.time().is_some()));
            }
        }
        let counts = delivery(row.delivery.unwrap_or_default());
        cells.extend(counts.map(|cell| cell.shown_if(row.delivery.is_some())));
        cells.push(
            Cell::new("#pushed", "pushed", row.blueflame_requests)
                .shown_if(self.arguments.blueflame),
        );
        cells
    }
}

fn bandwidth(&Bandwidth { average, peak }: &Bandwidth, bytes: u32, in_gbits: bool) -> [Cell; 5] {
    let per = |unit: Unit| move |rate| unit.of(rate, bytes.into());
    let (mib, gbit) = (per(Unit::MebibytesPerSecond), per(Unit::GigabitsPerSecond));
    [
        Cell::new("BW peak[MiB/sec]", "peak_mib_per_s", peak.map(mib)).shown_if(!in_gbits),
        Cell::new("BW average[MiB/sec]", "mib_per_s", average.map(mib)).shown_if(!in_gbits),
        Cell::new("BW peak[Gb/sec]", "peak_gbit_per_s", peak.map(gbit)).shown_if(in_gbits),
        Cell::new("BW average[Gb/sec]", "gbit_per_s", average.map(gbit)).shown_if(in_gbits),
        Cell {
            decimals: 6,
            ..Cell::new("MsgRate[Mpps]", "mpps", average.map(|rate| rate / 1e6))
        },
    ]
}

fn latency(times: &Latency, is_timed: bool) -> [Cell; 8] {
    [
        Cell::new("t_min[usec]", "min_us", times.min).shown_if(!is_timed),
        Cell::new("t_max[usec]", "max_us", times.max).shown_if(!is_timed),
        Cell::new("t_typical[usec]", "p50_us", times.median).shown_if(!is_timed),
        Cell::new("t_avg[usec]", "mean_us", times.mean),
        Cell::new("t_stdev[usec]", "stdev_us", times.deviation).shown_if(!is_timed),
        Cell::new("99% percentile[usec]", "p99_us", times.p99).shown_if(!is_timed),
        Cell::new("99.9% percentile[usec]", "p99_9_us", times.p99_9).shown_if(!is_timed),
        Cell::new("tps average", "round_trips_per_s", times.rate).shown_if(is_timed),
    ]
}

fn delivery(counts: Delivery) -> [Cell; 3] {
    [
        Cell::new("#sent     ", "sent", counts.sent),
        Cell::new("#received ", "received", counts.received),
        Cell::new("#lost", "lost", counts.lost()),
    ]
}
