//! The PCIe settings that the host gave a card, carried over a reset.
//!
//! `vfio-pci` passes on neither the payload size nor link control, and shows the sizes that were
//! last written, not the card's. So whether a reset lost them must be found out in another way.

use uhca_fw_cmds::pci::Link;
use uhca_fw_cmds::pci::capability::{
    self, PAYLOAD_SIZE, READ_SIZE, READ_SIZE_256, REPORT_CORRECTABLE, REPORT_NON_FATAL,
};

use super::Pci;
use crate::error::Result;
use crate::host::{PcieLink, PcieRate, PcieSizes};

/// Two bits of device control that `vfio-pci` passes both ways.
const MARK_BITS: u16 = REPORT_CORRECTABLE | REPORT_NON_FATAL;
/// A value that no reset leaves in those bits, whether it turns reports off, as PCIe says, or on.
const MARK: u16 = REPORT_CORRECTABLE;

impl PcieSizes {
    fn of(device_control: u16) -> Self {
        let bytes = |field: u16| 128 << ((device_control & field) >> field.trailing_zeros());
        Self {
            payload_bytes: bytes(PAYLOAD_SIZE),
            read_bytes: bytes(READ_SIZE),
        }
    }
}

/// The sizes that the host set, and those that the card runs with.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub host: PcieSizes,
    pub card: PcieSizes,
}

/// The host's settings, from before a reset.
pub(super) struct Saved<'a> {
    pci: &'a Pci,
    /// Where the PCIe capability is.
    capability: u16,
    device_control: u16,
    link_control: [u8; 2],
}

impl<'a> Saved<'a> {
    /// Saves the settings, and leaves the [`MARK`] on the card. `None` if it is not a PCIe card.
    pub fn take(pci: &'a Pci) -> Result<Option<Self>> {
        let Some(at) = pci.find_capability(capability::EXPRESS)? else {
            return Ok(None);
        };
        let saved = Self {
            pci,
            capability: at,
            device_control: u16::from_le_bytes(pci.config(at + capability::DEVICE_CONTROL)?),
            link_control: pci.config(at + capability::LINK_CONTROL)?,
        };
        saved.write(saved.device_control & !MARK_BITS | MARK)?;
        Ok(Some(saved))
    }

    /// Restores the settings, as far as the host allows.
    pub fn restore(self) -> Result<Sizes> {
        let (function, control) = (&self.pci.function, self.device_control);
        let device_at = self.capability + capability::DEVICE_CONTROL;
        let link_at = self.capability + capability::LINK_CONTROL;

        let kept = u16::from_le_bytes(self.pci.config(device_at)?) & MARK_BITS == MARK;
        self.write(control)?;
        function.write_real_config(link_at, &self.link_control);
        let is_whole = kept || self.restore_payload_size();
        Ok(Sizes {
            host: PcieSizes::of(control),
            card: PcieSizes::of(if is_whole { control } else { self.fit_reads()? }),
        })
    }

    /// Writes device control past `vfio-pci`, and returns whether the card has it.
    ///
    /// In a virtual machine an outer `vfio-pci` drops the payload size unsaid. It gives itself away
    /// by still showing the one that the reset has lost.
    fn restore_payload_size(&self) -> bool {
        let (function, mut real) = (&self.pci.function, [0; 2]);
        let offset = self.capability + capability::DEVICE_CONTROL;
        function.read_real_config(offset, &mut real)
            && (u16::from_le_bytes(real) ^ self.device_control) & PAYLOAD_SIZE != 0
            && function.write_real_config(offset, &self.device_control.to_le_bytes())
    }

    /// Sets the read size of a card that is left with the least payload size, and returns the
    /// card's sizes. If the host's payloads are larger, only short reads keep its answers short.
    fn fit_reads(&self) -> Result<u16> {
        let shortest = self.device_control & !READ_SIZE;
        let wanted = match self.device_control & PAYLOAD_SIZE {
            0 => self.device_control,
            _ => shortest,
        };
        // `vfio-pci` passes a read size on only when that changes.
        self.write(match wanted & READ_SIZE {
            0 => shortest | READ_SIZE_256,
            _ => shortest,
        })?;
        self.write(wanted)?;
        // A guest's kernel has raised that to the payload size that it is shown.
        let offset = self.capability + capability::DEVICE_CONTROL;
        (self.pci.function).write_real_config(offset, &wanted.to_le_bytes());
        Ok(wanted & READ_SIZE)
    }

    fn write(&self, device_control: u16) -> Result<()> {
        let offset = self.capability + capability::DEVICE_CONTROL;
        (self.pci.function).write_config(offset, &device_control.to_le_bytes())
    }
}

impl Pci {
    /// The PCIe link, if configuration space describes one.
    pub fn link(&self) -> Result<Option<PcieLink>> {
        let Some(express) = self.find_capability(capability::EXPRESS)? else {
            return Ok(None);
        };
        let rate = |register: u16| -> Result<Option<PcieRate>> {
            let link = Link::from_bits(u16::from_le_bytes(self.config(express + register)?));
            let speed = PcieRate::GENERATIONS.get(usize::from(link.generation).wrapping_sub(1));
            Ok(speed.and_then(|&speed| PcieRate::new(speed, link.lanes)))
        };
        let rates = rate(capability::LINK_STATUS)?.zip(rate(capability::LINK_FEATURES)?);
        Ok(rates.map(|(negotiated, possible)| PcieLink {
            negotiated,
            possible,
            sizes: self.sizes.get().map(|sizes| sizes.card),
            host_sizes: self.sizes.get().map(|sizes| sizes.host),
        }))
    }
}
