//! How we hear of `fork` and `exit`.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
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

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Handlers run last first, so one from before `main` follows the program's own and its static
/// destructors, which may still use the card. `atexit` would tie it to this library's destructors,
/// which come before those of the program's other libraries.
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_EXIT: extern "C" fn() = {
    extern "C" fn at_exit(_status: c_int, _: *mut c_void) {
        boundary::errno(super::exit);
    }
    extern "C" fn watch_exit() {
        extern "C" fn in_any_process() {
            super::last_thread::watch_main_thread();
        }
        in_any_process();
        // SAFETY: this library is linked so that it is never unloaded.
        unsafe {
            on_exit(at_exit, std::ptr::null_mut());
            libc::pthread_atfork(None, None, Some(in_any_process));
        }
    }
    watch_exit
};
