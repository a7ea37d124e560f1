//! Ordering against a device, which an atomic fence gives only on some processors.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

/// Makes earlier stores to DMA memory reach the card before later stores, there or to a BAR.
#[inline(always)]
pub(crate) fn to_device() {
    if cfg!(target_arch = "x86_64") {
        // Stores are ordered, and the BARs are not write-combining.
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    } else {
        full();
    }
}

/// Makes later loads see what the card wrote before the word that was just read.
#[inline(always)]
pub(crate) fn from_device() {
    if cfg!(target_arch = "x86_64") {
        std::sync::atomic::compiler_fence(Ordering::Acquire);
    } else {
        full();
    }
}

#[inline(always)]
fn full() {
    // An atomic fence on Arm covers only other processors; elsewhere it covers devices too.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier instruction touches neither memory nor registers.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(Ordering::SeqCst);
}
