//! Guards for an exported function's body, which stop panics and disable thread cancellation.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Errno, Result};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, former: &mut c_int) -> c_int;
}

/// Runs `body`. If that fails or panics, sets `errno` and returns what `failure` makes of it.
#[inline(always)]
fn guard<T>(body: impl FnOnce() -> Result<T>, failure: impl FnOnce(c_int) -> T) -> T {
    fast::caught(body).flatten().unwrap_or_else(|Errno(code)| {
        set_errno(code);
        failure(code)
    })
}

/// Runs `guarded` with cancellation disabled. A thread that was cancelled where we close a file or
/// sleep would unwind into the guard, which aborts the process.
fn without_cancellation<T>(guarded: impl FnOnce() -> T) -> T {
    let mut former = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut former);
    let returned = guarded();
    pthread_setcancelstate(former, &mut 0);
    returned
}

#[cold]
pub fn set_errno(code: c_int) {
    // SAFETY: each thread has an `errno` for as long as it runs.
    unsafe { *libc::__errno_location() = code };
}

/// The guard for a function that fails with `fallback`.
pub fn or<T>(fallback: T, body: impl FnOnce() -> Result<T>) -> T {
    without_cancellation(|| guard(body, |_| fallback))
}

/// The guard for a function that fails with a null pointer.
pub fn pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    or(std::ptr::null_mut(), body)
}

/// The guard for a function that fails with -1.
pub fn minus_one<T: From<i8>>(body: impl FnOnce() -> Result<T>) -> T {
    or(T::from(-1), body)
}

/// The guard for a function that returns 0, or the error's number.
pub fn errno(body: impl FnOnce() -> Result) -> c_int {
    without_cancellation(|| fast::errno(body))
}

/// The guard for a function that fails with the error's number, negated.
pub fn negative<T: From<i16>>(body: impl FnOnce() -> Result<T>) -> T {
    without_cancellation(|| fast::negative(body))
}

/// Exports that set `errno` to `EOPNOTSUPP`, and return what their manual pages give for failure.
macro_rules! unsupported {
    ($($ty:ty = $failure:expr => [$($name:ident)*])*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $ty {
            $crate::boundary::or($failure, || Err($crate::boundary::Errno::OPNOTSUPP))
        }
    )*)*};
}

/// Guards for posting and polling, which pass no cancellation point and so need not disable any.
pub mod fast {
    use super::*;

    /// Runs `body`, of which a panic becomes `EIO`. It leaves `errno` to the caller.
    #[inline(always)]
    pub fn caught<T>(body: impl FnOnce() -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(body)).or(Err(Errno::IO))
    }

    /// As [`super::errno`].
    #[inline(always)]
    pub fn errno(body: impl FnOnce() -> Result) -> c_int {
        guard(
            #[inline(always)]
            || body().map(|()| 0),
            |code| code,
        )
    }

    /// As [`super::negative`].
    #[inline(always)]
    pub fn negative<T: From<i16>>(body: impl FnOnce() -> Result<T>) -> T {
        guard(body, |code| T::from(-code as i16))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(errno(|| panic!("a fault of ours")), libc::EIO);
        let left = std::io::Error::last_os_error().raw_os_error();
        assert_eq!(left, Some(libc::EIO));
    }
}
