//! Doorbell records, which live in their UAR's context in ICM.

use std::ops::Range;
use std::sync::Arc;

use uhca_fw_cmds::mthca::abi::AllocUcontextResp;
use uhca_fw_cmds::mthca::{RECORD_BYTES, RecordKind, RecordTag};
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};
use zerocopy::IntoBytes;

use crate::allocators::IndexAllocator;
use crate::error::Result;
use crate::hca::firmware::Firmware;
use crate::hca::undo::Undo;
use crate::pci::Dma;

/// The allocator of doorbell records. A UAR's context has two groups of them, growing inwards from
/// its ends. Each queue has a place in both, and once they meet, the next UAR is used.
pub(super) struct DoorbellRecords {
    pub firmware: Arc<Firmware>,
    first_uar: u32,
    /// The records of one UAR.
    count: u32,
    places: IndexAllocator,
}

pub(super) struct Record {
    pub index: u32,
    kind: RecordKind,
    memory: Dma,
}

impl Record {
    /// Tags the record with its queue's number, and returns its memory. As in libmthca, that is
    /// after the queue is made, and before its first doorbell.
    pub fn tag(self, queue: u32) -> Dma {
        let [tag] = RecordTag {
            queue,
            kind: self.kind,
            ..Default::default()
        }
        .encode();
        self.memory.write(0, [Word::ZERO, tag].as_bytes());
        self.memory
    }

    /// The bus address of its page, which stands for the process address in the ABI's structs.
    pub fn page(&self) -> u64 {
        self.memory.iova() - self.memory.iova() % PAGE_BYTES as u64
    }
}

impl DoorbellRecords {
    pub fn new(firmware: &Arc<Firmware>, uars: Range<u32>, context: AllocUcontextResp) -> Self {
        let count = context.uarc_size / RECORD_BYTES as u32;
        let places = count / 2 * uars.len() as u32;
        Self {
            firmware: firmware.clone(),
            first_uar: uars.start,
            count,
            places: IndexAllocator::new("doorbell records", None, 0..places),
        }
    }

    /// A new queue's UAR, and its records of these `kinds`.
    pub fn take<const N: usize>(
        &self,
        kinds: [RecordKind; N],
        undo: &mut Undo,
    ) -> Result<(u32, [Record; N])> {
        let (place, per_uar) = (undo.keep_index(self.places.take()?), self.count / 2);
        let (uar, lower) = (self.first_uar + place / per_uar, place % per_uar);
        let mut records: Vec<Record> = Vec::new();
        for kind in kinds {
            let index = if kind.grows_upwards() {
                lower
            } else {
                self.count - 1 - lower
            };
            let address = self.firmware.tables.records(uar).entry(index);
            let memory = self.firmware.icm.memory(address, RECORD_BYTES)?;
            records.push(Record {
                index,
                kind,
                memory: memory.clone(),
            });
            undo.defer(move || memory.write(0, &[0; RECORD_BYTES]));
        }
        Ok((uar, std::array::from_fn(|_| records.remove(0))))
    }
}
