//! Counting with callgrind, which can leave the model out.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::programs::stdout_of;

const MODEL_ENTRY: &str = "uhca::pci::bar::Callee::write";

/// What callgrind wrote of one call.
pub struct Dump(String);

/// Has `valgrind` run `program`, and returns a dump for each call of the function `counted`.
pub fn dumps(mut valgrind: Command, counted: &str, program: &[&OsStr]) -> Result<Vec<Dump>> {
    let dir = tempfile::tempdir()?;
    stdout_of(
        valgrind
            .current_dir(&dir)
            .args(["--quiet", "--tool=callgrind", "--callgrind-out-file=counts"])
            .arg("--compress-strings=no")
            // Counting is on inside the first function, and off again inside the second.
            .arg(format!("--toggle-collect={counted}"))
            .arg(format!("--toggle-collect={MODEL_ENTRY}"))
            .arg(format!("--zero-before={counted}"))
            .arg(format!("--dump-after={counted}"))
            .args(program),
    )?;
    let files = (1..).map(|number| dir.path().join(format!("counts.{number}")));
    let files = files.take_while(|file| file.exists());
    files
        .map(|file| Ok(Dump(fs::read_to_string(file)?)))
        .collect()
}

impl Dump {
    /// Whether `function` ran.
    pub fn has(&self, function: &str) -> bool {
        (self.0.lines()).any(|line| line.strip_prefix("fn=") == Some(function))
    }

    /// The instructions for each of so many `requests`.
    pub fn each_of(&self, requests: usize) -> Result<f64> {
        let total = self.0.lines().find_map(|line| line.strip_prefix("totals:"));
        let total: usize = total.context("callgrind gave no total")?.trim().parse()?;
        ensure!(total > requests, "callgrind counted next to nothing");
        Ok(total as f64 / requests as f64)
    }
}
