//! Memory that a card can reach. It is held by pointer, and shared only as atomics.
//!
//! A ring's entry is one side's until a word hands it over. That word is an atomic, and the rest is
//! copied plainly, many bytes at once. A card may prefetch what is still ours, but must not use it.

#![allow(unsafe_code)]

use std::any::Any;
use std::mem::MaybeUninit;
use std::ops::{BitAnd, BitOr, BitXor, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use uhca_fw_cmds::Word;
use zerocopy::{Immutable, IntoBytes};

use super::barrier;
use super::store_hook::{HookAt, StoreHook};

/// A range of DMA memory. It stays mapped, for the host and the card, while any part of it is held.
#[derive(Clone)]
pub(crate) struct Dma {
    start: NonNull<u8>,
    len: usize,
    iova: u64,
    store_hook: StoreHook,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the memory is valid from any thread, and this type reaches it only through atomics.
unsafe impl Send for Dma {}
// SAFETY: as above.
unsafe impl Sync for Dma {}

impl Dma {
    /// # Safety
    ///
    /// The `len` bytes at `start` must be readable and writable for as long as `owner` lives.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        len: usize,
        iova: u64,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            start,
            len,
            iova,
            store_hook: StoreHook::default(),
            _owner: owner,
        }
    }

    pub(super) fn hooked(self, store_hook: StoreHook) -> Self {
        Self { store_hook, ..self }
    }

    pub fn iova(&self) -> u64 {
        self.iova
    }

    pub fn iovas(&self) -> Range<u64> {
        self.iova..self.iova + self.len as u64
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        let start = NonNull::from(&self.bytes()[offset..][..len]).cast();
        Self {
            start,
            len,
            iova: self.iova + offset as u64,
            store_hook: self.store_hook.clone(),
            _owner: self._owner.clone(),
        }
    }

    /// The memory as atomics. vfio-ioctls asks that no reference cover mapped memory, as a plain
    /// one promises that the bytes stay put. A reference to atomics makes no such promise.
    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the owner keeps the range valid, and the card may write it at any moment, which
        // atomics allow.
        unsafe { std::slice::from_raw_parts(self.start.cast().as_ptr(), self.len) }
    }

    /// Calls `visit` with the atomics that a range touches, and how far into the range they are.
    ///
    /// Atomics of two sizes must not race. So which one reaches a byte never depends on the range:
    /// it is the byte's aligned word, unless that sticks out of the memory.
    #[inline(always)]
    fn split(&self, offset: usize, len: usize, mut visit: impl FnMut(Atomics<'_>, usize)) {
        // SAFETY: both types are atomics of which every bit pattern is valid.
        let (head, words, _) = unsafe { self.bytes().align_to::<AtomicU64>() };
        let (bytes, mut done) = (&self.bytes()[offset..][..len], 0);
        while done < len {
            let (place, left) = ((offset + done).wrapping_sub(head.len()), len - done);
            let (words, first) = (words.get(place / WORD..).unwrap_or_default(), place % WORD);
            let (atomics, size) = match words.first() {
                None => (Atomics::Byte(&bytes[done]), 1),
                Some(word) if first > 0 || left < WORD => {
                    let size = left.min(WORD - first);
                    (Atomics::Part(word, first..first + size), size)
                }
                Some(_) => {
                    let words = &words[..words.len().min(left / WORD)];
                    (Atomics::Words(words), size_of_val(words))
                }
            };
            visit(atomics, done);
            done += size;
        }
    }

    /// The word at `offset`, if that is aligned and within the memory.
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        let bytes = self.bytes().get(offset..)?.get(..WORD)?;
        // SAFETY: as in `split`.
        unsafe { bytes.align_to::<AtomicU64>() }.1.first()
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let load = |word: &AtomicU64| word.load(Ordering::Relaxed).to_ne_bytes();
        self.split(offset, into.len(), |atomics, at| match atomics {
            Atomics::Byte(byte) => into[at] = byte.load(Ordering::Relaxed),
            Atomics::Part(word, part) => {
                into[at..][..part.len()].copy_from_slice(&load(word)[part])
            }
            Atomics::Words(words) => {
                for (bytes, word) in into[at..].as_chunks_mut().0.iter_mut().zip(words) {
                    *bytes = load(word);
                }
            }
        });
        barrier::from_device();
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        self.split(offset, from.len(), |atomics, at| match atomics {
            Atomics::Byte(byte) => byte.store(from[at], Ordering::Relaxed),
            Atomics::Part(word, part) => {
                word.update(Ordering::Relaxed, Ordering::Relaxed, |old| {
                    let mut bytes = old.to_ne_bytes();
                    bytes[part.clone()].copy_from_slice(&from[at..][..part.len()]);
                    u64::from_ne_bytes(bytes)
                });
            }
            Atomics::Words(words) => {
                for (bytes, word) in from[at..].as_chunks().0.iter().zip(words) {
                    word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
                }
            }
        });
    }
}

