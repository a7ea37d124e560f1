//! Files for use within a memory call. The C library's `close` is a cancellation point, which no
//! memory call may be, so these do without it and without `OwnedFd`.

use std::ffi::{CStr, c_int, c_long};

use super::kernel::{self, Pages};
use crate::boundary::Result;

pub struct Descriptor(usize);

impl Descriptor {
    /// # Safety
    ///
    /// The contract of the system call, which must return a new descriptor.
    pub unsafe fn from_call(number: c_long, arguments: &[usize]) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        unsafe { kernel::call(number, arguments) }.map(Self)
    }

    /// Opens a file to read.
    pub fn open(path: &CStr) -> Result<Self> {
        let (path, flags) = (path.as_ptr() as usize, libc::O_CLOEXEC as usize);
        // SAFETY: the path ends in a NUL.
        unsafe { Self::from_call(libc::SYS_openat, &[libc::AT_FDCWD as usize, path, flags]) }
    }

    /// A new file of `len` zeros, in memory.
    pub fn in_memory(name: &CStr, len: usize) -> Result<Self> {
        let arguments = [name.as_ptr() as usize, libc::MFD_CLOEXEC as usize];
        // SAFETY: the name ends in a NUL, and the file is ours.
        unsafe {
            let file = Self::from_call(libc::SYS_memfd_create, &arguments)?;
            kernel::call(libc::SYS_ftruncate, &[file.0, len])?;
            Ok(file)
        }
    }

    pub fn read(&self, into: &mut [u8]) -> Result<usize> {
        let arguments = [self.0, into.as_mut_ptr() as usize, into.len()];
        // SAFETY: the buffer holds as many bytes.
        unsafe { kernel::call(libc::SYS_read, &arguments) }
    }

    /// # Safety
    ///
    /// The contract of the request, whose struct must be `WORDS` long.
    pub unsafe fn control<const WORDS: usize>(
        &self,
        request: usize,
        mut fields: [usize; WORDS],
    ) -> Result {
        let arguments = [self.0, request, fields.as_mut_ptr() as usize];
        // SAFETY: the caller vouches for it.
        unsafe { kernel::call(libc::SYS_ioctl, &arguments) }.map(drop)
    }

    /// Maps the file from `offset` on, in place of `pages`.
    ///
    /// # Safety
    ///
    /// Nothing may need what was there.
    pub unsafe fn map_over(
        &self,
        pages: &Pages,
        protection: c_int,
        sharing: c_int,
        offset: usize,
    ) -> Result {
        let (protection, flags) = (protection as usize, (sharing | libc::MAP_FIXED) as usize);
        let arguments = [pages.start, pages.len(), protection, flags, self.0, offset];
        // SAFETY: the caller vouches for it.
        unsafe { kernel::call(libc::SYS_mmap, &arguments) }.map(drop)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        _ = unsafe { kernel::call(libc::SYS_close, &[self.0]) };
    }
}
