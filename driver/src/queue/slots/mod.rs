//! The requests in flight, passed from whoever posts to whoever polls. The card cannot reach these.

#![allow(unsafe_code)]

mod consumer;
mod later_blocks;
mod producer;
mod shared;

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub(crate) use consumer::{Consumer, Outstanding};
use crossbeam_utils::CachePadded;
pub(crate) use later_blocks::{LaterBlocks, MaybeLaterBlocks};
pub(crate) use producer::{Producer, Published, Staged, Staging};
pub(crate) use shared::{SharedProducer, SharedSlots};

use super::buffer::Buffer;
use super::request::Operation;
use crate::pci::{DmaRing, Place, WordPair};

/// What a request's completion needs and its CQE does not say.
pub(crate) struct WrSlot {
    pub wr_id: u64,
    pub buffer: Option<Buffer>,
    pub operation: Operation,
    pub signaling: Signaling,
    /// What a read or atomic brings in, or a receive has room for.
    pub bytes: u32,
}

/// Why a request's success gives a completion, if it does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signaling {
    Silent,
    Signalled,
    /// The request is not signalled, but has a buffer to return.
    Buffer,
}

impl WrSlot {
    /// It is a receive's, for the sake of [`Self::refill`].
    pub const EMPTY: Self = Self {
        wr_id: 0,
        buffer: None,
        operation: Operation::Receive,
        signaling: Signaling::Signalled,
        bytes: 0,
    };

    /// Puts `receive` in the place of one that has been taken. They differ only in these fields.
    #[inline(always)]
    pub fn refill(&mut self, receive: Self) {
        (self.wr_id, self.bytes) = (receive.wr_id, receive.bytes);
        // There is no buffer to drop.
        std::mem::forget(std::mem::replace(&mut self.buffer, receive.buffer));
    }

    /// Whether even its success gives a completion.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.signaling != Signaling::Silent
    }

    #[inline(always)]
    pub fn take(&mut self) -> Self {
        Self {
            buffer: self.buffer.take(),
            ..*self
        }
    }
}

/// The host's record of one WQE. A step along costs one load, and so does finding the WQE.
struct Cell {
    slot: UnsafeCell<WrSlot>,
    /// The first two words that will hand a send's WQE over. Always the producer's.
    summary: UnsafeCell<WordPair>,
    /// The bits of those words that do not depend on the request. Always the producer's.
    marks: std::cell::Cell<WordPair>,
    wqe: Place,
    later_blocks: MaybeLaterBlocks,
    /// The cell after it, round the ring.
    next: NonNull<Cell>,
}

impl Cell {
    #[inline(always)]
    fn next(&self) -> &Self {
        // SAFETY: it is a cell of the same ring.
        unsafe { self.next.as_ref() }
    }
}

/// A work queue's slots. Those from `tail` to `head` are the consumer's; the rest the producer's.
struct Ring {
    head: CachePadded<AtomicU32>,
    tail: CachePadded<AtomicU32>,
    /// As many as there are WQEs, so a power of two. A leaked box, since the cells point at each other.
    cells: NonNull<[Cell]>,
    /// One less than their number.
    mask: u32,
    /// One for each cell, or none.
    _later_blocks: Vec<LaterBlocks>,
}

// SAFETY: the ring owns its cells, whose contents can be sent.
unsafe impl Send for Ring {}
// SAFETY: a slot belongs to one end at a time, and changes hands through `head` and `tail`.
unsafe impl Sync for Ring {}

impl Ring {
    /// The cell of request number `count`.
    #[inline(always)]
    fn cell(&self, count: u32) -> &Cell {
        let index = (count & self.mask) as usize;
        // SAFETY: the ring owns its cells, and the mask keeps the index among them.
        unsafe { self.cells.as_ref().get_unchecked(index) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: `slots` leaked it, and both ends are gone.
        drop(unsafe { Box::from_raw(self.cells.as_ptr()) });
    }
}

/// The producer's hold on the ring, and the cell that it comes to next.
struct End {
    ring: Arc<Ring>,
    cell: NonNull<Cell>,
}

// SAFETY: the pointer is into the ring, which can be sent and shared.
unsafe impl Send for End {}
// SAFETY: as above.
unsafe impl Sync for End {}

impl End {
    /// # Safety
    ///
    /// The end must be borrowed for `'a`.
    #[inline(always)]
    unsafe fn cell<'a>(&self) -> &'a Cell {
        // SAFETY: the end keeps the ring alive.
        unsafe { self.cell.as_ref() }
    }
}

/// The two ends of a queue that holds up to `depth` requests in `wqes`. The producer starts closed.
/// `marks` gives the first [`Staged::marks`] of each WQE. With a `headroom`, each has
/// [`LaterBlocks`].
pub(crate) fn slots<const LEAST: usize>(
    wqes: DmaRing<LEAST>,
    depth: u32,
    marks: impl Fn(u32) -> WordPair,
    headroom: Option<u32>,
) -> (Producer<LEAST>, Consumer) {
    assert!(depth <= wqes.count());
    let len = wqes.count() as usize;
    let later_blocks = headroom.map_or(Vec::new(), |headroom| LaterBlocks::of(&wqes, headroom));
    let cells = NonNull::from(Box::leak(Box::<[Cell]>::new_uninit_slice(len))).cast::<Cell>();
    for place in 0..len {
        // SAFETY: both places are within the allocation, which nothing else knows of yet.
        unsafe {
            cells.add(place).write(Cell {
                slot: UnsafeCell::new(WrSlot::EMPTY),
                summary: UnsafeCell::default(),
                marks: marks(place as u32).into(),
                wqe: wqes.place(place as u32),
                later_blocks: MaybeLaterBlocks(later_blocks.get(place).map(NonNull::from)),
                next: cells.add((place + 1) % len),
            });
        }
    }
    let ring = Arc::new(Ring {
        head: CachePadded::default(),
        tail: CachePadded::default(),
        cells: NonNull::slice_from_raw_parts(cells, len),
        mask: wqes.count() - 1,
        _later_blocks: later_blocks,
    });
    let consumer = Consumer(ring.clone());
    (
        Producer::closed(End { ring, cell: cells }, wqes, depth),
        consumer,
    )
}
