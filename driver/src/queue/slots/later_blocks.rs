//! The host's record of a ConnectX WQE's blocks after its first.

use std::cell::Cell;
use std::ptr::NonNull;

use uhca_fw_cmds::Word;
use uhca_fw_cmds::mlx4::BLOCK_BYTES;
use uhca_fw_cmds::wqe::{MAX_UNITS, UNIT_BYTES};

use crate::pci::{DmaRing, Place};

const MOST_BLOCKS: usize = (MAX_UNITS * UNIT_BYTES).div_ceil(BLOCK_BYTES);

/// Always the producer's.
pub(crate) struct LaterBlocks {
    /// The first word of each block, kept aside until submission.
    heads: [Cell<Word>; MOST_BLOCKS],
    /// The WQE that this one brings within reach of the card's prefetching.
    pub(super) ahead: Place,
}

impl LaterBlocks {
    /// A record for each of `wqes`, past which the card may prefetch `headroom` more.
    pub(super) fn of<const LEAST: usize>(wqes: &DmaRing<LEAST>, headroom: u32) -> Vec<Self> {
        let record = |index: u32| Self {
            heads: Default::default(),
            ahead: wqes.place(index + headroom),
        };
        (0..wqes.count()).map(record).collect()
    }

    #[inline(always)]
    pub fn head(&self, block: usize) -> &Cell<Word> {
        &self.heads[block % MOST_BLOCKS]
    }
}

/// A WQE's record, if it has one. It is looked for only by those that go past their first block.
pub(crate) struct MaybeLaterBlocks(pub(super) Option<NonNull<LaterBlocks>>);

impl MaybeLaterBlocks {
    #[inline(always)]
    pub fn get(&self) -> Option<&LaterBlocks> {
        // SAFETY: this is part of a cell, whose ring owns the record.
        self.0.map(|record| unsafe { record.as_ref() })
    }
}
