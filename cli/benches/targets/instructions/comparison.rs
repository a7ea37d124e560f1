//! Our counts beside those of Debian's libraries, which takes a guest, and beside the host's cycles.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::loopback::{Loopback, REQUESTS};
use super::{cells, median, rounds};
use crate::CARDS;
use crate::figure::{Figure, markdown, verdict};
use crate::programs::{UHCA, stdout_of};

const TIMED_ROUNDS: usize = 31;
const COLUMNS: [&str; 9] = [
    "Card",
    "Step",
    "Debian's",
    "Safe API",
    "Ratio",
    "TSC cycles",
    "Our libibverbs",
    "Ratio",
    "Met",
];

/// The new figures, and a table with a row for each card and step. `counts` are the safe API's.
pub fn compare(counts: &[Figure]) -> Result<(Vec<Figure>, String)> {
    let (guest, mut figures) = (counts_in_the_guest()?, Vec::new());
    let mut rows = vec![COLUMNS.map(String::from)];
    for card in CARDS {
        let counts = counts.iter().filter(|count| count.card == card);
        for ((cell, safe), cycles) in cells().zip(counts).zip(cycles(card)?) {
            let of = |library: &str| {
                (guest[card][library][&cell].as_f64())
                    .with_context(|| format!("the guest has no count of {cell} for {library}"))
            };
            let (debian, ours) = (of("debian")?, of("uhca")?);
            let figure =
                |what, value, unit| Figure::new(card, format!("{cell}: {what}"), value, unit);
            let mut through_c = figure("our libibverbs over Debian's", ours / debian, "times");
            if !cell.starts_with("post_recv") {
                through_c = through_c.at_most(1.0);
            }
            let new = [
                figure("Debian's library", debian, "instructions"),
                figure("safe API over Debian's", safe.value / debian, "times").at_most(0.5),
                figure("safe API on the host", cycles, "TSC cycles"),
                figure("our libibverbs in the guest", ours, "instructions"),
                through_c,
            ];
            let [debian, safe_ratio, cycles, ours, ratio] = new.each_ref().map(Figure::shown);
            let (card, safe, met) = (card.into(), safe.shown(), verdict(&new.each_ref()));
            rows.push([
                card, cell, debian, safe, safe_ratio, cycles, ours, ratio, met,
            ]);
            figures.extend(new);
        }
    }
    Ok((figures, markdown(rows)))
}

/// What `tests/lab/costs.rs` prints.
fn counts_in_the_guest() -> Result<Value> {
    let output = stdout_of(
        Command::new(env!("CARGO"))
            .args("test --locked --quiet --workspace --test lab -- --ignored costs".split(' '))
            .env("UHCA_LAB_BIN", UHCA),
    )?;
    let output = String::from_utf8(output)?;
    let line = output.lines().find(|line| line.starts_with('{'));
    Ok(line.context("the lab printed no counts")?.parse()?)
}

/// The median ticks of the time-stamp counter for a request of each cell.
fn cycles(card: &str) -> Result<Vec<f64>> {
    let (mut loopback, mut ticks) = (Loopback::new(card)?, Vec::new());
    for _ in 0..TIMED_ROUNDS {
        rounds(&mut loopback, &mut |step| {
            let start = time_stamp()?;
            step()?;
            ticks.push(time_stamp()? - start);
            Ok(())
        })?;
    }
    let of = |cell| {
        let own = ticks.iter().skip(cell).step_by(cells().count());
        median(own.map(|&ticks| ticks as f64 / REQUESTS as f64).collect())
    };
    Ok((0..cells().count()).map(of).collect())
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn time_stamp() -> Result<u64> {
    // SAFETY: every such processor has the instruction, which touches no memory.
    Ok(unsafe { std::arch::x86_64::_rdtsc() })
}

#[cfg(not(target_arch = "x86_64"))]
fn time_stamp() -> Result<u64> {
    anyhow::bail!("cycles are counted only on x86-64")
}
