//! The receives that an SRQ has in flight.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU8, Ordering};

use super::WrSlot;

/// An SRQ's slots, which several CQs take from in any order.
///
/// A CQE names the slot, and a faulty card could name one to two CQs at once. So unlike a QP's own
/// queues, filling and taking cost a locked instruction each.
pub(crate) struct SharedSlots(Box<[(AtomicU8, UnsafeCell<WrSlot>)]>);

// SAFETY: a cell is touched only by whoever has moved its state to `BUSY`.
unsafe impl Sync for SharedSlots {}

impl SharedSlots {
    const FREE: u8 = 0;
    const BUSY: u8 = 1;
    const POSTED: u8 = 2;

    pub fn new(count: u32) -> Self {
        Self(
            (0..count)
                .map(|_| (AtomicU8::new(Self::FREE), UnsafeCell::new(WrSlot::EMPTY)))
                .collect(),
        )
    }

    #[inline]
    pub fn is_free(&self, index: u32) -> bool {
        self.0
            .get(index as usize)
            .is_some_and(|(state, _)| state.load(Ordering::Acquire) == Self::FREE)
    }

    /// Fills a free slot.
    #[inline]
    pub fn put(&self, index: u32, slot: WrSlot) {
        self.change(index, Self::FREE, Self::POSTED, |cell| *cell = slot);
    }

    /// Empties a slot, if it is posted.
    #[inline]
    pub fn take(&self, index: u32) -> Option<WrSlot> {
        self.change(index, Self::POSTED, Self::FREE, WrSlot::take)
    }

    #[inline]
    fn change<T>(
        &self,
        index: u32,
        from: u8,
        to: u8,
        change: impl FnOnce(&mut WrSlot) -> T,
    ) -> Option<T> {
        let (state, cell) = self.0.get(index as usize)?;
        state
            .compare_exchange(from, Self::BUSY, Ordering::Acquire, Ordering::Relaxed)
            .ok()?;
        // SAFETY: we have moved its state to `BUSY`.
        let result = change(unsafe { &mut *cell.get() });
        state.store(to, Ordering::Release);
        Some(result)
    }
}
