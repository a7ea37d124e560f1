//! The instructions that one program spends on a request through Debian's libmthca and libmlx4, and
//! through our libibverbs on `vfio-pci`, for `scripts/bench`.

use anyhow::Result;
use serde_json::json;
use uhca_fw_cmds::Family;

use crate::cards::{CONNECTX3, Card, SINAI};
use crate::harness::{self, Guest, Machine, bdf, print_results};
use crate::pair;

const SAMPLES: usize = 9;

/// Prints a line of JSON: what `verbs-cost` printed, by card and library.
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
            counts[name]["debian"] = guest
                .check(&format!("{name}, Debian's"), |guest| {
                    let device = pair::load(guest, card, index)?;
                    count(guest, card, "", &device)
                })?
                .into();
            counts[name]["uhca"] = guest
                .check(&format!("{name}, ours"), |guest| {
                    guest.succeed(&format!("uhca bind {bdf}"))?;
                    count(guest, card, &format!("uhca run -d {bdf} --"), "")
                })?
                .into();
        }
        Ok(())
    })?;
    print_results(counts);
    Ok(())
}

fn count(guest: &mut Guest, card: &Card, runner: &str, device: &str) -> Result<String> {
    let ways: &[&str] = match card.family {
        Family::Mthca => &["doorbell"],
        Family::Mlx4 => &["doorbell", "blueflame"],
    };
    let run = |way| guest.succeed(&format!("{runner} verbs-cost {way} {SAMPLES} {device}"));
    ways.iter()
        .map(run)
        .map(|output| Ok(output?.stdout))
        .collect()
}
