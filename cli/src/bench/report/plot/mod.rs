//! `--plot`: a sweep of sizes, or one size's latencies, as SVG.

mod axis;
mod chart;

use anyhow::{Context, Result, bail};

use axis::Axis;
use chart::{Chart, Line};

use super::Report;
use crate::bench::row::{Bandwidth, Figures, Row, Unit};
use crate::bench::traffic::Latency;
use crate::cards::label;

impl Report<'_> {
    pub fn plot(&self) -> Result<String> {
        let (plan, rows) = (self.plan, &self.rows[..]);
        let Some(first) = rows.first() else {
            bail!("this end has no figures to plot; give --plot to the client");
        };
        let time = match plan.test.is_ping_pong() {
            true => "half a round trip, µs (log scale)",
            false => "round trip, µs (log scale)",
        };
        let (what, chart) = match &first.figures {
            Figures::Latency(latency) if rows.len() == 1 => (
                format!("{} messages of {} bytes", first.iterations, first.bytes),
                distribution(latency, time),
            ),
            Figures::Latency(_) => ("latency by size".into(), latency_sweep(rows, time)),
            Figures::Bandwidth(_) => {
                let ways = if plan.bidirectional { "two-way " } else { "" };
                let chart = bandwidth_sweep(rows, self.arguments.unit());
                (format!("{ways}bandwidth by size"), chart)
            }
        };
        let title = format!("{} on {}: {what}", plan.test, plan.connection);
        (chart.render(&title, &self.setting())).context("cannot draw the plot")
    }

    fn setting(&self) -> String {
        let (card, mtu) = (self.cards.own.info(), self.plan.mtu.bytes());
        let mut setting = format!("{} to {}, MTU {mtu}", label(card), self.far_end().0);
        if self.interrupted {
            setting += ", interrupted";
        }
        if card.address.is_none() {
            setting += ". Software model, not a card";
        }
        setting
    }
}

/// Figures can come from a peer, and an axis needs them to be sane.
fn sane(figure: f64) -> f64 {
    figure.clamp(1e-6, 1e12)
}

/// One line of a sweep, through the rows that have its figure.
fn line(name: &'static str, rows: &[Row], figure: impl Fn(&Row) -> Option<f64>) -> Line {
    let point = |row: &Row| Some((f64::from(row.bytes).log2(), figure(row)?));
    let points = rows.iter().filter_map(point).collect();
    Line { name, points }
}

fn sweep(rows: &[Row], y: Axis, lines: Vec<Line>) -> Chart {
    Chart {
        x: Axis::sizes(rows.last().map_or(2, |row| row.bytes)),
        y,
        lines,
        is_sweep: true,
    }
}

fn bandwidth_sweep(rows: &[Row], unit: Unit) -> Chart {
    let line = |name, rate: fn(&Bandwidth) -> Option<f64>| {
        line(name, rows, |row| match &row.figures {
            Figures::Bandwidth(rates) => Some(sane(unit.of(rate(rates)?, row.bytes.into()))),
            Figures::Latency(_) => None,
        })
    };
    let lines = vec![
        line("average", |rates| rates.average),
        line("peak", |rates| rates.peak),
    ];
    let name = match unit {
        Unit::MebibytesPerSecond => "MiB/s",
        Unit::GigabitsPerSecond => "Gb/s",
    };
    sweep(rows, Axis::linear(name, sane(extremes(&lines).1)), lines)
}

fn latency_sweep(rows: &[Row], name: &'static str) -> Chart {
    // With too few samples a percentile is just the slowest one.
    let line = |name, samples, time: fn(&Latency) -> f64| {
        line(name, rows, |row| match &row.figures {
            Figures::Latency(times) if row.iterations >= samples => Some(sane(time(times)).log10()),
            _ => None,
        })
    };
    let lines = vec![
        line("median", 1, |times| times.median),
        line("99%", 100, |times| times.p99),
        line("99.9%", 1000, |times| times.p99_9),
    ];
    sweep(rows, Axis::logarithmic(name, extremes(&lines)), lines)
}

fn distribution(latency: &Latency, name: &'static str) -> Chart {
    let point = |&(nines, time): &(f64, f64)| (nines.clamp(0.0, 12.0), sane(time).log10());
    let points = Vec::from_iter(latency.curve.iter().map(point));
    let x = Axis::percentiles(points.last().map_or(0.0, |&(nines, _)| nines));
    let lines = vec![Line { name, points }];
    Chart {
        x,
        y: Axis::logarithmic(name, extremes(&lines)),
        lines,
        is_sweep: false,
    }
}

fn extremes(lines: &[Line]) -> (f64, f64) {
    let figures = lines.iter().flat_map(|line| &line.points).map(|&(_, y)| y);
    figures.fold((f64::MAX, f64::MIN), |(least, most), y| {
        (least.min(y), most.max(y))
    })
}
