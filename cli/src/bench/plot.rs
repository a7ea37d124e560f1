//! `--plot`: a sweep of sizes, or one size's latencies, as SVG.

use anyhow::{Context, Result};
use plotters::coord::combinators::WithKeyPoints;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use super::report::Report;
use super::row::{Bandwidth, Figures, Row, Unit};
use super::samples::Latency;
use crate::cards::label;

const PIXELS: (u32, u32) = (760, 440);
const FONT: &str = "sans-serif";
/// They differ to every kind of colour vision.
const COLOURS: [RGBColor; 3] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
];
/// Figures can come from a peer, and an axis needs them to be sane.
const SANE: [f64; 2] = [1e-6, 1e12];

type Line = (&'static str, Vec<(f64, f64)>);

/// A scale, with a label at each of its ticks. One that is logarithmic is given logarithms.
struct Axis {
    name: &'static str,
    ticks: Vec<(f64, String)>,
}

struct Chart {
    x: Axis,
    y: Axis,
    lines: Vec<Line>,
    is_sweep: bool,
}

pub fn draw(report: &Report) -> Result<String> {
    let (plan, rows) = (report.plan, &report.rows[..]);
    let (what, chart) = match rows {
        [] => anyhow::bail!("this end has no figures to plot; give --plot to the client"),
        [
            Row {
                bytes,
                iterations,
                figures: Figures::Latency(latency),
                ..
            },
        ] => (
            format!("{iterations} messages of {bytes} bytes"),
            distribution(latency),
        ),
        [
            Row {
                figures: Figures::Latency(_),
                ..
            },
            ..,
        ] => ("latency by size".into(), latency_sweep(rows)),
        _ => (
            "bandwidth by size".into(),
            bandwidth_sweep(rows, report.arguments.unit()),
        ),
    };
    let card = report.cards.own.info();
    let notice = if card.address.is_none() {
        ". Software model, not a card"
    } else {
        ""
    };
    let title = format!("{} on {}: {what}", plan.test, plan.connection);
    let setting = format!(
        "{} to {}, MTU {}{notice}",
        label(card),
        report.far_end().0,
        plan.mtu.bytes()
    );
    chart
        .render(&title, &setting)
        .context("cannot draw the plot")
}

fn sane(figure: f64) -> f64 {
    figure.clamp(SANE[0], SANE[1])
}

/// One line of a sweep, through the rows that have its figure.
fn sweep(name: &'static str, rows: &[Row], figure: impl Fn(&Row) -> Option<f64>) -> Line {
    let point = |row: &Row| Some((f64::from(row.bytes).log2(), figure(row)?));
    (name, rows.iter().filter_map(point).collect())
}

fn sizes(rows: &[Row]) -> Axis {
    let last = rows.last().map_or(1, |row| row.bytes.ilog2());
    let tick = |log: u32| {
        (
            log.into(),
            format!(
                "{}{}",
                1 << (log % 10),
                ["", "K", "M", "G"][log as usize / 10]
            ),
        )
    };
    let step = if last > 12 { 2 } else { 1 };
    Axis {
        name: "bytes in a message",
        ticks: (1..last + step).step_by(step as usize).map(tick).collect(),
    }
}

fn bandwidth_sweep(rows: &[Row], unit: Unit) -> Chart {
    let line = |name, rate: fn(&Bandwidth) -> Option<f64>| {
        sweep(name, rows, |row| match &row.figures {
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
    let most = extremes(&lines).1.max(SANE[0]);
    let step = round_numbers()
        .find(|step| step * 6.0 >= most)
        .unwrap_or(most);
    let ticks = (0..=(most / step).ceil() as u32).map(|tick| f64::from(tick) * step);
    let ticks = ticks
        .map(|tick| (tick, (tick as f32).to_string()))
        .collect();
    Chart {
        x: sizes(rows),
        y: Axis { name, ticks },
        lines,
        is_sweep: true,
    }
}

fn latency_sweep(rows: &[Row]) -> Chart {
    let line = |name, time: fn(&Latency) -> f64| {
        sweep(name, rows, |row| match &row.figures {
            Figures::Latency(times) => Some(sane(time(times)).log10()),
            Figures::Bandwidth(_) => None,
        })
    };
    let lines = vec![
        line("median", |times| times.median),
        line("99%", |times| times.p99),
        line("99.9%", |times| times.p99_9),
    ];
    Chart {
        x: sizes(rows),
        y: microseconds(&lines),
        lines,
        is_sweep: true,
    }
}

/// Each nine gets the same width, so that the tail shows.
fn distribution(latency: &Latency) -> Chart {
    let point = |&(nines, time): &(f64, f64)| (nines.clamp(0.0, 12.0), sane(time).log10());
    let points: Vec<_> = latency.curve.iter().map(point).collect();
    let most = points
        .last()
        .map_or(1.0, |(nines, _)| (nines - 0.05).ceil().max(1.0)) as usize;
    let tick = |nines: usize| {
        let percent = 100.0 - 100.0 / 10f64.powi(nines as i32);
        (
            nines as f64,
            format!("{percent:.*}%", nines.saturating_sub(2)),
        )
    };
    let mut ticks: Vec<_> = (0..=most).map(tick).collect();
    // On a longer axis it would run into the first.
    if most <= 6 {
        ticks.insert(1, (2f64.log10(), "50%".into()));
    }
    let lines = vec![("latency", points)];
    Chart {
        x: Axis {
            name: "percentile",
            ticks,
        },
        y: microseconds(&lines),
        lines,
        is_sweep: false,
    }
}

/// 1, 2 and 5 times each power of ten, rising.
fn round_numbers() -> impl Iterator<Item = f64> {
    (-7..=12).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)))
}

fn extremes(lines: &[Line]) -> (f64, f64) {
    let figures = lines.iter().flat_map(|(_, points)| points).map(|&(_, y)| y);
    figures.fold((f64::MAX, f64::MIN), |(least, most), y| {
        (least.min(y), most.max(y))
    })
}

fn microseconds(lines: &[Line]) -> Axis {
    let (least, most) = extremes(lines);
    let all: Vec<_> = round_numbers()
        .map(|time| (time.log10(), (time as f32).to_string()))
        .collect();
    let first = all
        .iter()
        .rposition(|(tick, _)| *tick <= least)
        .unwrap_or(0);
    let last = all
        .iter()
        .position(|(tick, _)| *tick > most)
        .unwrap_or(first)
        .max(first);
    Axis {
        name: "microseconds",
        ticks: all[first..=last].to_vec(),
    }
}

/// An axis as plotters takes it.
struct Scale(WithKeyPoints<RangedCoordf64>);

impl Ranged for Scale {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        self.0.map(value, pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        self.0.key_points(hint)
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.0.range()
    }
}

impl Axis {
    fn scale(&self) -> Scale {
        let ticks: Vec<f64> = self.ticks.iter().map(|(tick, _)| *tick).collect();
        let first = ticks.first().copied().unwrap_or(0.0);
        let last = ticks.last().copied().filter(|&last| last > first);
        Scale((first..last.unwrap_or(first + 1.0)).with_key_points(ticks))
    }

    fn label(&self, at: f64) -> String {
        let tick = self.ticks.iter().find(|(tick, _)| *tick == at);
        tick.map(|(_, text)| text.clone()).unwrap_or_default()
    }
}

impl Chart {
    fn render(&self, title: &str, setting: &str) -> Result<String> {
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, PIXELS).into_drawing_area();
            page.fill(&WHITE)?;
            let page = page
                .margin(8, 0, 0, 0)
                .titled(title, (FONT, 22))?
                .titled(setting, (FONT, 15))?;
            let mut chart = ChartBuilder::on(&page)
                .margin(14)
                .margin_top(28)
                .margin_right(36)
                .x_label_area_size(44)
                .y_label_area_size(68)
                .build_cartesian_2d(self.x.scale(), self.y.scale())?;
            (chart.configure_mesh())
                .bold_line_style(RGBColor(225, 225, 225))
                .label_style((FONT, 15))
                .x_desc(self.x.name)
                .y_desc(self.y.name)
                .x_label_formatter(&|at| self.x.label(*at))
                .y_label_formatter(&|at| self.y.label(*at))
                .draw()?;
            let lines = self
                .lines
                .iter()
                .zip(COLOURS)
                .filter(|((_, points), _)| !points.is_empty());
            for (((name, points), colour), left) in lines.zip((82..).step_by(110)) {
                let stroke = colour.stroke_width(2);
                chart.draw_series(LineSeries::new(points.clone(), stroke))?;
                if self.is_sweep {
                    // Above the chart, where it hides no point.
                    page.draw(&PathElement::new([(left, 12), (left + 20, 12)], stroke))?;
                    page.draw(&Text::new(*name, (left + 26, 6), (FONT, 15)))?;
                    chart.draw_series(
                        points
                            .iter()
                            .map(|&point| Circle::new(point, 3, colour.filled())),
                    )?;
                }
            }
            page.present()?;
        }
        Ok(svg)
    }
}
