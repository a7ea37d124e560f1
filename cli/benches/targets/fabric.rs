//! What it takes to bring a large stepped fabric up.

use std::env::current_exe;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use serde_json::json;
use uhca::PortState;
use uhca::model::{Fabric, Manager, Topology};

use crate::figure::Figure;
use crate::programs::stdout_of;

pub fn time(card: &'static str) -> Result<Vec<Figure>> {
    let report = stdout_of(Command::new(current_exe()?).args(["fat-tree", card]))?;
    let [seconds, mib]: [f64; 2] = serde_json::from_slice(&report)?;
    Ok(vec![
        Figure::new(card, "256 nodes up, wall time", seconds, "s").below(10.0),
        Figure::new(card, "256 nodes up, peak RSS", mib, "MiB").below(4096.0),
    ])
}

/// Prints the seconds until every port of a two-level fat tree is active, and the peak RSS in MiB.
pub fn fat_tree(card: &str) -> Result<()> {
    let start = Instant::now();
    let tree = Topology::fat_tree(16, 16, 16).context("no such tree")?;
    let fabric = Fabric::stepped_with(&tree, Manager::BuiltIn);
    let devices = (0..tree.cards()).map(|_| fabric.open(card));
    let devices = devices.collect::<uhca::Result<Vec<_>>>()?;
    for device in &devices {
        ensure!(
            device.port(1)?.state == PortState::Active,
            "a port is not active"
        );
    }
    let seconds = start.elapsed().as_secs_f64();
    let kib = getrusage(UsageWho::RUSAGE_SELF)?.max_rss();
    println!("{}", json!([seconds, kib as f64 / 1024.0]));
    Ok(())
}
