//! How the card goes on using pages that the program has protected against itself.
//!
//! The functions here are unsafe as those of [`moves`](super::moves) are.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::frame::{Run, View};
use super::kernel::{self, Pages, READ_WRITE};
use super::maps::Mapping;
use super::pins::Held;
use crate::boundary::{Errno, Result};

/// Makes a `call` that gives `pages` this `protection`, which must not hinder the card.
///
/// # Safety
///
/// The module's.
pub unsafe fn protect(
    held: &mut Held,
    pages: &Pages,
    protection: c_int,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller vouches for the pages, and the card is told of each change.
    unsafe {
        // This comes first, as a write to a sealed page would part it from the card's.
        for run in held.runs(pages) {
            if matches!(run.first.view, View::Sealed(_)) && run.first.can_do_with(protection) {
                unseal(&run, protection)?;
                held.redirect(&run.program(), run.first.program, View::Direct);
            }
        }
        let returned = call()?;
        for run in held.runs(pages) {
            match run.first.view {
                View::Direct if !run.first.can_do_with(protection) => {
                    get_around(held, &run, protection)?
                }
                View::Sealed(_) => held.redirect(
                    &run.program(),
                    run.first.card,
                    View::Sealed(protection as u8),
                ),
                _ => {}
            }
        }
        Ok(returned)
    }
}

/// Gives the card a mapping of its own for `run`. Where there can be none, as for huge pages, the
/// program's keeps the rights that the card needs.
unsafe fn get_around(held: &mut Held, run: &Run, protection: c_int) -> Result {
    let (mut left, needs) = (run.program(), run.first.needs());
    while !left.is_empty() {
        let mapping = Mapping::at(left.start);
        let pages = left.start
            ..mapping
                .as_ref()
                .map_or(left.end, |it| it.pages.end.min(left.end));
        // SAFETY: the caller vouches for the pages.
        unsafe {
            let outcome = match mapping {
                Some(mapping) if mapping.is_shared => map_again(held, &pages, needs),
                Some(_) => seal(held, &pages, protection),
                None => Err(Errno::NOMEM),
            };
            outcome.or_else(|_| kernel::protect(&pages, protection | needs))?;
        }
        left.start = pages.end;
    }
    Ok(())
}

/// For `pages` of one shared mapping.
unsafe fn map_again(held: &mut Held, pages: &Pages, needs: c_int) -> Result {
    let arguments = [pages.start, 0, pages.len(), libc::MREMAP_MAYMOVE as usize];
    // SAFETY: with an old size of 0 nothing is unmapped, and the new mapping is ours.
    unsafe {
        let start = kernel::call(libc::SYS_mremap, &arguments)?;
        let again = start..start + pages.len();
        kernel::protect(&again, needs).inspect_err(|_| kernel::unmap(&again))?;
        held.redirect(pages, start, View::Shared);
    }
    Ok(())
}

/// Private memory cannot be mapped twice. So the card gets a file with the same bytes, and the program
/// a private mapping of that. No thread can write the pages meanwhile.
unsafe fn seal(held: &mut Held, pages: &Pages, protection: c_int) -> Result {
    let file = memfd_create(c"uhca-region", MemfdFlags::CLOEXEC)?;
    ftruncate(&file, pages.len() as u64)?;
    let aside = kernel::allocate(pages.len(), &(0..0))?;
    // SAFETY: the caller vouches for the pages, which keep their contents.
    unsafe {
        let share = || {
            kernel::map_over(&aside, READ_WRITE, libc::MAP_SHARED, file.as_raw_fd())?;
            kernel::protect(pages, protection | libc::PROT_READ)?;
            kernel::copy(pages, aside.start);
            kernel::map_over(pages, protection, libc::MAP_PRIVATE, file.as_raw_fd())
        };
        share().inspect_err(|_| kernel::unmap(&aside))?;
    }
    held.redirect(pages, aside.start, View::Sealed(protection as u8));
    Ok(())
}

/// Gives the program plain memory again, with what the card has, and unmaps the card's.
///
/// # Safety
///
/// The card must be paused, or done with the pages.
pub unsafe fn unseal(run: &Run, protection: c_int) -> Result {
    let plain = kernel::allocate(run.card().len(), &(0..0))?;
    // SAFETY: the caller vouches for the pages, which keep their contents.
    unsafe {
        kernel::copy(&run.card(), plain.start);
        kernel::protect(&plain, protection)?;
        kernel::move_over(&plain, run.first.program)?;
        kernel::unmap(&run.card());
    }
    Ok(())
}
