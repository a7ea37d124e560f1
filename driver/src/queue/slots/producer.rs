//! The posting end of a work queue's slots.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Cell, End, LaterBlocks, MaybeLaterBlocks, WrSlot};
use crate::error::Result;
use crate::pci::{DmaRing, RingEntry, WordPair};
use crate::queue::buffer::Buffer;
use crate::queue::request::Reason;
use crate::queue::unsubmitted;

/// The posting end. Its counts are too wide to wrap, so one comparison tells whether there is room.
pub(crate) struct Producer<const LEAST: usize> {
    end: End,
    /// The ring that the cells have their places in.
    wqes: DmaRing<LEAST>,
    published: u64,
    /// Every request before this one has a slot, and does not fill the queue.
    last: u64,
    depth: u32,
    open: bool,
}

impl<const LEAST: usize> Producer<LEAST> {
    pub(super) fn closed(end: End, wqes: DmaRing<LEAST>, depth: u32) -> Self {
        Self {
            end,
            wqes,
            published: 0,
            last: 0,
            depth,
            open: false,
        }
    }

    pub fn open(&mut self) {
        self.open = true;
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// A handle that keeps the buffers in these slots alive.
    pub fn keep_alive(&self) -> Arc<dyn Send + Sync> {
        self.end.ring.clone()
    }

    #[inline(always)]
    pub fn staging(&mut self) -> Staging<'_, LEAST> {
        Staging {
            first: self.published,
            next: self.published,
            // SAFETY: the staging borrows the producer.
            cell: unsafe { self.end.cell() },
            latest: WordPair::default(),
            producer: self,
        }
    }

    /// Looks how far the consumer has come, and says whether request `next` would fill the queue.
    /// A call here would have every post save its registers.
    #[inline(always)]
    fn look_for_room(&mut self, next: u64) -> Result<bool, Reason> {
        if self.depth == 0 {
            return Err(Reason::UsesSrq);
        }
        if !self.open {
            return Err(Reason::NotReady);
        }
        let last = (self.end.ring.tail.load(Ordering::Acquire)).wrapping_add(self.depth - 1);
        self.last += u64::from(last.wrapping_sub(self.last as u32));
        if next > self.last {
            return Err(Reason::QueueFull);
        }
        Ok(next == self.last)
    }

    /// Frees the requests of a dropped batch.
    #[cold]
    #[inline(never)]
    fn discard(&mut self, staged: usize) {
        unsubmitted::warn(staged);
        self.unstage(staged, &mut drop);
    }

    /// Passes the buffers of requests that were only staged to `keep`, oldest first.
    #[cold]
    #[inline(never)]
    fn unstage(&mut self, staged: usize, keep: &mut dyn FnMut(Buffer)) {
        // SAFETY: the producer is borrowed throughout.
        let mut cell = unsafe { self.end.cell() };
        for _ in 0..staged {
            // SAFETY: a slot that is staged and not published is the producer's.
            let buffer = unsafe { (*cell.slot.get()).buffer.take() };
            buffer.into_iter().for_each(&mut *keep);
            cell = cell.next();
        }
    }
}

/// Requests that have slots, and that the consumer does not know of yet.
///
/// Its counts are its own and no call sees their address, so they stay in registers for a whole
/// batch. If it is forgotten, its buffers are leaked.
pub(crate) struct Staging<'a, const LEAST: usize> {
    producer: &'a mut Producer<LEAST>,
    first: u64,
    next: u64,
    /// The cell of request number `next`.
    cell: &'a Cell,
    /// The summary of the last request staged.
    latest: WordPair,
}

// SAFETY: it touches only what is the producer's, and only through `&mut`.
unsafe impl<const LEAST: usize> Send for Staging<'_, LEAST> {}
// SAFETY: as above.
unsafe impl<const LEAST: usize> Sync for Staging<'_, LEAST> {}

