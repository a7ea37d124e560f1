//! Translation entries and memory regions.

use uhca_fw_cmds::command::{Hw2SwMpt, Sw2HwMpt};
use uhca_fw_cmds::context::{Mpt, PageTable, Rights};
use uhca_fw_cmds::icm::{InitHca, MttEntry, Object};
use uhca_fw_cmds::{Family, LOG_PAGE_BYTES, Layout, mthca};
use zerocopy::IntoBytes;

use super::{Firmware, Undo};
use crate::pci::Dma;
use crate::{Error, Result, lock};

const LOG_MAX_PAGE_BYTES: u32 = 30;

/// How a context names a queue's buffer: by `lkey` in `pd` on mthca, by `pages` on mlx4.
#[derive(Clone, Copy, Default)]
pub(crate) struct RingAddress {
    pub lkey: u32,
    pub pd: u32,
    pub pages: PageTable,
}

/// A region to make.
pub(crate) struct Exposure {
    pub pd: u32,
    /// The address by which requests will name its first byte.
    pub start: u64,
    pub rights: Rights,
    /// Whether safe code will get slices of it. A key of any other region, even one that is stale
    /// or guessed by wrapping, never equals the key of such a one.
    pub exclusive: bool,
}

impl Firmware {
    /// Writes translation entries for a queue's buffer, which begins its first page.
    pub fn translate(&self, memory: &Dma, undo: &mut Undo) -> Result<PageTable> {
        self.translate_at(memory, 0, undo)
    }

    /// The card takes a byte's offset in its page from the address in the request. So the page is
    /// the largest in which `start` and the bus address agree, and no larger than `memory` needs.
    fn translate_at(&self, memory: &Dma, start: u64, undo: &mut Undo) -> Result<PageTable> {
        let agreed = (start ^ memory.iova()).trailing_zeros();
        let log_page = (memory.len().next_power_of_two().ilog2().min(agreed))
            .clamp(LOG_PAGE_BYTES.into(), LOG_MAX_PAGE_BYTES);
        let first = memory.iova() >> log_page << log_page;
        let span = memory.iova() + memory.len() as u64 - first;
        let (pages, align) = (span.div_ceil(1 << log_page), self.quirks.translation_align);

        let entries = lock(&self.translations).take(pages.next_multiple_of(align), align);
        let entries = entries.ok_or(Error::TableFull {
            table: "translation entries",
            size: self.translation_entries.into(),
            option: Some("translations"),
        })?;
        let (offset, free) = (
            entries.start * MttEntry::BYTES as u64,
            self.translations.clone(),
        );
        undo.keep(memory.clone());
        undo.push(move |_| {
            lock(&free).give(entries);
            Ok(())
        });

        let table = self.tables.mtt_base * InitHca::BASE_UNIT + offset;
        for page in 0..pages {
            let entry = MttEntry {
                address: (first + (page << log_page)) / MttEntry::ADDRESS_UNIT,
                present: true,
                ..Default::default()
            };
            self.icm
                .memory(table + page * MttEntry::BYTES as u64, MttEntry::BYTES)?
                .write(0, entry.encode().as_bytes());
        }
        let translation = if self.family == Family::Mthca {
            table
        } else {
            offset
        };
        Ok(PageTable {
            translation,
            log_pages: log_page as u8 - LOG_PAGE_BYTES,
            ..Default::default()
        })
    }

    /// Makes a region over `memory`, and returns its key.
    pub fn register(&self, memory: &Dma, exposure: Exposure, undo: &mut Undo) -> Result<u32> {
        let Exposure {
            pd,
            start,
            rights,
            exclusive,
        } = exposure;
        let pages = self.translate_at(memory, start, undo)?;
        let mpt = Mpt {
            owner: Mpt::SOFTWARE_OWNS,
            host_memory: true,
            region: true,
            rights,
            pd,
            start,
            length: memory.len() as u64,
            translation: pages.translation,
            log_page: pages.log_pages + LOG_PAGE_BYTES - Mpt::page_bias(self.family),
            ..Default::default()
        };
        self.hand_over(mpt, exclusive, undo)
    }

    /// Makes a type 2 window that is not bound, and returns its key.
    pub fn create_window(&self, pd: u32, undo: &mut Undo) -> Result<u32> {
        self.hand_over(
            Mpt {
                owner: Mpt::FREE,
                tied_to_qp: true,
                pd,
                ..Default::default()
            },
            false,
            undo,
        )
    }

    fn hand_over(&self, mpt: Mpt, exclusive: bool, undo: &mut Undo) -> Result<u32> {
        let number = self.allocate(Object::Mpt)?;
        let (index, variant) = (number.index, number.generation << 1 | u32::from(exclusive));
        undo.keep(number);
        let mut key = index | variant << self.tables.log_mpts;
        if self.tables.sinai_keys {
            key = mthca::sinai_key(key);
        }
        self.commands.run::<Sw2HwMpt>(
            index,
            &Mpt {
                key,
                invalidation: Mpt::MAY_INVALIDATE,
                ..mpt
            },
        )?;
        undo.push(move |commands| commands.run::<Hw2SwMpt>(index, &()));
        Ok(Mpt::request_key(key))
    }
}
