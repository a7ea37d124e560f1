//! The rings that host and card share, and the host's private account of what is in them.

mod entries;
mod receive;
mod send;
mod slots;
mod wqe;

pub(crate) use entries::EntryRing;
pub(crate) use receive::{ReceiveRing, ReceiveStaging, ScatterLists};
pub(crate) use send::{SendFormat, SendRing, SendShape, SendStaging};
pub(crate) use slots::{
    Consumer, Front, Producer, Published, Report, SharedSlots, Slot, Staging, Summaries, slots,
};
use uhca_fw_cmds::wqe::{MIN_STRIDE_BYTES, UNIT_BYTES};

use crate::pci::{Cells, Dma};

/// A ring of whole WQEs.
pub(crate) type WqeRing = Cells<MIN_STRIDE_BYTES>;

/// The numbers of `len` requests or entries, from `first` on.
#[inline(always)]
pub(crate) fn counts(first: u32, len: u32) -> impl Iterator<Item = u32> {
    (0..len).map(move |ahead| first.wrapping_add(ahead))
}

/// The shape of a ring of WQEs. Both numbers are powers of two, or there are no entries.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub entries: u32,
    pub stride: usize,
}

impl Geometry {
    pub fn bytes(self) -> usize {
        self.entries as usize * self.stride
    }

    /// The ring at `offset` of `buffer`, less the `skipped` bytes at the start of each WQE.
    pub fn cells<const LEAST: usize>(
        self,
        buffer: &Dma,
        offset: usize,
        skipped: usize,
    ) -> Cells<LEAST> {
        Cells::new(
            &buffer.part(offset, self.bytes()),
            self.entries,
            self.stride,
            skipped,
        )
    }

    /// As a context has them: log2 of the entries, and of the stride's 16-byte units.
    pub fn logs(self) -> (u8, u8) {
        (
            self.entries.max(1).ilog2() as u8,
            (self.stride / UNIT_BYTES).ilog2() as u8,
        )
    }
}
