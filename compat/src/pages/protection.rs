//! How the card goes on using pages that the program has protected against itself.
//!
//! The card has a mapping of its own for those. It [drops that](merge_mappings) before a call that
//! changes the program's, which so finds what it would on Linux, and [gets one](split_mappings)
//! afterwards if need be.
//!
//! The functions here are unsafe as those of [`moves`](super::moves) are.

use std::ffi::c_int;

use super::frame::{FrameInfo, Run, View};
use super::kernel::{self, Pages};
use super::maps::{self, Mapping};
use super::memfd::restore_mapping;
use super::pins::PinsGuard;
use super::reservation::{Area, Reservation};
use crate::boundary::{Errno, Result};

/// Makes a `call` that gives `pages` this `protection`, while the card keeps its access.
///
/// # Safety
///
/// The module's.
pub unsafe fn protect(
    guard: &mut PinsGuard,
    pages: &Pages,
    protection: c_int,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller vouches for the pages, and they are split again before the card goes on.
    let merged = unsafe { merge_mappings(guard, pages, |info| info.is_allowed_by(protection)) };
    let outcome = merged.and_then(|()| call());
    match outcome {
        Ok(_) => guard.record_protection(pages, protection),
        // The kernel goes from one mapping to the next, and undoes nothing if it fails at one.
        Err(_) => Mapping::all_in(pages).for_each(|mapping| {
            guard.record_protection(&mapping.part_of(pages), mapping.protection);
        }),
    }
    // SAFETY: as above.
    let split = unsafe { split_mappings(guard, pages) };
    outcome.and_then(|returned| split.and(Ok(returned)))
}

/// Unmaps the card's own mappings of the `chosen` among `pages`, so that it uses the program's again.
///
/// # Safety
///
/// The module's rule. Pages that the program still has must be [split](split_mappings) before the
/// card goes on.
pub unsafe fn merge_mappings(
    guard: &mut PinsGuard,
    pages: &Pages,
    chosen: impl Fn(&FrameInfo) -> bool,
) -> Result {
    for run in guard.runs(pages).filter(|run| chosen(&run.first)) {
        // SAFETY: the card is paused, and is told of the change.
        unsafe {
            match run.first.view {
                View::Memfd(mapping) => restore_mapping(&run, mapping)?,
                View::Shared => kernel::unmap(&run.card()),
                _ => continue,
            }
        }
        guard.redirect(&run.program(), run.first.program, View::Direct);
    }
    Ok(())
}

/// Gives the card mappings of its own for those of `pages` that are protected against it. Where it
/// gets none, the program's keeps the rights that the card needs, and that is `ENOMEM` unless there
/// can be none.
///
/// # Safety
///
/// The module's.
pub unsafe fn split_mappings(guard: &mut PinsGuard, pages: &Pages) -> Result {
    let mut outcome = Ok(());
    let runs = guard.runs(pages);
    for run in runs.filter(|run| run.first.needs_own_mapping()) {
        let mut left = run.program();
        while !left.is_empty() {
            let first = maps::first_mapping(&left);
            let can_map = first.is_some();
            let listed = || Mapping::at(left.start).map(|mapping| mapping.part_of(&left));
            let pages = first.or_else(listed).unwrap_or(left.clone());
            // SAFETY: the caller vouches for the pages.
            unsafe {
                if !can_map || map_for_card(guard, &pages, &run).is_err() {
                    let has_rights = keep_card_rights(guard, &pages, &run);
                    outcome = outcome.and(has_rights).and(Errno::NOMEM.unless(!can_map));
                }
            }
            left.start = pages.end;
        }
    }
    outcome
}

/// Gives the card its own mapping of `pages`, which are of one mapping in `run`.
unsafe fn map_for_card(guard: &mut PinsGuard, pages: &Pages, run: &Run) -> Result {
    // SAFETY: the caller vouches for the pages, and a second mapping of them is ours.
    let (card, view) = unsafe {
        match kernel::map_again(pages) {
            Ok(again) => {
                let reserved = kernel::protect(&again, run.first.needs())
                    .and_then(|()| Reservation::in_area(Area::Protected, pages))
                    .inspect_err(|_| kernel::unmap(&again))?;
                (reserved.receive(again).start, View::Shared)
            }
            // They are private.
            Err(Errno::INVAL) => {
                let (card, mapping) = guard.memfd.remap(pages, run.first.protection.into())?;
                (card, View::Memfd(mapping))
            }
            Err(error) => return Err(error),
        }
    };
    guard.redirect(pages, card, view);
    Ok(())
}

unsafe fn keep_card_rights(guard: &mut PinsGuard, pages: &Pages, run: &Run) -> Result {
    let protection = c_int::from(run.first.protection) | run.first.needs();
    // SAFETY: rights are only added.
    unsafe {
        kernel::protect(pages, protection).or_else(|error| {
            // A huge page cannot be changed in part.
            let whole = Mapping::at(pages.start).ok_or(error)?;
            kernel::protect(&whole.pages, whole.protection | protection)
        })?;
    }
    guard.record_protection(pages, protection);
    Ok(())
}
