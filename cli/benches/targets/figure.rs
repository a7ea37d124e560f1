//! A measured figure beside its target, and how figures are shown.

use std::fmt;

use serde_json::{Value, json};

use crate::CARDS;

pub struct Figure {
    pub card: &'static str,
    pub name: String,
    pub value: f64,
    pub unit: &'static str,
    target: Option<Target>,
}

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Below(f64),
    AtMost(f64),
    AtLeast(f64),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Below(limit) => write!(f, "under {limit}"),
            Self::AtMost(limit) => write!(f, "at most {limit}"),
            Self::AtLeast(limit) => write!(f, "at least {limit}"),
        }
    }
}

impl Figure {
    pub fn new(
        card: &'static str,
        name: impl Into<String>,
        value: f64,
        unit: &'static str,
    ) -> Self {
        Self {
            card,
            name: name.into(),
            value,
            unit,
            target: None,
        }
    }

    pub fn below(self, limit: f64) -> Self {
        let target = Some(Target::Below(limit));
        Self { target, ..self }
    }

    pub fn at_most(self, limit: f64) -> Self {
        let target = Some(Target::AtMost(limit));
        Self { target, ..self }
    }

    pub fn at_least(self, limit: f64) -> Self {
        let target = Some(Target::AtLeast(limit));
        Self { target, ..self }
    }

    pub fn met(&self) -> Option<bool> {
        self.target.map(|target| match target {
            Target::Below(limit) => self.value < limit,
            Target::AtMost(limit) => self.value <= limit,
            Target::AtLeast(limit) => self.value >= limit,
        })
    }

    /// Three digits, or all before the point.
    pub fn shown(&self) -> String {
        let decimals = match self.value {
            0.0 | 100.0.. => 0,
            10.0.. => 1,
            _ => 2,
        };
        format!("{:.decimals$}", self.value)
    }
}

/// A row for each name and a column for each card.
pub fn table(figures: &[Figure]) -> String {
    let [first, second] = CARDS;
    let mut rows = vec![["Figure", first, second, "Unit", "Target", "Met"].map(String::from)];
    for figure in figures {
        if rows.iter().all(|[name, ..]| *name != figure.name) {
            let alike = figures.iter().filter(|other| other.name == figure.name);
            rows.push(row(&alike.collect::<Vec<_>>()));
        }
    }
    markdown(rows)
}

/// A table that reads well on a terminal too. The first row is its head.
pub fn markdown<const N: usize>(mut rows: Vec<[String; N]>) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| row[column].chars().count());
        cells.max().unwrap_or(0)
    });
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let cells = cells.map(|(cell, width)| format!(" {cell:width$} |"));
        format!("|{}\n", String::from_iter(cells))
    };
    rows.iter().map(line).collect()
}

/// The figures of one name.
fn row(figures: &[&Figure]) -> [String; 6] {
    let [first, second] = CARDS.map(|card| {
        let own = figures.iter().find(|figure| figure.card == card);
        own.map(|figure| figure.shown()).unwrap_or_default()
    });
    let targets = figures.iter().filter_map(|figure| figure.target);
    let mut targets: Vec<_> = targets.map(|target| target.to_string()).collect();
    targets.dedup();
    let (name, unit) = (figures[0].name.clone(), figures[0].unit.into());
    let (targets, met) = (targets.join(", "), verdict(figures));
    [name, first, second, unit, targets, met]
}

/// Whether all met their targets, if any has one.
pub fn verdict(figures: &[&Figure]) -> String {
    let met = figures.iter().filter_map(|figure| figure.met());
    match met.min() {
        None => "",
        Some(true) => "met",
        Some(false) => "NOT MET",
    }
    .into()
}

pub fn json(figures: &[Figure]) -> Value {
    let object = |figure: &Figure| {
        json!({
            "card": figure.card,
            "name": figure.name,
            "value": figure.value,
            "unit": figure.unit,
            "target": figure.target.map(|target| target.to_string()),
            "met": figure.met(),
        })
    };
    json!({ "kind": "model", "figures": figures.iter().map(object).collect::<Value>() })
}
