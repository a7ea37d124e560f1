//! The counts when they were last accepted, and how far they may grow.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::figure::Figure;

pub const UNIT: &str = "instructions";
const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/counts.json");
const ALLOWED_GROWTH: f64 = 1.05;

/// Gives a count its limit. One that was never accepted has a limit of 0.
pub fn apply(count: Figure) -> Result<Figure> {
    let read = || -> Result<Value> { Ok(serde_json::from_slice(&fs::read(FILE)?)?) };
    let all = read().with_context(|| format!("cannot read {FILE}"))?;
    let accepted = all[count.card][&count.name].as_f64().unwrap_or(0.0);
    Ok(count.at_most((accepted * ALLOWED_GROWTH * 10.0).floor() / 10.0))
}

/// Makes the counts among `figures` those that later runs are held to.
pub fn accept(figures: &[Figure]) -> Result<()> {
    let mut all = json!({});
    for count in figures.iter().filter(|figure| figure.unit == UNIT) {
        all[count.card][&count.name] = ((count.value * 10.0).round() / 10.0).into();
    }
    Ok(fs::write(FILE, format!("{all:#}\n"))?)
}
