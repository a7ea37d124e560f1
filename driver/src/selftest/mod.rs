//! A self-test that goes from configuration space to every verb, and names the step that fails.
//!
//! ```
//! use uhca::model::{CardSpec, Fabric, Fault};
//! use uhca::selftest::{self, Settings, Subject};
//!
//! let slot = Fabric::stepped().add_card(CardSpec::named("sinai").unwrap());
//! slot.inject(Fault::InterruptsLost);
//! let report = selftest::run(Subject::Model(&slot), &Settings::default(), |_step| {});
//! assert_eq!(report.failure().unwrap().name, "interrupts");
//! ```

mod loopback;
mod recorder;
mod report;
mod steps;
mod verbs;

use std::time::Duration;

pub use report::Report;

use crate::error::Result;
use crate::model::Slot;
pub use crate::model::report::{Outcome, Step};
use crate::pci_address::PciAddress;

/// The card to test.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Subject<'a> {
    /// One that is bound to `vfio-pci`.
    Card(PciAddress),
    /// A model card that is not open.
    Model(&'a Slot),
}

settings! {
    /// How the self-test comes by an active port, which loopback needs.
    pub struct Settings {
        /// The port to use; without one, the first that comes up.
        port: Option<u8> = None,
        /// How long to wait for a link, and then for a subnet manager.
        wait: Duration = Duration::from_secs(60),
        /// Whether to run a subnet manager, which stands back if there is another.
        manage_subnet: bool = false,
    }
}

/// Resets the card, takes each step until one fails, and closes the card. `on_step` hears of each.
pub fn run(subject: Subject<'_>, settings: &Settings, mut on_step: impl FnMut(&Step)) -> Report {
    steps::run(subject, settings, &mut on_step)
}

/// Why a step failed.
type Cause = Box<dyn std::error::Error + Send + Sync>;
/// What a step found, or why it failed.
type Checked<T = String> = Result<T, Cause>;
