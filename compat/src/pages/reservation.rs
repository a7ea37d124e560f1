//! Address ranges for our own mappings.
//!
//! They lie far from the program's, if possible: it may count on mapping again where it has just
//! unmapped.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::kernel::{self, Pages, READ_WRITE};
use crate::boundary::Result;

/// Just below where executables are loaded, which even the sanitizers leave free.
const FAR: usize = 0x5500_0000_0000;
const AREA_BYTES: usize = 64 << 30;

/// In each area, pages lie in the order that they have for the program. So mappings that are made
/// page by page join up, and stay within the kernel's limit on their number.
#[derive(Clone, Copy)]
pub enum Area {
    /// Pages that the program has given up.
    Discarded = 1,
    /// The card's mappings of protected pages.
    Protected,
    /// The program's original mappings of pages that are in a memfd.
    Originals,
}

/// New pages of zeros, which are unmapped unless they are kept.
pub struct Reservation(Pages);

impl Reservation {
    fn near(hint: usize, len: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let arguments = [hint, len, READ_WRITE as usize, flags as usize, usize::MAX];
        // SAFETY: without `MAP_FIXED`, it replaces nothing.
        unsafe { kernel::call(libc::SYS_mmap, &arguments) }.map(|start| Self(start..start + len))
    }

    pub fn anywhere(len: usize) -> Result<Self> {
        static USED: AtomicUsize = AtomicUsize::new(0);
        let offset = USED.fetch_add(len, Ordering::Relaxed) % AREA_BYTES;
        Self::near(FAR + offset, len)
    }

    /// A range for the program's `pages`, at their offset in `area` if that is free.
    pub fn in_area(area: Area, pages: &Pages) -> Result<Self> {
        let address = FAR + area as usize * AREA_BYTES + pages.start % AREA_BYTES;
        let own = Some(Self::near(address, pages.len())?).filter(|own| own.start == address);
        own.map_or_else(|| Self::anywhere(pages.len()), Ok)
    }

    /// This range, or one as long elsewhere if it overlaps `avoided`.
    pub fn outside(self, avoided: &Pages) -> Result<Self> {
        let is_clear = |pages: &Pages| pages.end <= avoided.start || avoided.end <= pages.start;
        if is_clear(&self) {
            return Ok(self);
        }
        let len = self.len();
        drop(self);
        // One end of this much must be clear.
        let Pages { start, end } = Self::anywhere(avoided.len().saturating_add(2 * len))?.keep();
        let (kept, rest) = match is_clear(&(start..start + len)) {
            true => (start..start + len, start + len..end),
            false => (end - len..end, start..end - len),
        };
        drop(Self(rest));
        Ok(Self(kept))
    }

    pub fn keep(self) -> Pages {
        ManuallyDrop::new(self).0.clone()
    }

    /// Moves `mapping` here if it can. Returns where that is then.
    ///
    /// # Safety
    ///
    /// Nothing may need its present address.
    pub unsafe fn receive(self, mapping: Pages) -> Pages {
        // A move that fails may have unmapped its target, which is then no longer ours.
        let target = self.keep();
        // SAFETY: the caller vouches for the one, and the other is ours.
        unsafe { kernel::move_over(&mapping, target.start) }.map_or(mapping, |()| target)
    }
}

impl Deref for Reservation {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        &self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and were not kept.
        unsafe { kernel::unmap(&self.0) };
    }
}
