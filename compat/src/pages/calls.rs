//! What each of the program's system calls means for its registered pages.

use std::ffi::{c_int, c_long};

use super::kernel::{self, PAGE, Pages};
use super::moves::{self, Keep};
use super::pins::{Need, Pins, PinsGuard};
use super::{maps, protection};
use crate::boundary::{Errno, Result};

/// Linux 6.13's, which empties the pages that it guards.
const MADV_GUARD_INSTALL: c_int = 102;

/// A system call that the program makes, once it has registered memory.
#[derive(Clone, Copy)]
struct Call {
    pins: &'static Pins,
    number: c_long,
    arguments: [usize; 6],
}

/// Makes a system call for the program.
///
/// # Safety
///
/// The contract of the call, which holds for all that is done here in its name.
pub unsafe fn make(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    match Pins::in_use() {
        Some(pins) => Call {
            pins,
            number,
            arguments,
        }
        .make(),
        // SAFETY: the caller vouches for it.
        None => unsafe { kernel::call(number, &arguments) },
    }
}

/// Keeps for the card the pages of a block that an allocator is about to unmap by itself. They are
/// copied, as it has yet to read the block's header, and in `realloc` perhaps the block.
///
/// # Safety
///
/// The program must have freed the block, and no other may share a page with it.
pub unsafe fn on_free(start: usize, len: usize) {
    let pages = pages(start - start % PAGE, start % PAGE + len);
    if let Some(pins) = Pins::in_use().filter(|pins| pins.table.has_any(&pages)) {
        // SAFETY: the caller vouches for it.
        let discard = |guard: &mut PinsGuard| unsafe {
            moves::discard(guard, &pages, &pages, Keep::Copy, |_| Ok(()))
        };
        _ = pins.while_paused(Need::Required, discard);
    }
}

/// The pages that a call names: none, if the kernel will refuse the range.
fn pages(start: usize, len: usize) -> Pages {
    let end = len
        .checked_next_multiple_of(PAGE)
        .and_then(|len| start.checked_add(len));
    end.filter(|_| start.is_multiple_of(PAGE))
        .map_or(0..0, |end| start..end)
}

impl Call {
    fn make(self) -> Result<usize> {
        let [first, second, third, fourth, ..] = self.arguments;
        let unmapping =
            |pages| self.discarding(pages, Keep::Pages, Need::Required, || self.pass_on());
        match self.number {
            libc::SYS_munmap => unmapping(pages(first, second)),
            libc::SYS_mmap if fourth as c_int & libc::MAP_FIXED != 0 => {
                unmapping(pages(first, second))
            }
            libc::SYS_shmat if third as c_int & libc::SHM_REMAP != 0 => {
                unmapping(pages(second - second % PAGE, maps::segment_size(first)))
            }
            libc::SYS_shmdt => unmapping(pages(first, maps::segment_size_at(first))),
            libc::SYS_brk => self.set_break(first),
            libc::SYS_madvise => self.advise(pages(first, second), third as c_int),
            libc::SYS_mprotect => self.protect(pages(first, second), third as c_int),
            libc::SYS_mremap => self.remap(),
            _ => self.pass_on(),
        }
    }

    fn pass_on(self) -> Result<usize> {
        // SAFETY: the program vouches for it.
        unsafe { kernel::call(self.number, &self.arguments) }
    }

    fn touches(self, pages: &Pages) -> bool {
        self.pins.table.has_any(pages)
    }

    fn discarding<T>(
        self,
        pages: Pages,
        keep: Keep,
        need: Need,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !self.touches(&pages) {
            return call();
        }
        // SAFETY: the program's call gives these pages up.
        self.pins.while_paused(need, |guard| unsafe {
            moves::discard(guard, &pages, &pages, keep, |_| call())
        })
    }

    /// The kernel's `brk` fails by returning the break as it was.
    fn set_break(self, wanted: usize) -> Result<usize> {
        // SAFETY: with 0, it changes nothing.
        let now = unsafe { kernel::call(libc::SYS_brk, &[0]) }?;
        if !(1..now).contains(&wanted) {
            return self.pass_on();
        }
        let lost = wanted.next_multiple_of(PAGE)..now.next_multiple_of(PAGE);
        let shrink = || Errno::NOMEM.unless(self.pass_on()? == wanted);
        let shrunk = self.discarding(lost, Keep::Pages, Need::Optional, shrink);
        Ok(shrunk.map_or(now, |()| wanted))
    }

    fn advise(self, pages: Pages, advice: c_int) -> Result<usize> {
        let keep = match advice {
            libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL => Keep::Pages,
            libc::MADV_REMOVE => Keep::Copy,
            // The kernel never reclaims a pinned page.
            libc::MADV_FREE if self.touches(&pages) => return Ok(0),
            _ => return self.pass_on(),
        };
        self.discarding(pages, keep, Need::Optional, || match self.pass_on() {
            // The range has a hole, and the advice was taken for the rest.
            outcome @ (Ok(_) | Err(Errno::NOMEM)) => Ok(outcome),
            Err(error) => Err(error),
        })?
    }

    fn protect(self, pages: Pages, protection: c_int) -> Result<usize> {
        if !self.touches(&pages) {
            return self.pass_on();
        }
        // SAFETY: the pages get the protection that the program asks for, and keep their contents.
        let protect = |guard: &mut PinsGuard| unsafe {
            protection::protect(guard, &pages, protection, || self.pass_on())
        };
        self.pins.while_paused(Need::Required, protect)
    }

    /// `mremap` may replace the pages at its target, drop those that it cuts off, and move the rest.
    fn remap(self) -> Result<usize> {
        let [start, old_len, new_len, flags, target, _] = self.arguments;
        let (old, kept) = (pages(start, old_len), pages(start, old_len.min(new_len)));
        let replaced = match flags as c_int & libc::MREMAP_FIXED {
            0 => 0..0,
            _ => pages(target, new_len),
        };
        let overlaps = replaced.start < old.end && old.start < replaced.end;
        if overlaps || !self.touches(&old) && !self.touches(&replaced) {
            return self.pass_on();
        }
        let cut_off = kept.end..old.end;
        let target = if replaced.is_empty() {
            &cut_off
        } else {
            &replaced
        };
        self.pins.while_paused(Need::Required, |guard| {
            // SAFETY: the program's call unmaps two of the ranges, and may move the third.
            unsafe {
                moves::follow(guard, &kept, |guard| {
                    moves::discard(guard, &replaced, target, Keep::Pages, |guard| {
                        moves::discard(guard, &cut_off, target, Keep::Pages, |_| self.pass_on())
                    })
                })
            }
        })
    }
}
