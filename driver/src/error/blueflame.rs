//! Why a card gets doorbells where BlueFlame would be quicker.

use std::io;

use serde::{Deserialize, Serialize};

use crate::pci_address::PciAddress;

/// Why a card does not use [BlueFlame](crate::Options#structfield.blueflame) by default. It works all
/// the same, with one more DMA read for a lone small request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum NoBlueFlame {
    /// The card is an InfiniHost, or its firmware has BlueFlame off.
    #[error("the card does not offer BlueFlame")]
    NotOffered,

    /// The kernel has no write-combining file for the card's doorbell BAR.
    #[error(
        "BlueFlame needs write-combining, and sysfs has no resource2_wc for the card; on x86, boot \
         without nopat"
    )]
    NoFile,

    /// The process that opened the card may not open that file, or its uncached twin.
    #[error(
        "BlueFlame needs the card's resource2 and resource2_wc in sysfs, which its user may not \
         open; run `sudo uhca bind {address} --user $USER`, and open the card again"
    )]
    #[non_exhaustive]
    PermissionDenied {
        /// The card.
        address: PciAddress,
    },

    /// The kernel is locked down, and lets nobody map a BAR through sysfs.
    #[error(
        "BlueFlame needs write-combining, which the kernel's lockdown forbids; boot without \
         lockdown, which Secure Boot often turns on"
    )]
    Lockdown,

    /// The kernel's `vfio-pci` maps every BAR as a card is opened.
    #[error(
        "BlueFlame needs write-combining, and this kernel's vfio-pci maps every BAR uncached as it \
         opens a card; boot an older one, such as Linux 6.12"
    )]
    BarClaimed,

    /// The kernel would not open or map the files for some other reason.
    #[error(
        "BlueFlame needs the card's resource2 and resource2_wc in sysfs, and the kernel refused \
         them: {}; in a container, mount /sys writable, and otherwise see `dmesg`",
        io::Error::from_raw_os_error(*errno)
    )]
    #[non_exhaustive]
    Refused {
        /// The kernel's error number.
        errno: i32,
    },
}

impl NoBlueFlame {
    pub(crate) fn refused(cause: &io::Error) -> Self {
        let errno = cause.raw_os_error().unwrap_or_default();
        Self::Refused { errno }
    }
}
