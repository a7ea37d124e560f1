//! The checks that every numbered object must pass: its index, its ICM, its UAR and its PD.

use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::{Family, mlx4};

use super::Resources;
use crate::card::memory::Denied;
use crate::card::refusal::{Answer, Refusal, refuse};
use crate::rules::Rule;

impl Resources {
    /// How many of the first objects of a kind belong to the firmware.
    pub fn reserved(&self, object: Object) -> u32 {
        self.reserved_with(&self.tables, object)
    }

    /// As [`Self::reserved`], once INIT_HCA has set these `tables`.
    pub fn reserved_with(&self, tables: &InitHca, object: Object) -> u32 {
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
            (_, Family::Mthca | Family::Mlx4) => limits.reserved(object),
        }
    }

    /// Whether these `tables` take up the card's offer of system EQs.
    pub fn has_system_eqs(&self, tables: &InitHca) -> bool {
        self.spec.limits.system_eqs != 0 && tables.log_eqs == mlx4::LOG_EQS_FROM_SYSTEM
    }

    /// Checks that the host may hand over the object at `index`, unless it is `taken`.
    pub fn check_available(&self, object: Object, index: u32, taken: bool) -> Answer<()> {
        let (reserved, mut capacity) = (self.reserved(object), self.tables.capacity(object));
        if object == Object::Eq && !self.has_system_eqs(&self.tables) {
            capacity = capacity.min(self.spec.limits.most(object));
        }
        if index >= capacity {
            let detail = format!("the table has {capacity} entries");
            return refuse(Status::BAD_INDEX, Rule::BadContext, detail);
        }
        if index < reserved {
            let detail = format!("the first {reserved} are reserved");
            return refuse(Status::BAD_RESOURCE, Rule::ReservedObject, detail);
        }
        if taken {
            let detail = "the card has it already";
            return refuse(Status::BAD_RESOURCE_STATE, Rule::ObjectState, detail);
        }
        if self.budget.objects.is_spent() {
            return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
        }
        let mut tables = self.tables.tables(self.family, &self.spec.limits, object);
        tables.try_for_each(|table| self.check_icm(table.entry(index), table.entry_bytes))
    }

    pub fn check_icm(&self, start: u64, bytes: u64) -> Answer<()> {
        self.memory
            .icm_hole(start, bytes)
            .map_or(Ok(()), |at| Err(Denied::Icm(at).into()))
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
            return refuse(Status::BAD_RESOURCE, Rule::ReservedObject, detail);
        }
        Ok(())
    }

    pub(super) fn check_pd(&self, pd: u32) -> Answer<()> {
        if pd < self.spec.limits.reserved_pds.into() {
            let detail = format!("PD {pd} is reserved");
            return refuse(Status::BAD_RESOURCE, Rule::ReservedObject, detail);
        }
        Ok(())
    }
}
