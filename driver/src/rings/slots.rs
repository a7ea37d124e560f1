//! The requests in flight, passed from whoever posts to whoever polls. The card cannot reach these.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use crossbeam_utils::CachePadded;

use crate::{Buffer, Operation, Reason};

/// What a request's completion needs, and the card does not say.
pub(crate) struct Slot {
    pub id: u64,
    pub buffer: Option<Buffer>,
    pub operation: Operation,
    pub signalled: bool,
    /// What a read or atomic brings in, or a receive has room for.
    pub bytes: u32,
}

impl Slot {
    const EMPTY: Self = Self {
        id: 0,
        buffer: None,
        operation: Operation::Send,
        signalled: false,
        bytes: 0,
    };

    /// Whether even its success gives a completion.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        if self.signalled {
            return true;
        }
        // Keeps the usual case to one test.
        std::hint::cold_path();
        self.buffer.is_some()
    }

    #[inline(always)]
    fn take(&mut self) -> Self {
        Self {
            buffer: self.buffer.take(),
            ..*self
        }
    }
}

/// A work queue's slots. Those from `tail` to `head` are the consumer's; the rest the producer's.
struct Ring {
    head: CachePadded<AtomicU32>,
    tail: CachePadded<AtomicU32>,
    cells: Box<[UnsafeCell<Slot>]>,
}

// SAFETY: a cell belongs to one end at a time, and changes hands through `head` and `tail`.
unsafe impl Sync for Ring {}

/// One end's hold on the ring, with the way to a cell kept at hand.
#[derive(Clone)]
struct End {
    ring: Arc<Ring>,
    cells: NonNull<UnsafeCell<Slot>>,
    mask: u32,
}

// SAFETY: the pointer is into the ring, which can be sent and shared.
unsafe impl Send for End {}
// SAFETY: as above.
unsafe impl Sync for End {}

impl End {
    #[inline(always)]
    fn cell(&self, count: u32) -> *mut Slot {
        // SAFETY: the mask is one less than the number of cells, which the ring keeps alive.
        unsafe { self.cells.add((count & self.mask) as usize).as_ref() }.get()
    }
}

/// The two ends of a queue that holds up to `depth` requests. The producer starts closed.
pub(crate) fn slots(depth: u32) -> (Producer, Consumer) {
    let cells = (0..depth.next_power_of_two())
        .map(|_| UnsafeCell::new(Slot::EMPTY))
        .collect();
    let ring = Arc::new(Ring {
        head: CachePadded::default(),
        tail: CachePadded::default(),
        cells,
    });
    let end = End {
        cells: NonNull::from(&*ring.cells).cast(),
        mask: ring.cells.len() as u32 - 1,
        ring,
    };
    (
        Producer {
            end: end.clone(),
            published: 0,
            next: 0,
            limit: 0,
            depth,
            open: false,
        },
        Consumer { end, tail: 0 },
    )
}

pub(crate) struct Producer {
    end: End,
    published: u32,
    /// Past `published` by the requests that are staged.
    next: u32,
    /// Where the consumer's slots began, a lap on, when we last looked.
    limit: u32,
    depth: u32,
    open: bool,
}

impl Producer {
    pub fn open(&mut self) {
        self.open = true;
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// Something that keeps the buffers in these slots alive.
    pub fn keeper(&self) -> Arc<dyn Send + Sync> {
        self.end.ring.clone()
    }

    /// The number of the first request that is not published.
    #[inline(always)]
    pub fn published(&self) -> u32 {
        self.published
    }

    /// The next slot, or why there is none.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Result<Vacancy<'_>, Reason> {
        let mut is_last = false;
        if self.limit.wrapping_sub(self.next) <= 1 {
            std::hint::cold_path();
            if self.depth == 0 {
                return Err(Reason::UsesSrq);
            }
            if !self.open {
                return Err(Reason::NotReady);
            }
            self.limit = self
                .end
                .ring
                .tail
                .load(Ordering::Acquire)
                .wrapping_add(self.depth);
            match self.limit.wrapping_sub(self.next) {
                0 => return Err(Reason::QueueFull),
                room => is_last = room == 1,
            }
        }
        Ok(Vacancy {
            count: self.next,
            is_last,
            producer: self,
        })
    }

