//! System calls that go straight to the kernel, past our own detours and everyone else's hooks.

use std::ffi::{c_int, c_long};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::boundary::{Errno, Result, page_bytes};

/// x86-64's, as pages are followed on no other processor.
pub const PAGE: usize = 4096;
pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// Addresses of whole pages.
pub type Pages = Range<usize>;

/// Makes a system call, with zeros for the arguments that are not given.
///
/// # Safety
///
/// That of the call.
pub unsafe fn call(number: c_long, arguments: &[usize]) -> Result<usize> {
    const LAST_ERRNO: isize = 4095;
    let all = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the caller vouches for it.
    match unsafe { enter(number, all) } {
        failure if (-LAST_ERRNO..0).contains(&failure) => Err(Errno(-failure as c_int)),
        value => Ok(value as usize),
    }
}

#[cfg(target_arch = "x86_64")]
unsafe fn enter(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let returned;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    unsafe {
        std::arch::asm!("syscall", inlateout("rax") number as isize => returned,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    returned
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn enter(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    // SAFETY: the caller vouches for the call.
    match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => -Errno::from(std::io::Error::last_os_error()).0 as isize,
        value => value as isize,
    }
}

/// Faults pages in, as pinning does. Returns whether they are all mapped for that use.
pub fn populate(pages: &Pages, for_writing: bool) -> bool {
    let advice = match for_writing {
        true => libc::MADV_POPULATE_WRITE,
        false => libc::MADV_POPULATE_READ,
    };
    // SAFETY: this advice changes no byte, and fails where there is no memory.
    let advise = |start, len| unsafe { call(libc::SYS_madvise, &[start, len, advice as usize]) };
    let stack = (&raw const advice).addr();
    // Before Linux 5.14 it fails for any memory, the stack's too.
    advise(pages.start, pages.len()).is_ok() || advise(stack - stack % page_bytes(), 1).is_err()
}

pub fn is_mapped(page: usize) -> bool {
    let mut resident = 0u8;
    let room = (&raw mut resident).expose_provenance();
    // SAFETY: the call writes one byte for one page.
    unsafe { call(libc::SYS_mincore, &[page, PAGE, room]) }.is_ok()
}

/// New pages of zeros, none of them in `avoided`.
///
/// They lie far from the program's, if there is room: it may count on mapping again where it has
/// just unmapped.
pub fn allocate(len: usize, avoided: &Pages) -> Result<Pages> {
    const FAR: Pages = 0x2000_0000_0000..0x3000_0000_0000;
    static USED: AtomicUsize = AtomicUsize::new(0);
    let map = |len| {
        let hint = FAR.start + USED.fetch_add(len, Ordering::Relaxed) % FAR.len();
        let arguments = [
            hint,
            len,
            READ_WRITE as usize,
            ANONYMOUS as usize,
            usize::MAX,
        ];
        // SAFETY: without `MAP_FIXED`, it replaces nothing.
        unsafe { call(libc::SYS_mmap, &arguments) }.map(|start| start..start + len)
    };
    let is_clear = |pages: &Pages| pages.end <= avoided.start || avoided.end <= pages.start;
    let pages = map(len)?;
    if is_clear(&pages) {
        return Ok(pages);
    }
    // SAFETY: these pages are new.
    unsafe { unmap(&pages) };
    // One end of this much must be clear.
    let Range { start, end } = map(avoided.len().saturating_add(2 * len))?;
    let (kept, rest) = match is_clear(&(start..start + len)) {
        true => (start..start + len, start + len..end),
        false => (end - len..end, start..end - len),
    };
    // SAFETY: as above.
    unsafe { unmap(&rest) };
    Ok(kept)
}

/// # Safety
///
/// Nothing may use the pages from now on.
pub unsafe fn unmap(pages: &Pages) {
    // SAFETY: the caller vouches for it.
    _ = unsafe { call(libc::SYS_munmap, &[pages.start, pages.len()]) };
}

/// # Safety
///
/// Nothing may need a right that this takes away.
pub unsafe fn protect(pages: &Pages, protection: c_int) -> Result {
    let arguments = [pages.start, pages.len(), protection as usize];
    // SAFETY: the caller vouches for it.
    unsafe { call(libc::SYS_mprotect, &arguments) }.map(drop)
}

/// Maps the start of `file`, or with -1 none, in place of `pages`.
///
/// # Safety
///
/// Nothing may need what was there.
pub unsafe fn map_over(pages: &Pages, protection: c_int, flags: c_int, file: c_int) -> Result {
    let [protection, flags, file] =
        [protection, flags | libc::MAP_FIXED, file].map(|it| it as usize);
    // SAFETY: the caller vouches for it.
    unsafe {
        call(
            libc::SYS_mmap,
            &[pages.start, pages.len(), protection, flags, file],
        )
    }
    .map(drop)
}

/// Moves one mapping to `to`, in place of what was there.
///
/// # Safety
///
/// Nothing may need the old address, nor what was at the new one.
pub unsafe fn move_over(pages: &Pages, to: usize) -> Result {
    let (len, flags) = (pages.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    // SAFETY: the caller vouches for it.
    unsafe {
        call(
            libc::SYS_mremap,
            &[pages.start, len, len, flags as usize, to],
        )
    }
    .map(drop)
}

/// Copies without `memcpy`, in which a sanitizer would object to freed memory.
///
/// # Safety
///
/// The pages must be readable, and as many at `to` writable.
pub unsafe fn copy(pages: &Pages, to: usize) {
    let (from, to) = (pages.start as *const u64, to as *mut u64);
    for word in 0..pages.len() / size_of::<u64>() {
        // SAFETY: the caller vouches for both.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}
