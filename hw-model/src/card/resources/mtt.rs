//! The MTT, which has the bus address of each page of a region or queue: its lists, and WRITE_MTT.

use uhca_fw_cmds::command::Bytes;
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, MttEntry, TranslationList};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, mthca};

use super::Chip;
use crate::card::memory::Pages;
use crate::card::refusal::{Answer, Refusal};
use crate::rules::Rule;

impl Chip {
    /// The pages that a new region's or queue's `translation` field names.
    pub fn pages(&self, translation: u64, log_page_bytes: u8) -> Pages {
        let base = match self.family {
            Family::Mthca => 0,
            Family::Mlx4 => self.tables.mtt_base * InitHca::BASE_UNIT,
        };
        let table = base.wrapping_add(translation);
        self.memory.cache.forget(table);
        Pages {
            table,
            log_page_bytes: log_page_bytes.min(63),
        }
    }

    /// Checks the ICM address of a region's first translation entry.
    pub(super) fn check_translation(&self, table: u64) -> Answer<()> {
        let entry_bytes = size_of::<u64>() as u64;
        let base = self.tables.mtt_base * InitHca::BASE_UNIT;
        let first_free = base.saturating_add(entry_bytes << self.spec.limits.log_reserved_mtts);
        let unit = if self.family == Family::Mthca {
            mthca::MTT_SEGMENT_BYTES
        } else {
            entry_bytes
        };
        if table < first_free || !table.is_multiple_of(unit) {
            let detail = format!("translation entries at {table:#x} are reserved or misaligned");
            return Err(Refusal::broken(
                Status::BAD_SEGMENT,
                Rule::ReservedObject,
                detail,
            ));
        }
        self.check_icm(table, entry_bytes)
    }

    /// WRITE_MTT, the slower way to store translation entries.
    pub fn write_translations(
        &mut self,
        count: u32,
        Bytes(mailbox): Bytes<PAGE_BYTES>,
    ) -> Answer<()> {
        let (list, entries) = TranslationList::split_from(&mailbox).unwrap_or_default();
        let entries = entries.chunks(MttEntry::BYTES);
        let odd = self.family == Family::Mthca && !count.is_multiple_of(2);
        if count as usize > entries.len() || odd || list.reserved != 0 {
            let detail = format!("{count} entries after {list:x?}");
            return Err(Refusal::broken(
                Status::BAD_PARAMETER,
                Rule::TranslationList,
                detail,
            ));
        }
        let (first, unit) = match self.family {
            // Only a region's first entry starts a segment.
            Family::Mthca => (list.first, mthca::MTT_SEGMENT_BYTES),
            Family::Mlx4 => (
                (self.tables.mtt_base * InitHca::BASE_UNIT).wrapping_add(list.first),
                1,
            ),
        };
        self.check_translation(first - first % unit)?;
        for (place, entry) in (0..u64::from(count)).zip(entries) {
            self.memory
                .write_icm(first.wrapping_add(place * MttEntry::BYTES as u64), entry)?;
        }
        Ok(())
    }
}
