//! What a card has translated in one QP's turn.
//!
//! The messages of a train mostly come from one page of a ring, and name one page of a region. A
//! turn takes no time, so nothing that the host does can fall between two of them, and the card
//! walks its tables once. Key, domain, right and range are still checked for each.

use std::cell::Cell;

use uhca_fw_cmds::context::Rights;

use super::Pages;

/// Whose addresses a stretch has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// A window opens only to the peer of one QP: that whose turn it is.
    Key {
        key: u32,
        pd: u32,
        by_peer: bool,
    },
    Pages(Pages),
}

/// Addresses that are all within their region, and follow one another on the bus.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub owner: Owner,
    pub rights: Rights,
    pub start: u64,
    pub bytes: u64,
    pub iova: u64,
}

/// The last stretch of one kind. Translating only borrows the card's memory, hence the cell.
#[derive(Default)]
pub struct Recent {
    stretch: Cell<Option<Stretch>>,
    in_turn: bool,
}

impl Recent {
    /// Forgets its stretch, and keeps the next one only `in_turn`.
    #[inline(always)]
    pub fn restart(&mut self, in_turn: bool) {
        (*self.stretch.get_mut(), self.in_turn) = (None, in_turn);
    }

    pub fn forget(&self) {
        self.stretch.set(None);
    }

    #[inline(always)]
    pub fn keep(&self, stretch: Stretch) {
        if self.in_turn {
            self.stretch.set(Some(stretch));
        }
    }

    /// The bus address of a range, if the stretch has all of it and grants `right`.
    #[inline(always)]
    pub fn find(
        &self,
        owner: Owner,
        address: u64,
        bytes: u32,
        right: fn(&Rights) -> bool,
    ) -> Option<u64> {
        let stretch = self.stretch.get()?;
        let offset = address.checked_sub(stretch.start)?;
        let within = u64::from(bytes) <= stretch.bytes.checked_sub(offset)?;
        (stretch.owner == owner && within && right(&stretch.rights))
            .then(|| stretch.iova.wrapping_add(offset))
    }
}
