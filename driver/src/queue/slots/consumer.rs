//! The polling end of a work queue's slots.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Cell, Ring, WrSlot};

pub(crate) struct Consumer(pub(super) Arc<Ring>);

impl Consumer {
    #[inline(always)]
    pub fn outstanding(&mut self) -> Outstanding<'_> {
        Outstanding::of(&self.0)
    }
}

/// The oldest requests of a queue. Iterating takes them, and frees each one's slot at once.
pub(crate) struct Outstanding<'a> {
    ring: &'a Ring,
    cell: &'a Cell,
    /// As wide as `len`, or the compiler packs the two into one register.
    tail: usize,
    len: usize,
}

impl<'a> Outstanding<'a> {
    /// Only for whoever has borrowed the consumer.
    #[inline(always)]
    fn of(ring: &'a Ring) -> Self {
        let (head, tail) = (
            ring.head.load(Ordering::Acquire),
            ring.tail.load(Ordering::Relaxed),
        );
        Self {
            ring,
            cell: ring.cell(tail),
            tail: tail as usize,
            len: head.wrapping_sub(tail) as usize,
        }
    }

    /// The number of the oldest request.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.tail as u32
    }

    /// Frees the slots of the first `len` requests, unless one is awaited or none comes after them.
    #[inline(always)]
    pub fn pass_silent(mut self, len: usize) -> Option<Self> {
        if len >= self.len() {
            return None;
        }
        for _ in 0..len {
            // SAFETY: the slot is published, and stays the consumer's until `tail` passes it.
            if unsafe { &*self.cell.slot.get() }.is_awaited() {
                return None;
            }
            self.cell = self.cell.next();
        }
        self.free(len);
        Some(self)
    }

    /// Gives so many slots back to the producer.
    #[inline(always)]
    fn free(&mut self, len: usize) {
        (self.tail, self.len) = (self.tail + len, self.len - len);
        self.ring.tail.store(self.tail as u32, Ordering::Release);
    }

    /// Only the first `len` requests, if there are so many.
    #[inline(always)]
    pub fn first(self, len: usize) -> Option<Self> {
        (len <= self.len).then_some(Self { len, ..self })
    }

    /// The slots of the first `len` requests, if there are so many, without taking them.
    #[inline(always)]
    pub fn slots(&mut self, len: usize) -> Option<impl Iterator<Item = &mut WrSlot>> {
        let mut cell = self.cell;
        let slots = (0..len).map(move |_| {
            let slot = cell.slot.get();
            cell = cell.next();
            // SAFETY: as in `pass_silent`. No more are outstanding than there are cells, so none
            // comes twice.
            unsafe { &mut *slot }
        });
        (len <= self.len).then_some(slots)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Takes every request, with its index. If `each` panics, the rest are dropped, and so leave the
    /// queue too.
    #[inline(always)]
    pub fn take_all(mut self, mut each: impl FnMut(usize, WrSlot)) {
        let rest = Rest(self.ring, (self.tail + self.len) as u32);
        for index in 0..self.len {
            each(index, self.take_oldest());
        }
        std::mem::forget(rest);
    }

    /// There must be one.
    #[inline(always)]
    fn take_oldest(&mut self) -> WrSlot {
        // SAFETY: as in `pass_silent`.
        let slot = unsafe { &mut *self.cell.slot.get() }.take();
        self.cell = self.cell.next();
        self.free(1);
        slot
    }
}

impl Iterator for Outstanding<'_> {
    type Item = WrSlot;

    #[inline(always)]
    fn next(&mut self) -> Option<WrSlot> {
        match self.is_empty() {
            true => None,
            false => Some(self.take_oldest()),
        }
    }
}

/// Drops the requests before a number. It finds the oldest afresh, so that a loop need not keep its
/// own counts where a panic could find them.
struct Rest<'a>(&'a Ring, u32);

impl Drop for Rest<'_> {
    #[cold]
    fn drop(&mut self) {
        let Self(ring, end) = *self;
        let rest = Outstanding::of(ring);
        let len = end.wrapping_sub(rest.oldest());
        rest.take(len as usize).for_each(drop);
    }
}
