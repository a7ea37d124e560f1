//! Moving registered pages out of the way of a call that would take them from the card.
//!
//! The functions that take a [`PinsGuard`] are unsafe for one reason: they change the program's
//! mappings, which only the call that they intercept gives the right to do.

use super::frame::{Run, View};
use super::kernel::{self, PAGE, Pages};
use super::memfd::restore_mapping;
use super::pins::PinsGuard;
use super::protection::{merge_mappings, split_mappings};
use super::reservation::{Area, Reservation};
use crate::boundary::{Errno, Result};

/// How the card keeps the pages that a call takes from the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The same pages, where that can be done.
    Pages,
    /// A copy, as the pages are to be freed in their file too, or are yet to be read.
    Copy,
}

/// Makes a `call` that takes `pages` from the program, and may map anything in `target`. The card keeps
/// those that are registered. If the call fails, the program does too.
///
/// # Safety
///
/// The module's rule.
pub unsafe fn discard<T>(
    guard: &mut PinsGuard,
    pages: &Pages,
    target: &Pages,
    keep: Keep,
    call: impl FnOnce(&mut PinsGuard) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller vouches for the pages, and the card is told of each change.
    unsafe {
        let saved = merge_mappings(guard, pages, |_| true).and_then(|()| {
            guard
                .runs(pages)
                .try_for_each(|run| move_out(guard, &run.program(), &run, target, keep))
        });
        let outcome = saved.and_then(|()| call(guard));
        if outcome.is_ok() {
            guard.edit(pages, |info| info.view = View::Gone);
            guard.forget(pages);
        } else {
            guard.runs(pages).for_each(|run| move_back(guard, &run));
            _ = split_mappings(guard, pages);
        }
        outcome
    }
}

/// Moves `pages` of `run` out of the way, or copies them. Their mapping stays, so that no other thread
/// is given its addresses before the program's call is made.
unsafe fn move_out(
    guard: &mut PinsGuard,
    pages: &Pages,
    run: &Run,
    target: &Pages,
    keep: Keep,
) -> Result {
    let spare = Reservation::in_area(Area::Discarded, pages)?.outside(target)?;
    // SAFETY: the caller vouches for the pages, and their new address is ours.
    unsafe {
        match (keep == Keep::Pages).then(|| kernel::take(pages)) {
            Some(Ok(taken)) => {
                let card = spare.receive(taken);
                guard.redirect(pages, card.start, View::Moved);
                if run.first.needs_own_mapping() {
                    kernel::protect(&card, run.first.needs())?;
                }
            }
            // They are of several mappings.
            Some(Err(Errno(libc::EFAULT))) if pages.len() > PAGE => {
                drop(spare);
                let middle = pages.start + pages.len() / PAGE / 2 * PAGE;
                move_out(guard, &(pages.start..middle), run, target, keep)?;
                move_out(guard, &(middle..pages.end), run, target, keep)?;
            }
            // `take` refuses huge pages, and all under valgrind or before Linux 5.13.
            _ => {
                let mapped = (pages.clone().step_by(PAGE)).filter(|&page| kernel::is_mapped(page));
                for page in mapped {
                    let to = spare.start + (page - pages.start);
                    kernel::copy_protected(&(page..page + PAGE), run.first.protection.into(), to)?;
                }
                guard.redirect(pages, spare.keep().start, View::Copied);
            }
        }
    }
    Ok(())
}

/// Undoes [`move_out`].
unsafe fn move_back(guard: &mut PinsGuard, run: &Run) {
    let (program, card) = (run.program(), run.card());
    // SAFETY: the caller vouches for the pages, and the card is told of the change.
    unsafe {
        match run.first.view {
            View::Moved => {
                let protection = run.first.protection.into();
                if !run.first.is_allowed_by(protection) {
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
    guard.redirect(&program, program.start, View::Direct);
}

/// Makes a `call` that may move `pages`, and returns where to. They stay the card's.
///
/// # Safety
///
/// The module's rule.
pub unsafe fn follow(
    guard: &mut PinsGuard,
    pages: &Pages,
    call: impl FnOnce(&mut PinsGuard) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller vouches for the pages, and they are split again before the card goes on.
    let outcome = unsafe { merge_mappings(guard, pages, |_| true) }.and_then(|()| call(guard));
    let now = outcome.unwrap_or(pages.start);
    if now != pages.start {
        guard.edit(pages, |info| {
            info.program = now + (info.program - pages.start);
            info.card = info.program;
        });
        guard.rekey(pages, now);
    }
    // SAFETY: as above.
    _ = unsafe { split_mappings(guard, &(now..now + pages.len())) };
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
            View::Memfd(mapping) if restore_mapping(run, mapping).is_ok() => {}
            _ => kernel::unmap(&run.card()),
        }
    }
}
