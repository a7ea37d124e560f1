//! Address translation: from an L_Key, R_Key, ring or ICM address, through the MPT and the MTT, to
//! a bus address.

mod denial;
mod mpt;
mod tlb;
mod window;

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::context::{Mpt, Rights};
use uhca_fw_cmds::icm::MttEntry;
use uhca_fw_cmds::{Layout, PAGE_BYTES, Word};
use zerocopy::IntoBytes;

use super::seeded::MttCache;
use crate::host::{AddressSpace, Unmapped};
use crate::rules::{Rule, RuleLog};
use denial::FormerKeys;
use tlb::{Tlb, TlbEntry, TlbTag};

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
    /// The MTT entry at this ICM address is not present.
    Absent(u64),
}

impl From<Unmapped> for Denied {
    fn from(Unmapped(iova): Unmapped) -> Self {
        Self::Dma(iova)
    }
}

impl Denied {
    /// Records a broken rule, if the denial is the driver's doing.
    #[cold]
    pub fn report(self, rules: &mut RuleLog, what: impl fmt::Display) {
        let (rule, detail) = match self {
            Self::Protection => return,
            Self::Absent(at) => (
                Rule::MissingTranslation,
                format!("its entry at {at:#x} is not present"),
            ),
            Self::Icm(at) => (Rule::IcmNotMapped, format!("it needs ICM at {at:#x}")),
            Self::Dma(at) => (Rule::DmaFault, format!("it needs bus address {at:#x}")),
        };
        rules.broke(rule, what, detail);
    }
}

/// Consecutive MTT entries: the pages of one region or queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MttList {
    /// The ICM address of the first entry.
    pub table: u64,
    pub log_page_bytes: u8,
}

/// A memory region or window, as its MPT entry describes it.
pub struct Region {
    pub mpt: Mpt,
    /// `None` if its addresses are bus addresses.
    pub pages: Option<MttList>,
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
    pub fn new(mpt: Mpt, pages: Option<MttList>, first_byte: u64) -> Self {
        Self {
            mpt,
            pages,
            first_byte,
            binding: None,
            windows: 0,
            queues: 0,
        }
    }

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
    pub space: RingSpace,
    pub start: u64,
}

/// The address space that a ring's start is in.
#[derive(Clone, Copy, Debug)]
pub enum RingSpace {
    Bus,
    Region { lkey: u32, pd: u32 },
    MttList(MttList),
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

#[derive(Default)]
pub struct Memory {
    /// Shared with the bursts that borrow their payload from it.
    pub host: Arc<AddressSpace>,
    /// The bus address of each mapped page of ICM, by page number.
    pub icm: FxHashMap<u64, u64>,
    /// The MPT, by index: the low bits of the key field.
    pub regions: FxHashMap<u32, Region>,
    pub region_mask: u32,
    pub former_keys: FormerKeys,
    /// The firmware's region over all memory, whose key is the reserved L_Key.
    reserved: Option<Region>,
    /// Whether the QP at work may use the reserved L_Key.
    pub privileged: bool,
    pub mtt_cache: MttCache,
    uses_mtt_cache: bool,
    pub tlb: Tlb,
}

#[inline(always)]
fn local_rights() -> Rights {
    Rights {
        local_read: true,
        local_write: true,
        ..Default::default()
    }
}

impl Memory {
    /// Makes it a seeded card's, whose TLB is on only within a QP's turn.
    pub fn use_mtt_cache(&mut self) {
        self.uses_mtt_cache = true;
        self.tlb.restart(false);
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
        if let RingSpace::Region { lkey, .. } = ring.space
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

    /// Checks an access, and translates its start. The entry may cover less than the access.
    fn translate(&self, access: Access) -> Result<TlbEntry, Denied> {
        let (Region { mpt, pages, .. }, offset) = self.check_mpt(access)?;
        let (iova, room) = match *pages {
            Some(pages) => self.read_mtt(pages, offset)?,
            None => (offset, u64::MAX),
        };
        Ok(TlbEntry {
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
        match self.within_a_page(access)? {
            Some(iova) => Ok(run(iova, access.bytes as usize)?),
            None => self.runs_over_pages(access, run),
        }
    }

    /// Checks an access. Returns its bus address, if it lies within one page.
    #[inline(always)]
    fn within_a_page(&self, access: Access) -> Result<Option<u64>, Denied> {
        let tag = TlbTag::of_key(access.key, access.pd, access.qpn, self.privileged);
        match (self.tlb).find(tag, access.address, access.bytes, access.right) {
            Some(iova) => Ok(Some(iova)),
            None => self.load_tlb(tag, access),
        }
    }

    #[cold]
    #[inline(never)]
    fn load_tlb(&self, tag: TlbTag, access: Access) -> Result<Option<u64>, Denied> {
        let entry = self.translate(access)?;
        self.tlb.insert(tag, entry);
        Ok(Some(entry.iova).filter(|_| entry.bytes >= access.bytes.into()))
    }

    #[inline(never)]
    fn runs_over_pages(
        &self,
        access: Access,
        mut run: impl FnMut(u64, usize) -> Result<(), Unmapped>,
    ) -> Result<(), Denied> {
        let (region, mut offset) = self.check_mpt(access)?;
        let pages = region.pages.ok_or(Denied::Protection)?;
        let mut left = u64::from(access.bytes);
        let (mut start, mut len): (u64, u64) = (0, 0);
        while left > 0 {
            let (iova, room) = self.read_mtt(pages, offset)?;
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

    /// Reads the MTT for the bus address at `offset` in `pages`, and the bytes left in that page.
    #[inline(always)]
    pub fn read_mtt(&self, pages: MttList, offset: u64) -> Result<(u64, u64), Denied> {
        let place = (offset >> pages.log_page_bytes).wrapping_mul(MttEntry::BYTES as u64);
        let (address, mut raw) = (pages.table.wrapping_add(place), [Word::ZERO; 2]);
        self.read_icm(address, raw.as_mut_bytes())?;
        if self.uses_mtt_cache {
            raw = self.mtt_cache.lookup(pages.table, address, raw);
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
        match ring.space {
            // No mapping reaches the end of the bus, and callers add to addresses within the entry.
            RingSpace::Bus if address > u64::MAX - PAGE => Err(Denied::Dma(address)),
            RingSpace::Bus => Ok(address),
            RingSpace::Region { lkey: key, pd } => {
                let access = Access {
                    key,
                    pd,
                    address,
                    bytes,
                    qpn: None,
                    right,
                };
                self.within_a_page(access)?.ok_or(Denied::Protection)
            }
            RingSpace::MttList(pages) => {
                match (self.tlb).find(TlbTag::of_pages(pages), address, bytes, right) {
                    Some(iova) => Ok(iova),
                    None => self.load_tlb_from_mtt(pages, address, bytes),
                }
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn load_tlb_from_mtt(&self, pages: MttList, address: u64, bytes: u32) -> Result<u64, Denied> {
        let (iova, room) = self.read_mtt(pages, address)?;
        let entry = TlbEntry {
            rights: local_rights(),
            start: address,
            bytes: room,
            iova,
        };
        self.tlb.insert(TlbTag::of_pages(pages), entry);
        (room >= bytes.into())
            .then_some(iova)
            .ok_or(Denied::Protection)
    }

    /// Copies one entry out of a ring.
    #[inline(always)]
    pub fn read_ring(&self, ring: Ring, offset: u32, into: &mut [u8]) -> Result<(), Denied> {
        let iova = self.ring_entry(ring, offset, into.len() as u32, |rights| rights.local_read)?;
        Ok(self.host.read(iova, into)?)
    }
}
