//! The receives that an SRQ has in flight.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::WrSlot;
use crate::pci::{Place, RingEntry};
use crate::queue::ListRing;

const FREE: u8 = 0;
const POSTED: u8 = 1;
const BEING_TAKEN: u8 = 2;

/// An SRQ's slots, which several CQs take from in any order.
///
/// A CQE names the slot, and a faulty card could name one to two CQs at once. So unlike with a QP's
/// own queues, taking costs a locked instruction.
pub(crate) struct SharedSlots(Box<[Cell]>);

struct Cell {
    state: AtomicU8,
    /// The producer's while it is `FREE`, and else whoever's has moved it to `BEING_TAKEN`.
    slot: UnsafeCell<WrSlot>,
    list: Place,
    /// The cell whose WQE its own links to. Always the producer's.
    next: UnsafeCell<NonNull<Cell>>,
}

// SAFETY: the pointers are only the producer's to follow, and the slots' contents can be sent.
unsafe impl Send for SharedSlots {}
// SAFETY: as above, and a slot has one user at a time.
unsafe impl Sync for SharedSlots {}

impl SharedSlots {
    /// Empties a slot, if it is posted and `accept` agrees.
    #[inline(always)]
    pub fn take_if(&self, index: u32, accept: impl FnOnce(&mut WrSlot) -> bool) -> Option<WrSlot> {
        let Cell { state, slot, .. } = self.0.get(index as usize)?;
        (state.compare_exchange(POSTED, BEING_TAKEN, Ordering::Acquire, Ordering::Relaxed)).ok()?;
        // SAFETY: we have moved its state to `BEING_TAKEN`.
        let slot = unsafe { &mut *slot.get() };
        if !accept(slot) {
            state.store(POSTED, Ordering::Release);
            return None;
        }
        let taken = slot.take();
        state.store(FREE, Ordering::Release);
        Some(taken)
    }
}

/// The posting end of an SRQ's slots.
///
/// The WQEs are a linked list, as receives end in any order. Mostly they end as they were posted,
/// so the links of one lap serve the next, and are left as they are.
pub(crate) struct SharedProducer {
    slots: Arc<SharedSlots>,
    lists: ListRing,
    /// The cell whose WQE the last posted one links to. It is always free.
    cell: NonNull<Cell>,
}

// SAFETY: the pointer is into the slots, which can be sent and shared.
unsafe impl Send for SharedProducer {}
// SAFETY: as above.
unsafe impl Sync for SharedProducer {}

impl SharedProducer {
    /// For WQEs that each link to the next, and of which there are at least two.
    pub fn new(lists: ListRing) -> Self {
        assert!(lists.count() > 1);
        let cell = |index| Cell {
            state: AtomicU8::new(FREE),
            slot: UnsafeCell::new(WrSlot::EMPTY),
            list: lists.place(index),
            next: UnsafeCell::new(NonNull::dangling()),
        };
        let slots = Arc::new(SharedSlots((0..lists.count()).map(cell).collect()));
        for (cell, next) in slots.0.iter().zip(slots.0.iter().cycle().skip(1)) {
            // SAFETY: nothing else knows of the cells yet.
            unsafe { cell.next.get().write(next.into()) };
        }
        let cell = NonNull::from(&slots.0[0]);
        Self { slots, lists, cell }
    }

    pub fn slots(&self) -> &Arc<SharedSlots> {
        &self.slots
    }

    /// The next slot, unless no other is free to follow it. If its WQE must first be linked to
    /// another, `relink` gets the indexes of the two. Without that, there is then no slot.
    #[inline(always)]
    pub fn free_slot(&mut self, relink: Option<impl FnOnce(u32, u32)>) -> Option<FreeSlot<'_>> {
        // SAFETY: both are cells of the slots, and the link is the producer's.
        let (cell, mut next) = unsafe {
            let cell = self.cell.as_ref();
            (cell, cell.next.get().read().as_ref())
        };
        if next.state.load(Ordering::Acquire) != FREE {
            next = self.slots.find_free(cell, relink?)?;
            // SAFETY: as above.
            unsafe { cell.next.get().write(next.into()) };
        }
        Some(FreeSlot {
            // SAFETY: `new` gave each cell a place in this ring.
            list: unsafe { self.lists.at_place(cell.list) },
            cell,
            next,
            cursor: &mut self.cell,
        })
    }
}

impl SharedSlots {
    /// The first free cell after `cell`, round the ring.
    #[cold]
    #[inline(never)]
    fn find_free(&self, cell: &Cell, relink: impl FnOnce(u32, u32)) -> Option<&Cell> {
        let from = self.0.element_offset(cell)?;
        let is_free = |&index: &usize| self.0[index].state.load(Ordering::Acquire) == FREE;
        let to = (from + 1..self.0.len()).chain(0..from).find(is_free)?;
        relink(from as u32, to as u32);
        Some(&self.0[to])
    }
}

pub(crate) struct FreeSlot<'a> {
    pub list: RingEntry<'a>,
    cell: &'a Cell,
    next: &'a Cell,
    cursor: &'a mut NonNull<Cell>,
}

impl FreeSlot<'_> {
    #[inline(always)]
    pub fn post(self, slot: WrSlot) {
        // SAFETY: a free slot is the producer's.
        unsafe { &mut *self.cell.slot.get() }.refill(slot);
        self.cell.state.store(POSTED, Ordering::Release);
        *self.cursor = self.next.into();
    }
}
