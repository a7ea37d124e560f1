//! Default options for the sanitizers' runtimes. A program's own definitions take precedence.

use std::ffi::c_char;

/// AddressSanitizer refuses to start after a preloaded library, lest that replace `malloc`.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// ThreadSanitizer sees our copies and allocations, but not the locks around them.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"race:libuhca_fi.so\n".as_ptr()
}