    /// Takes back the staged requests, and passes their buffers to `keep`, oldest first.
    #[cold]
    pub fn unstage(&mut self, keep: &mut dyn FnMut(Buffer)) {
        let staged = std::mem::replace(&mut self.next, self.published).wrapping_sub(self.published);
        for count in (0..staged).map(|ahead| self.published.wrapping_add(ahead)) {
            // SAFETY: a slot that is not published is the producer's.
            unsafe { (*self.end.cell(count)).buffer.take() }
                .into_iter()
                .for_each(&mut *keep);
        }
    }

    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        self.next != self.published
    }

    /// Takes back the staged requests, and returns their buffers.
    pub fn cancel(&mut self) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        self.unstage(&mut |buffer| buffers.push(buffer));
        buffers
    }

    /// Passes the staged requests on, and returns how many requests there have been in all.
    #[inline(always)]
    pub fn publish(&mut self) -> u32 {
        self.published = self.next;
        self.end.ring.head.store(self.next, Ordering::Release);
        self.next
    }
}

pub(crate) struct Vacancy<'a> {
    producer: &'a mut Producer,
    count: u32,
    /// Whether filling it fills the queue.
    pub is_last: bool,
}

impl Vacancy<'_> {
    /// The number that its request will have.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.count
    }

    #[inline(always)]
    pub fn stage(self, slot: Slot) {
        // SAFETY: a vacancy is before `limit`, so the consumer is done with it. Whoever had it last
        // took its buffer, so nothing is leaked.
        unsafe { self.producer.end.cell(self.count).write(slot) };
        self.producer.next = self.count.wrapping_add(1);
    }
}

pub(crate) struct Consumer {
    end: End,
    tail: u32,
}

impl Consumer {
    /// The number of the oldest request.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.tail
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.end
            .ring
            .head
            .load(Ordering::Acquire)
            .wrapping_sub(self.tail)
    }

    /// Takes the oldest request, provided that more than `later` are outstanding.
    #[inline(always)]
    pub fn pop(&mut self, later: u32) -> Option<Slot> {
        self.pop_if(later, |_| true)
    }

    /// The same, provided also that it `suits`.
    #[inline(always)]
    pub fn pop_if(&mut self, later: u32, suits: impl FnOnce(&Slot) -> bool) -> Option<Slot> {
        // SAFETY: the slot is published, and stays ours until `tail` passes it.
        let slot =
            (self.outstanding() > later).then(|| unsafe { &mut *self.end.cell(self.tail) })?;
        let slot = suits(slot).then(|| slot.take())?;
        self.tail = self.tail.wrapping_add(1);
        self.end.ring.tail.store(self.tail, Ordering::Release);
        Some(slot)
    }
}

/// An SRQ's slots, which several CQs take from in any order.
///
/// A CQE names the slot, and a faulty card could name one to two CQs at once. So unlike a QP's own
/// queues, filling and taking cost a locked instruction each.
pub(crate) struct SharedSlots(Box<[(AtomicU8, UnsafeCell<Slot>)]>);

// SAFETY: a cell is touched only by whoever has moved its state to `BUSY`.
unsafe impl Sync for SharedSlots {}

impl SharedSlots {
    const FREE: u8 = 0;
    const BUSY: u8 = 1;
    const POSTED: u8 = 2;

    pub fn new(count: u32) -> Self {
        Self(
            (0..count)
                .map(|_| (AtomicU8::new(Self::FREE), UnsafeCell::new(Slot::EMPTY)))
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
    pub fn put(&self, index: u32, slot: Slot) {
        self.change(index, Self::FREE, Self::POSTED, |cell| *cell = slot);
    }

    /// Empties a slot, if it is posted.
    #[inline]
    pub fn take(&self, index: u32) -> Option<Slot> {
        self.change(index, Self::POSTED, Self::FREE, Slot::take)
    }

    #[inline]
    fn change<T>(
        &self,
        index: u32,
        from: u8,
        to: u8,
        change: impl FnOnce(&mut Slot) -> T,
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
