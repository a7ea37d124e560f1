//! Host memory as a card sees it from behind an IOMMU. All of the model's `unsafe` is here.
//!
//! The host may write any of this memory at any time, so it is only ever copied, or accessed
//! through atomics. Every value read from it is checked before use.

#![allow(unsafe_code)]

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
    /// `len` bytes from `offset` of a writable mapping, if they lie within it.
    pub fn shared(map: Arc<MmapRaw>, offset: usize, len: usize) -> Option<Self> {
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
}

/// Why the IOMMU refused a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MapError {
    /// Part of the range is mapped already.
    #[error("the range overlaps a mapping; unmap that first")]
    Overlap,
    /// The range is empty, wraps, or is not made of whole pages.
    #[error("the range is not made of whole 4 KiB pages; align its addresses and length")]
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

/// One card's mappings, sorted by bus address.
#[derive(Clone, Default)]
pub(crate) struct AddressSpace(Vec<(u64, HostMemory)>);

impl AddressSpace {
    pub fn mappings(&self) -> usize {
        self.0.len()
    }

    pub fn map(&mut self, iova: u64, memory: HostMemory) -> Result<(), MapError> {
        let len = memory.len as u64;
        let aligned =
            (iova | len | memory.start.addr().get() as u64).is_multiple_of(PAGE_BYTES as u64);
        let end = iova.checked_add(len).filter(|_| aligned && len > 0);
        let end = end.ok_or(MapError::Misaligned)?;
        let place = self.0.partition_point(|(start, _)| *start < end);
        if self.0[..place]
            .last()
            .is_some_and(|(start, before)| start + before.len as u64 > iova)
        {
            return Err(MapError::Overlap);
        }
        self.0.insert(place, (iova, memory));
        Ok(())
    }

    /// Drops the mappings that lie wholly inside the range.
    pub fn unmap(&mut self, iova: u64, len: u64) {
        let end = iova.saturating_add(len);
        let first = self.0.partition_point(|(start, _)| *start < iova);
        let count =
            self.0[first..].partition_point(|(start, memory)| start + memory.len as u64 <= end);
        self.0.drain(first..first + count);
    }

    /// The host address of `iova`, and how many bytes from there on its mapping has.
    #[inline]
    fn find(&self, dma: Dma, iova: u64) -> Result<(*mut u8, usize), Unmapped> {
        let after = self.0.partition_point(|(start, _)| *start <= iova);
        let (start, memory) = self.0[..after].last().ok_or(Unmapped(iova))?;
        let offset = iova - start;
        if offset >= memory.len as u64 || dma == Dma::Write && !memory.writable {
            return Err(Unmapped(iova));
        }
        Ok((
            memory.start.as_ptr().wrapping_add(offset as usize),
            memory.len - offset as usize,
        ))
    }

    /// Calls `piece` with the host address, the bytes before it, and the length, of each piece.
    #[inline]
    fn pieces(
        &self,
        dma: Dma,
        iova: u64,
        len: usize,
        mut piece: impl FnMut(*mut u8, usize, usize) -> Result<(), Unmapped>,
    ) -> Result<(), Unmapped> {
        let mut done = 0;
        while done < len {
            let (host, room) = self.find(dma, iova + done as u64)?;
            let part = room.min(len - done);
            piece(host, done, part)?;
            done += part;
        }
        Ok(())
    }

    pub fn check(&self, iova: u64, len: usize) -> Result<(), Unmapped> {
        self.pieces(Dma::Read, iova, len, |_, _, _| Ok(()))
    }

    pub fn read(&self, iova: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        self.pieces(Dma::Read, iova, into.len(), |host, done, part| {
            // SAFETY: both ranges have `part` bytes, and `into` is ours alone.
            unsafe { ptr::copy_nonoverlapping(host, into[done..].as_mut_ptr(), part) };
            Ok(())
        })
    }

    pub fn write(&self, iova: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        // SAFETY: a slice is readable for its length.
        unsafe { self.write_from(iova, bytes.as_ptr(), bytes.len()) }
    }

    /// Copies from another card's host, or from this one's.
    pub fn copy(&self, iova: u64, source: &Self, from: u64, len: usize) -> Result<(), Unmapped> {
        source.pieces(Dma::Read, from, len, |host, done, part| {
            // SAFETY: `source` keeps these `part` bytes mapped while it is borrowed.
            unsafe { self.write_from(iova + done as u64, host, part) }
        })
    }

    /// The last byte lands last, as on PCIe: programs watch it to learn that a write has arrived.
    ///
    /// # Safety
    ///
    /// `source` must be readable for `len` bytes.
    #[inline]
    unsafe fn write_from(&self, iova: u64, source: *const u8, len: usize) -> Result<(), Unmapped> {
        self.pieces(Dma::Write, iova, len, |host, done, part| {
            // SAFETY: both ranges have `part` bytes, at least one. They may overlap in a loopback.
            unsafe {
                let last = source.add(done + part - 1).read();
                ptr::copy(source.add(done), host, part - 1);
                AtomicU8::from_ptr(host.add(part - 1)).store(last, Ordering::Release);
            }
            Ok(())
        })
    }

    /// The host address of a `T`, which being aligned lies within one page.
    #[inline]
    fn aligned<T>(&self, dma: Dma, iova: u64) -> Result<*mut T, Unmapped> {
        let (host, _) = self.find(dma, iova)?;
        Some(host.cast())
            .filter(|host: &*mut T| host.is_aligned())
            .ok_or(Unmapped(iova))
    }

    /// Reads a word by which the host hands something over.
    #[inline]
    pub fn acquire(&self, iova: u64) -> Result<Word, Unmapped> {
        // SAFETY: the word is mapped and aligned while `self` is borrowed.
        let word = unsafe { &*self.aligned::<AtomicU32>(Dma::Read, iova)? };
        Ok(Word::from_bytes(word.load(Ordering::Acquire).to_ne_bytes()))
    }

    /// Writes a word by which the card hands something over.
    #[inline]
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