impl<'a, const LEAST: usize> Staging<'a, LEAST> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.next - self.first) as usize
    }

    /// The next slot, or why there is none. If to fill it fills the queue, this calls `if_last`.
    #[inline(always)]
    pub fn free_slot(&mut self, if_last: impl FnOnce()) -> Result<FreeSlot<'_, 'a, LEAST>, Reason> {
        if self.next >= self.producer.last {
            std::hint::cold_path();
            if self.producer.look_for_room(self.next)? {
                if_last();
            }
        }
        Ok(FreeSlot { staging: self })
    }

    /// Takes back the requests, and returns their buffers.
    #[inline(always)]
    pub fn cancel(self) -> Vec<Buffer> {
        let (mut this, mut buffers) = (ManuallyDrop::new(self), Vec::new());
        let staged = this.len();
        (this.producer).unstage(staged, &mut |buffer| buffers.push(buffer));
        buffers
    }

    /// Passes the requests on to the consumer.
    #[inline(always)]
    pub fn publish(self) -> Published<'a, LEAST> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so the borrow moves out of it.
        let producer: &'a mut Producer<LEAST> = unsafe { std::ptr::read(&this.producer) };
        // SAFETY: the producer stays borrowed for `'a`.
        let cell = unsafe { producer.end.cell() };
        (producer.published, producer.end.cell) = (this.next, this.cell.into());
        (producer.end.ring.head).store(this.next as u32, Ordering::Release);
        Published {
            wqes: &producer.wqes,
            first: this.first as u32,
            len: this.len() as u32,
            cell,
            latest: this.latest,
        }
    }
}

impl<const LEAST: usize> Drop for Staging<'_, LEAST> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.next != self.first {
            self.producer.discard(self.len());
        }
    }
}

pub(crate) struct FreeSlot<'s, 'a, const LEAST: usize> {
    staging: &'s mut Staging<'a, LEAST>,
}

impl<const LEAST: usize> FreeSlot<'_, '_, LEAST> {
    #[inline(always)]
    pub fn wqe(&self) -> RingEntry<'_> {
        let Staging { producer, cell, .. } = &*self.staging;
        // SAFETY: `slots` gave each cell a place in that ring.
        unsafe { producer.wqes.at_place(cell.wqe) }
    }

    #[inline(always)]
    pub fn later_blocks(&self) -> &MaybeLaterBlocks {
        &self.staging.cell.later_blocks
    }

    #[inline(always)]
    pub fn stage(self, slot: WrSlot) {
        let Staging { cell, next, .. } = self.staging;
        // SAFETY: the consumer is done with a free slot. It took the buffer, so nothing is leaked.
        unsafe { cell.slot.get().write(slot) };
        (*cell, *next) = (cell.next(), *next + 1);
    }

    #[inline(always)]
    pub fn stage_send(self, slot: WrSlot, summary: WordPair) {
        // SAFETY: the free slot borrows the producer.
        unsafe { self.staging.cell.summary.get().write(summary) };
        self.staging.latest = summary;
        self.stage(slot);
    }
}

/// The requests of a batch, which the card is now to be told of.
#[derive(Clone, Copy)]
pub(crate) struct Published<'a, const LEAST: usize> {
    pub wqes: &'a DmaRing<LEAST>,
    /// The number of the first request that is not yet taken, and how many there are.
    pub first: u32,
    pub len: u32,
    cell: &'a Cell,
    latest: WordPair,
}

/// A send that is in its WQE, but for the words that hand it over.
#[derive(Clone, Copy)]
pub(crate) struct Staged<'a> {
    /// Its number.
    pub count: u32,
    pub wqe: RingEntry<'a>,
    pub summary: WordPair,
    /// What the family adds to the summary of this WQE.
    pub marks: &'a std::cell::Cell<WordPair>,
    /// Its later blocks, and the WQE that it brings within reach of the card's prefetching.
    pub later: Option<(&'a LaterBlocks, RingEntry<'a>)>,
}

impl<'a, const LEAST: usize> Published<'a, LEAST> {
    /// How many requests there have been in all.
    #[inline(always)]
    pub fn total(self) -> u32 {
        self.first.wrapping_add(self.len)
    }

    /// The send, if there is just one. Its summary need not be read back.
    #[inline(always)]
    pub fn lone(mut self) -> Option<Staged<'a>> {
        let summary = self.latest;
        (self.len == 1).then(|| Staged {
            summary,
            ..self.take()
        })
    }

    /// Takes the first send. There must be one.
    #[inline(always)]
    pub fn take(&mut self) -> Staged<'a> {
        let (cell, count) = (self.cell, self.first);
        (self.cell, self.first, self.len) = (cell.next(), count.wrapping_add(1), self.len - 1);
        Staged {
            count,
            // SAFETY: `slots` gave each cell a place in this ring.
            wqe: unsafe { self.wqes.at_place(cell.wqe) },
            // SAFETY: this borrows the producer.
            summary: unsafe { cell.summary.get().read() },
            marks: &cell.marks,
            // SAFETY: that place is in this ring too.
            later: (cell.later_blocks.get())
                .map(|it| (it, unsafe { self.wqes.at_place(it.ahead) })),
        }
    }
}
