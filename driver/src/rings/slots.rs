//! The requests in flight, passed from whoever posts to whoever polls. The card cannot reach these.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crossbeam_utils::CachePadded;

use crate::pci::Pair;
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
    pub(super) const EMPTY: Self = Self {
        id: 0,
        buffer: None,
        operation: Operation::Send,
        signalled: false,
        bytes: 0,
    };

    /// Whether its success gives no completion.
    #[inline(always)]
    pub fn is_silent(&self) -> bool {
        !self.signalled && self.buffer.is_none()
    }

    /// The reverse, for where it is usually signalled.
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
    pub(super) fn take(&mut self) -> Self {
        Self {
            buffer: self.buffer.take(),
            ..*self
        }
    }
}

struct Cell {
    slot: UnsafeCell<Slot>,
    /// What will hand a send's WQE over. It is always the producer's.
    summary: UnsafeCell<Pair>,
}

/// A work queue's slots. Those from `tail` to `head` are the consumer's; the rest the producer's.
struct Ring {
    head: CachePadded<AtomicU32>,
    tail: CachePadded<AtomicU32>,
    cells: Box<[Cell]>,
}

// SAFETY: a cell belongs to one end at a time, and changes hands through `head` and `tail`.
unsafe impl Sync for Ring {}

/// One end's hold on the ring, with the way to a cell kept at hand.
#[derive(Clone)]
struct End {
    ring: Arc<Ring>,
    cells: NonNull<Cell>,
    mask: u32,
}

// SAFETY: the pointer is into the ring, which can be sent and shared.
unsafe impl Send for End {}
// SAFETY: as above.
unsafe impl Sync for End {}

impl End {
    #[inline(always)]
    fn cell(&self, count: u32) -> &Cell {
        // SAFETY: the mask is one less than the number of cells, which the ring keeps alive.
        unsafe { self.cells.add((count & self.mask) as usize).as_ref() }
    }
}

/// The two ends of a queue that holds up to `depth` requests. The producer starts closed.
pub(crate) fn slots(depth: u32) -> (Producer, Consumer) {
    let cells = (0..depth.next_power_of_two())
        .map(|_| Cell {
            slot: UnsafeCell::new(Slot::EMPTY),
            summary: UnsafeCell::default(),
        })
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
            last: 0,
            depth,
            open: false,
        },
        Consumer { end, tail: 0 },
    )
}

/// Its counts are too wide to wrap, so that one comparison tells whether there is room.
pub(crate) struct Producer {
    end: End,
    published: u64,
    /// Every request before this one has a slot, and does not fill the queue.
    last: u64,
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

    #[inline(always)]
    pub fn staging(&mut self) -> Staging<'_> {
        Staging {
            first: self.published,
            staged: 0,
            producer: self,
        }
    }

    /// Looks how far the consumer has come, and says whether request `next` would fill the queue.
    #[inline]
    fn look_for_room(&mut self, next: u64) -> Result<bool, Reason> {
        if self.depth == 0 {
            return Err(Reason::UsesSrq);
        }
        if !self.open {
            return Err(Reason::NotReady);
        }
        let used = (next as u32).wrapping_sub(self.end.ring.tail.load(Ordering::Acquire));
        let spare = (self.depth - used)
            .checked_sub(1)
            .ok_or(Reason::QueueFull)?;
        self.last = next + u64::from(spare);
        Ok(spare == 0)
    }

    /// Passes the buffers of requests that were only staged to `keep`, oldest first.
    #[cold]
    #[inline(never)]
    fn unstage(&mut self, staged: u64, keep: &mut dyn FnMut(Buffer)) {
        for count in self.published..self.published + staged {
            // SAFETY: a slot that is staged and not published is the producer's.
            unsafe { (*self.end.cell(count as u32).slot.get()).buffer.take() }
                .into_iter()
                .for_each(&mut *keep);
        }
    }
}

/// Requests that have slots, and that the consumer does not know of yet.
///
/// Its counts are its own and no call sees their address, so they stay in registers for a whole
/// batch. If it is forgotten, its buffers are leaked.
pub(crate) struct Staging<'a> {
    producer: &'a mut Producer,
    first: u64,
    staged: u64,
}

