//! The polling end of a work queue's slots.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use super::{Cell, End, Ring, WrSlot};

pub(crate) struct Consumer {
    pub(super) end: End,
}

impl Consumer {
    #[inline(always)]
    pub fn outstanding(&mut self) -> Outstanding<'_> {
        let End { ring, cell } = &mut self.end;
        let ring: &Ring = ring;
        let (head, tail) = (
            ring.head.load(Ordering::Acquire),
            ring.tail.load(Ordering::Relaxed),
        );
        Outstanding {
            ring,
            // SAFETY: the result borrows the consumer, which keeps the ring alive.
            cell: unsafe { cell.as_ref() },
            kept: cell,
            tail: tail as usize,
            len: head.wrapping_sub(tail) as usize,
        }
    }
}

/// The oldest requests of a queue. Iterating takes them, and frees each one's slot at once.
pub(crate) struct Outstanding<'a> {
    ring: &'a Ring,
    cell: &'a Cell,
    /// The consumer's own copy of `cell`.
    kept: &'a mut NonNull<Cell>,
    /// As wide as `len`, or the compiler packs the two into one register.
    tail: usize,
    len: usize,
}

impl Outstanding<'_> {
    /// The number of the oldest request.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.tail as u32
    }

    /// Frees the slots of the first `len` requests, unless one is awaited or none comes after them.
    #[inline(always)]
    pub fn pass_silent(mut self, len: usize) -> Option<Self> {
        self.len = self.len.checked_sub(len).filter(|&left| left > 0)?;
        for _ in 0..len {
            // SAFETY: as in `slots`.
            if unsafe { &*self.cell.slot.get() }.is_awaited() {
                return None;
            }
            self.cell = self.cell.next();
        }
        self.tail += len;
        self.free();
        Some(self)
    }

    /// Gives the slots before the oldest back to the producer.
    #[inline(always)]
    fn free(&mut self) {
        *self.kept = self.cell.into();
        self.ring.tail.store(self.tail as u32, Ordering::Release);
    }

    /// Only the first `len` requests, if there are so many.
    #[inline(always)]
    pub fn first(self, len: usize) -> Option<Self> {
        (len <= self.len).then_some(Self { len, ..self })
    }

    /// Each request's slot, without taking it.
    #[inline(always)]
    pub fn slots(&mut self) -> impl Iterator<Item = &mut WrSlot> {
        let mut cell = self.cell;
        (0..self.len()).map(move |_| {
            let slot = cell.slot.get();
            cell = cell.next();
            // SAFETY: the slot is published, and stays the consumer's until `tail` passes it. No
            // more are outstanding than there are cells, so none comes twice.
            unsafe { &mut *slot }
        })
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Iterator for Outstanding<'_> {
    type Item = WrSlot;

    #[inline(always)]
    fn next(&mut self) -> Option<WrSlot> {
        // SAFETY: as in `slots`.
        let slot = (!self.is_empty())
            .then(|| unsafe { &mut *self.cell.slot.get() })?
            .take();
        (self.cell, self.tail, self.len) = (self.cell.next(), self.tail + 1, self.len - 1);
        self.free();
        Some(slot)
    }
}
