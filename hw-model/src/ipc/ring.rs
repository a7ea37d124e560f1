//! Two rings of records in one sealed memory file: a ring each way between two processes.
//!
//! Every word has one writer, and each side keeps its own copy of what it writes. So the worst that
//! the other side can do is to publish nonsense, which is [`Corrupt`]. The memory is reached as a
//! card reaches its host's, through an [`AddressSpace`], and so a payload is copied straight from
//! the sender's buffer into a ring, and from there into the receiver's.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use memmap2::MmapOptions;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use uhca_fw_cmds::{PAGE_BYTES, Word};
use zerocopy::{FromZeros, IntoBytes};

use super::counters::CardCounters;
use super::record::RecordHead;
use crate::host::{AddressSpace, HostMemory, Payload, Unmapped};
use crate::link::MAX_BURST_BYTES;

pub const RING_BYTES: u32 = 1 << 20;
/// How many pairs of totals a file has.
pub const TOTALS: usize = PAGE_BYTES / size_of::<[u64; 2]>();
/// A page of words, the rings, and a page of totals.
pub const FILE_BYTES: usize = 2 * PAGE_BYTES + 2 * RING_BYTES as usize;
/// Records and words are kept this far apart: x86 fetches cache lines in pairs.
const LINE: u32 = 128;
/// Where a client's counters are: in the page of words, behind those.
const COUNTERS: u64 = PAGE_BYTES as u64 / 2;
const _: () = assert!(size_of::<CardCounters>() <= PAGE_BYTES / 2);

/// The error for a ring with contents that no working peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

impl From<Unmapped> for Corrupt {
    fn from(_: Unmapped) -> Self {
        Self
    }
}

/// Which of the file's two users this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    First,
    Second,
}

impl Side {
    fn other(self) -> Self {
        match self {
            Self::First => Self::Second,
            Self::Second => Self::First,
        }
    }

    fn word(self, word: Count) -> u64 {
        (2 * word as u64 + self as u64) * u64::from(LINE)
    }

    /// The ring that this side writes is mapped twice in a row, so that no record has to wrap.
    fn ring(self, position: u32) -> u64 {
        let start = (1 + self as u64) * 2 * u64::from(RING_BYTES);
        start + u64::from(position % RING_BYTES)
    }
}

/// The words that each side publishes. The counts among them wrap.
#[derive(Clone, Copy)]
enum Count {
    /// Bytes that it has put in its ring.
    Written,
    /// Bytes that it has taken from the other's.
    Taken,
    /// Times that it has asked to be woken for a record.
    RecordWakeups,
    /// Times that it has asked to be woken for room.
    RoomWakeups,
    /// One more than the CPU on which its program last polled, or 0.
    PollerCpu,
    /// The same for its links' thread, while that spins.
    SpinnerCpu,
}

/// A thread of one side whose CPU the other side is told.
#[derive(Clone, Copy)]
pub enum Waiter {
    Poller,
    Spinner,
}

impl Waiter {
    fn count(self) -> Count {
        match self {
            Self::Poller => Count::PollerCpu,
            Self::Spinner => Count::SpinnerCpu,
        }
    }
}

/// What a side that is about to sleep wants to be woken for.
#[derive(Clone, Copy)]
pub enum Wakeup {
    Record,
    Room,
}

impl Wakeup {
    fn count(self) -> Count {
        match self {
            Self::Record => Count::RecordWakeups,
            Self::Room => Count::RoomWakeups,
        }
    }
}

/// One side's view of the file.
pub struct Rings {
    memory: Arc<AddressSpace>,
    side: Side,
    written: u32,
    taken: u32,
    /// What the other side had taken at the last look.
    delivered: u32,
    wakeups_requested: [u32; 2],
    wakeups_sent: [u32; 2],
    cpus: [Option<usize>; 2],
}

/// A new file, sealed so that neither side can shrink it and leave the other a SIGBUS.
pub fn create() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("uhca-link", flags)?);
    file.set_len(FILE_BYTES as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file.into())
}

