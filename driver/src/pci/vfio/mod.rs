//! A real PCI function, owned through Linux's `vfio-pci` behind an IOMMU.

mod address;
mod bar;
mod error;
mod function;
mod interrupts;
mod iommu;
mod sysfs;

pub use address::{ParsePciAddressError, PciAddress};
pub(crate) use bar::MappedBar;
pub use error::HostError;
pub(crate) use function::VfioFunction;
pub(crate) use sysfs::PciIdentity;
use sysfs::Sysfs;

/// What the function at `address` is, and who has it. Only reads sysfs.
pub(crate) fn identify(address: PciAddress) -> Result<PciIdentity, HostError> {
    Sysfs::host().identify(address)
}

/// Every PCI function of the host, in order of address.
pub(crate) fn list() -> Vec<(PciAddress, PciIdentity)> {
    Sysfs::host().list()
}
