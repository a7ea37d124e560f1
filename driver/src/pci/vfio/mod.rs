//! A real PCI function, owned through Linux's `vfio-pci` behind an IOMMU.

mod address;
mod bar;
mod error;
mod function;
mod interrupts;
mod iommu;
mod platform;
mod sysfs;

use std::sync::Arc;

pub use address::{ParsePciAddressError, PciAddress};
pub(crate) use bar::MappedBar;
pub use error::HostError;
pub use sysfs::{PciFunction, Sysfs};

use super::Function;
use crate::Result;

/// Takes the card at `address` from the kernel.
pub(crate) fn open(address: PciAddress) -> Result<Arc<dyn Function>> {
    // Opening a function through VFIO resets it, so a stranger's is refused from sysfs alone.
    let found = Sysfs::host().function(address)?;
    found.card()?;
    Ok(Arc::new(function::VfioFunction::open(&found)?))
}
