//! How we hear of `fork` and `exit`.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::boundary;

/// How many forks lie between this process and the first that used the library.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells what a process has made from what it has inherited.
#[derive(Clone, Copy)]
pub struct Generation(u32);

impl Generation {
    /// This process's, which its children will not share.
    pub fn begin() -> Self {
        extern "C" fn in_child() {
            super::disown();
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCHING: Once = Once::new();
        // SAFETY: the handler takes no lock and allocates nothing, as one must in a new child.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

pub fn watch_exit() {
    extern "C" fn at_exit() {
        boundary::errno(|| {
            super::exit();
            Ok(())
        });
    }
    // SAFETY: the C library runs the handler before this library is unloaded.
    unsafe { libc::atexit(at_exit) };
}
