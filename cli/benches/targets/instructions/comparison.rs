//! Our counts beside those of Debian's libraries, which takes a guest, and beside the host's cycles.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::rig::{REQUESTS, Rig};
use super::{cells, rounds};
use crate::{CARDS, Figure, stdout_of};

const TIMED_ROUNDS: usize = 31;

/// `counts` are the driver's, on every card.
pub fn compare(counts: &[Figure]) -> Result<Vec<Figure>> {
    let (guest, mut figures) = (counts_in_the_guest()?, Vec::new());
    for card in CARDS {
        for (cell, cycles) in cells().zip(cycles(card)?) {
            let of = |library: &str| {
                (guest[card][library][&cell].as_f64())
                    .with_context(|| format!("the guest has no count of {cell} for {library}"))
            };
            let ours = (counts.iter()).find(|count| count.card == card && count.name == cell);
            let (ours, debian) = (ours.context("no such count")?.value, of("debian")?);
            let figure =
                |what, value, unit| Figure::new(card, format!("{cell}: {what}"), value, unit);
            figures.extend([
                figure("host", cycles, "cycles"),
                figure("Debian's library", debian, "instructions"),
                figure("ours over Debian's", ours / debian, "times").at_most(0.5),
            ]);
        }
    }
    Ok(figures)
}

/// What `tests/lab/costs.rs` prints.
fn counts_in_the_guest() -> Result<Value> {
    let output = stdout_of(
        Command::new(env!("CARGO"))
            .args("test --locked --quiet --workspace --test lab -- --ignored costs".split(' '))
            .env("UHCA_LAB_BIN", env!("CARGO_BIN_EXE_uhca")),
    )?;
    let output = String::from_utf8(output)?;
    let line = output.lines().find(|line| line.starts_with('{'));
    Ok(line.context("the lab printed no counts")?.parse()?)
}

/// The median ticks of the time-stamp counter for a request of each cell.
fn cycles(card: &str) -> Result<Vec<f64>> {
    let (mut rig, mut ticks) = (Rig::new(card)?, Vec::new());
    for _ in 0..TIMED_ROUNDS {
        rounds(&mut rig, &mut |step| {
            let start = time_stamp()?;
            step()?;
            ticks.push(time_stamp()? - start);
            Ok(())
        })?;
    }
    let median = |cell| {
        let mut own: Vec<_> = ticks.iter().skip(cell).step_by(cells().count()).collect();
        own.sort();
        *own[TIMED_ROUNDS / 2] as f64 / REQUESTS as f64
    };
    Ok((0..cells().count()).map(median).collect())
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
