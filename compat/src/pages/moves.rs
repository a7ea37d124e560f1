//! How registered pages get out of the way of a call that would take them from the card.
//!
//! The functions that take a [`Held`] are unsafe for one reason: they change the program's mappings,
//! which only the call that they stand in for gives the right to do.

use super::frame::{Run, View};
use super::kernel::{self, PAGE, Pages};
use super::pins::Held;
use super::protection::{part, rejoin};
use super::room::{Area, Room};
use super::seals::unseal;
use crate::boundary::{Errno, Result};

/// How the card keeps the pages that a call takes from the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The very pages, where that can be done.
    Pages,
    /// A copy, as the pages are to be freed in their file too, or are yet to be read.
    Copy,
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
    keep: Keep,
    call: impl FnOnce(&mut Held) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller vouches for the pages, and the card is told of each change.
    unsafe {
        let saved = rejoin(held, pages, |_| true).and_then(|()| {
            held.runs(pages)
                .try_for_each(|run| set_aside(held, &run.program(), &run, target, keep))
        });
        let outcome = saved.and_then(|()| call(held));
        if outcome.is_ok() {
            held.edit(pages, |place| place.view = View::Gone);
            held.forget(pages);
        } else {
            held.runs(pages).for_each(|run| put_back(held, &run));
            _ = part(held, pages);
        }
        outcome
    }
}

/// Moves `pages` of `run` out of the way, or copies them. Their mapping stays, so that no other thread
/// is given its addresses before the program's call is made.
unsafe fn set_aside(
    held: &mut Held,
    pages: &Pages,
    run: &Run,
    target: &Pages,
    keep: Keep,
) -> Result {
    let aside = Room::in_area(Area::Discarded, pages)?.outside(target)?;
    // SAFETY: the caller vouches for the pages, and their new place is ours.
    unsafe {
        match (keep == Keep::Pages).then(|| kernel::take(pages)) {
            Some(Ok(taken)) => {
                let card = aside.receive(taken);
                held.redirect(pages, card.start, View::Moved);
                if run.first.is_hindered() {
                    kernel::protect(&card, run.first.needs())?;
                }
            }
            // They are of several mappings.
            Some(Err(Errno(libc::EFAULT))) if pages.len() > PAGE => {
                drop(aside);
                let middle = pages.start + pages.len() / PAGE / 2 * PAGE;
                set_aside(held, &(pages.start..middle), run, target, keep)?;
                set_aside(held, &(middle..pages.end), run, target, keep)?;
            }
            // `take` refuses huge pages, and all under valgrind or before Linux 5.13.
            _ => {
                let mapped = (pages.clone().step_by(PAGE)).filter(|&page| kernel::is_mapped(page));
                for page in mapped {
                    let to = aside.start + (page - pages.start);
                    kernel::copy_protected(&(page..page + PAGE), run.first.protection.into(), to)?;
                }
                held.redirect(pages, aside.keep().start, View::Copied);
            }
        }
    }
    Ok(())
}

/// Undoes [`set_aside`].
unsafe fn put_back(held: &mut Held, run: &Run) {
    let (program, card) = (run.program(), run.card());
    // SAFETY: the caller vouches for the pages, and the card is told of the change.
    unsafe {
        match run.first.view {
            View::Moved => {
                let protection = run.first.protection.into();
                if !run.first.can_do_with(protection) {
                    _ = kernel::protect(&card, protection);
                }
                // It may be several mappings, and the kernel moves only one at a time.
                if kernel::move_over(&card, program.start).is_err() {
                    for (from, to) in card.step_by(PAGE).zip(program.clone().step_by(PAGE)) {
                        _ = kernel::move_over(&(from..from + PAGE), to);
                    }
                }
            }
            View::Copied => kernel::unmap(&card),
            _ => return,
        }
    }
    held.redirect(&program, program.start, View::Direct);
}

/// Makes a `call` that may move `pages`, and returns where to. They stay the card's.
///
/// # Safety
///
/// The module's.
pub unsafe fn follow(
    held: &mut Held,
    pages: &Pages,
    call: impl FnOnce(&mut Held) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller vouches for the pages, and they are parted again before the card goes on.
    let outcome = unsafe { rejoin(held, pages, |_| true) }.and_then(|()| call(held));
    let now = outcome.unwrap_or(pages.start);
    if now != pages.start {
        held.edit(pages, |place| {
            place.program = now + (place.program - pages.start);
            place.card = place.program;
        });
        held.refile(pages, now);
    }
    // SAFETY: as above.
    _ = unsafe { part(held, &(now..now + pages.len())) };
    outcome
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
            View::Sealed(seal) if unseal(run, seal).is_ok() => {}
            _ => kernel::unmap(&run.card()),
        }
    }
}
