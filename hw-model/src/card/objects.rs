//! What every numbered object must satisfy, and the commands on memory regions.

use uhca_fw_cmds::command::Bytes;
use uhca_fw_cmds::context::Mpt;
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, MttEntry, Object, TranslationList};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES, mlx4, mthca};

use super::Chip;
use super::command::{Answer, Refusal};
use super::memory::Region;
use crate::Rule;

impl Chip {
    /// How many of the first objects of a kind belong to the firmware.
    pub(super) fn reserved(&self, object: Object) -> u32 {
        self.reserved_with(&self.tables, object)
    }

    /// The same, once INIT_HCA has set these `tables`.
    pub(super) fn reserved_with(&self, tables: &InitHca, object: Object) -> u32 {
        let limits = &self.spec.limits;
        match (object, self.family) {
            (Object::Eq, Family::Mthca) => limits.reserved_eqs.into(),
            (Object::Eq, Family::Mlx4) if self.has_system_eqs(tables) => {
                self.spec.function.reserved_eqs.into()
            }
            // An EQ whose doorbell lies in a reserved UAR cannot be used.
            (Object::Eq, Family::Mlx4) => limits
                .reserved(object)
                .max(u32::from(limits.reserved_uars) * mlx4::EQS_PER_UAR),
            _ => limits.reserved(object),
        }
    }

    /// Whether these `tables` take up the card's offer of system EQs.
    pub(super) fn has_system_eqs(&self, tables: &InitHca) -> bool {
        self.spec.limits.system_eqs != 0 && tables.log_eqs == mlx4::LOG_EQS_FROM_SYSTEM
    }

    /// Checks that the host may hand over the object at `index`.
    pub(super) fn claim(&self, object: Object, index: u32, taken: bool) -> Answer<()> {
        let (reserved, mut capacity) = (self.reserved(object), self.tables.capacity(object));
        if object == Object::Eq && !self.has_system_eqs(&self.tables) {
            capacity = capacity.min(self.spec.limits.most(object));
        }
        if index >= capacity {
            let detail = format!("the table has {capacity} entries");
            return Err(Refusal::broken(Status::BAD_INDEX, Rule::BadContext, detail));
        }
        if index < reserved {
            let detail = format!("the first {reserved} are reserved");
            return Err(Refusal::broken(
                Status::BAD_RESOURCE,
                Rule::ReservedObject,
                detail,
            ));
        }
        if taken {
            return Err(Refusal::broken(
                Status::BAD_RESOURCE_STATE,
                Rule::ObjectState,
                "the card has it already",
            ));
        }
        if self.budget.objects.is_spent() {
            return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
        }
        let mut tables = self.tables.tables(self.family, &self.spec.limits, object);
        tables.try_for_each(|table| self.check_icm(table.entry(index), table.entry_bytes))
    }

    pub(super) fn check_icm(&self, start: u64, bytes: u64) -> Answer<()> {
        self.memory
            .icm_hole(start, bytes)
            .map_or(Ok(()), |at| Err(super::memory::Denied::Icm(at).into()))
    }

    pub(super) fn check_uar(&self, uar: u32) -> Answer<()> {
        let reserved = u32::from(self.spec.limits.reserved_uars);
        let first = match self.family {
            Family::Mthca => reserved,
            // With system EQs Linux goes by QUERY_FUNC alone, and uses pages that also ring EQs.
            Family::Mlx4 if self.spec.limits.system_eqs != 0 => {
                self.spec.function.reserved_uars.into()
            }
            Family::Mlx4 => reserved.max(mlx4::EQ_UARS),
        };
        let end = self
            .spec
            .limits
            .uar_pages()
            .min(1 << self.tables.log_uars.min(31));
        if !(first..end).contains(&uar) {
            let detail = format!("UAR {uar} is outside {first}..{end}");
            return Err(Refusal::broken(
                Status::BAD_RESOURCE,
                Rule::ReservedObject,
                detail,
            ));
        }
        Ok(())
    }

