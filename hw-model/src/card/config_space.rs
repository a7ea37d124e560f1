//! PCI configuration space: what each byte holds after a reset, and which bits can be written.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::pci::{self, capability, config};

use crate::catalog::CardSpec;

pub const DOORBELL_BAR_BYTES: usize = 8 << 20;

const POWER_AT: u16 = 0x40;
const VPD_AT: u16 = 0x48;
const EXPRESS_AT: u16 = 0x60;
const MSI_AT: u16 = 0x90;
/// Vital product data that holds only the tag for its end.
const EMPTY_VPD: u64 = 0x78;

pub struct ConfigSpace {
    bytes: [u8; Self::MODELLED],
    writable: [u8; Self::MODELLED],
}

impl ConfigSpace {
    pub const BYTES: usize = 4096;
    /// The bytes that are modelled. The rest read as zero: no extended capabilities.
    const MODELLED: usize = 256;
    pub const DEVICE_CONTROL: u16 = EXPRESS_AT + capability::DEVICE_CONTROL;
    pub const LINK_CONTROL: u16 = EXPRESS_AT + capability::LINK_CONTROL;

    pub fn after_reset(spec: &CardSpec) -> Self {
        let mut space = Self {
            bytes: [0; Self::MODELLED],
            writable: [0; Self::MODELLED],
        };
        space.header(spec);
        space.capabilities(spec);
        space
    }

    fn header(&mut self, spec: &CardSpec) {
        let vendor = u64::from(spec.vendor_id);
        self.define(config::VENDOR, vendor, 0);
        self.define(config::DEVICE, spec.device_id.into(), 0);
        // Memory, bus master, parity, SERR and INTx disable.
        self.define(config::COMMAND, 0, 0x0546);
        self.define(config::STATUS, config::HAS_CAPABILITIES.into(), 0);
        let class = u64::from(spec.pci.class) << 8 | u64::from(spec.pci.revision);
        self.define(config::REVISION_AND_CLASS, class, 0);
        self.define(config::CACHE_LINE, 0, 0xff);
        self.define(
            Self::bar(pci::REGISTER_BAR),
            config::BAR_64_BIT,
            (pci::REGISTER_BAR_BYTES as u64).wrapping_neg(),
        );
        let prefetchable = config::BAR_64_BIT | config::BAR_PREFETCHABLE;
        self.define(
            Self::bar(pci::DOORBELL_BAR),
            prefetchable,
            (DOORBELL_BAR_BYTES as u64).wrapping_neg(),
        );
        self.define(
            config::SUBSYSTEM,
            u64::from(spec.pci.subsystem) << 16 | vendor,
            0,
        );
        self.define(config::INTERRUPT_LINE, 0, 0xff);
        self.define(config::INTERRUPT_PIN, 1, 0);
    }

    fn capabilities(&mut self, spec: &CardSpec) {
        let (has_msi, msix_at, table, pending) = match spec.family {
            Family::Mthca => (true, 0x84, 0x8_2000, 0x8_2200),
            Family::Mlx4 => (false, 0x9c, 0x7_c000, 0x7_d000),
        };

        let chain = [
            Some((POWER_AT, capability::POWER)),
            Some((VPD_AT, capability::VPD)),
            has_msi.then_some((MSI_AT, capability::MSI)),
            Some((msix_at, capability::MSIX)),
            Some((EXPRESS_AT, capability::EXPRESS)),
        ];
        let mut pointer = config::CAPABILITIES;
        for (at, id) in chain.into_iter().flatten() {
            self.define(pointer, at.into(), 0);
            self.define(at, id.into(), 0);
            pointer = at + 1;
        }

        self.define(
            POWER_AT + capability::POWER_FEATURES,
            if has_msi { 2 } else { 3 },
            0,
        );
        self.define(POWER_AT + capability::POWER_CONTROL, 0, 0x3);
        // Writing an address clears the ready flag on silicon. Here the data is always there.
        self.define(
            VPD_AT + capability::VPD_ADDRESS,
            capability::VPD_READY.into(),
            0x7fff,
        );
        self.define(VPD_AT + capability::VPD_DATA, EMPTY_VPD, 0);
        if has_msi {
            // 64-bit addresses and 32 vectors.
            self.define(MSI_AT + capability::MESSAGE_CONTROL, 0x008a, 0x0071);
        }
        self.define(
            msix_at + capability::MESSAGE_CONTROL,
            u64::from(spec.pci.msix_vectors) - 1,
            0xc000,
        );
        self.define(msix_at + capability::MSIX_TABLE, table, 0);
        self.define(msix_at + capability::MSIX_PENDING, pending, 0);

        let generation = spec.possible_link.generation;
        self.define(
            EXPRESS_AT + capability::EXPRESS_VERSION,
            generation.min(2).into(),
            0,
        );
        self.define(
            EXPRESS_AT + capability::DEVICE_FEATURES,
            0x8e00 | u64::from(spec.pci.payload),
            0,
        );
        // Reads of 512 bytes and payloads of 128.
        self.define(Self::DEVICE_CONTROL, 0x2000, 0x7fff);
        self.define(
            EXPRESS_AT + capability::LINK_FEATURES,
            0x0803_f400 | u64::from(spec.possible_link.bits()),
            0,
        );
        self.define(Self::LINK_CONTROL, 0, 0x00cb);
        self.define(
            EXPRESS_AT + capability::LINK_STATUS,
            spec.negotiated_link.bits().into(),
            0,
        );
        if generation >= 3 {
            self.define(
                EXPRESS_AT + capability::LINK_SPEEDS,
                (2 << generation) - 2,
                0,
            );
        }
    }

    fn bar(index: u8) -> u16 {
        config::BARS + 4 * u16::from(index)
    }

    fn define(&mut self, offset: u16, value: u64, writable: u64) {
        let bytes = value.to_le_bytes().into_iter().zip(writable.to_le_bytes());
        for (at, (value, writable)) in (usize::from(offset)..Self::MODELLED).zip(bytes) {
            self.bytes[at] |= value;
            self.writable[at] |= writable;
        }
    }

    pub fn read(&self, offset: u16, into: &mut [u8]) {
        for (at, byte) in (usize::from(offset)..).zip(into) {
            *byte = self
                .bytes
                .get(at)
                .copied()
                .unwrap_or(if at < Self::BYTES { 0 } else { 0xff });
        }
    }

    pub fn write(&mut self, offset: u16, bytes: &[u8]) {
        for (at, byte) in (usize::from(offset)..Self::MODELLED).zip(bytes) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
        }
    }

    /// One of the 16-bit registers that are modelled.
    #[inline]
    pub fn word(&self, offset: u16) -> u16 {
        let at = usize::from(offset);
        u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]])
    }

    /// Whether the PCI command register has `bit`.
    #[inline]
    pub fn allows(&self, bit: u16) -> bool {
        self.word(config::COMMAND) & bit != 0
    }

    /// The bus address that the host gave the register BAR.
    pub fn register_bar_address(&self) -> u64 {
        let mut bytes = [0; 8];
        self.read(Self::bar(pci::REGISTER_BAR), &mut bytes);
        u64::from_le_bytes(bytes) & (pci::REGISTER_BAR_BYTES as u64).wrapping_neg()
    }
}
