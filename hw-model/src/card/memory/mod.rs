//! The way from a key, a ring or an ICM address to a bus address.

mod tlb;
mod window;

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::context::{Mpt, Rights};
use uhca_fw_cmds::icm::MttEntry;
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};
use zerocopy::IntoBytes;

use super::seeded::Cache;
use crate::host::{AddressSpace, Unmapped};
use crate::rules::{Rule, RuleLog};
use tlb::{Owner, Recent, Stretch};

pub const PAGE: u64 = PAGE_BYTES as u64;

/// Why an access failed.
#[derive(Clone, Copy, Debug)]
pub enum Denied {
    /// A key, domain, range or right was wrong. A program can cause this; the card reports it.
    Protection,
    /// The driver left this ICM address without memory.
    Icm(u64),
    /// The driver left this bus address without memory.
    Dma(u64),
    /// The translation entry at this ICM address is not present.
    Absent(u64),
}

impl From<Unmapped> for Denied {
    fn from(Unmapped(iova): Unmapped) -> Self {
        Self::Dma(iova)
    }
}

impl Denied {
    /// Records the denial if it is the driver's doing.
    #[cold]
    pub fn blame(self, rules: &mut RuleLog, what: impl fmt::Display) {
        match self {
            Self::Protection => {}
            Self::Absent(at) => rules.broke(
                Rule::MissingTranslation,
                what,
                format_args!("its entry at {at:#x} is not present"),
            ),
            Self::Icm(at) => rules.broke(
                Rule::IcmNotMapped,
                what,
                format_args!("it needs ICM at {at:#x}"),
            ),
            Self::Dma(at) => rules.broke(
                Rule::DmaFault,
                what,
                format_args!("it needs bus address {at:#x}"),
            ),
        }
    }
}

/// A list of pages in the translation table, which is read from host memory at each access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    /// The ICM address of the first entry.
    pub table: u64,
    pub log_page_bytes: u8,
}

/// A region or a window.
pub struct Region {
    pub mpt: Mpt,
    /// `None` if its addresses are bus addresses.
    pub pages: Option<Pages>,
    /// Where its first byte is in those pages, or on the bus.
    pub first_byte: u64,
    /// What a window is bound to.
    pub binding: Option<Binding>,
    /// How many windows are bound to a region.
    pub windows: u32,
    /// How many mthca queues have their buffer in it.
    pub queues: u32,
}

#[derive(Clone, Copy)]
pub struct Binding {
    pub qpn: u32,
    /// The region's index.
    pub parent: u32,
}

impl Region {
    /// Where a range is in its pages, if the range lies within it.
    #[inline(always)]
    pub fn offset_of(&self, address: u64, bytes: u64) -> Option<u64> {
        let offset = address.checked_sub(self.mpt.start)?;
        (offset.checked_add(bytes)? <= self.mpt.length)
            .then(|| self.first_byte.wrapping_add(offset))
    }
}

/// Where a queue's buffer is.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub space: Space,
    pub start: u64,
}

/// What a ring's addresses are addresses in.
#[derive(Clone, Copy, Debug)]
pub enum Space {
    Bus,
    Region { lkey: u32, pd: u32 },
    Pages(Pages),
}

/// A range that a request names, and what it wants to do there.
#[derive(Clone, Copy)]
pub struct Access {
    pub key: u32,
    pub pd: u32,
    pub address: u64,
    pub bytes: u32,
    /// The QP that a peer's request came in on.
    pub qpn: Option<u32>,
    pub right: fn(&Rights) -> bool,
}

impl Access {
    #[inline(always)]
    fn owner(&self) -> Owner {
        Owner::Key {
            key: self.key,
            pd: self.pd,
            by_peer: self.qpn.is_some(),
        }
    }
}

#[derive(Default)]
pub struct Memory {
    /// Shared with the bursts that borrow their payload from it.
    pub host: Arc<AddressSpace>,
    /// The bus address of each mapped page of ICM, by page number.
    pub icm: FxHashMap<u64, u64>,
    /// By index: the low bits of the key field.
    pub regions: FxHashMap<u32, Region>,
    pub region_mask: u32,
    /// The firmware's region over all memory, whose key is the reserved L_Key.
    reserved: Option<Region>,
    /// Whether the QP at work may use that key.
    pub privileged: bool,
    pub cache: Cache,
    /// Whether `cache` is in use.
    pub caches: bool,
    pub(super) recent_data: Recent,
    recent_ring: Recent,
}

