//! Hosts on which VFIO can never give us a card, however it is bound.

use std::fs;

use super::sysfs::{PciFunction, link_name};
use crate::error::{HostError, Result};

/// From this release on, Linux refuses a device with a direct region behind every kind of IOMMU.
const REFUSES_ALL_SINCE: [u32; 2] = [6, 6];

impl PciFunction {
    /// Fails if the host's processor or firmware keeps VFIO from giving it to this driver.
    pub fn check_platform(&self) -> Result<(), HostError> {
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        self.check_under(std::env::consts::ARCH, &kernel)
    }

    pub(crate) fn check_under(&self, architecture: &str, kernel: &str) -> Result<(), HostError> {
        if architecture == "powerpc64" {
            return Err(HostError::PowerIommu);
        }
        // Older kernels refused it only behind VT-d, whose units are called dmar0 and so on.
        let unit = link_name(&self.folder.join("iommu"));
        let is_spared = unit.is_some_and(|unit| !unit.starts_with("dmar"))
            && release(kernel).is_some_and(|release| release < REFUSES_ALL_SINCE);
        (self.direct_region().filter(|_| !is_spared)).map_or(Ok(()), Err)
    }

    /// Names the first range of its group that the firmware wants mapped one to one, if any.
    pub(crate) fn direct_region(&self) -> Option<HostError> {
        let regions = fs::read_to_string(self.folder.join("iommu_group/reserved_regions")).ok()?;
        let hex = |text: &str| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
        regions.lines().find_map(|line| {
            // The kernel drops a `direct-relaxable` one for VFIO.
            let (first, last) = line.strip_suffix(" direct")?.split_once(' ')?;
            Some(HostError::ReservedRegion {
                address: self.address,
                first: hex(first)?,
                last: hex(last)?,
            })
        })
    }
}

/// The first two numbers of a release such as `6.1.0-18-amd64`.
fn release(kernel: &str) -> Option<[u32; 2]> {
    let mut numbers = kernel.split(['.', '-']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??])
}
