//! What `vfio-pci` puts between a driver and its card's configuration space.

use std::sync::atomic::{AtomicU16, Ordering};

use uhca_fw_cmds::pci::capability::{PAYLOAD_SIZE, READ_SIZE};

use super::slot::Slot;
use crate::card::ConfigSpace;

const CONTROL: u16 = ConfigSpace::DEVICE_CONTROL;
const SIZES: u16 = PAYLOAD_SIZE | READ_SIZE;
/// The registers, and the bits of each, that a driver's write does not reach.
const VIRTUALIZED: [(u16, u16); 2] = [(CONTROL, SIZES), (ConfigSpace::LINK_CONTROL, u16::MAX)];

/// One driver's exclusive use of a card, like an open VFIO device. It ends when dropped.
#[doc(hidden)]
pub struct Claim {
    slot: Slot,
    /// The [`VIRTUALIZED`] registers as the host had them, to be put back at the end.
    saved: [u16; 2],
    /// The device control word whose sizes the driver sees, whatever the card's are.
    shown: AtomicU16,
}

impl Slot {
    /// Reserves the card for one driver, unless another has it. Only other claims are kept out.
    #[doc(hidden)]
    pub fn claim(&self) -> Option<Claim> {
        let saved = self.with_node(|node| {
            let taken = std::mem::replace(&mut node.claimed, true);
            (!taken).then(|| VIRTUALIZED.map(|(at, _)| node.card.config.word(at)))
        })?;
        Some(Claim {
            slot: self.clone(),
            saved,
            shown: AtomicU16::new(saved[0]),
        })
    }
}

impl Claim {
    /// As [`Slot::read_config`], but the PCIe payload and read sizes are those last written here.
    pub fn read_config(&self, offset: u16, data: &mut [u8]) {
        self.slot.read_config(offset, data);
        let shown = self.shown.load(Ordering::Relaxed);
        overlay(data, offset, (CONTROL, SIZES), shown);
    }

    /// As [`Slot::write_config`], but the PCIe payload size and link control never reach the card.
    /// A read size does only if it differs from the last, and is raised to the card's payload size.
    pub fn write_config(&self, offset: u16, data: &[u8]) {
        let mut passed = data.to_vec();
        for (at, bits) in VIRTUALIZED {
            overlay(&mut passed, offset, (at, bits), self.real(at));
        }
        self.slot.write_config(offset, &passed);

        let mut bytes = self.shown.load(Ordering::Relaxed).to_le_bytes();
        for (at, &byte) in (usize::from(offset)..).zip(data) {
            if let Some(shown) = bytes.get_mut(at.wrapping_sub(CONTROL.into())) {
                *shown = byte;
            }
        }
        let shown = u16::from_le_bytes(bytes);
        if (self.shown.swap(shown, Ordering::Relaxed) ^ shown) & READ_SIZE != 0 {
            let real = self.real(CONTROL);
            let payload = (real & PAYLOAD_SIZE) >> PAYLOAD_SIZE.trailing_zeros();
            let read = (shown & READ_SIZE).max(payload << READ_SIZE.trailing_zeros());
            let control = real & !READ_SIZE | read;
            self.slot.write_config(CONTROL, &control.to_le_bytes());
        }
    }

    fn real(&self, offset: u16) -> u16 {
        self.slot.with_node(|node| node.card.config.word(offset))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.slot.with_node(|node| {
            node.claimed = false;
            for ((at, _), word) in VIRTUALIZED.into_iter().zip(self.saved) {
                node.card.config.write(at, &word.to_le_bytes());
            }
        });
    }
}

/// Gives `bits` of a register the value that they have in `word`, as far as `data` covers them.
fn overlay(data: &mut [u8], offset: u16, (register, bits): (u16, u16), word: u16) {
    let bytes = bits.to_le_bytes().into_iter().zip(word.to_le_bytes());
    for (at, (bits, value)) in (usize::from(register)..).zip(bytes) {
        if let Some(byte) = data.get_mut(at.wrapping_sub(offset.into())) {
            *byte = *byte & !bits | value & bits;
        }
    }
}
