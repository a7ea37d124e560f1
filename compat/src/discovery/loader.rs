//! `dlopen` and `dlvsym`, for programs that look their calls up in a library's own handle.
//!
//! For one of rdma-core's libraries, `dlopen` loads the real one and returns the program's handle.
//! That finds our calls first, and then the real library's helpers, as linking would have.

#![allow(unsafe_code)]

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null;

/// How the versions of those libraries' symbols begin.
const VERSIONS: [&str; 5] = ["IBVERBS_", "RDMACM_", "EFA_", "MANA_", "MLX4_"];

type Dlopen = unsafe extern "C-unwind" fn(*const c_char, c_int) -> *mut c_void;

/// A function of up to three arguments that jumps to the one which `$choose` returns for them.
/// glibc takes the search path and the meaning of `RTLD_NEXT` from the return address, so that must
/// stay the caller's.
macro_rules! forwarded {
    ($name:ident by $choose:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi", "push rsi", "push rdx",
                "call {}",
                "pop rdx", "pop rsi", "pop rdi",
                "jmp rax",
                sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, #-32]!", "stp x2, x30, [sp, #16]",
                "bl {}",
                "mov x16, x0",
                "ldp x2, x30, [sp, #16]", "ldp x0, x1, [sp], #32",
                "br x16",
                sym $choose,
            );
        }
    };
}

forwarded!(dlopen by choose_dlopen);
forwarded!(dlvsym by choose_dlvsym);

fn real_dlopen() -> Dlopen {
    next!(dlopen: fn(*const c_char, c_int) -> *mut c_void)
}

unsafe extern "C" fn choose_dlopen(path: *const c_char, flags: c_int) -> Dlopen {
    unsafe extern "C-unwind" fn open_program(_: *const c_char, _: c_int) -> *mut c_void {
        // SAFETY: null stands for the program.
        unsafe { real_dlopen()(null(), libc::RTLD_LAZY) }
    }
    let flags = flags & !libc::RTLD_DEEPBIND | libc::RTLD_GLOBAL;
    // SAFETY: the program keeps the C library's contract.
    let is_loaded = unsafe {
        !path.is_null()
            && super::is_replaced(CStr::from_ptr(path).to_bytes())
            && !real_dlopen()(path, flags).is_null()
    };
    if is_loaded {
        open_program
    } else {
        real_dlopen()
    }
}

/// Our calls have no version, so only `dlsym` finds them.
unsafe extern "C" fn choose_dlvsym(
    handle: *mut c_void,
    _name: *const c_char,
    version: *const c_char,
) -> *const () {
    // A sanitizer asks for the next while it starts, when not even `strlen` works yet.
    let is_ours = handle != libc::RTLD_NEXT && {
        // SAFETY: the program keeps the C library's contract.
        let version = unsafe { CStr::from_ptr(version) }.to_bytes();
        (VERSIONS.iter()).any(|start| version.starts_with(start.as_bytes()))
    };
    match is_ours {
        true => libc::dlsym as _,
        false => next!(dlvsym: fn()) as _,
    }
}
