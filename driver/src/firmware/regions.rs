//! Translation entries and memory regions.

use std::sync::{Arc, Mutex};

use uhca_fw_cmds::command::{Hw2SwMpt, Sw2HwMpt};
use uhca_fw_cmds::context::{Mpt, PageTable, Rights};
use uhca_fw_cmds::icm::{InitHca, MttEntry, Object};
use uhca_fw_cmds::{Family, LOG_PAGE_BYTES, Layout, mthca};
use zerocopy::IntoBytes;

use super::{Commands, Firmware, Undo};
use crate::numbers::Number;
use crate::pci::Dma;
use crate::{CommandStatus, Error, Result, lock};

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
    /// The region whose key it takes over.
    pub replaces: Option<Arc<MptEntry>>,
}

/// A region or window that the card was given.
pub(crate) struct MptEntry {
    number: Arc<Number>,
    /// In the form of [`Mpt::key_field`].
    field: u32,
    is_with_card: Mutex<bool>,
}

impl MptEntry {
    /// Its key, as requests have it.
    pub fn key(&self) -> u32 {
        Mpt::request_key(self.field)
    }

    /// Takes it from the card, if the card still has it.
    pub fn take_back(&self, commands: &Commands) -> Result<()> {
        let mut is_with_card = lock(&self.is_with_card);
        if *is_with_card {
            let taken = commands.run::<Hw2SwMpt>(self.number.index, &());
            taken.map_err(|error| match error {
                Error::CommandFailed {
                    status: CommandStatus::REGION_BOUND,
                    ..
                } => Error::WindowsBound,
                error => error,
            })?;
        }
        *is_with_card = false;
        Ok(())
    }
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

    /// Makes a region over `memory`.
    pub fn register(
        &self,
        memory: &Dma,
        exposure: Exposure,
        undo: &mut Undo,
    ) -> Result<Arc<MptEntry>> {
        let Exposure {
            pd,
            start,
            rights,
            exclusive,
            replaces,
        } = exposure;
        let pages = self.translate_at(memory, start, undo)?;
        let mpt = Mpt {
            owner: Mpt::SOFTWARE_OWNS,
            host_memory: true,
            region: true,
            invalidation: Mpt::MAY_INVALIDATE,
            rights,
            pd,
            start,
            length: memory.len() as u64,
            translation: pages.translation,
            log_page: pages.log_pages + LOG_PAGE_BYTES - Mpt::page_bias(self.family),
            ..Default::default()
        };
        let key = match replaces {
            Some(old) => {
                old.take_back(&self.commands)?;
                (old.number.clone(), old.field)
            }
            None => self.new_key(exclusive)?,
        };
        self.hand_over(mpt, key, undo)
    }

    /// Makes a window that is not bound, and returns its key. One of type 2 is `tied_to_qp`.
    pub fn create_window(&self, pd: u32, tied_to_qp: bool, undo: &mut Undo) -> Result<u32> {
        let (owner, invalidation) = match tied_to_qp {
            true => (Mpt::FREE, Mpt::MAY_INVALIDATE),
            false => (Mpt::HARDWARE_OWNS, 0),
        };
        let mpt = Mpt {
            owner,
            tied_to_qp,
            invalidation,
            pd,
            ..Default::default()
        };
        Ok(self.hand_over(mpt, self.new_key(false)?, undo)?.key())
    }

    /// A free index, and the key field for it.
    fn new_key(&self, exclusive: bool) -> Result<(Arc<Number>, u32)> {
        let number = self.allocate(Object::Mpt)?;
        let variant = number.generation << 1 | u32::from(exclusive);
        let mut field = number.index | variant << self.tables.log_mpts;
        if self.tables.sinai_keys {
            field = mthca::sinai_key(field);
        }
        Ok((Arc::new(number), field))
    }

    fn hand_over(
        &self,
        mpt: Mpt,
        (number, field): (Arc<Number>, u32),
        undo: &mut Undo,
    ) -> Result<Arc<MptEntry>> {
        undo.keep(number.clone());
        (self.commands).run::<Sw2HwMpt>(number.index, &Mpt { key: field, ..mpt })?;
        let entry = Arc::new(MptEntry {
            number,
            field,
            is_with_card: Mutex::new(true),
        });
        let held = entry.clone();
        undo.push(move |commands| held.take_back(commands));
        Ok(entry)
    }
}
