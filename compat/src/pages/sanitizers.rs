//! A sanitizer's allocator makes its own system calls, but tells of each block that is freed.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use super::calls;
use super::kernel::PAGE;
use super::pins::Pins;

type Block = *const c_void;
type Install =
    unsafe extern "C" fn(extern "C" fn(Block, usize), unsafe extern "C" fn(Block)) -> c_int;
type Ask<T> = unsafe extern "C" fn(Block) -> T;

/// A larger block has a mapping of its own.
const LARGEST_POOLED: usize = 128 << 10;

/// Whether a block is live, and its size.
static QUESTIONS: OnceLock<(Ask<c_int>, Ask<usize>)> = OnceLock::new();

/// Asks to be told, if the program has a sanitizer.
pub fn watch() {
    // SAFETY: the types are those in `<sanitizer/allocator_interface.h>`.
    unsafe {
        if let Some(install) = find::<Install>(c"__sanitizer_install_malloc_and_free_hooks")
            && let Some(is_live) = find(c"__sanitizer_get_ownership")
            && let Some(size) = find(c"__sanitizer_get_allocated_size")
        {
            QUESTIONS.get_or_init(|| (is_live, size));
            install(allocated, freed);
        }
        // A program's next `dlerror` is not to report our search.
        libc::dlerror();
    }
}

extern "C" fn allocated(_: Block, _: usize) {}

unsafe extern "C" fn freed(block: Block) {
    if let Some((is_live, size)) = QUESTIONS.get()
        && block.addr().is_multiple_of(PAGE)
        && Pins::in_use().is_some()
    {
        // SAFETY: only a live block is asked its size, and the program has just given it up.
        unsafe {
            if is_live(block) != 0 && size(block) > LARGEST_POOLED {
                calls::give_up(block.addr(), size(block));
            }
        }
    }
}

/// # Safety
///
/// `F` must be the function's type.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for it, and null is `None`.
    unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}
