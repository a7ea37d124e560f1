//! Doorbell records, which live in their UAR's context in ICM.

use std::ops::Range;

use uhca_fw_cmds::mthca::abi::AllocUcontextResp;
use uhca_fw_cmds::mthca::{RECORD_BYTES, RecordKind, RecordTag};
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};
use zerocopy::IntoBytes;

use crate::Result;
use crate::firmware::{Firmware, Undo};
use crate::numbers::Numbers;
use crate::pci::Dma;

/// A UAR's records are two groups, which grow towards each other from the ends of its context. Each
/// queue has a place in both, and once they meet, the next UAR is used.
pub(super) struct Records {
    first_uar: u32,
    /// The records of one UAR.
    count: u32,
    places: Numbers,
}

/// Where a queue's records go.
pub(super) struct Place {
    pub uar: u32,
    upper: u32,
    lower: u32,
}

pub(super) struct Record {
    pub index: u32,
    pub memory: Dma,
}

impl Record {
    /// The bus address of its page, which stands for the process address in the ABI's structs.
    pub fn page(&self) -> u64 {
        self.memory.iova() - self.memory.iova() % PAGE_BYTES as u64
    }
}

impl Records {
    pub fn new(uars: Range<u32>, context: AllocUcontextResp) -> Self {
        let count = context.uarc_size / RECORD_BYTES as u32;
        let places = count / 2 * uars.len() as u32;
        Self {
            first_uar: uars.start,
            count,
            places: Numbers::new("doorbell records", None, 0..places),
        }
    }

    pub fn reserve(&self, undo: &mut Undo) -> Result<Place> {
        let (number, per_uar) = (self.places.take()?, self.count / 2);
        let (uar, lower) = (number.index / per_uar, number.index % per_uar);
        undo.keep(number);
        Ok(Place {
            uar: self.first_uar + uar,
            upper: self.count - 1 - lower,
            lower,
        })
    }
}

impl Place {
    /// A record with a count of zero, tagged as `queue`'s.
    pub fn take(
        &self,
        firmware: &Firmware,
        kind: RecordKind,
        queue: u32,
        undo: &mut Undo,
    ) -> Result<Record> {
        let index = if kind.grows_upwards() {
            self.lower
        } else {
            self.upper
        };
        let memory = firmware
            .icm
            .memory(firmware.tables.records(self.uar).entry(index), RECORD_BYTES)?;
        let [tag] = RecordTag {
            queue,
            kind,
            ..Default::default()
        }
        .encode();
        memory.write(0, [Word::ZERO, tag].as_bytes());
        undo.push({
            let memory = memory.clone();
            move |_| {
                memory.write(0, &[0; RECORD_BYTES]);
                Ok(())
            }
        });
        Ok(Record { index, memory })
    }
}