const WORD: usize = size_of::<AtomicU64>();

/// How some bytes of a [`Dma`] are copied.
enum Atomics<'a> {
    Words(&'a [AtomicU64]),
    /// These bytes of one word.
    Part(&'a AtomicU64, Range<usize>),
    /// One before the memory's first whole word, or after its last.
    Byte(&'a AtomicU8),
}

/// A power of two of equal cells, each of at least `LEAST` bytes, indexed by a count that runs on
/// past the end. All is checked once, here, so that the data path need check nothing.
#[derive(Clone)]
pub(crate) struct DmaRing<const LEAST: usize> {
    /// From the first cell's first byte on.
    memory: Dma,
    count: u32,
    mask: u32,
    stride: usize,
    cell_pairs: usize,
}

impl<const LEAST: usize> DmaRing<LEAST> {
    /// `count` cells, one in each `stride` of `memory`, less the `skipped` bytes at its start.
    pub fn new(memory: &Dma, count: u32, stride: usize, skipped: usize) -> Self {
        let aligned =
            (memory.start.addr().get() | stride | skipped).is_multiple_of(align_of::<AtomicU64>());
        assert!(
            aligned
                && count.is_power_of_two()
                && skipped + LEAST <= stride
                && stride <= u32::MAX as usize
        );
        let memory = memory.part(skipped, count as usize * stride - skipped);
        Self {
            memory,
            count,
            mask: count - 1,
            stride,
            cell_pairs: (stride - skipped) / size_of::<WordPair>(),
        }
    }

    /// The same ring, whose cells end after so many `bytes`.
    pub fn narrowed(&self, bytes: usize) -> Self {
        Self {
            cell_pairs: (self.cell_pairs).min(bytes.max(LEAST) / size_of::<WordPair>()),
            ..self.clone()
        }
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.count
    }

    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// How far cell number `count` is from the first.
    #[inline(always)]
    pub fn offset(&self, count: u32) -> usize {
        (count & self.mask) as usize * self.stride()
    }

    #[inline(always)]
    pub fn at(&self, count: u32) -> RingEntry<'_> {
        // SAFETY: that is a cell's offset.
        unsafe { self.at_place(Place(self.memory.start.add(self.offset(count)))) }
    }

    #[inline(always)]
    pub fn place(&self, count: u32) -> Place {
        Place(NonNull::from(self.at(count).0).cast())
    }

    /// How far `cell`, which is one of this ring's, is from the first.
    pub fn offset_of(&self, cell: RingEntry<'_>) -> usize {
        cell.0.as_ptr().addr() - self.memory.start.addr().get()
    }

    /// Up to `most` cells from number `count` on, without going round.
    #[inline(always)]
    pub fn run(&self, count: u32, most: usize) -> impl ExactSizeIterator<Item = RingEntry<'_>> {
        let (Place(mut start), left) = (self.place(count), (!count & self.mask) as usize + 1);
        let stride = self.stride;
        // SAFETY: so many cells are left. The step past the last may leave the memory, and wraps.
        (0..left.min(most)).map(move |_| unsafe {
            let cell = self.at_place(Place(start));
            start = NonNull::new_unchecked(start.as_ptr().wrapping_add(stride));
            cell
        })
    }

    /// # Safety
    ///
    /// The place must be of this ring, or of a clone.
    #[inline(always)]
    pub unsafe fn at_place(&self, Place(start): Place) -> RingEntry<'_> {
        let (pairs, offset) = (
            self.cell_pairs,
            start.addr().get() - self.memory.start.addr().get(),
        );
        let hook = self.memory.store_hook.at(self.memory.iova + offset as u64);
        // SAFETY: `new` has checked that every cell is aligned, of `LEAST` bytes or more, and
        // within the memory. The rest is as in `Dma::bytes`.
        unsafe {
            std::hint::assert_unchecked(pairs >= LEAST / size_of::<WordPair>());
            RingEntry(
                std::slice::from_raw_parts(start.cast().as_ptr(), pairs),
                hook,
            )
        }
    }
}

/// Where a cell of a [`DmaRing`] starts. To keep this saves working it out again.
#[derive(Clone, Copy)]
pub(crate) struct Place(NonNull<u8>);

/// The word of a doorbell record that the data path writes.
#[derive(Clone)]
pub(crate) struct DoorbellRecord(Dma);

impl DoorbellRecord {
    pub fn new(record: &Dma) -> Self {
        assert!(record.start.cast::<AtomicU32>().is_aligned());
        Self(record.part(0, size_of::<Word>()))
    }

