//! The MPT, which has an entry for each memory region and window: SW2HW_MPT and HW2SW_MPT.

use uhca_fw_cmds::context::Mpt;
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::mthca;

use super::Chip;
use crate::card::memory::Region;
use crate::card::refusal::{Answer, Refusal};

impl Chip {
    pub fn create_region(&mut self, index: u32, mpt: Mpt) -> Answer<()> {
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

    pub fn destroy_region(&mut self, index: u32) -> Answer<()> {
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
