//! The program's allocator, with a count of our calls to it that are in progress.
//!
//! An allocator may unmap pages within a call that the card makes, or while it blocks such a call.
//! The card cannot pause then, and the count says not to wait for it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering;

use super::pins::Pins;

#[global_allocator]
static ALLOCATOR: Counted = Counted;

struct Counted;

#[inline(always)]
fn counted<T>(call: impl FnOnce() -> T) -> T {
    let count = Pins::in_use().map(|pins| &pins.allocator_calls);
    count.inspect(|count| _ = count.fetch_add(1, Ordering::Relaxed));
    let returned = call();
    count.inspect(|count| _ = count.fetch_sub(1, Ordering::Relaxed));
    returned
}

// SAFETY: each call is passed on as it is.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is the same.
        counted(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        counted(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        counted(|| unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        counted(|| unsafe { System.dealloc(block, layout) })
    }
}