    /// Stores a count, which hands over all that was stored before it.
    #[inline(always)]
    pub fn release(&self, [count]: [Word; 1]) {
        // SAFETY: `new` has checked its place and size. The rest is as in `Dma::bytes`.
        let cell: &AtomicU32 = unsafe { self.0.start.cast().as_ref() };
        barrier::to_device();
        cell.store(u32::from_ne_bytes(count.to_bytes()), Ordering::Release);
        self.0.store_hook.at(self.0.iova).stored(0);
    }
}

/// Two words as they lie in memory, held as one number so that they move in one instruction.
#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct WordPair(u64);

impl WordPair {
    #[inline(always)]
    pub fn new([first, second]: [Word; 2]) -> Self {
        Self((u64::from(first.get()) << 32 | u64::from(second.get())).to_be())
    }

    /// The pairs of a segment.
    #[inline(always)]
    pub fn all<const WORDS: usize, const PAIRS: usize>(words: [Word; WORDS]) -> [Self; PAIRS] {
        const { assert!(WORDS == 2 * PAIRS) };
        let mut pairs = [Self::default(); PAIRS];
        for at in 0..PAIRS {
            pairs[at] = Self::new([words[2 * at], words[2 * at + 1]]);
        }
        pairs
    }

    #[inline(always)]
    pub fn words(self) -> [Word; 2] {
        let both = u64::from_be(self.0);
        [Word::new((both >> 32) as u32), Word::new(both as u32)]
    }
}

impl BitAnd for WordPair {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for WordPair {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitXor for WordPair {
    type Output = Self;

    #[inline(always)]
    fn bitxor(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }
}

/// What a processor's write-combining buffer holds, and sends in one write.
pub(super) type Line = [u64; 8];
pub(crate) const LINE_BYTES: usize = size_of::<Line>();

/// Copies in pieces of a constant size, the last of which may overlap the one before. For inline
/// data that is quicker than `memcpy`, around which a post would have to save its registers.
///
/// # Safety
///
/// `to` must have room for the bytes, and not overlap them.
#[inline(always)]
unsafe fn copy_without_call(from: &[u8], to: *mut u8) {
    macro_rules! piece {
        ($size:literal, $at:expr) => {
            // SAFETY: each piece below is within the bytes.
            unsafe { (to.add($at)).copy_from_nonoverlapping(from.as_ptr().add($at), $size) }
        };
    }
    macro_rules! ends {
        ($size:literal) => {{
            piece!($size, 0);
            piece!($size, from.len() - $size);
        }};
    }
    match from.len() {
        len @ 65.. => {
            ends!(64);
            let mut at = 64;
            while at + 64 < len {
                piece!(64, at);
                at += 64;
            }
        }
        33.. => ends!(32),
        16.. => ends!(16),
        8.. => ends!(8),
        4.. => ends!(4),
        2.. => ends!(2),
        1 => piece!(1, 0),
        0 => {}
    }
}

/// One cell of a ring. Every store to a ring goes through here.
///
/// Places are byte offsets, as in the layouts.
#[derive(Clone, Copy)]
pub(crate) struct RingEntry<'a>(&'a [AtomicU64], HookAt<'a>);

impl<'a> RingEntry<'a> {
    const WORD: usize = size_of::<Word>();

    #[inline(always)]
    fn word(self, offset: usize) -> &'a AtomicU32 {
        let pair = std::ptr::from_ref(&self.0[offset / size_of::<WordPair>()]);
        // SAFETY: these are the same bytes, as atomics of a smaller alignment.
        let words: &[AtomicU32; 2] = unsafe { &*pair.cast() };
        &words[offset / Self::WORD % 2]
    }

    /// Whether it has so many `bytes`. For a constant, this is one comparison at most.
    #[inline(always)]
    pub fn holds(self, bytes: usize) -> bool {
        bytes.div_ceil(size_of::<WordPair>()) <= self.0.len()
    }

    #[inline(always)]
    pub fn store<const N: usize>(self, offset: usize, words: [Word; N]) {
        for (place, word) in words.iter().enumerate() {
            let offset = offset + place * Self::WORD;
            self.word(offset)
                .store(u32::from_ne_bytes(word.to_bytes()), Ordering::Relaxed);
            self.1.stored(offset);
        }
    }

    /// Writes `bytes` of an entry that is still ours. Their length had best be a constant.
    #[inline(always)]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        assert!(
            offset
                .checked_add(bytes.len())
                .is_some_and(|end| self.holds(end))
        );
        // SAFETY: atomics may be written through a shared reference, and no slice covers them. As
        // the entry is not handed over, the card does not write it, and drops what it reads.
        unsafe { (self.start().add(offset)).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.wrote(offset, bytes.len());
    }

