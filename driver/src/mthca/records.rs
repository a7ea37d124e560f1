//! Doorbell records, which live in our UAR's context in ICM.

use uhca_fw_cmds::icm::Table;
use uhca_fw_cmds::mthca::abi::AllocUcontextResp;
use uhca_fw_cmds::mthca::{RECORD_BYTES, RecordKind, RecordTag};
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};
use zerocopy::IntoBytes;

use crate::Result;
use crate::firmware::{Firmware, Undo};
use crate::numbers::Numbers;
use crate::pci::Dma;

/// Two groups that grow towards each other from the ends of the context. Each may fill half.
pub(super) struct Records {
    table: Table,
    count: u32,
    upwards: Numbers,
    downwards: Numbers,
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
    pub fn new(table: Table, context: AllocUcontextResp) -> Self {
        let count = context.uarc_size / RECORD_BYTES as u32;
        let half = || Numbers::new("doorbell records", None, 0..count / 2);
        Self {
            table,
            count,
            upwards: half(),
            downwards: half(),
        }
    }

    /// A record with a count of zero, tagged as `queue`'s.
    pub fn take(
        &self,
        firmware: &Firmware,
        kind: RecordKind,
        queue: u32,
        undo: &mut Undo,
    ) -> Result<Record> {
        let number = if kind.grows_upwards() {
            self.upwards.take()
        } else {
            self.downwards.take()
        }?;
        let index = if kind.grows_upwards() {
            number.index
        } else {
            self.count - 1 - number.index
        };
        let memory = firmware.icm.memory(self.table.entry(index), RECORD_BYTES)?;
        let [tag] = RecordTag {
            queue,
            kind,
            ..Default::default()
        }
        .encode();
        memory.write(0, [Word::ZERO, tag].as_bytes());
        undo.keep(number);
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
