//! Host memory as a card sees it from behind an IOMMU. All of the model's `unsafe` is here.
//!
//! The host may write any of this memory at any time, so it is only ever copied, or accessed
//! through atomics. Every value read from it is checked before use.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use memmap2::MmapRaw;
use uhca_fw_cmds::{PAGE_BYTES, Word};

/// Pages of this process that a card can be given.
#[derive(Clone, Debug)]
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    _owner: Option<Arc<MmapRaw>>,
}

// SAFETY: the pointer is valid from any thread, and is never turned into a plain reference.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// The whole of a file that is open to read and write, which the host reaches through the file.
    ///
    /// If the file is cut short later, a DMA past its end kills the process with SIGBUS.
    pub fn of_file(file: &File) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        let len = map.len();
        Self::shared(Arc::new(map), 0, len).ok_or(io::ErrorKind::InvalidInput.into())
    }

    /// `len` bytes from `offset` of a writable mapping, if they lie within it.
    pub(crate) fn shared(map: Arc<MmapRaw>, offset: usize, len: usize) -> Option<Self> {
        if offset.checked_add(len)? > map.len() {
            return None;
        }
        let start = NonNull::new(map.as_mut_ptr().wrapping_add(offset))?;
        Some(Self {
            start,
            len,
            writable: true,
            _owner: Some(map),
        })
    }

    /// `len` bytes from `start`.
    ///
    /// # Safety
    ///
    /// They must stay readable and writable until [`Slot::unmap_dma`](crate::Slot::unmap_dma) has
    /// removed them, and no reference may cover bytes that the card is told to write.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self {
            start,
            len,
            writable: true,
            _owner: None,
        }
    }

    /// The same pages, which the card may only read. A write there is a DMA fault.
    pub fn read_only(self) -> Self {
        Self {
            writable: false,
            ..self
        }
    }

    /// Whether it is made of whole pages, both here and at the bus address `iova`.
    pub(crate) fn is_whole_pages(&self, iova: u64, page_bytes: usize) -> bool {
        (iova as usize | self.len | self.start.addr().get()).is_multiple_of(page_bytes)
    }
}

/// Why the IOMMU refused a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MapError {
    /// Part of the range is mapped already.
    #[error("the range overlaps a mapping; unmap that first")]
    Overlap,
    /// The range is empty, wraps, or is not made of whole pages.
    #[error("the range is not made of the host's whole pages; align its addresses and length")]
    Misaligned,
    /// The limit on mappings, VFIO's `dma_entry_limit`, is reached.
    #[error("the limit on mappings (dma_entry_limit) is reached; map fewer, larger ranges")]
    TooManyMappings,
    /// [`Fault::MappingFails`](crate::Fault::MappingFails) struck.
    #[error("an injected fault refused it")]
    Injected,
}

/// The bus address at which a DMA failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unmapped(pub u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dma {
    Read,
    Write,
}

/// How many guesses an [`AddressSpace`] keeps, and how much of the bus shares one.
const GUESSES: usize = 1 << 10;
const LOG_GUESS_BYTES: u32 = 15;

/// One card's mappings, sorted by bus address.
pub(crate) struct AddressSpace {
    mappings: Vec<(u64, HostMemory)>,
    /// Where in `mappings` an address was last found. A guess is checked, so it cannot go stale.
    guesses: [AtomicU32; GUESSES],
}

impl Default for AddressSpace {
    fn default() -> Self {
        Self {
            mappings: Vec::new(),
            guesses: [const { AtomicU32::new(0) }; GUESSES],
        }
    }
}

impl Clone for AddressSpace {
    fn clone(&self) -> Self {
        Self {
            mappings: self.mappings.clone(),
            ..Self::default()
        }
    }
}

impl AddressSpace {
    pub fn mappings(&self) -> usize {
        self.mappings.len()
    }

    pub fn map(&mut self, iova: u64, memory: HostMemory) -> Result<(), MapError> {
        let len = memory.len as u64;
        let aligned = memory.is_whole_pages(iova, PAGE_BYTES);
        let end = iova.checked_add(len).filter(|_| aligned && len > 0);
        let end = end.ok_or(MapError::Misaligned)?;
        let place = self.mappings.partition_point(|(start, _)| *start < end);
        if self.mappings[..place]
            .last()
            .is_some_and(|(start, before)| start + before.len as u64 > iova)
        {
            return Err(MapError::Overlap);
        }
        self.mappings.insert(place, (iova, memory));
        Ok(())
    }

    /// Drops the mappings that lie wholly inside the range.
    pub fn unmap(&mut self, iova: u64, len: u64) {
        let end = iova.saturating_add(len);
        let first = self.mappings.partition_point(|(start, _)| *start < iova);
        let count = self.mappings[first..]
            .partition_point(|(start, memory)| start + memory.len as u64 <= end);
        self.mappings.drain(first..first + count);
    }