impl Memory {
    /// Begins or ends a QP's turn.
    #[inline(always)]
    pub fn set_in_turn(&mut self, in_turn: bool) {
        self.recent_data.restart(in_turn);
        self.recent_ring.restart(in_turn);
    }

    #[inline(always)]
    pub fn icm_address(&self, icm: u64) -> Result<u64, Denied> {
        let page = self.icm.get(&(icm / PAGE)).ok_or(Denied::Icm(icm))?;
        Ok(page + icm % PAGE)
    }

    /// Reads ICM within one page.
    #[inline(always)]
    pub fn read_icm(&self, icm: u64, into: &mut [u8]) -> Result<(), Denied> {
        Ok(self.host.read(self.icm_address(icm)?, into)?)
    }

    /// Writes ICM within one page.
    pub fn write_icm(&self, icm: u64, bytes: &[u8]) -> Result<(), Denied> {
        Ok(self.host.write(self.icm_address(icm)?, bytes)?)
    }

    /// Notes that a queue has begun or ceased to use its buffer's region.
    pub fn count_queue(&mut self, ring: Ring, change: i32) {
        if let Space::Region { lkey, .. } = ring.space
            && let Some(region) = self
                .regions
                .get_mut(&(Mpt::key_field(lkey) & self.region_mask))
        {
            region.queues = region.queues.saturating_add_signed(change);
        }
    }

    /// The first address of the range that has no ICM behind it.
    pub fn icm_hole(&self, start: u64, bytes: u64) -> Option<u64> {
        let pages = start / PAGE..start.saturating_add(bytes).div_ceil(PAGE);
        pages
            .into_iter()
            .find(|page| !self.icm.contains_key(page))
            .map(|page| page * PAGE)
    }

