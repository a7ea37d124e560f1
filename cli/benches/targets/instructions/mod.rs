//! What the driver spends on a request: instructions, as callgrind counts them, and registers.

mod comparison;
mod rig;

use std::hint::black_box;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
pub use comparison::compare;
use rig::{LONG_BATCH, Meter, REQUESTS, Rig, STEPS};

use crate::{CARDS, Figure, stdout_of};

/// Each card's counts when they were last accepted, in the order of [`cells`]. A change that moves
/// them on purpose changes these, and the table in `docs/performance.md`.
const RECORDED: [[f64; 8]; CARDS.len()] = [
    [97.1, 95.0, 48.1, 100.0, 62.1, 55.6, 34.7, 69.0],
    [79.1, 95.0, 48.1, 96.0, 58.4, 49.8, 34.7, 63.6],
];
const ALLOWED_GROWTH: f64 = 1.05;

const COUNTED: &str = "targets::instructions::counted";
const MODEL_ENTRY: &str = "uhca::pci::bar::Callee::write";

/// The name of each step that [`rounds`] takes.
fn cells() -> impl Iterator<Item = String> {
    let steps = |batch| STEPS.map(|step| format!("{step}, batch {batch}"));
    [1, LONG_BATCH].into_iter().flat_map(steps)
}

fn rounds(rig: &mut Rig, measure: Meter<'_>) -> Result<()> {
    rig.round::<1>(measure)?;
    rig.round::<LONG_BATCH>(measure)
}

/// The figures that are the same on a busy machine.
pub fn count(card: &'static str) -> Result<Vec<Figure>> {
    let mut figures = instructions(card)?;
    figures.extend(registers(card)?);
    Ok(figures)
}

fn instructions(card: &'static str) -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir()?;
    stdout_of(
        Command::new("valgrind")
            .current_dir(&folder)
            .args(["--quiet", "--tool=callgrind", "--callgrind-out-file=counts"])
            // Counting is on inside the first function, and off again inside the second.
            .arg(format!("--toggle-collect={COUNTED}"))
            .arg(format!("--toggle-collect={MODEL_ENTRY}"))
            .arg(format!("--zero-before={COUNTED}"))
            .arg(format!("--dump-after={COUNTED}"))
            .arg(env::current_exe()?)
            .args(["exercise", card]),
    )?;

    let place = CARDS.iter().position(|&known| known == card);
    let recorded = RECORDED[place.context("no such card")?];
    let figure = |(dump, (name, recorded)): (u8, (String, f64))| {
        let dump = fs::read_to_string(folder.path().join(format!("counts.{dump}")));
        let total = total(&dump.with_context(|| format!("callgrind did not count {name}"))?)?;
        let limit = (recorded * ALLOWED_GROWTH * 10.0).floor() / 10.0;
        let each = total as f64 / REQUESTS as f64;
        Ok(Figure::new(card, name, each, "instructions").at_most(limit))
    };
    (1..).zip(cells().zip(recorded)).map(figure).collect()
}

fn total(dump: &str) -> Result<usize> {
    let total = dump.lines().find_map(|line| line.strip_prefix("totals:"));
    let total = total.context("callgrind gave no total")?.trim().parse()?;
    ensure!(total > REQUESTS, "callgrind counted next to nothing");
    Ok(total)
}

/// Callgrind knows this by its name.
#[inline(never)]
fn counted(step: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(black_box(step)())
}

pub fn exercise(card: &str) -> Result<()> {
    rounds(&mut Rig::new(card)?, &mut counted)
}

/// The accesses to the card's BARs, by the model's counters.
fn registers(card: &'static str) -> Result<[Figure; 3]> {
    let mut rig = Rig::new(card)?;
    let (slot, mut writes, mut reads) = (rig.slot.clone(), Vec::new(), 0);
    rig.round::<LONG_BATCH>(&mut |step| {
        let before = slot.counters();
        step()?;
        writes.push(slot.counters().register_writes - before.register_writes);
        reads += slot.counters().register_reads - before.register_reads;
        Ok(())
    })?;
    let figure = |name, count: u64| {
        let batches = (REQUESTS / LONG_BATCH) as f64;
        Figure::new(card, name, count as f64 / batches, "per batch")
    };
    Ok([
        figure("register writes, post_send", writes[0]).at_most(1.0),
        figure(
            "register writes, post_recv and poll",
            writes[1..].iter().sum(),
        )
        .at_most(0.0),
        figure("register reads, post and poll", reads).at_most(0.0),
    ])
}