    /// The host address of `iova`, and how many bytes from there on its mapping has.
    #[inline(always)]
    fn find(&self, dma: Dma, iova: u64) -> Result<(*mut u8, usize), Unmapped> {
        let guess = &self.guesses[(iova >> LOG_GUESS_BYTES) as usize % GUESSES];
        let (start, memory) = match self.holding(iova, guess.load(Ordering::Relaxed)) {
            Some(mapping) => mapping,
            None => self.search(iova, guess).ok_or(Unmapped(iova))?,
        };
        if dma == Dma::Write && !memory.writable {
            return Err(Unmapped(iova));
        }
        let offset = (iova - start) as usize;
        Ok((
            memory.start.as_ptr().wrapping_add(offset),
            memory.len - offset,
        ))
    }

    /// The mapping at `place`, if it has `iova`.
    #[inline(always)]
    fn holding(&self, iova: u64, place: u32) -> Option<&(u64, HostMemory)> {
        let mapping = self.mappings.get(place as usize);
        mapping.filter(|(start, memory)| iova.wrapping_sub(*start) < memory.len as u64)
    }

    #[cold]
    fn search(&self, iova: u64, guess: &AtomicU32) -> Option<&(u64, HostMemory)> {
        let after = self.mappings.partition_point(|(start, _)| *start <= iova);
        let place = after.checked_sub(1)? as u32;
        guess.store(place, Ordering::Relaxed);
        self.holding(iova, place)
    }

