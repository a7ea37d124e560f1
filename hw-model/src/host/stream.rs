//! A payload's way from one host's memory to another's.
//!
//! Each side may be cut anywhere, by SGEs, pages and packets, and the two need not be aligned alike.
//! Even so each aligned word of the source is loaded once, and each of the target is stored once.

use std::ops::Deref;
use std::sync::Arc;

use super::access::{self, WORD};
use super::space::{AddressSpace, Dma, Unmapped};

/// What is copied at a time between sides that are not aligned alike. It stays in the first cache.
const BOUNCE_BYTES: usize = 2 << 10;

/// The part of a word that lies on one side of a cut.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fragment {
    bytes: [u8; WORD],
    len: u8,
}

impl Fragment {
    fn of(part: &[u8]) -> Self {
        let mut bytes = [0; WORD];
        bytes[..part.len()].copy_from_slice(part);
        let len = part.len() as u8;
        Self { bytes, len }
    }
}

impl Deref for Fragment {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// Bytes that lie in a row in this process. Whoever holds it keeps them mapped.
#[derive(Clone, Copy)]
struct Run {
    start: *mut u8,
    len: usize,
}

impl Run {
    #[inline(always)]
    fn of(bytes: &[u8]) -> Self {
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        Self { start, len }
    }

    #[inline(always)]
    fn end(self) -> usize {
        self.start.addr() + self.len
    }

    /// Takes in `next`, if that follows it at once.
    #[inline(always)]
    fn join(&mut self, next: Self) -> bool {
        let follows = self.len > 0 && self.end() == next.start.addr();
        self.len += if follows { next.len } else { 0 };
        follows
    }

    /// How many bytes, up to `most`, can be taken off its front without cutting a word.
    #[inline(always)]
    fn whole(self, most: usize) -> usize {
        if self.len <= most {
            return self.len;
        }
        most.saturating_sub((self.start.addr() + most) % WORD)
    }

    /// How many of its last bytes are in a word that goes on after it.
    fn loose_end(self) -> usize {
        (self.end() % WORD).min(self.len)
    }

    #[inline(always)]
    fn take_front(&mut self, len: usize) -> Self {
        let start = self.start;
        (self.start, self.len) = (start.wrapping_add(len), self.len - len);
        Self { start, len }
    }

    /// # Safety
    ///
    /// It must be readable.
    unsafe fn load(self) -> Fragment {
        let mut fragment = Fragment::of(&[0; WORD][..self.len]);
        // SAFETY: the fragment has as many bytes.
        unsafe { access::read(self.start, fragment.bytes.as_mut_ptr(), self.len) };
        fragment
    }
}

/// A burst's bytes: its own, then those of the sender's memory that it borrows until delivered.
#[derive(Clone, Default)]
pub struct Payload {
    owned: Vec<u8>,
    /// Kept from one burst to the next, which saves two locked instructions.
    lender: Option<Arc<AddressSpace>>,
    /// They lie within the lender's mappings.
    borrowed: Vec<Run>,
    /// After those, the start of a word that ends in the next burst.
    tail: Fragment,
    len: usize,
}

// SAFETY: the pointers are those of `HostMemory`, which the lender keeps.
unsafe impl Send for Payload {}

impl Payload {
    pub fn len(&self) -> u32 {
        self.len as u32
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.owned.clear();
        self.borrowed.clear();
        (self.tail.len, self.len) = (0, 0);
    }

    pub fn set_owned(&mut self, bytes: &[u8]) {
        self.clear();
        self.owned.extend_from_slice(bytes);
        self.len = bytes.len();
    }

    /// Adds a range of the sender's memory, which must be mapped: a fault is the sender's to report.
    /// It drops what it had of another lender's.
    #[inline(always)]
    pub fn borrow(
        &mut self,
        lender: &Arc<AddressSpace>,
        iova: u64,
        len: usize,
    ) -> Result<(), Unmapped> {
        if !(self.lender.as_ref()).is_some_and(|own| Arc::ptr_eq(own, lender)) {
            self.len -= self.borrowed.drain(..).map(|run| run.len).sum::<usize>();
            self.lender = Some(lender.clone());
        }
        lender.pieces(Dma::Read, iova, len, |start, _, len| {
            let run = Run { start, len };
            if !self.borrowed.last_mut().is_some_and(|last| last.join(run)) {
                self.borrowed.push(run);
            }
            self.len += len;
        })
    }

    /// How many more bytes would complete the word that its borrowed memory ends in.
    pub fn rest_of_word(&self) -> u32 {
        let end = self.borrowed.last().map_or(0, |last| last.end());
        (end.wrapping_neg() % WORD) as u32
    }

    /// Loads now the word that it shares with `next`, a payload of no more than [the rest of that
    /// word](Self::rest_of_word). Keeps its own part, and returns the other.
    pub fn split_word(&mut self, next: &Self) -> Fragment {
        let (Some(last), Some(&after)) = (self.borrowed.last_mut(), next.borrowed.first()) else {
            return Fragment::default();
        };
        let (own, mut word) = (last.loose_end(), *last);
        let before = word.take_front(last.len - own);
        if !word.join(after) {
            return Fragment::default();
        }
        // SAFETY: the two payloads' lenders keep it mapped.
        let word = unsafe { word.load() };
        (*last, self.tail) = (before, Fragment::of(&word[..own]));
        Fragment::of(&word[own..])
    }

    #[inline(always)]
    fn reader(&self, ahead: Fragment) -> Reader<'_> {
        Reader {
            ahead,
            run: Run::of(&self.owned),
            later: &self.borrowed,
            tail: &self.tail,
        }
    }

