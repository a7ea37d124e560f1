//! Checks that run the suites of `verbs-check`, our own program on libibverbs.

use anyhow::{Result, ensure};

use crate::harness::Guest;
use crate::pair::Pair;

/// Runs every case of a suite but those `left_out`.
pub fn suite(guest: &mut Guest, pair: &Pair, name: &str, left_out: &[&str]) -> Result<()> {
    let mut command = format!("verbs-check {name} {}", pair.devices.join(" "));
    command.extend(left_out.iter().map(|case| format!(" '{case}'")));
    guest.check(&format!("verbs-check {name}"), |guest| {
        let output = guest.succeed(&command)?;
        let passed = output.stdout.ends_with("every case passed\n");
        ensure!(passed && output.stderr.is_empty(), "no clean pass{output}");
        Ok(())
    })
}
