//! An allocator that counts, for a test program to make its global one.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
    /// Bytes allocated less bytes freed. A thread may free what another allocated.
    static BALANCE: Cell<isize> = const { Cell::new(0) };
}
static HELD: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, watched.
pub struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        BALANCE.set(BALANCE.get().wrapping_add_unsigned(layout.size()));
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        BALANCE.set(BALANCE.get().wrapping_sub_unsigned(layout.size()));
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// How often this thread allocates or frees in `work`.
pub fn calls_in(work: impl FnOnce()) -> u64 {
    let before = CALLS.get();
    work();
    CALLS.get() - before
}

/// How many more bytes this thread allocates than it frees in `work`.
pub fn bytes_kept_in(work: impl FnOnce()) -> isize {
    let before = BALANCE.get();
    work();
    BALANCE.get().wrapping_sub(before)
}

/// The bytes that all threads have allocated and not freed. A test that looks must be the only one
/// of its program.
pub fn bytes_held() -> usize {
    HELD.load(Relaxed)
}
