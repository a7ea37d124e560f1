//! The instructions that one program spends on a request through Debian's libmthca and libmlx4, and
//! through our libibverbs on `vfio-pci`, for `scripts/bench`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::cards::{CONNECTX3, SINAI};
use crate::harness::{self, Guest, Machine, bdf};
use crate::pair;

/// Prints a line of JSON: the counts by card, library and step.
pub fn counts_instructions() -> Result<()> {
    let machine = Machine {
        cards: &[SINAI, CONNECTX3],
        count_instructions: true,
        iommu: true,
        library: true,
        ..Default::default()
    };
    let mut counts = json!({});
    harness::boot(&machine, |guest| {
        for (index, card) in machine.cards.iter().enumerate() {
            let (name, bdf) = (card.name, bdf(index));
            counts[name]["debian"] = guest.check(&format!("{name}, Debian's"), |guest| {
                let device = pair::load(guest, card, index)?;
                count(guest, &format!("verbs-cost {device}"))
            })?;
            counts[name]["uhca"] = guest.check(&format!("{name}, ours"), |guest| {
                guest.succeed(&format!("uhca bind {bdf}"))?;
                count(guest, &format!("uhca run -d {bdf} -- verbs-cost"))
            })?;
        }
        Ok(())
    })?;
    // The last check has left its line open.
    eprintln!();
    println!("\n{counts}");
    Ok(())
}

fn count(guest: &mut Guest, command: &str) -> Result<Value> {
    let output = guest.succeed(command)?;
    let entry = |line: &str| {
        let (step, count) = line.split_once(": ")?;
        Some((step.to_owned(), count.parse::<f64>().ok()?.into()))
    };
    let counts: Option<Map<_, _>> = output.stdout.lines().map(entry).collect();
    Ok(counts
        .with_context(|| format!("not counts{output}"))?
        .into())
}
