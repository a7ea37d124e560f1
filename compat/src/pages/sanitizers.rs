//! A sanitizer's allocator makes its own system calls, but tells of each block that is freed.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use super::calls;
use super::pins::Pins;

type Block = *const c_void;
type Install =
    unsafe extern "C" fn(extern "C" fn(Block, usize), unsafe extern "C" fn(Block)) -> c_int;
type Ask<T> = unsafe extern "C" fn(Block) -> T;

struct Allocator {
    is_live: Ask<c_int>,
    size: Ask<usize>,
    /// Where blocks share pages. Any other block has a mapping of its own. Its size would not tell,
    /// as its alignment and its red zones count too.
    pools: Range<usize>,
}

static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();

/// Installs the allocator's hooks, if the program has a sanitizer.
pub fn install_hooks() {
    // SAFETY: the types are those in `<sanitizer/allocator_interface.h>`.
    unsafe {
        if let Some(install) = find::<Install>(c"__sanitizer_install_malloc_and_free_hooks")
            && let Some(is_live) = find(c"__sanitizer_get_ownership")
            && let Some(size) = find(c"__sanitizer_get_allocated_size")
        {
            ALLOCATOR.get_or_init(|| Allocator {
                is_live,
                size,
                pools: pools(),
            });
            install(allocated, freed);
        }
        // A program's next `dlerror` is not to report our search.
        libc::dlerror();
    }
}

/// The allocator reserves one range, with a pool for each size of block up to 128 KiB, in order.
fn pools() -> Range<usize> {
    /// ThreadSanitizer's. The others' are larger, and the range goes on beyond the pools in use.
    const POOL_BYTES: usize = 16 << 30;
    let [first, last] = [1, 120 << 10].map(|size| {
        let block = std::hint::black_box(Vec::<u8>::with_capacity(size));
        block.as_ptr().addr()
    });
    first.saturating_sub(POOL_BYTES)..last + POOL_BYTES
}

extern "C" fn allocated(_: Block, _: usize) {}

unsafe extern "C" fn freed(block: Block) {
    if let Some(allocator) = ALLOCATOR.get()
        && !allocator.pools.contains(&block.addr())
        && Pins::in_use().is_some()
    {
        // SAFETY: only a live block is asked its size, and the program has just given it up.
        unsafe {
            if (allocator.is_live)(block) != 0 {
                calls::on_free(block.addr(), (allocator.size)(block));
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
