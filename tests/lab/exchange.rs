//! Our driver on one card and Linux's on another, at the two ends of a connection.

use anyhow::Result;

use crate::harness::Guest;

/// The example that the machine needs.
pub const PROGRAM: &str = "exchange";

/// Each end sends, writes and reads, and compares all of its memory.
pub fn with_linux(guest: &mut Guest, bdf: &str, device: &str) -> Result<()> {
    guest.succeed("mkfifo to-uhca to-linux")?;
    // Opening a FIFO waits for its other end, so both open them in the same order.
    let linux = guest.start(&format!(
        "exec verbs-check exchange {device} >to-uhca <to-linux"
    ))?;
    let ours = guest.start(&format!("{PROGRAM} {bdf} <to-uhca >to-linux"))?;
    guest.wait_both(ours, linux).map(drop)
}
