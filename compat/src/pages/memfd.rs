//! A memfd for private pages that the card may use and the program may not write.
//!
//! Private memory cannot be mapped twice. So the card gets a file with the same bytes, and the
//! program a private mapping of that, which follows the file for as long as it is not written. The
//! program's original mapping is kept elsewhere, since no other would join its neighbours again.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Resource, getrlimit};

use super::descriptor::Descriptor;
use super::frame::{MemfdMapping, Run};
use super::kernel::{self, PAGE, Pages, READ_WRITE};
use super::reservation::{Area, Reservation};
use super::userfaultfd::Userfaultfd;
use crate::boundary::{Errno, Result};

/// A child maps the files that its parent had, so the parent must not clear or reuse their pages.
static FORKS_BEGUN: AtomicU32 = AtomicU32::new(0);
static FORKS_ENDED: AtomicU32 = AtomicU32::new(0);

pub fn count_forks() {
    extern "C" fn begin() {
        FORKS_BEGUN.fetch_add(1, Ordering::SeqCst);
    }
    extern "C" fn end() {
        FORKS_ENDED.fetch_add(1, Ordering::SeqCst);
    }
    // SAFETY: the handlers only count.
    unsafe { libc::pthread_atfork(Some(begin), Some(end), Some(end)) };
}

/// Whether no child has a file that was made after so many `forks` had ended.
fn is_unshared(forks: u32) -> bool {
    forks == FORKS_BEGUN.load(Ordering::SeqCst)
}

/// The card's file. Pages lie in it as they do for the program, so that their mappings join up.
struct File {
    descriptor: Descriptor,
    pages: Pages,
    forks: u32,
}

impl File {
    /// Creates a file for the addresses around `needed`: all of them, unless files are limited in
    /// size.
    fn new(needed: &Pages) -> Result<Self> {
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let len = kernel::END.min(limit as usize) / PAGE * PAGE;
        let slack = len.checked_sub(needed.len()).ok_or(Errno::NOMEM)?;
        let start = needed.start.saturating_sub(slack / 2 / PAGE * PAGE);
        Ok(Self {
            forks: FORKS_ENDED.load(Ordering::SeqCst),
            descriptor: Descriptor::in_memory(c"uhca-region", len)?,
            pages: start..start + len,
        })
    }

    fn can_take(&self, pages: &Pages) -> bool {
        self.pages.start <= pages.start && pages.end <= self.pages.end && is_unshared(self.forks)
    }
}

/// What is reused from one [`MemfdState::remap`] to the next.
#[derive(Default)]
pub struct MemfdState {
    file: Option<File>,
    uffd: Option<Userfaultfd>,
    count: u32,
}

impl MemfdState {
    /// Moves `pages` of one mapping, which have this `protection`, to the memfd. Returns the card's
    /// address for them.
    ///
    /// # Safety
    ///
    /// The card must be paused, and the protection must allow no write.
    pub unsafe fn remap(
        &mut self,
        pages: &Pages,
        protection: c_int,
    ) -> Result<(usize, MemfdMapping)> {
        let reused = self.file.take().filter(|file| file.can_take(pages));
        let file = self
            .file
            .insert(reused.map_or_else(|| File::new(pages), Ok)?);
        if self.uffd.is_none() && kernel::has_all_of_mremap() {
            self.uffd = Userfaultfd::new();
        }
        let card = Reservation::in_area(Area::Protected, pages)?;
        let spare = Reservation::in_area(Area::Originals, pages)?;
        let (descriptor, offset) = (&file.descriptor, pages.start - file.pages.start);
        // SAFETY: the reservations are ours, and no thread can change the pages' contents.
        let original = unsafe {
            descriptor.map_over(&card, READ_WRITE, libc::MAP_SHARED, offset)?;
            kernel::copy_protected(pages, protection, card.start)?;
            // A mapping that is taken leaves an empty one, which no thread may see.
            let blocked = self.uffd.as_ref().and_then(|uffd| uffd.block(pages));
            let is_hidden = blocked.is_some() || protection == libc::PROT_NONE;
            let taken = is_hidden.then(|| kernel::take(pages).ok()).flatten();
            let mapped = descriptor.map_over(pages, protection, libc::MAP_PRIVATE, offset);
            if let (Err(_), Some(taken)) = (mapped, &taken) {
                _ = kernel::move_over(taken, pages.start);
            }
            drop(blocked);
            mapped?;
            match taken {
                Some(taken) => spare.receive(taken),
                // New memory must replace the original mapping.
                None => {
                    kernel::copy(&card, spare.start);
                    spare.keep()
                }
            }
        };
        self.count = self.count.wrapping_add(1);
        let mapping = MemfdMapping {
            number: self.count,
            distance: original.start.wrapping_sub(pages.start),
            forks: file.forks,
        };
        Ok((card.keep().start, mapping))
    }
}

/// Gives the program its original mapping back, with what the card has written, and unmaps the card's.
///
/// # Safety
///
/// The card must be paused, or done with the pages.
pub unsafe fn restore_mapping(run: &Run, mapping: MemfdMapping) -> Result {
    let (program, card) = (run.program(), run.card());
    let start = program.start.wrapping_add(mapping.distance);
    let original = start..start + program.len();
    // SAFETY: the caller vouches for the pages, which keep their contents.
    unsafe {
        if run.first.is_writable {
            kernel::protect(&original, READ_WRITE)?;
            kernel::copy(&card, original.start);
        }
        kernel::protect(&original, run.first.protection.into())?;
        kernel::move_over(&original, program.start)?;
        if is_unshared(mapping.forks) {
            _ = kernel::advise(&card, libc::MADV_REMOVE);
        }
        kernel::unmap(&card);
    }
    Ok(())
}
