//! Scales, with their ticks at round numbers.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::Ranged;

#[derive(Clone)]
pub struct Axis {
    pub name: &'static str,
    /// Rising, each with its label. The axis runs from the first to the last.
    ticks: Vec<(f64, String)>,
}

/// 1, 2 and 5 times each power of ten, rising.
fn round_numbers() -> impl Iterator<Item = f64> {
    (-7..=12).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)))
}

/// Without the last digits' noise.
fn label(number: f64) -> String {
    (number as f32).to_string()
}

impl Axis {
    pub fn linear(name: &'static str, most: f64) -> Self {
        let step = round_numbers().find(|step| step * 6.0 >= most);
        let step = step.unwrap_or(most);
        let ticks = (0..=(most / step).ceil() as u32).map(|tick| f64::from(tick) * step);
        let ticks = ticks.map(|tick| (tick, label(tick))).collect();
        Self { name, ticks }
    }

    /// For logarithms to base 10.
    pub fn logarithmic(name: &'static str, (least, most): (f64, f64)) -> Self {
        let all = Vec::from_iter(round_numbers().map(|number| (number.log10(), label(number))));
        let first = all.iter().rposition(|tick| tick.0 <= least).unwrap_or(0);
        let last = all.iter().position(|tick| tick.0 > most).unwrap_or(first);
        let ticks = all[first..=last.max(first)].to_vec();
        Self { name, ticks }
    }

    /// For logarithms to base 2.
    pub fn sizes(largest: u32) -> Self {
        let tick = |log: u32| {
            let unit = ["", "K", "M", "G"][log as usize / 10];
            (log.into(), format!("{}{unit}", 1 << (log % 10)))
        };
        let last = largest.ilog2();
        let step = if last > 12 { 2 } else { 1 };
        Self {
            name: "bytes in a message",
            ticks: (1..last + step).step_by(step as usize).map(tick).collect(),
        }
    }

    /// For numbers of nines. Each gets the same width, so that the tail shows.
    pub fn percentiles(nines: f64) -> Self {
        let most = (nines - 0.05).ceil().max(1.0) as usize;
        let tick = |nines: usize| {
            let percent = 100.0 - 100.0 / 10f64.powi(nines as i32);
            let decimals = nines.saturating_sub(2);
            (nines as f64, format!("{percent:.decimals$}%"))
        };
        let mut ticks = Vec::from_iter((0..=most).map(tick));
        // On a longer axis it would run into the first.
        if most <= 6 {
            ticks.insert(1, (2f64.log10(), "50%".into()));
        }
        let name = "percentile";
        Self { name, ticks }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range()).map(value, pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let ticks = self.ticks.iter().map(|tick| tick.0);
        ticks
            .filter(|_| !hint.weight().allow_light_points())
            .collect()
    }

    fn range(&self) -> Range<f64> {
        match self.ticks[..] {
            [(first, _), .., (last, _)] => first..last,
            [(only, _)] => only..only + 1.0,
            [] => 0.0..1.0,
        }
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, at: &f64) -> String {
        let tick = self.ticks.iter().find(|tick| tick.0 == *at);
        tick.map(|tick| tick.1.clone()).unwrap_or_default()
    }
}
