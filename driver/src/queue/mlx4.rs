//! ConnectX's send ring: a WQE is the card's once its first word says so, doorbell or not.
//!
//! The card prefetches 64-byte blocks in any order, and knows a later block of a WQE to be stale by
//! the stamp in its first word. So the first word of *every* block hands that block over. A batch
//! keeps them all aside until it is submitted, and a batch that is dropped leaves no trace.

use uhca_fw_cmds::mlx4::{BLOCK_BYTES, Extent, Ownership, STAMP, headroom};
use uhca_fw_cmds::wqe::{Summary, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};

use super::blueflame::BlueFlame;
use super::slots::{LaterBlocks, Staged};
use super::{Doorbell, Sends, WqeRing};
use crate::pci::{RingEntry, WordPair};

#[derive(Clone)]
pub(crate) struct Mlx4Sq {
    pub doorbell: Doorbell,
    /// The word that is written to the doorbell.
    pub doorbell_word: [Word; 1],
    pub qpn: u32,
    pub blueflame: BlueFlame,
}

/// Stamps the WQE that `send` brings within the card's reach, and hands over its own later blocks.
#[inline(always)]
fn hand_over_later_blocks(send: Staged<'_>) {
    let Some((later, stale)) = send.later else {
        return;
    };
    let (bytes, wqe) = (wqe_bytes(send.summary), send.wqe);
    if wqe.holds(3 * BLOCK_BYTES) {
        // Blocks that the last request did not reach still have their stamps.
        stamp(stale, wqe_bytes(WordPair::new(stale.read())));
        release_heads(wqe, bytes, later);
    } else if wqe.holds(2 * BLOCK_BYTES) {
        stamp(stale, 2 * BLOCK_BYTES);
        release_heads(wqe, bytes, later);
    }
}

#[inline(always)]
fn release_heads(wqe: RingEntry<'_>, bytes: usize, later: &LaterBlocks) {
    each_later_block(
        wqe,
        bytes,
        #[inline(always)]
        |block| wqe.release(block * BLOCK_BYTES, [later.head(block).get()]),
    );
}

/// Calls `each` with the index of each block but the first in so many `bytes` of `wqe`. Most have
/// two at most, and are spared the loop.
#[inline(always)]
fn each_later_block(wqe: RingEntry<'_>, bytes: usize, mut each: impl FnMut(usize)) {
    let has = |block: usize| block * BLOCK_BYTES < bytes && wqe.holds((block + 1) * BLOCK_BYTES);
    if !has(1) {
        return;
    }
    each(1);
    if !has(2) {
        return;
    }
    each(2);
    let mut block = 3;
    while has(block) {
        each(block);
        block += 1;
    }
}

#[inline(always)]
fn stamp(wqe: RingEntry<'_>, bytes: usize) {
    each_later_block(wqe, bytes, |block| {
        wqe.store(block * BLOCK_BYTES, [Word::new(STAMP)])
    });
}

impl Mlx4Sq {
    /// Stamps `ring`, and gives its headroom if its WQEs have later blocks.
    pub(super) fn start(ring: &WqeRing) -> Option<u32> {
        for index in 0..ring.count() {
            let [stale] = Ownership {
                odd_lap: true,
                ..Default::default()
            }
            .encode();
            let [extent] = Extent {
                units: (ring.stride() / UNIT_BYTES) as u8,
                ..Default::default()
            }
            .encode();
            ring.at(index).store(0, [stale, extent]);
            stamp(ring.at(index), ring.stride());
        }
        (ring.stride() > BLOCK_BYTES).then(|| headroom(ring.stride()))
    }

    /// Hands a batch to the card. `prefers_doorbell` is as for [`BlueFlame::takes`].
    #[inline(always)]
    pub(super) fn submit(&mut self, mut batch: Sends<'_>, prefers_doorbell: bool) {
        if let Some(send) = batch.lone() {
            hand_over_later_blocks(send);
            let bytes = wqe_bytes(send.summary);
            if self.blueflame.takes(bytes, prefers_doorbell) {
                let summary = send.summary | self.blueflame.marks(send.count);
                hand_over(Staged { summary, ..send });
                if (self.blueflame).push(send.wqe, bytes) {
                    return;
                }
            } else {
                hand_over(send);
            }
        } else if batch.wqes.stride() > BLOCK_BYTES {
            while batch.len > 0 {
                let send = batch.take();
                hand_over_later_blocks(send);
                hand_over(send);
            }
        } else {
            while batch.len > 0 {
                hand_over(batch.take());
            }
        }
        self.doorbell
            .bar
            .write(self.doorbell.offset, self.doorbell_word);
    }
}

#[inline(always)]
fn wqe_bytes(summary: WordPair) -> usize {
    usize::from(Summary::decode(&summary.words()).units) * UNIT_BYTES
}

/// Writes a WQE's first two words: its summary, and the owner bit of this lap. Its marks have that
/// bit, which is clear in the first lap.
#[inline(always)]
fn hand_over(send: Staged<'_>) {
    let [lap] = Ownership {
        odd_lap: true,
        ..Default::default()
    }
    .encode();
    let marks = send.marks.get();
    send.marks.set(marks ^ WordPair::new([lap, Word::ZERO]));
    send.wqe.release_pair(0, send.summary | marks);
}
