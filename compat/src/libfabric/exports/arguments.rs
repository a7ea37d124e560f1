//! Arguments and results that several calls share.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;

use crate::address::{self, length_of};
use crate::boundary::{Errno, Result, negative, or};
use crate::libfabric::abi::Handle;
use crate::libfabric::errors::message_of;

/// The body of a call that returns 0 or an error.
pub fn status<T: From<i16>>(body: impl FnOnce() -> Result) -> T {
    negative(|| body().map(|()| 0.into()))
}

/// # Safety
///
/// `text` must be null or a C string.
pub unsafe fn text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for it.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(CStr::to_str).transpose().or(Err(Errno::INVAL))
}

/// An IPv4 or IPv6 address of at most `bytes`.
///
/// # Safety
///
/// `address` must be null, or point to a whole socket address or to `bytes`.
pub unsafe fn socket_address(address: *const c_void, bytes: usize) -> Result<SocketAddr> {
    Errno::INVAL.unless(!address.is_null() && bytes >= length_of(false))?;
    // SAFETY: each kind starts with its family, which says how long it is.
    unsafe {
        Errno::INVAL
            .unless(bytes >= length_of(address::family(address.cast()) == libc::AF_INET6))?;
        address::read(address.cast()).ok_or(Errno::INVAL)
    }
}

/// The bytes of an address's `sockaddr`.
pub fn bytes_of(address: SocketAddr) -> Vec<u8> {
    let (storage, length) = address::write(address);
    // SAFETY: `write` has filled in that much, and neither kind has padding.
    unsafe { std::slice::from_raw_parts((&raw const storage).cast(), length as usize) }.to_vec()
}

/// Copies as much of `bytes` as fits, and says whether that is all.
///
/// # Safety
///
/// `to` must be null, or have `len` bytes.
pub unsafe fn fill(to: *mut u8, len: usize, bytes: &[u8]) -> Result<bool> {
    if len > 0 {
        Errno::INVAL.unless(!to.is_null())?;
        // SAFETY: the caller vouches for it.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len().min(len)) };
    }
    Ok(bytes.len() <= len)
}

/// As [`fill`], and `len` becomes the size that is needed.
///
/// # Safety
///
/// As for [`fill`].
pub unsafe fn fill_sized(to: *mut u8, len: Option<&mut usize>, bytes: &[u8]) -> Result<bool> {
    let len = std::mem::replace(len.ok_or(Errno::INVAL)?, bytes.len());
    // SAFETY: the caller vouches for it.
    unsafe { fill(to, len, bytes) }
}

/// As [`fill`], for a C string, which ends in a null even if cut.
///
/// # Safety
///
/// As for [`fill`].
pub unsafe fn fill_text(to: *mut c_char, len: usize, text: &[u8]) -> Result {
    let kept = &text[..text.len().min(len.saturating_sub(1))];
    // SAFETY: the caller vouches for it.
    unsafe { fill(to.cast(), len, &[kept, b"\0"].concat()) }.map(drop)
}

pub unsafe extern "C" fn strerror(
    _queue: Handle,
    number: c_int,
    _data: usize,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    or(c"".as_ptr(), || {
        let message = message_of(number);
        if !buffer.is_null() {
            // SAFETY: the buffer has that length.
            unsafe { fill_text(buffer, len, message.to_bytes()) }?;
        }
        Ok(message.as_ptr())
    })
}
