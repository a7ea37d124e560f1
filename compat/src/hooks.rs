//! The handlers for `exit` and `fork`, which the library registers as it is loaded.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use crate::{boundary, libfabric, process, rdmacm};

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Registers the exit handler before `main`. Handlers run last first, so it follows the program's own
/// and its static destructors, which may still use the card. `atexit` would tie it to this library's
/// destructors, which come before those of the program's other libraries.
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_EXIT: extern "C" fn() = {
    extern "C" fn at_exit(_status: c_int, _: *mut c_void) {
        boundary::errno(|| process::exit(&[rdmacm::disconnect_all, libfabric::disconnect_all]));
    }
    extern "C" fn watch_exit() {
        extern "C" fn in_any_process() {
            process::watch_main_thread();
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
