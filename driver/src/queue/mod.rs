//! The data path: the rings that host and card share, and the host's own record of each request.

mod blueflame;
mod buffer;
mod entries;
mod mlx4;
mod mthca;
mod raw_sge;
mod receive;
mod request;
mod send;
mod sge;
mod slots;
mod tap;
mod unsubmitted;
mod wqe;

pub(crate) use blueflame::{BlueFlame, BlueFlamePage};
pub use buffer::Buffer;
pub(crate) use entries::{EntryRing, Written};
pub(crate) use mlx4::Mlx4Sq;
pub(crate) use mthca::MthcaSq;
pub use raw_sge::{Quick, RawInline, RawSpan, RawSpans};
pub(crate) use receive::{ReceiveRing, ReceiveStaging, ScatterLists};
pub use request::{Operation, Reason, Refused, Request};
pub(crate) use send::{SendFormat, SendRing, SendShape, SendStaging};
pub use sge::{Inline, Sink, Source, Span};
pub(crate) use slots::{Consumer, Outstanding, SharedProducer, SharedSlots, Signaling, WrSlot};
pub(crate) use tap::Tap;
use uhca_fw_cmds::wqe::{DataSegment, MIN_STRIDE_BYTES, UNIT_BYTES};
use uhca_fw_cmds::{Layout, PAGE_BYTES};

use crate::pci::{Bar, Dma, DmaRing, Pci};

/// A ring of whole WQEs.
pub(crate) type WqeRing = DmaRing<MIN_STRIDE_BYTES>;
/// A batch of sends, to hand over.
type Sends<'a> = slots::Published<'a, MIN_STRIDE_BYTES>;
/// A ring of the scatter lists of receive WQEs, without whatever comes before each.
type ListRing = DmaRing<{ DataSegment::BYTES }>;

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
    ) -> DmaRing<LEAST> {
        let memory = buffer.part(offset, self.bytes());
        DmaRing::new(&memory, self.entries, self.stride, skipped)
    }

    /// As a context has them: log2 of the entries, and of the stride's 16-byte units.
    pub fn logs(self) -> (u8, u8) {
        (
            self.entries.max(1).ilog2() as u8,
            (self.stride / UNIT_BYTES).ilog2() as u8,
        )
    }
}

/// One register of a UAR. Doorbells are single stores, so any number of queues can share it.
#[derive(Clone)]
pub(crate) struct Doorbell {
    pub bar: Bar,
    pub offset: usize,
}

impl Doorbell {
    pub fn new(pci: &Pci, page: u32, offset: usize) -> Self {
        Self {
            bar: pci.doorbells().uars.clone(),
            offset: page as usize * PAGE_BYTES + offset,
        }
    }

    pub fn uar(&self) -> u32 {
        (self.offset / PAGE_BYTES) as u32
    }
}
