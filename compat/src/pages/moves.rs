//! How registered pages get out of the way of a call that would take them from the card.
//!
//! The functions that take a [`Held`] are unsafe for one reason: they change the program's mappings,
//! which only the call that they stand in for gives the right to do.

use super::frame::{Run, View};
use super::kernel::{self, ANONYMOUS, PAGE, Pages};
use super::pins::Held;
use super::protection::unseal;
use crate::boundary::{Errno, Result};

/// What a call does to the pages that it takes from the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// It unmaps them, or maps others in their place.
    Unmapped,
    /// It leaves their mapping, empty.
    Emptied,
    /// It also frees them in the file that they are of, so that moving them would not save them.
    Erased,
}

/// Makes a `call` that takes `pages` from the program, and may map anything in `target`. The card keeps
/// those that are registered. If the call fails, the program does too.
///
/// # Safety
///
/// The module's.
pub unsafe fn discard<T>(
    held: &mut Held,
    pages: &Pages,
    target: &Pages,
    loss: Loss,
    call: impl FnOnce(&mut Held) -> Result<T>,
) -> Result<T> {
    let mut in_place = held
        .runs(pages)
        .filter(|run| run.first.view == View::Direct);
    let saved = in_place.try_for_each(|run| {
        let aside = kernel::allocate(run.program().len(), target)?;
        // SAFETY: the caller vouches for the pages, and their new place is ours.
        unsafe { set_aside(held, &run.program(), aside.start, loss) };
        Ok(())
    });
    let outcome = saved.and_then(|()| call(held));
    for run in held.runs(pages) {
        let (program, card) = (run.program(), run.card());
        // SAFETY: the card is paused, and is told of each change.
        unsafe {
            match (run.first.view, outcome.is_ok()) {
                (View::Sealed(protection), true) if loss != Loss::Unmapped => {
                    _ = kernel::map_over(&program, protection.into(), ANONYMOUS, -1);
                }
                (View::Moved, false) => {
                    // It may be several mappings, and the kernel moves only one at a time.
                    if kernel::move_over(&card, program.start).is_err() {
                        for (from, to) in card.step_by(PAGE).zip(program.clone().step_by(PAGE)) {
                            _ = kernel::move_over(&(from..from + PAGE), to);
                        }
                    }
                    held.redirect(&program, program.start, View::Direct);
                }
                (View::Copied, false) => {
                    kernel::unmap(&card);
                    held.redirect(&program, program.start, View::Direct);
                }
                _ => {}
            }
        }
    }
    if outcome.is_ok() {
        held.edit(pages, |place| place.view = View::Gone);
        held.forget(pages);
    }
    outcome
}

/// Moves the very pages to `aside`, or failing that copies them. Their mapping stays, so that no other
/// thread is given its addresses before the program's call is made.
unsafe fn set_aside(held: &mut Held, pages: &Pages, aside: usize, loss: Loss) {
    let (len, flags) = (pages.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP);
    // SAFETY: the caller vouches for both places.
    unsafe {
        let taken = match loss {
            Loss::Erased => Err(Errno::INVAL),
            // With a fixed target, a call that fails may have unmapped that.
            _ => kernel::call(libc::SYS_mremap, &[pages.start, len, len, flags as usize]),
        };
        match taken {
            Ok(taken) => {
                let is_placed = kernel::move_over(&(taken..taken + len), aside).is_ok();
                held.redirect(pages, if is_placed { aside } else { taken }, View::Moved);
            }
            // They are of several mappings.
            Err(Errno(libc::EFAULT)) if len > PAGE => {
                let half = len / PAGE / 2 * PAGE;
                set_aside(held, &(pages.start..pages.start + half), aside, loss);
                set_aside(held, &(pages.start + half..pages.end), aside + half, loss);
            }
            // They are huge pages, or this is valgrind or a kernel before 5.13.
            Err(_) => {
                for page in pages
                    .clone()
                    .step_by(PAGE)
                    .filter(|&page| kernel::is_mapped(page))
                {
                    kernel::copy(&(page..page + PAGE), aside + (page - pages.start));
                }
                held.redirect(pages, aside, View::Copied);
            }
        }
    }
}

/// Notes that the program has moved `pages` to `to`. They are still the card's.
pub fn follow(held: &mut Held, pages: &Pages, to: usize) {
    held.edit(pages, |place| {
        place.program = to + (place.program - pages.start);
        if place.view == View::Direct {
            place.card = place.program;
        }
    });
    held.refile(pages, to);
}

/// Frees what was kept for the card.
///
/// # Safety
///
/// The card must be done with the pages.
pub unsafe fn release(run: &Run) {
    // SAFETY: the caller vouches for it.
    unsafe {
        match run.first.view {
            View::Direct => {}
            View::Sealed(protection) if unseal(run, protection.into()).is_ok() => {}
            _ => kernel::unmap(&run.card()),
        }
    }
}