    /// Checks an access against its region. Returns that, and the offset in its pages.
    #[inline(always)]
    pub fn permit(&self, access: Access) -> Result<(&Region, u64), Denied> {
        let field = Mpt::key_field(access.key);
        let Some(region) = self.regions.get(&(field & self.region_mask)) else {
            return self.permit_reserved(access);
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
        let rights = Rights {
            local_read: true,
            local_write: true,
            ..Default::default()
        };
        self.reserved = Some(Region {
            mpt: Mpt {
                key: Mpt::key_field(lkey),
                length: u64::MAX,
                rights,
                ..Default::default()
            },
            pages: None,
            first_byte: 0,
            binding: None,
            windows: 0,
            queues: 0,
        });
    }

    #[inline(never)]
    fn permit_reserved(&self, access: Access) -> Result<(&Region, u64), Denied> {
        let region = self.reserved.as_ref().filter(|Region { mpt, .. }| {
            self.privileged && mpt.key == Mpt::key_field(access.key) && (access.right)(&mpt.rights)
        });
        let offset = region.and_then(|all| all.offset_of(access.address, access.bytes.into()));
        region.zip(offset).ok_or(Denied::Protection)
    }

    /// Checks an access, and returns the stretch that it starts, which may be shorter.
    #[inline(always)]
    fn stretch(&self, access: Access) -> Result<Stretch, Denied> {
        let (Region { mpt, pages, .. }, offset) = self.permit(access)?;
        let (iova, room) = match *pages {
            Some(pages) => self.page(pages, offset)?,
            None => (offset, u64::MAX),
        };
        Ok(Stretch {
            owner: access.owner(),
            rights: mpt.rights,
            start: access.address,
            bytes: room.min(mpt.length - (access.address - mpt.start)),
            iova,
        })
    }

    /// Calls `run` with the bus address and length of each contiguous run of an access.
    #[inline(always)]
    pub fn runs(
        &self,
        access: Access,
        mut run: impl FnMut(u64, usize) -> Result<(), Unmapped>,
    ) -> Result<(), Denied> {
        let Access {
            address,
            bytes,
            right,
            ..
        } = access;
        let iova = match self.recent_data.find(access.owner(), address, bytes, right) {
            Some(iova) => iova,
            None => {
                let first = self.stretch(access)?;
                if first.bytes < bytes.into() {
                    return self.runs_over_pages(access, run);
                }
                self.recent_data.keep(first);
                first.iova
            }
        };
        Ok(run(iova, bytes as usize)?)
    }

    #[inline(never)]
    fn runs_over_pages(
        &self,
        access: Access,
        mut run: impl FnMut(u64, usize) -> Result<(), Unmapped>,
    ) -> Result<(), Denied> {
        let (region, mut offset) = self.permit(access)?;
        let pages = region.pages.ok_or(Denied::Protection)?;
        let mut left = u64::from(access.bytes);
        let (mut start, mut len): (u64, u64) = (0, 0);
        while left > 0 {
            let (iova, room) = self.page(pages, offset)?;
            if len > 0 && iova != start.wrapping_add(len) {
                run(start, std::mem::take(&mut len) as usize)?;
            }
            if len == 0 {
                start = iova;
            }
            let part = room.min(left);
            (len, left, offset) = (len + part, left - part, offset.wrapping_add(part));
        }
        Ok(run(start, len as usize)?)
    }

    /// The bus address at `offset` in `pages`, and the bytes left in that page.
    #[inline(always)]
    pub fn page(&self, pages: Pages, offset: u64) -> Result<(u64, u64), Denied> {
        let place = (offset >> pages.log_page_bytes).wrapping_mul(MttEntry::BYTES as u64);
        let (address, mut raw) = (pages.table.wrapping_add(place), [Word::ZERO; 2]);
        self.read_icm(address, raw.as_mut_bytes())?;
        if self.caches {
            raw = self.cache.recall(pages.table, address, raw);
        }
        let entry = MttEntry::decode(&raw);
        if !entry.present {
            return Err(Denied::Absent(address));
        }
        let size: u64 = 1 << pages.log_page_bytes;
        let within = offset % size;
        // No mapping reaches the end of the bus, and callers add to addresses within the page.
        let start = entry.address * MttEntry::ADDRESS_UNIT;
        start.checked_add(size).ok_or(Denied::Dma(start))?;
        Ok((start + within, size - within))
    }

    /// The bus address of one entry of a ring. An entry never spans two pages.
    #[inline(always)]
    pub fn ring_entry(
        &self,
        ring: Ring,
        offset: u32,
        bytes: u32,
        right: fn(&Rights) -> bool,
    ) -> Result<u64, Denied> {
        let address = ring.start.wrapping_add(offset.into());
        let owner = match ring.space {
            // No mapping reaches the end of the bus, and callers add to addresses within the entry.
            Space::Bus if address > u64::MAX - PAGE => return Err(Denied::Dma(address)),
            Space::Bus => return Ok(address),
            Space::Region { lkey, pd } => Owner::Key {
                key: lkey,
                pd,
                by_peer: false,
            },
            Space::Pages(pages) => Owner::Pages(pages),
        };
        if let Some(iova) = self.recent_ring.find(owner, address, bytes, right) {
            return Ok(iova);
        }
        let stretch = match owner {
            Owner::Key { key, pd, .. } => self.stretch(Access {
                key,
                pd,
                address,
                bytes,
                qpn: None,
                right,
            })?,
            Owner::Pages(pages) => {
                let (iova, bytes) = self.page(pages, address)?;
                let rights = Rights {
                    local_read: true,
                    local_write: true,
                    ..Default::default()
                };
                Stretch {
                    owner,
                    rights,
                    start: address,
                    bytes,
                    iova,
                }
            }
        };
        if stretch.bytes < bytes.into() {
            return Err(Denied::Protection);
        }
        self.recent_ring.keep(stretch);
        Ok(stretch.iova)
    }

    /// Copies one entry out of a ring.
    #[inline(always)]
    pub fn read_ring(&self, ring: Ring, offset: u32, into: &mut [u8]) -> Result<(), Denied> {
        let iova = self.ring_entry(ring, offset, into.len() as u32, |rights| rights.local_read)?;
        Ok(self.host.read(iova, into)?)
    }
}
