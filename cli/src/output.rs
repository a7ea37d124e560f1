//! How a command reports: results on stdout, progress on stderr, and its exit status.

use std::io::{ErrorKind, Write, stderr, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result};

/// A command line that asks for what cannot be done. It exits as clap's own errors do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

impl UsageError {
    pub const STATUS: u8 = 2;
}

/// Prints a result on stdout.
pub fn print(report: String) -> Result<ExitCode> {
    match writeln!(stdout(), "{report}") {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        written => written.context("cannot write the report")?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints a line of progress, or a failure, on stderr.
pub fn remark(text: &str) {
    // One write, as many commands may share a log. With stderr gone there is nobody left to tell.
    let _ = stderr().write_all(format!("uhca: {text}\n").as_bytes());
}
