//! A TLB of one entry, which lasts for one QP's turn.
//!
//! The messages of a batch mostly come from one page of a ring, and name one page of a region. A
//! turn takes no time, so nothing that the host does can fall between two of them, and the card
//! walks the MPT and MTT once. Key, PD, right and range are still checked for each.

use std::cell::Cell;

use uhca_fw_cmds::context::Rights;

use super::MttList;

/// The address space that a [`TlbEntry`] is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TlbTag {
    /// No QPN is needed for a window's sake, as a turn is one QP's.
    Key {
        key: u32,
        pd: u32,
        by_peer: bool,
    },
    MttList(MttList),
}

/// Addresses that are all within their region, and follow one another on the bus.
#[derive(Clone, Copy)]
pub struct TlbEntry {
    pub tag: TlbTag,
    pub rights: Rights,
    pub start: u64,
    pub bytes: u64,
    pub iova: u64,
}

/// The last translation. Translating only borrows the card's memory, hence the cell.
#[derive(Default)]
pub struct Tlb {
    entry: Cell<Option<TlbEntry>>,
    is_enabled: bool,
}

impl Tlb {
    /// Empties the TLB, and turns it on or off.
    #[inline(always)]
    pub fn restart(&mut self, is_enabled: bool) {
        (*self.entry.get_mut(), self.is_enabled) = (None, is_enabled);
    }

    pub fn flush(&self) {
        self.entry.set(None);
    }

    #[inline(always)]
    pub fn insert(&self, entry: TlbEntry) {
        if self.is_enabled {
            self.entry.set(Some(entry));
        }
    }

    /// The bus address of a range, if the entry covers all of it and grants `right`.
    #[inline(always)]
    pub fn find(
        &self,
        tag: TlbTag,
        address: u64,
        bytes: u32,
        right: fn(&Rights) -> bool,
    ) -> Option<u64> {
        let entry = self.entry.get()?;
        let offset = address.checked_sub(entry.start)?;
        let within = u64::from(bytes) <= entry.bytes.checked_sub(offset)?;
        (entry.tag == tag && within && right(&entry.rights))
            .then(|| entry.iova.wrapping_add(offset))
    }
}