    /// Calls `piece` with the host address, the bytes before it, and the length, of each piece.
    ///
    /// Nearly every range is one piece. Told apart, one of a known length is copied without a call.
    #[inline(always)]
    fn pieces(
        &self,
        dma: Dma,
        iova: u64,
        len: usize,
        mut piece: impl FnMut(*mut u8, usize, usize),
    ) -> Result<(), Unmapped> {
        match self.find(dma, iova) {
            Ok((host, room)) if (1..=room).contains(&len) => piece(host, 0, len),
            _ => self.several_pieces(dma, iova, len, piece)?,
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn several_pieces(
        &self,
        dma: Dma,
        iova: u64,
        len: usize,
        mut piece: impl FnMut(*mut u8, usize, usize),
    ) -> Result<(), Unmapped> {
        let mut done = 0;
        while done < len {
            let (host, room) = self.find(dma, iova + done as u64)?;
            let part = room.min(len - done);
            piece(host, done, part);
            done += part;
        }
        Ok(())
    }

    pub fn check(&self, iova: u64, len: usize) -> Result<(), Unmapped> {
        self.pieces(Dma::Read, iova, len, |_, _, _| ())
    }

    #[inline(always)]
    pub fn read(&self, iova: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        self.pieces(Dma::Read, iova, into.len(), move |host, done, part| {
            // SAFETY: both ranges have `part` bytes, and `into` is ours alone.
            unsafe { ptr::copy_nonoverlapping(host, into[done..].as_mut_ptr(), part) };
        })
    }

    #[inline(always)]
    pub fn write(&self, iova: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        // SAFETY: a slice is readable for its length.
        unsafe { self.write_from(iova, bytes.as_ptr(), bytes.len()) }
    }

    /// The last byte lands last, as on PCIe: programs watch it to learn that a write has arrived.
    ///
    /// # Safety
    ///
    /// `source` must be readable for `len` bytes.
    #[inline(always)]
    unsafe fn write_from(&self, iova: u64, source: *const u8, len: usize) -> Result<(), Unmapped> {
        self.pieces(
            Dma::Write,
            iova,
            len,
            #[inline(always)]
            move |host, done, part| {
                // SAFETY: both ranges have `part` bytes, at least one. They may overlap in a loopback.
                unsafe {
                    let last = source.add(done + part - 1).read();
                    copy(source.add(done), host, part - 1);
                    AtomicU8::from_ptr(host.add(part - 1)).store(last, Ordering::Release);
                }
            },
        )
    }

    /// The host address of a `T`, which being aligned lies within one page.
    #[inline(always)]
    fn aligned<T>(&self, dma: Dma, iova: u64) -> Result<*mut T, Unmapped> {
        let (host, _) = self.find(dma, iova)?;
        Some(host.cast())
            .filter(|host: &*mut T| host.is_aligned())
            .ok_or(Unmapped(iova))
    }

    /// Reads a word by which the host hands something over.
    #[inline(always)]
    pub fn acquire(&self, iova: u64) -> Result<Word, Unmapped> {
        // SAFETY: the word is mapped and aligned while `self` is borrowed.
        let word = unsafe { &*self.aligned::<AtomicU32>(Dma::Read, iova)? };
        Ok(Word::from_bytes(word.load(Ordering::Acquire).to_ne_bytes()))
    }

    /// Reads such a word, and then the one after it. The two must be aligned as one.
    #[inline(always)]
    pub fn acquire_pair(&self, iova: u64) -> Result<[Word; 2], Unmapped> {
        let pair = self.aligned::<AtomicU64>(Dma::Read, iova)?;
        // SAFETY: as in `acquire`.
        let words = unsafe { &*pair.cast::<[AtomicU32; 2]>() };
        Ok((words.each_ref())
            .map(|word| Word::from_bytes(word.load(Ordering::Acquire).to_ne_bytes())))
    }

    /// Writes a word by which the card hands something over.
    #[inline(always)]
    pub fn release(&self, iova: u64, value: Word) -> Result<(), Unmapped> {
        // SAFETY: as in `acquire`.
        let word = unsafe { &*self.aligned::<AtomicU32>(Dma::Write, iova)? };
        word.store(u32::from_ne_bytes(value.to_bytes()), Ordering::Release);
        Ok(())
    }

    /// Reads a number in the host's byte order and, if `change` says so, writes another.
    ///
    /// As on silicon, this is atomic among the card's own operations and not against the CPU's.
    pub fn update(
        &self,
        iova: u64,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64, Unmapped> {
        // SAFETY: as in `acquire`.
        let number = unsafe { &*self.aligned::<AtomicU64>(Dma::Write, iova)? };
        let original = number.load(Ordering::Acquire);
        if let Some(new) = change(original) {
            number.store(new, Ordering::Release);
        }
        Ok(original)
    }
}

/// [`ptr::copy`], without its cliff on AMD's Zen 3.
///
/// glibc leaves more than 2 KiB to `rep movsb`, which there is twelve times slower if the target
/// lies 1 to 31 bytes further into its page than the source: from a page to `malloc`'s memory, say.
///
/// # Safety
///
/// As for [`ptr::copy`].
#[inline(always)]
unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    const STEP: usize = 2 << 10;
    let is_slow = || {
        let (from, to) = (source.addr(), target.addr());
        (1..32).contains(&(to.wrapping_sub(from) % PAGE_BYTES)) && from.abs_diff(to) >= len
    };
    // SAFETY: each step lies within the caller's ranges, which then do not overlap.
    unsafe {
        if len <= STEP || !is_slow() {
            return ptr::copy(source, target, len);
        }
        for done in (0..len).step_by(STEP) {
            ptr::copy(source.add(done), target.add(done), STEP.min(len - done));
        }
    }
}

/// Bytes of one address space, found once and copied later.
#[derive(Clone, Default)]
pub(crate) struct Loan {
    /// Kept from one loan to the next, which saves two locked instructions.
    lender: Option<Arc<AddressSpace>>,
    /// Each lies within a mapping of the lender's.
    pieces: Vec<(*const u8, usize)>,
}

// SAFETY: the pointers are those of `HostMemory`, which the lender keeps.
unsafe impl Send for Loan {}

impl Loan {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    #[inline]
    pub fn clear(&mut self) {
        self.pieces.clear();
    }

    /// Adds a range to its end. One of another lender starts it afresh.
    #[inline(always)]
    pub fn add(
        &mut self,
        lender: &Arc<AddressSpace>,
        iova: u64,
        len: usize,
    ) -> Result<(), Unmapped> {
        if !(self.lender.as_ref()).is_some_and(|own| Arc::ptr_eq(own, lender)) {
            self.clear();
            self.lender = Some(lender.clone());
        }
        lender.pieces(Dma::Read, iova, len, |host, _, part| {
            self.pieces.push((host, part))
        })
    }

    /// Copies `range` of it to `iova` in another card's host, or in the same.
    #[inline(always)]
    pub fn copy_to(
        &self,
        range: Range<usize>,
        host: &AddressSpace,
        mut iova: u64,
    ) -> Result<(), Unmapped> {
        let mut start = 0;
        for &(piece, len) in &self.pieces {
            let (from, to) = (range.start.max(start), range.end.min(start + len));
            if from < to {
                // SAFETY: these bytes lie within the piece, which the lender keeps mapped.
                unsafe { host.write_from(iova, piece.add(from - start), to - from) }?;
                iova += (to - from) as u64;
            }
            start += len;
        }
        Ok(())
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        for &(piece, len) in &self.pieces {
            let start = bytes.len();
            bytes.resize(start + len, 0);
            // SAFETY: both ranges have `len` bytes, and `bytes` is ours alone.
            unsafe { ptr::copy_nonoverlapping(piece, bytes[start..].as_mut_ptr(), len) };
        }
    }
}
