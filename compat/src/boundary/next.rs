//! The C library's own versions of the functions that we interpose.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

/// The first version of glibc's symbols, which a function that it has since retired still has.
const OLDEST: &CStr = match cfg!(target_arch = "x86_64") {
    true => c"GLIBC_2.2.5",
    false => c"GLIBC_2.17",
};

/// The next definition of a function after ours.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` must end in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a function's name must end in a NUL");
        };
        let address = AtomicPtr::new(null_mut());
        Self { name, address }
    }

    /// The function's address. This allocates nothing, and takes no lock once it has been found.
    pub fn address(&self) -> Option<NonNull<c_void>> {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            // SAFETY: the names end in a NUL.
            unsafe {
                address = libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr());
                if address.is_null() {
                    address = libc::dlvsym(libc::RTLD_NEXT, self.name.as_ptr(), OLDEST.as_ptr());
                }
            }
            self.address.store(address, Ordering::Relaxed);
        }
        NonNull::new(address)
    }
}

/// The function that ours interposes, by `RTLD_NEXT`. A thread may be cancelled in it.
macro_rules! next {
    ($name:ident: fn($($ty:ty),*) $(-> $returned:ty)?) => {{
        static NEXT: $crate::boundary::Next =
            $crate::boundary::Next::new(concat!(stringify!($name), "\0"));
        // Found before `main`, as `dlsym` takes a lock and clears what `dlerror` has to say.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static FIND: extern "C" fn() = {
            extern "C" fn find() {
                NEXT.address();
            }
            find
        };
        // Only a program that was linked against the function calls ours.
        let address = NEXT.address().unwrap_or_else(|| std::process::abort());
        type Function = unsafe extern "C-unwind" fn($($ty),*) $(-> $returned)?;
        // SAFETY: the macro is given the type that C declares.
        unsafe { std::mem::transmute::<std::ptr::NonNull<std::ffi::c_void>, Function>(address) }
    }};
}
