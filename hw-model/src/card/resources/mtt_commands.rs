//! The MTT, which has the bus address of each page of a region or queue: its lists, and WRITE_MTT.

use uhca_fw_cmds::command::Bytes;
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, MttEntry, TranslationList};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, mthca};

use super::Resources;
use crate::card::memory::MttList;
use crate::card::refusal::{Answer, refuse};
use crate::rules::Rule;

impl Resources {
    fn mtt_base(&self) -> u64 {
        self.tables.mtt_base * InitHca::BASE_UNIT
    }

    /// The MTT entries that a new region's or queue's `translation` field names.
    pub fn mtt_list(&self, translation: u64, log_page_bytes: u8) -> MttList {
        let base = match self.family {
            Family::Mthca => 0,
            Family::Mlx4 => self.mtt_base(),
        };
        let table = base.wrapping_add(translation);
        self.memory.mtt_cache.forget(table);
        MttList {
            table,
            log_page_bytes: log_page_bytes.min(63),
        }
    }

    /// Checks the ICM address of a region's first MTT entry.
    pub(super) fn check_mtt_address(&self, table: u64) -> Answer<()> {
        let entry_bytes = size_of::<u64>() as u64;
        let reserved = entry_bytes << self.spec.limits.log_reserved_mtts;

        if table < self.mtt_base().saturating_add(reserved)
            || !table.is_multiple_of(self.quirks.mtt_alignment)
        {
            let detail = format!("MTT entries at {table:#x} are reserved or misaligned");
            return refuse(Status::BAD_SEGMENT, Rule::ReservedObject, detail);
        }
        self.check_icm(table, entry_bytes)
    }

    /// WRITE_MTT, the slower way to store MTT entries. The other is to write them in ICM.
    pub fn write_mtt(&mut self, count: u32, Bytes(mailbox): Bytes<PAGE_BYTES>) -> Answer<()> {
        let (list, entries) = TranslationList::split_from(&mailbox).unwrap_or_default();
        let entries = entries.chunks(MttEntry::BYTES);
        let (first, unit, count_unit) = match self.family {
            // Only a region's first entry starts a segment.
            Family::Mthca => (list.first, mthca::MTT_SEGMENT_BYTES, 2),
            Family::Mlx4 => (self.mtt_base().wrapping_add(list.first), 1, 1),
        };
        if count as usize > entries.len() || !count.is_multiple_of(count_unit) || list.reserved != 0
        {
            let detail = format!("{count} entries after {list:x?}");
            return refuse(Status::BAD_PARAMETER, Rule::TranslationList, detail);
        }
        self.check_mtt_address(first - first % unit)?;
        for (place, entry) in (0..u64::from(count)).zip(entries) {
            self.memory
                .write_icm(first.wrapping_add(place * MttEntry::BYTES as u64), entry)?;
        }
        Ok(())
    }
}
