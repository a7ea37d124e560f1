//! What our driver gives a card, set beside what Linux gives it, bit by bit.
//!
//! Both bring each card up, take the same tour of verbs, and shut it down. The model's raw trace of
//! each is [normalised](normalise), and every [difference](differ) must be [listed](listed).

mod differ;
mod listed;
mod normalise;
pub mod random;
mod raw;
pub mod self_test;

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::cards::CARDS;
use crate::harness::{Machine, boot, example};
use crate::pair::load;
use differ::{Difference, differences};
use normalise::normalise;
use raw::TraceItem;

const FILTER: &str = "uhca::raw::model";
const LISTED: &str = include_str!("../differences.txt");
/// Where each boot leaves Linux's trace, for `UHCA_LAB_TRACE` to name.
const SAVED: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/linux.trace");

pub fn finds_no_unexplained_bit() -> Result<()> {
    let ours = through_ours()?;
    let linux = match env::var_os("UHCA_LAB_TRACE") {
        Some(path) => fs::read_to_string(path).context("cannot read UHCA_LAB_TRACE")?,
        None => through_linux()?,
    };
    let (linux, ours) = (raw::parse(&linux, CARDS)?, raw::parse(&ours, CARDS)?);
    let complaints = listed::complaints(LISTED, &compare(&linux, &ours)?)?;
    ensure!(
        complaints.is_empty(),
        "mend each of these, or list it in differences.txt; Linux's trace is in {SAVED}\n{}",
        complaints.join("\n")
    );
    Ok(())
}

/// Takes what each card was given by each driver.
fn compare(linux: &[Vec<TraceItem>], ours: &[Vec<TraceItem>]) -> Result<Vec<Difference>> {
    let mut found = Vec::new();
    for (card, (linux, ours)) in CARDS.iter().zip(linux.iter().zip(ours)) {
        let linux = normalise(linux).with_context(|| format!("Linux on {}", card.name))?;
        let ours = normalise(ours).with_context(|| format!("uhca on {}", card.name))?;
        found.extend(differences(card, &linux, &ours));
    }
    Ok(found)
}

fn through_ours() -> Result<String> {
    let mut tour = Command::new(example("tour")?);
    tour.args(CARDS.iter().map(|card| card.name));
    let output = tour.env("UHCA_LOG", FILTER).output()?;
    let trace = String::from_utf8(output.stderr)?;
    let said = || Vec::from_iter(trace.lines().filter(|line| !line.contains(FILTER))).join("\n");
    ensure!(output.status.success(), "our tour failed: {}", said());
    Ok(trace)
}

fn through_linux() -> Result<String> {
    let machine = Machine {
        cards: CARDS,
        log: Some(FILTER),
        ..Machine::default()
    };
    let report = boot(&machine, |guest| {
        for (index, card) in CARDS.iter().enumerate() {
            guest.check(card.name, |guest| {
                let device = load(guest, card, index)?;
                guest.succeed(&format!("modprobe ib_umad && verbs-check tour {device}"))
            })?;
        }
        guest.check("unload", |guest| {
            guest.succeed("rmmod ib_mthca mlx4_ib mlx4_core").map(drop)
        })
    })?;
    fs::write(SAVED, &report.log)?;
    Ok(report.log)
}
