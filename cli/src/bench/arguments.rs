//! What the user asked for, and what is wrong with it whatever the card.

use std::fmt;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use uhca::{DeviceName, Options};

use super::verb::ATOMIC_BYTES;
use crate::WrongCall;
use crate::cards::Choice;
use crate::model_flags::ModelFlags;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to measure
    #[arg(ignore_case = true)]
    pub test: Test,
    #[command(flatten)]
    pub device: Choice,
    /// A second card, for the far end [default: both ends are on one card]
    #[arg(long, value_name = "DEVICE")]
    pub peer: Option<DeviceName>,
    /// The port, on both cards
    #[arg(short = 'i', long, value_name = "PORT", default_value_t = 1)]
    pub ib_port: u8,
    /// The transport
    #[arg(short, long, ignore_case = true, default_value = "RC")]
    pub connection: Connection,
    /// Bytes in a message, such as 512, 64K or 1MiB [default: 64K for bandwidth, 2 for latency]
    #[arg(short, long, value_parser = size, allow_negative_numbers = true)]
    pub size: Option<u64>,
    /// Every power of two from 2 bytes to 8 MiB, or on UD to the MTU
    #[arg(short, long, conflicts_with = "size")]
    pub all: bool,
    /// Messages of each size [default: 1000, or 5000 for write-bw]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..=u64::MAX), allow_negative_numbers = true)]
    pub iters: Option<u64>,
    /// On ConnectX, push each request to the card instead of ringing for it
    #[arg(long)]
    pub blueflame: bool,
    /// Run a subnet manager on the first card's port, as `uhca sm` would
    #[arg(long)]
    pub sm: bool,
    /// Seconds to wait for each port: opening a card resets it, and a manager must find it again
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 60,
        allow_negative_numbers = true
    )]
    pub wait: u32,
    #[command(flatten)]
    pub model: ModelFlags,
    /// Print one JSON object instead of the table
    #[arg(long)]
    pub json: bool,
}

impl Arguments {
    pub fn options(&self) -> Options {
        Options::default().blueflame(self.blueflame)
    }

    pub fn check(&self) -> Result<()> {
        let resized = self.all || self.size.is_some_and(|size| size != ATOMIC_BYTES as u64);
        ensure!(
            !resized || self.test.operation() != Operation::Atomic,
            WrongCall(format!(
                "an atomic is always {ATOMIC_BYTES} bytes; leave -s and -a out"
            ))
        );
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Test {
    WriteBw,
    WriteLat,
    SendBw,
    SendLat,
    ReadBw,
    ReadLat,
    AtomicBw,
    AtomicLat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Write,
    Send,
    Read,
    Atomic,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    Bandwidth,
    Latency,
}

impl Test {
    pub fn operation(self) -> Operation {
        match self {
            Self::WriteBw | Self::WriteLat => Operation::Write,
            Self::SendBw | Self::SendLat => Operation::Send,
            Self::ReadBw | Self::ReadLat => Operation::Read,
            Self::AtomicBw | Self::AtomicLat => Operation::Atomic,
        }
    }

    pub fn metric(self) -> Metric {
        match self {
            Self::WriteBw | Self::SendBw | Self::ReadBw | Self::AtomicBw => Metric::Bandwidth,
            Self::WriteLat | Self::SendLat | Self::ReadLat | Self::AtomicLat => Metric::Latency,
        }
    }

    /// Whether the far end answers each message with one of its own.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::WriteLat | Self::SendLat)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum Connection {
    Rc,
    Uc,
    Ud,
}

fn spell(value: &impl ValueEnum, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.write_str(value.to_possible_value().ok_or(fmt::Error)?.get_name())
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        spell(self, f)
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        spell(self, f)
    }
}

/// As in perftest, K and M are powers of two, however they are spelt.
pub fn size(text: &str) -> Result<u64, &'static str> {
    const FORM: &str = "give a whole number of bytes, or of K, M or G, such as 512, 64K or 1MiB";
    let text = text.trim().to_ascii_uppercase();
    let unit = text.trim_start_matches(|digit: char| digit.is_ascii_digit());
    let count = &text[..text.len() - unit.len()];
    let scale: u64 = match unit.trim_start() {
        _ if count.is_empty() => return Err(FORM),
        "" | "B" => 1,
        "K" | "KB" | "KIB" => 1 << 10,
        "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => return Err(FORM),
    };
    match count
        .parse()
        .ok()
        .and_then(|count| scale.checked_mul(count))
    {
        Some(0) => Err("a message has at least 1 byte"),
        Some(bytes) => Ok(bytes),
        None => Err("that is past every card's limit; a message is under 2 GiB"),
    }
}
