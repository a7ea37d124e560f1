//! System calls that go straight to the kernel, past our own detours and everyone else's hooks.

use std::ffi::{c_int, c_long};
use std::ops::Range;
use std::sync::OnceLock;

use crate::boundary::{Errno, Result, page_bytes};

/// x86-64's, as pages are followed on no other processor.
pub const PAGE: usize = 4096;
pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
/// No address is as high, even with five levels of page tables.
pub const END: usize = 1 << 57;

/// Addresses of whole pages.
pub type Pages = Range<usize>;

/// Makes a system call, with zeros for the arguments that are not given.
///
/// # Safety
///
/// The contract of the call.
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
    let is_taken = |pages: &Pages| unsafe { advise(pages, advice) }.is_ok();
    let stack = (&raw const advice).addr();
    // Before Linux 5.14 it fails for any memory, the stack's too.
    is_taken(pages) || !is_taken(&(stack - stack % page_bytes()..stack + 1))
}

pub fn is_mapped(page: usize) -> bool {
    let mut resident = 0u8;
    let out = (&raw mut resident).expose_provenance();
    // SAFETY: the call writes one byte for one page.
    unsafe { call(libc::SYS_mincore, &[page, PAGE, out]) }.is_ok()
}

/// # Safety
///
/// The contract of the advice.
pub unsafe fn advise(pages: &Pages, advice: c_int) -> Result {
    let arguments = [pages.start, pages.len(), advice as usize];
    // SAFETY: the caller vouches for it.
    unsafe { call(libc::SYS_madvise, &arguments) }.map(drop)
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

/// Maps `pages` a second time, from the mapping that they start in. `EINVAL` if that is private.
pub fn map_again(pages: &Pages) -> Result<Pages> {
    let arguments = [pages.start, 0, pages.len(), libc::MREMAP_MAYMOVE as usize];
    // SAFETY: with an old size of 0, nothing is unmapped.
    unsafe { call(libc::SYS_mremap, &arguments) }.map(|start| start..start + pages.len())
}

/// Valgrind's `mremap` cannot [`map_again`] or [`take`], and has errors of its own.
pub fn has_all_of_mremap() -> bool {
    static HAS: OnceLock<bool> = OnceLock::new();
    let flags = (libc::MAP_SHARED | libc::MAP_ANONYMOUS) as usize;
    // SAFETY: both mappings are new.
    *HAS.get_or_init(|| unsafe {
        call(libc::SYS_mmap, &[0, PAGE, 0, flags, usize::MAX]).is_ok_and(|start| {
            let page = start..start + PAGE;
            let again = map_again(&page).inspect(|again| unmap(again));
            unmap(&page);
            again.is_ok()
        })
    })
}

/// Moves `pages` of one mapping elsewhere, and leaves that mapping empty. `EFAULT` if they are of several.
///
/// # Safety
///
/// Nothing may need the contents at the old address.
pub unsafe fn take(pages: &Pages) -> Result<Pages> {
    // It has no fixed target, as a call that fails may have unmapped that.
    let (len, flags) = (pages.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP);
    // SAFETY: the caller vouches for it.
    unsafe { call(libc::SYS_mremap, &[pages.start, len, len, flags as usize]) }
        .map(|start| start..start + len)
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

/// Copies `pages` that have this `protection`, whatever it is.
///
/// # Safety
///
/// As many pages at `to` must be writable.
pub unsafe fn copy_protected(pages: &Pages, protection: c_int, to: usize) -> Result {
    // SAFETY: the pages are readable for the copy, and end as they were.
    unsafe {
        if protection & READ_WRITE != 0 {
            copy(pages, to);
            return Ok(());
        }
        protect(pages, protection | libc::PROT_READ)?;
        copy(pages, to);
        protect(pages, protection)
    }
}