    /// The same for any length.
    #[inline(always)]
    pub fn write_any(self, offset: usize, bytes: &[u8]) {
        assert!((offset.checked_add(bytes.len())).is_some_and(|end| end <= size_of_val(self.0)));
        // SAFETY: as in `write`.
        unsafe { copy_without_call(bytes, self.start().add(offset)) };
        self.wrote(offset, bytes.len());
    }

    #[inline(always)]
    fn wrote(self, offset: usize, len: usize) {
        if cfg!(debug_assertions) {
            let words = (offset..offset + len).step_by(Self::WORD);
            words.for_each(|offset| self.1.stored(offset));
        }
    }

    /// As [`Self::store`], with half as many stores. The offset is a multiple of a pair's size.
    #[inline(always)]
    pub fn store_pairs(self, offset: usize, pairs: &[WordPair]) {
        for (place, &pair) in pairs.iter().enumerate() {
            self.store_pair(
                offset + place * size_of::<WordPair>(),
                pair,
                Ordering::Relaxed,
            );
        }
    }

    #[inline(always)]
    fn store_pair(self, offset: usize, WordPair(pair): WordPair, ordering: Ordering) {
        debug_assert!(offset.is_multiple_of(size_of::<WordPair>()));
        self.0[offset / size_of::<WordPair>()].store(pair, ordering);
        self.1.stored(offset);
        self.1.stored(offset + Self::WORD);
    }

    /// Its 16-byte unit number `index`, as an entry of its own.
    #[inline(always)]
    pub fn unit(self, index: usize) -> Option<Self> {
        let unit = self.0.get(2 * index..2 * index + 2)?;
        Some(Self(unit, self.1.offset(index * size_of_val(unit))))
    }

    /// Reads the first words of an entry that is ours by an [`Self::acquire`]. Unlike a
    /// [`Self::load`], it costs nothing for those that go unused.
    #[inline(always)]
    pub fn read<const N: usize>(self) -> [Word; N] {
        assert!(self.holds(N * Self::WORD));
        // SAFETY: any bits are words, and the card has finished with these.
        unsafe { self.start().cast::<[Word; N]>().read() }
    }

    #[inline(always)]
    fn start(self) -> *mut u8 {
        self.0.as_ptr().cast::<u8>().cast_mut()
    }

    #[inline(always)]
    pub fn load<const N: usize>(self, offset: usize) -> [Word; N] {
        std::array::from_fn(|index| {
            Word::from_bytes(
                self.word(offset + index * Self::WORD)
                    .load(Ordering::Relaxed)
                    .to_ne_bytes(),
            )
        })
    }

    /// Its first `count` lines.
    #[inline(always)]
    pub fn lines(self, count: usize) -> impl Iterator<Item = Line> {
        let lines = self.0.as_chunks::<8>().0[..count].iter();
        lines.map(|line| std::array::from_fn(|at| line[at].load(Ordering::Relaxed)))
    }

    /// Calls `take` with a copy of those lines, on the stack.
    #[inline(always)]
    pub fn with_copy(self, count: usize, take: impl FnOnce(&[u8])) {
        // A WQE's size is a count of 16-byte units, in six bits.
        let mut room = [MaybeUninit::<Line>::uninit(); 16];
        let copy = &mut room[..count];
        for (place, line) in copy.iter_mut().zip(&self.0.as_chunks::<8>().0[..count]) {
            // SAFETY: any bits are a line, and the card writes no WQE.
            place.write(unsafe { line.as_ptr().cast::<Line>().read() });
        }
        // SAFETY: all `count` lines are written.
        take(unsafe { copy.assume_init_ref() }.as_bytes());
    }

    pub fn copy(self) -> Vec<u8> {
        let words = self.0.iter().map(|cell| cell.load(Ordering::Relaxed));
        words.flat_map(u64::to_ne_bytes).collect()
    }

    /// Stores a word that hands over all that was stored before it.
    #[inline(always)]
    pub fn release(self, offset: usize, [word]: [Word; 1]) {
        barrier::to_device();
        self.word(offset)
            .store(u32::from_ne_bytes(word.to_bytes()), Ordering::Release);
        self.1.stored(offset);
    }

    /// As [`Self::release`], for two words that the card sees together.
    #[inline(always)]
    pub fn release_pair(self, offset: usize, pair: WordPair) {
        barrier::to_device();
        self.store_pair(offset, pair, Ordering::Release);
    }

    /// Loads a word by which the card hands over what it wrote before it.
    #[inline(always)]
    pub fn acquire(self, offset: usize) -> [Word; 1] {
        let word = self.word(offset).load(Ordering::Acquire);
        barrier::from_device();
        [Word::from_bytes(word.to_ne_bytes())]
    }
}
