//! The check of an L_Key or R_Key against the MPT.

use uhca_fw_cmds::context::Mpt;

use super::{Access, Denied, Memory, Region, local_rights};

impl Memory {
    /// Checks an L_Key or R_Key against the MPT. Returns the region, and the offset in its pages.
    #[inline(always)]
    pub fn check_mpt(&self, access: Access) -> Result<(&Region, u64), Denied> {
        let field = Mpt::key_field(access.key);
        let Some(region) = self.regions.get(&(field & self.region_mask)) else {
            return self.check_reserved_lkey(access);
        };
        let Region { mpt, binding, .. } = region;
        let allowed = mpt.key == field
            && mpt.pd == access.pd
            && (access.right)(&mpt.rights)
            && binding.is_none_or(|binding| !mpt.tied_to_qp || Some(binding.qpn) == access.qpn);
        let offset = region
            .offset_of(access.address, access.bytes.into())
            .filter(|_| allowed);
        Ok((region, offset.ok_or(Denied::Protection)?))
    }

    /// Makes `lkey` stand for every bus address, in any domain.
    pub fn reserve_lkey(&mut self, lkey: u32) {
        let mut mpt = Mpt::default();
        (mpt.key, mpt.length, mpt.rights) = (Mpt::key_field(lkey), u64::MAX, local_rights());
        self.reserved = Some(Region::new(mpt, None, 0));
    }

    #[inline(never)]
    fn check_reserved_lkey(&self, access: Access) -> Result<(&Region, u64), Denied> {
        let region = self.reserved.as_ref().filter(|Region { mpt, .. }| {
            self.privileged && mpt.key == Mpt::key_field(access.key) && (access.right)(&mpt.rights)
        });
        let offset = region.and_then(|all| all.offset_of(access.address, access.bytes.into()));
        region.zip(offset).ok_or(Denied::Protection)
    }
}
