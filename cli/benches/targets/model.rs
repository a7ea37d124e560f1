//! How fast the in-process model moves data, and how cheaply it starts.

use std::env;
use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use serde_json::{Value, json};

use crate::{Figure, Target, stdout_of};

/// Each time is the best of this many, since other work on the machine only ever slows a run.
const RUNS: usize = 7;
const MIB: usize = 1 << 20;
const MESSAGES: usize = 2000;

pub fn time(card: &'static str) -> Result<Vec<Figure>> {
    let (mut copied, mut written) = (0.0f64, 0.0f64);
    for _ in 0..RUNS {
        copied = copied.max(memcpy());
        written = written.max(write_bw(card)?);
    }
    let startup = stdout_of(Command::new(env::current_exe()?).args(["startup", card]))?;
    let (millis, mib): (f64, f64) = serde_json::from_slice(&startup)?;

    let figure = |name: &str, value, unit, target| Figure {
        card,
        name: name.into(),
        value,
        unit,
        target,
    };
    let ratio = written / copied;
    Ok(vec![
        figure("memcpy, 1 MiB", copied, "MiB/s", None),
        figure("write-bw, 1 MiB", written, "MiB/s", None),
        figure(
            "write-bw over memcpy",
            ratio,
            "times",
            Some(Target::AtLeast(0.25)),
        ),
        figure(
            "uhca info, wall time",
            millis,
            "ms",
            Some(Target::Below(50.0)),
        ),
        figure("uhca info, peak RSS", mib, "MiB", Some(Target::Below(64.0))),
    ])
}

fn uhca(card: &str, words: &str) -> Result<Vec<u8>> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_uhca"));
    stdout_of(
        command
            .args(words.split(' '))
            .arg(format!("--device=model:{card}")),
    )
}

/// In MiB/s.
fn memcpy() -> f64 {
    let (from, mut to) = (vec![1u8; MIB], vec![2u8; MIB]);
    let start = Instant::now();
    for _ in 0..MESSAGES {
        black_box(&mut to).copy_from_slice(black_box(&from));
    }
    MESSAGES as f64 / start.elapsed().as_secs_f64()
}

/// In MiB/s.
fn write_bw(card: &str) -> Result<f64> {
    let report = uhca(
        card,
        &format!("bench write-bw -s {MIB} -n {MESSAGES} --json"),
    )?;
    let report: Value = serde_json::from_slice(&report)?;
    (report["results"][0]["mib_per_s"].as_f64()).context("write-bw gave no bandwidth")
}

/// Prints the best wall time of `uhca info` in milliseconds, and its worst peak RSS in MiB.
pub fn startup(card: &str) -> Result<()> {
    let mut best = Duration::MAX;
    for _ in 0..RUNS {
        let start = Instant::now();
        uhca(card, "info")?;
        best = best.min(start.elapsed());
    }
    let kib = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss();
    println!("{}", json!([best.as_secs_f64() * 1e3, kib as f64 / 1024.0]));
    Ok(())
}
