//! `--topology` and `--sm`: what a fabric is made of, and who manages it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use uhca_hw_model::{Fabric, Manager, Topology};

use crate::{WrongCall, remark};

#[derive(clap::Args)]
pub struct Layout {
    /// The subnet manager. builtin runs in the first switch, so it needs one. With none, ports stay
    /// in INIT until `uhca sm` or opensm runs on a card [default: builtin, if there is a switch]
    #[arg(long, value_enum, ignore_case = true)]
    sm: Option<Sm>,
    /// Build the switches and cables of this ibnetdiscover listing or ibsim net file. Cards take
    /// its Ca places in order, the served ones first
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sm {
    Builtin,
    None,
}

impl Layout {
    /// A live fabric with places for at least this many `cards`.
    pub fn build(&self, cards: usize) -> Result<Fabric> {
        let topology = self.topology.as_deref().map(read).transpose()?;
        let topology = topology.unwrap_or_default();
        if cards > topology.cards() {
            bail!(WrongCall(format!(
                "the topology has places for {} cards, not for the {cards} of --vfio-user",
                topology.cards()
            )));
        }
        let manager = match (self.sm, topology.switches().next()) {
            (Some(Sm::None), _) => Manager::None,
            (_, Some(_)) => Manager::BuiltIn,
            (Some(Sm::Builtin), None) => bail!(WrongCall(
                "the built-in manager runs in a switch, and the topology has none; give --sm none, \
                 and run `uhca sm` or opensm on a card"
                    .into()
            )),
            (None, None) => {
                remark("no switch, so no built-in manager: run `uhca sm` or opensm on a card");
                Manager::None
            }
        };
        Ok(Fabric::live_with(&topology, manager))
    }
}

fn read(path: &Path) -> Result<Topology, WrongCall> {
    let wrong = |cause: String| WrongCall(format!("topology {}: {cause}", path.display()));
    // One byte more than the limit is enough to be refused for it.
    let limit = Topology::MAX_LISTING_BYTES as u64 + 1;
    let listing = File::open(path).and_then(|file| io::read_to_string(file.take(limit)));
    let listing =
        listing.map_err(|error| wrong(format!("cannot read it as UTF-8 text: {error}")))?;
    Topology::parse(&listing).map_err(|error| wrong(error.to_string()))
}