impl Staging<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.staged as usize
    }

    /// The next slot, or why there is none.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Result<Vacancy<'_>, Reason> {
        let (next, mut is_last) = (self.first + self.staged, false);
        if next >= self.producer.last {
            std::hint::cold_path();
            is_last = self.producer.look_for_room(next)?;
        }
        Ok(Vacancy {
            cell: self.producer.end.cell(next as u32),
            staged: &mut self.staged,
            count: next as u32,
            is_last,
        })
    }

    /// Takes back the requests, and returns their buffers.
    #[inline(always)]
    pub fn cancel(mut self) -> Vec<Buffer> {
        let (staged, mut buffers) = (std::mem::take(&mut self.staged), Vec::new());
        self.producer
            .unstage(staged, &mut |buffer| buffers.push(buffer));
        buffers
    }

    /// Passes the requests on to the consumer.
    #[inline(always)]
    pub fn publish(&mut self) -> Published<'_> {
        let (first, len) = (self.first as u32, self.staged as u32);
        self.first += std::mem::take(&mut self.staged);
        self.producer.published = self.first;
        let end = &self.producer.end;
        end.ring.head.store(self.first as u32, Ordering::Release);
        Published { end, first, len }
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.staged > 0 {
            self.producer.unstage(self.staged, &mut drop);
        }
    }
}

pub(crate) struct Vacancy<'a> {
    cell: &'a Cell,
    staged: &'a mut u64,
    /// The number that its request will have.
    pub count: u32,
    /// Whether filling it fills the queue.
    pub is_last: bool,
}

impl Vacancy<'_> {
    #[inline(always)]
    pub fn stage(self, slot: Slot) {
        // SAFETY: the consumer is done with a vacancy. It took the buffer, so nothing is leaked.
        unsafe { self.cell.slot.get().write(slot) };
        *self.staged += 1;
    }

    #[inline(always)]
    pub fn stage_send(self, slot: Slot, summary: Pair) {
        // SAFETY: the vacancy borrows the producer.
        unsafe { self.cell.summary.get().write(summary) };
        self.stage(slot);
    }
}

/// The requests of a batch, which the card is now to be told of.
#[derive(Clone, Copy)]
pub(crate) struct Published<'a> {
    end: &'a End,
    pub first: u32,
    pub len: u32,
}

impl Published<'_> {
    /// How many requests there have been in all.
    #[inline(always)]
    pub fn total(self) -> u32 {
        self.first.wrapping_add(self.len)
    }

    #[inline(always)]
    pub fn counts(self) -> impl Iterator<Item = u32> {
        (0..self.len).map(move |ahead| self.first.wrapping_add(ahead))
    }

    /// Takes off the first `len` of its requests.
    #[inline(always)]
    pub fn split_off(&mut self, len: u32) -> Self {
        let front = Self { len, ..*self };
        (self.first, self.len) = (front.total(), self.len - len);
        front
    }

    /// What send number `count` was staged with.
    #[inline(always)]
    pub fn summary(self, count: u32) -> Pair {
        // SAFETY: this borrows the producer.
        unsafe { self.end.cell(count).summary.get().read() }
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
        let head = self.end.ring.head.load(Ordering::Acquire);
        head.wrapping_sub(self.tail)
    }

    /// The `len` oldest requests, if there are so many.
    #[inline(always)]
    pub fn front(&mut self, len: u32) -> Option<Front<'_>> {
        (len <= self.outstanding()).then_some(Front {
            tail: self.tail,
            len,
            consumer: self,
        })
    }

    /// Takes the oldest request, provided that more than `later` are outstanding.
    #[inline(always)]
    pub fn pop(&mut self, later: u32) -> Option<Slot> {
        self.front(later + 1)?.next()
    }

    #[cold]
    #[inline(never)]
    fn discard(&mut self, len: u32) {
        self.front(len).into_iter().flatten().for_each(drop);
    }
}

/// The oldest requests of a queue. Iterating takes them, and frees each one's slot at once.
pub(crate) struct Front<'a> {
    consumer: &'a mut Consumer,
    tail: u32,
    len: u32,
}

impl Front<'_> {
    #[inline(always)]
    pub fn get(&mut self, ahead: u32) -> Option<&mut Slot> {
        let cell = self.consumer.end.cell(self.tail.wrapping_add(ahead));
        // SAFETY: the slot is published, and stays the consumer's until `tail` passes it.
        (ahead < self.len).then(|| unsafe { &mut *cell.slot.get() })
    }

    /// Frees the oldest one's slot, and leaks its buffer if it still has one.
    #[inline(always)]
    pub fn pass(&mut self) {
        self.len = self.len.strict_sub(1);
        self.tail = self.tail.wrapping_add(1);
        self.consumer.tail = self.tail;
        self.consumer
            .end
            .ring
            .tail
            .store(self.tail, Ordering::Release);
    }

    /// Takes and drops all that are left.
    #[inline(always)]
    pub fn discard(&mut self) {
        if self.len > 0 {
            self.consumer.discard(std::mem::take(&mut self.len));
        }
    }
}

impl Iterator for Front<'_> {
    type Item = Slot;

    #[inline(always)]
    fn next(&mut self) -> Option<Slot> {
        let slot = self.get(0)?.take();
        self.pass();
        Some(slot)
    }
}
