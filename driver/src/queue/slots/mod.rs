//! The requests in flight, passed from whoever posts to whoever polls. The card cannot reach these.

#![allow(unsafe_code)]

mod consumer;
mod producer;
mod shared;

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub(crate) use consumer::{Consumer, Outstanding};
use crossbeam_utils::CachePadded;
pub(crate) use producer::{Producer, Published, Staging, Summaries};
pub(crate) use shared::SharedSlots;

use super::buffer::Buffer;
use super::request::Operation;
use crate::pci::WordPair;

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
    const EMPTY: Self = Self {
        wr_id: 0,
        buffer: None,
        operation: Operation::Send,
        signaling: Signaling::Silent,
        bytes: 0,
    };

    /// Whether even its success gives a completion.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.signaling != Signaling::Silent
    }

    #[inline(always)]
    fn take(&mut self) -> Self {
        Self {
            buffer: self.buffer.take(),
            ..*self
        }
    }
}

struct Cell {
    slot: UnsafeCell<WrSlot>,
    /// The first two words that will hand a send's WQE over. Always the producer's.
    summary: UnsafeCell<WordPair>,
    /// The cell after it, round the ring. A step along costs one load.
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
    /// A leaked box, since the cells point at each other.
    cells: NonNull<[Cell]>,
}

// SAFETY: the ring owns its cells, whose contents can be sent.
unsafe impl Send for Ring {}
// SAFETY: a slot belongs to one end at a time, and changes hands through `head` and `tail`.
unsafe impl Sync for Ring {}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: `slots` leaked it, and both ends are gone.
        drop(unsafe { Box::from_raw(self.cells.as_ptr()) });
    }
}

/// One end's hold on the ring, and the cell that it comes to next.
#[derive(Clone)]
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

/// The two ends of a queue that holds up to `depth` requests. The producer starts closed.
pub(crate) fn slots(depth: u32) -> (Producer, Consumer) {
    let len = depth.max(1) as usize;
    let cells = NonNull::from(Box::leak(Box::<[Cell]>::new_uninit_slice(len))).cast::<Cell>();
    for place in 0..len {
        // SAFETY: both places are within the allocation, which nothing else knows of yet.
        unsafe {
            cells.add(place).write(Cell {
                slot: UnsafeCell::new(WrSlot::EMPTY),
                summary: UnsafeCell::default(),
                next: cells.add((place + 1) % len),
            });
        }
    }
    let ring = Arc::new(Ring {
        head: CachePadded::default(),
        tail: CachePadded::default(),
        cells: NonNull::slice_from_raw_parts(cells, len),
    });
    let end = End { ring, cell: cells };
    (Producer::closed(end.clone(), depth), Consumer { end })
}