    /// Copies all of it to `iova`.
    #[inline(always)]
    pub fn copy_to(&self, host: &AddressSpace, iova: u64) -> Result<(), Unmapped> {
        let mut writer = Writer::new(host, Fragment::default(), self);
        writer.add(iova, self.len)?;
        writer.finish();
        Ok(())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.reader(Fragment::default()).read(&mut bytes);
        bytes
    }
}

/// What is left of a payload, in order. The payload that it borrows keeps the runs readable.
struct Reader<'a> {
    /// Bytes that are loaded already.
    ahead: Fragment,
    run: Run,
    later: &'a [Run],
    tail: &'a [u8],
}

impl Reader<'_> {
    /// Moves on from a run that is used up. Returns whether any bytes are left.
    #[inline(always)]
    fn next_run(&mut self) -> bool {
        while self.run.len == 0 {
            let Some(&next) = self.later.split_off_first() else {
                self.run = Run::of(std::mem::take(&mut self.tail));
                return self.run.len > 0;
            };
            self.run = next;
        }
        true
    }

    fn read(&mut self, mut into: &mut [u8]) {
        while !into.is_empty() {
            let len = if !self.ahead.is_empty() {
                let (used, left) = self.ahead.split_at(self.ahead.len().min(into.len()));
                let len = used.len();
                into[..len].copy_from_slice(used);
                self.ahead = Fragment::of(left);
                len
            } else if !self.next_run() {
                return;
            } else if let len @ 1.. = self.run.whole(into.len()) {
                // SAFETY: the run is readable, and `into` has room and is ours alone.
                unsafe { access::read(self.run.take_front(len).start, into.as_mut_ptr(), len) };
                len
            } else {
                // Only the start of a word is wanted. The rest is loaded with it, for later.
                let word = self.run.take_front(self.run.whole(WORD));
                // SAFETY: the run is readable.
                self.ahead = unsafe { word.load() };
                0
            };
            into = &mut into[len..];
        }
    }

    /// Copies its next bytes straight to `target`, if they are in one run that is aligned alike.
    ///
    /// # Safety
    ///
    /// The target must be writable.
    #[inline(always)]
    unsafe fn copy_straight(&mut self, Run { start, len }: Run) -> bool {
        self.next_run();
        let distance = start.addr().wrapping_sub(self.run.start.addr());
        let can = self.ahead.len == 0
            && distance.is_multiple_of(WORD)
            && distance >= len
            && self.run.whole(len) == len;
        if can {
            // SAFETY: both have `len` bytes, and the target does not start within the source.
            unsafe { access::write(self.run.take_front(len).start, start, len) };
        }
        can
    }

    /// # Safety
    ///
    /// The target must be writable.
    #[inline(always)]
    unsafe fn copy_to(&mut self, target: Run) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            if !self.copy_straight(target) {
                self.copy_in_parts(target);
            }
        }
    }

    /// # Safety
    ///
    /// The target must be writable.
    #[inline(never)]
    unsafe fn copy_in_parts(&mut self, mut target: Run) {
        let mut bounce = [0; BOUNCE_BYTES];
        let mut all;
        // In a loopback, the first part may land on the source of the next.
        let distance = target.start.addr().wrapping_sub(self.run.start.addr());
        let bounce: &mut [u8] = if distance < self.run.len.min(target.len) {
            all = vec![0; target.len];
            &mut all
        } else {
            &mut bounce
        };
        while target.len > 0 {
            self.next_run();
            let mut rest = target;
            let straight = rest.take_front(target.whole(self.run.len));
            // SAFETY: it is a part of the target.
            if straight.len > 0 && unsafe { self.copy_straight(straight) } {
                target = rest;
                continue;
            }
            let part = target.take_front(target.whole(bounce.len()));
            self.read(&mut bounce[..part.len]);
            // SAFETY: as above, and `bounce` has as many bytes.
            unsafe { access::write(bounce.as_ptr(), part.start, part.len) };
        }
    }
}

/// Stores a payload in the ranges that it is given, one after another.
pub(crate) struct Writer<'a> {
    host: &'a AddressSpace,
    source: Reader<'a>,
    /// What is yet to be filled, as the next range may go on from it. `host` lets it be written.
    target: Run,
}

impl<'a> Writer<'a> {
    /// It starts with the bytes that the writer of the burst before has `held` back.
    #[inline(always)]
    pub fn new(host: &'a AddressSpace, held: Fragment, payload: &'a Payload) -> Self {
        Self {
            host,
            source: payload.reader(held),
            target: Run::of(&[]),
        }
    }

    #[inline(always)]
    pub fn add(&mut self, iova: u64, len: usize) -> Result<(), Unmapped> {
        self.host.pieces(
            Dma::Write,
            iova,
            len,
            #[inline(always)]
            |start, _, len| {
                let run = Run { start, len };
                if self.target.len == 0 {
                    self.target = run;
                } else if !self.target.join(run) {
                    self.fill_and_move_to(run);
                }
            },
        )
    }

    #[inline(never)]
    fn fill_and_move_to(&mut self, next: Run) {
        // SAFETY: the target is writable.
        unsafe {
            self.source
                .copy_to(std::mem::replace(&mut self.target, next))
        };
    }

    #[inline(always)]
    pub fn finish(mut self) {
        // SAFETY: the target is writable.
        unsafe { self.source.copy_to(self.target) };
    }

    /// Finishes but for a word that the next burst will complete, and returns the start of that.
    pub fn pause(mut self) -> Fragment {
        let whole = (self.target).take_front(self.target.len - self.target.loose_end());
        // SAFETY: the target is writable.
        unsafe { self.source.copy_to(whole) };
        let held = &mut [0; WORD][..self.target.len];
        self.source.read(held);
        Fragment::of(held)
    }
}