fn total_addresses(index: u8) -> [u64; 2] {
    // Far from the page of words, or the two would share the hint by which a mapping is found.
    let page = RING_BYTES as usize;
    [0, 1].map(|half| (page + (2 * usize::from(index) + half) * size_of::<u64>()) as u64)
}

/// What a record takes of a ring.
pub const fn record_bytes(payload: u32) -> u32 {
    (size_of::<RecordHead>() as u32 + payload).next_multiple_of(LINE)
}

impl Rings {
    /// Maps a file that [`create`] made.
    pub fn open(file: OwnedFd, side: Side) -> io::Result<Self> {
        let file = File::from(file);
        let sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || file.metadata()?.len() != FILE_BYTES as u64 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a link's memory is not a sealed file of the right size",
            ));
        }
        let map = Arc::new(MmapOptions::new().len(FILE_BYTES).map_raw(&file)?);
        let mut memory = AddressSpace::default();
        let mut place = |address: u64, offset: usize, len: usize| {
            let part = HostMemory::shared(map.clone(), offset, len);
            let part = part.ok_or(io::ErrorKind::InvalidData)?;
            memory.map(address, part).map_err(io::Error::other)
        };
        place(0, 0, PAGE_BYTES)?;
        place(total_addresses(0)[0], FILE_BYTES - PAGE_BYTES, PAGE_BYTES)?;
        for writer in [Side::First, Side::Second] {
            let offset = PAGE_BYTES + writer as usize * RING_BYTES as usize;
            for lap in [0, u64::from(RING_BYTES)] {
                place(writer.ring(0) + lap, offset, RING_BYTES as usize)?;
            }
        }
        Ok(Self {
            memory: Arc::new(memory),
            side,
            written: 0,
            taken: 0,
            delivered: 0,
            wakeups_requested: [0; 2],
            // A side that has not opened the file yet wants to hear of the first record.
            wakeups_sent: [u32::MAX, 0],
            cpus: [None; 2],
        })
    }

    #[inline]
    fn theirs(&self, count: Count) -> u32 {
        let word = self.memory.acquire(self.side.other().word(count));
        // `open` mapped every word.
        word.map_or(0, |word| u32::from_ne_bytes(word.to_bytes()))
    }

    fn publish(&self, count: Count, value: u32) {
        let word = Word::from_bytes(value.to_ne_bytes());
        let _ = self.memory.release(self.side.word(count), word);
    }

    /// The bytes that were free at the last [`Self::collect_credits`], less those written since.
    pub fn room(&self) -> u32 {
        RING_BYTES - self.written.wrapping_sub(self.delivered)
    }

    /// Whether [`Self::collect_credits`] would find any.
    pub fn has_credits(&self) -> bool {
        self.theirs(Count::Taken) != self.delivered
    }

    /// Where the other side reads next.
    pub fn read_position(&self) -> u32 {
        self.theirs(Count::Taken)
    }

    /// Where the last record ends.
    pub fn write_position(&self) -> u32 {
        self.written
    }

    /// Whether the other side has yet to take all of the record that ends at `end`.
    pub fn is_unread(&self, end: u32) -> bool {
        self.written.wrapping_sub(end) < self.written.wrapping_sub(self.read_position())
    }

    /// Learns what the other side has taken. Returns whether that is more than before.
    pub fn collect_credits(&mut self) -> Result<bool, Corrupt> {
        let credits = self.theirs(Count::Taken).wrapping_sub(self.delivered);
        if credits > self.written.wrapping_sub(self.delivered) {
            return Err(Corrupt);
        }
        self.delivered = self.delivered.wrapping_add(credits);
        Ok(credits > 0)
    }

    /// Adds a record, if there is [`Self::room`] for it.
    pub fn push(&mut self, mut head: RecordHead, payload: &Payload) -> bool {
        head.describe(payload);
        let (start, bytes) = (self.side.ring(self.written), record_bytes(payload.len()));
        let after_head = start + size_of::<RecordHead>() as u64;
        let stored = bytes <= self.room()
            && self.memory.write(start, head.as_bytes()).is_ok()
            && payload
                .copy_to(&self.memory, [(after_head, payload.len() as usize)])
                .is_ok();
        if stored {
            self.written = self.written.wrapping_add(bytes);
            self.publish(Count::Written, self.written);
        }
        stored
    }

    /// The bytes of the records that wait, as the other side claims.
    pub fn waiting(&self) -> u32 {
        self.theirs(Count::Written).wrapping_sub(self.taken)
    }

    /// The oldest record. Its payload is borrowed from the ring, and holds until [`Self::pop`].
    pub fn peek(&self, payload: &mut Payload) -> Result<Option<RecordHead>, Corrupt> {
        let waiting = self.waiting();
        if waiting == 0 {
            return Ok(None);
        }
        let (start, mut head) = (self.side.other().ring(self.taken), RecordHead::new_zeroed());
        let after_head = start + size_of::<RecordHead>() as u64;
        // A prefetch: the payload's first cache line then arrives together with the head's.
        self.memory.acquire(after_head)?;
        self.memory.read(start, head.as_mut_bytes())?;
        let bytes = head.payload_bytes;
        if waiting > RING_BYTES || bytes > MAX_BURST_BYTES || record_bytes(bytes) > waiting {
            return Err(Corrupt);
        }
        payload.clear();
        if bytes > 0 {
            payload.borrow(&self.memory, after_head, bytes as usize)?;
        }
        if let overhang @ [_, ..] = head.overhang()? {
            payload.set_overhang(overhang);
        }
        Ok(Some(head))
    }

    /// Gives back the room of the record that [`Self::peek`] returned.
    pub fn pop(&mut self, head: &RecordHead) {
        self.taken = self.taken.wrapping_add(record_bytes(head.payload_bytes));
        self.publish(Count::Taken, self.taken);
    }

    /// Adds to a pair of totals, which only one side writes. The other is not woken, and reads
    /// them when it needs them.
    #[inline]
    pub fn add_to_totals(&self, index: u8, more: [u64; 2]) {
        for (address, more) in total_addresses(index).into_iter().zip(more) {
            let _ = (self.memory).update(address, |total| Some(total.wrapping_add(more)));
        }
    }

    pub fn totals(&self, index: u8) -> [u64; 2] {
        total_addresses(index).map(|address| self.memory.update(address, |_| None).unwrap_or(0))
    }

    /// Replaces the counters, which only a client writes. The server is not woken.
    pub fn set_counters(&self, counters: &CardCounters) {
        let _ = self.memory.write(COUNTERS, counters.as_bytes());
    }

    pub fn counters(&self) -> CardCounters {
        let mut counters = CardCounters::default();
        let _ = self.memory.read(COUNTERS, counters.as_mut_bytes());
        counters
    }

    #[inline]
    pub fn set_cpu(&mut self, waiter: Waiter, cpu: Option<usize>) {
        if std::mem::replace(&mut self.cpus[waiter as usize], cpu) != cpu {
            self.publish(waiter.count(), cpu.map_or(0, |cpu| cpu as u32 + 1));
        }
    }

    /// The CPU of the other side's thread, as that side claims.
    #[inline]
    pub fn their_cpu(&self, waiter: Waiter) -> Option<usize> {
        (self.theirs(waiter.count()) as usize).checked_sub(1)
    }

    /// Asks to be woken once. What it waits for may have come just before, so look again.
    pub fn request_wakeup(&mut self, wakeup: Wakeup) {
        let requests = &mut self.wakeups_requested[wakeup as usize];
        *requests = requests.wrapping_add(1);
        self.publish(wakeup.count(), self.wakeups_requested[wakeup as usize]);
        // With the fence in `flush`: either this side sees the change, or that one the request.
        fence(Ordering::SeqCst);
    }

    /// Waits until the other side can see every push and pop. That takes a trip to its processor.
    pub fn flush(&self) {
        fence(Ordering::SeqCst);
    }

    /// After a push or a pop: whether the other side has newly asked to be woken for that.
    ///
    /// A request that it is just making may be missed, unless [`Self::flush`] has come between.
    pub fn take_wakeup_request(&mut self, wakeup: Wakeup) -> bool {
        let requests = self.theirs(wakeup.count());
        std::mem::replace(&mut self.wakeups_sent[wakeup as usize], requests) != requests
    }
}