    /// Checks the indexes of a queue's mthca doorbell records: one of each group, if it has both.
    pub(super) fn check_records(&self, from_bottom: Option<u64>, from_top: u64) -> Answer<()> {
        let records = self.tables.records(0);
        let count = self.tables.records(1).base.wrapping_sub(records.base) / records.entry_bytes;
        if self.family == Family::Mlx4
            || from_top < count && from_bottom.is_none_or(|low| low < from_top)
        {
            return Ok(());
        }
        let low = from_bottom
            .map(|low| format!("{low} and "))
            .unwrap_or_default();
        let detail = format!("it has records {low}{from_top} of {count}");
        Err(Refusal::broken(
            Status::BAD_PARAMETER,
            Rule::RecordPlace,
            detail,
        ))
    }

    pub(super) fn check_pd(&self, pd: u32) -> Answer<()> {
        if pd < self.spec.limits.reserved_pds.into() {
            return Err(Refusal::broken(
                Status::BAD_RESOURCE,
                Rule::ReservedObject,
                format!("PD {pd} is reserved"),
            ));
        }
        Ok(())
    }

    pub(super) fn create_region(&mut self, index: u32, mpt: Mpt) -> Answer<()> {
        self.claim(Object::Mpt, index, self.memory.regions.contains_key(&index))?;
        self.check_pd(mpt.pd)?;
        let keeps_sinai_rule = !self.tables.sinai_keys || mthca::sinai_key(mpt.key) == mpt.key;
        Refusal::unless_context(
            mpt.key & self.memory.region_mask == index && keeps_sinai_rule,
            "key",
            &mpt,
        )?;
        let is_written = mpt.rights.remote_write || mpt.rights.atomic;
        Refusal::unless_context(
            !(mpt.region && is_written) || mpt.rights.local_write,
            "rights",
            &mpt,
        )?;
        let mut region = Region {
            mpt,
            pages: None,
            first_byte: mpt.start,
            binding: None,
            windows: 0,
            queues: 0,
        };
        if mpt.whole {
            Refusal::unless_context(mpt.physical && mpt.region, "whole", &mpt)?;
            region.mpt.length = u64::MAX;
        }
        let passes_the_bus = mpt.physical && mpt.start.checked_add(region.mpt.length).is_none();
        Refusal::unless_context(!passes_the_bus, "length", &mpt)?;
        if !mpt.region {
            let (offered, owner) = match mpt.tied_to_qp {
                true => (self.spec.limits.windows.type_2, Mpt::FREE),
                false => (self.spec.limits.features.type_1_windows, Mpt::HARDWARE_OWNS),
            };
            Refusal::unless_context(
                self.tables.windows && offered && mpt.owner == owner,
                "kind of window",
                &mpt,
            )?;
            region.mpt.rights = Default::default();
        } else if !mpt.physical {
            let log_page_bytes = mpt.log_page + Mpt::page_bias(self.family);
            Refusal::unless_context(
                log_page_bytes >= self.spec.limits.log_min_page_bytes,
                "log_page",
                &mpt,
            )?;
            let pages = self.pages(mpt.translation, log_page_bytes);
            self.check_translation(pages.table)?;
            (region.pages, region.first_byte) =
                (Some(pages), mpt.start % (1 << pages.log_page_bytes));
            // The pages between are checked as they are used.
            for offset in mpt
                .length
                .checked_sub(1)
                .into_iter()
                .flat_map(|last| [0, last])
            {
                self.memory
                    .page(pages, region.first_byte.wrapping_add(offset))?;
            }
        }
        self.hold_region(index, mpt);
        self.memory.regions.insert(index, region);
        Ok(())
    }

    /// Checks the ICM address of a region's first translation entry.
    fn check_translation(&self, table: u64) -> Answer<()> {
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
    pub(super) fn write_translations(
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

    pub(super) fn destroy_region(&mut self, index: u32) -> Answer<()> {
        let region = self.memory.regions.get(&index);
        let &Region {
            mpt,
            windows,
            queues,
            ..
        } = region.ok_or_else(Refusal::not_handed_over)?;
        if windows > 0 {
            return Err(Refusal::plain(Status::REGION_BOUND));
        }
        Refusal::if_in_use(queues > 0)?;
        self.memory.unbind(index);
        self.memory.regions.remove(&index);
        self.let_go_of_region(index, mpt);
        Ok(())
    }
}
