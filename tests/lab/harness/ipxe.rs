//! iPXE as the guest: it runs a script, and talks on the firmware's serial console.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use uhca_tests::child::Child;

use super::process::{self, Line};

/// For all that a script does between two pauses.
const LIMIT: Duration = Duration::from_secs(120);
const PAUSED: &str = "lab-paused";

pub struct Ipxe {
    pub(super) qemu: Child,
    pub(super) console: Line,
}

impl Ipxe {
    /// The lines of a script that wait for [`Self::resume`]. iPXE goes on serving its ports.
    pub fn pause() -> String {
        format!("echo {PAUSED}\nprompt")
    }

    /// Returns what the script prints until it next pauses.
    pub fn await_pause(&mut self) -> Result<String> {
        let (deadline, mut printed) = (Instant::now() + LIMIT, String::new());
        loop {
            ensure!(Instant::now() < deadline, "iPXE did not pause in {LIMIT:?}");
            let line = (self.console.receive_line(LIMIT)).context("iPXE's script did not go on")?;
            if line.contains(PAUSED) {
                return Ok(printed);
            }
            printed += &line;
            printed.push('\n');
        }
    }

    /// Presses one key.
    pub fn resume(&mut self) -> Result<()> {
        self.console.send("")
    }

    /// Waits for the script to end, and iPXE to shut its cards down and exit.
    pub fn await_exit(mut self) -> Result<()> {
        self.console.receive_rest(LIMIT)?;
        let status = process::wait(&mut self.qemu, LIMIT)?;
        ensure!(status.success(), "QEMU ended with {status}");
        Ok(())
    }
}
