//! ConnectX's send ring: a WQE is the card's once its first word says so, doorbell or not.
//!
//! The card prefetches 64-byte blocks in any order, and knows a later block of a WQE to be stale by
//! the stamp in its first word. So the first word of *every* block hands that block over. A batch
//! keeps them all aside until it is submitted, and a batch that is dropped leaves no trace.

use std::sync::Arc;

use uhca_fw_cmds::mlx4::{BLOCK_BYTES, Extent, Ownership, STAMP, headroom};
use uhca_fw_cmds::wqe::UNIT_BYTES;
use uhca_fw_cmds::{Layout, Word};

use crate::family::Doorbell;
use crate::numbers::Number;
use crate::rings::{Staged, WqeRing};

#[derive(Clone)]
pub(crate) struct Owned {
    pub doorbell: Doorbell,
    /// What the doorbell takes.
    pub ring: [Word; 1],
    pub qpn: u32,
    pub blueflame: Option<BlueFlame>,
}

/// A register with two halves, which take turns.
#[derive(Clone)]
pub(crate) struct BlueFlame {
    pub offset: usize,
    pub half_bytes: usize,
    pub _register: Arc<Number>,
}

fn later_blocks(bytes: usize) -> impl Iterator<Item = usize> {
    (BLOCK_BYTES..bytes).step_by(BLOCK_BYTES)
}

fn stamp(ring: &WqeRing, count: u32) {
    later_blocks(ring.stride()).for_each(|block| ring.at(count).store(block, [Word::new(STAMP)]));
}

impl Owned {
    pub fn start(ring: &WqeRing) {
        for slot in 0..ring.count() {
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
            ring.at(slot).store(0, [stale, extent]);
            stamp(ring, slot);
        }
    }

    /// Hands over the WQEs from number `first` on. `heads` has a word for each block of the ring.
    #[inline(always)]
    pub fn submit(&mut self, ring: &WqeRing, heads: &[Word], first: u32, batch: &[Staged]) {
        if ring.stride() > BLOCK_BYTES {
            Self::hand_over_later_blocks(ring, heads, first, batch);
        }
        if let (Some(blueflame), [lone]) = (&mut self.blueflame, batch)
            && usize::from(lone.units) * UNIT_BYTES <= blueflame.half_bytes
        {
            return blueflame.push(&self.doorbell, self.qpn, ring, first, *lone);
        }
        let mut count = first;
        for &staged in batch {
            hand_over(ring, count, staged, None);
            count = count.wrapping_add(1);
        }
        self.doorbell.bar.write(self.doorbell.offset, self.ring);
    }

    fn hand_over_later_blocks(ring: &WqeRing, heads: &[Word], first: u32, batch: &[Staged]) {
        let counts = || (0..batch.len() as u32).map(|ahead| first.wrapping_add(ahead));
        // Stamps first: in a long batch, some fall on WQEs of the batch itself.
        counts().for_each(|count| stamp(ring, count.wrapping_add(headroom(ring.stride()))));
        for (count, staged) in counts().zip(batch) {
            for block in later_blocks(usize::from(staged.units) * UNIT_BYTES) {
                ring.at(count)
                    .release(block, [heads[(ring.offset(count) + block) / BLOCK_BYTES]]);
            }
        }
    }
}

/// Writes a WQE's first two words. One that is to be pushed also says whose it is, and which.
#[inline(always)]
fn hand_over(
    ring: &WqeRing,
    count: u32,
    Staged {
        opcode,
        fence,
        units,
    }: Staged,
    pushed_by: Option<u32>,
) {
    let wqe = ring.at(count);
    wqe.store(
        size_of::<Word>(),
        Extent {
            qpn: pushed_by.unwrap_or(0),
            fence,
            units,
            ..Default::default()
        }
        .encode(),
    );
    let ownership = Ownership {
        odd_lap: count & ring.count() != 0,
        count: pushed_by.map_or(0, |_| count as u16),
        opcode,
        ..Default::default()
    };
    wqe.release(0, ownership.encode());
}

impl BlueFlame {
    #[inline(never)]
    fn push(&mut self, doorbell: &Doorbell, qpn: u32, ring: &WqeRing, count: u32, staged: Staged) {
        // The card may ignore the copy and read the ring, so the ring must be right too.
        hand_over(ring, count, staged, Some(qpn));
        let bytes = (usize::from(staged.units) * UNIT_BYTES).next_multiple_of(BLOCK_BYTES);
        for at in (0..bytes).step_by(size_of::<[Word; 2]>()) {
            doorbell
                .bar
                .write_pair(self.offset + at, ring.at(count).load(at));
        }
        self.offset ^= self.half_bytes;
    }
}
