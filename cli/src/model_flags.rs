//! The flags that only a model fabric can honour: a capture, a seed and faults.

use anyhow::{Result, bail};
use uhca_hw_model::{CardSpec, FaultSpec};

use crate::WrongCall;
use crate::pcap::Pcap;

#[derive(clap::Args, Default)]
pub struct ModelFlags {
    #[command(flatten)]
    pub pcap: Pcap,
    /// Seed every card on the model fabric, so that it fetches as early, and completes as late, as
    /// silicon may
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Make something go wrong in the model, or slow its links: link:drop=1%, firmware-dies:at=2s.
    /// Repeat for more; a wrong SPEC lists the forms. Cards are numbered from 0: -d and then
    /// --peer, or those of --vfio-user
    #[arg(long = "fault", value_name = "SPEC")]
    faults: Vec<FaultSpec>,
}

impl ModelFlags {
    /// The first of them that was given.
    pub fn given(&self) -> Option<&'static str> {
        let flags = [
            ("--pcap", self.pcap.path.is_some()),
            ("--seed", self.seed.is_some()),
            ("--fault", !self.faults.is_empty()),
        ];
        flags
            .into_iter()
            .find_map(|(flag, given)| given.then_some(flag))
    }

    /// The faults, once each is known to be for something that `cards` have.
    pub fn faults(&self, cards: &[CardSpec]) -> Result<Vec<FaultSpec>> {
        for (fault, number) in self
            .faults
            .iter()
            .filter_map(|fault| Some((fault, fault.card()?)))
        {
            let Some(card) = cards.get(number) else {
                let count = cards.len();
                bail!(WrongCall(format!(
                    "--fault is for card {number}, but this process has {count}, numbered from 0"
                )));
            };
            if let Some(port) = fault.port().filter(|&port| port > card.limits.ports) {
                bail!(WrongCall(format!(
                    "--fault is for port {port}, which {} lacks",
                    card.name
                )));
            }
        }
        Ok(self.faults.clone())
    }
}
