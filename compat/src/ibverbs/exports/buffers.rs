//! Memory that the library allocates, and the registration that takes a struct of attributes.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use super::mr::register;
use crate::boundary::{Errno, Result, given, minus_one, or, page_bytes, pointer, put};
use crate::ibverbs::abi::*;
use crate::pages::Extent;

/// Allocates from the heap, since these cards need no special memory.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    buf: *mut *mut ibv_buf,
) -> *mut c_void {
    pointer(|| {
        Errno::INVAL.unless(!pd.is_null() && !buf.is_null())?;
        let mut addr = null_mut();
        // SAFETY: the call writes the one pointer.
        let code = unsafe { libc::posix_memalign(&raw mut addr, page_bytes(), size) };
        Errno(code).unless(code == 0)?;
        // SAFETY: the module's contract.
        unsafe { put(buf, Box::into_raw(Box::new(ibv_buf { addr, size, pd }))) }?;
        Ok(addr)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_buf(buf: *mut ibv_buf) {
    or((), || {
        Errno::INVAL.unless(!buf.is_null())?;
        // SAFETY: the module's contract, so `ibv_alloc_buf` allocated both.
        unsafe { libc::free(Box::from_raw(buf).addr) };
        Ok(())
    })
}

/// None of our buffers is a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn ibv_export_buf_dmabuf_fd(_: *mut ibv_buf) -> c_int {
    minus_one(|| Err(Errno(libc::ENODATA)))
}

/// `EINVAL` unless the range lies in `buf`, and that was allocated for `pd`.
fn check_within(buf: &ibv_buf, pd: *mut ibv_pd, start: *mut c_void, length: usize) -> Result {
    let offset = start.addr().checked_sub(buf.addr.addr());
    let left = offset.and_then(|offset| buf.size.checked_sub(offset));
    Errno::INVAL.unless(pd == buf.pd && left.is_some_and(|left| length <= left))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    buf: *const ibv_buf,
    start: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the module's contract.
    pointer(|| unsafe {
        check_within(given(buf)?, pd, start, length)?;
        register(pd, Extent::at(start, length), access)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(
    pd: *mut ibv_pd,
    wanted: *const ibv_mr_init_attr,
) -> *mut ibv_mr {
    const SOURCES: u64 = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET;
    const KNOWN: u64 = SOURCES | IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_BUF;
    const DMA_BUF: u64 = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
    // SAFETY: the module's contract, for the fields that the mask names.
    pointer(|| unsafe {
        Errno::INVAL.unless(!wanted.is_null())?;
        let (mask, length) = ((*wanted).comp_mask, (*wanted).length);
        Errno::OPNOTSUPP.unless(mask & !KNOWN == 0 && mask != DMA_BUF)?;
        Errno::INVAL.unless(mask & SOURCES == IBV_REG_MR_MASK_ADDR)?;
        let start = (*wanted).addr;
        if mask & IBV_REG_MR_MASK_BUF != 0 {
            check_within(given((*wanted).buf)?, pd, start, length)?;
        }
        let mut extent = Extent::at(start, length);
        if mask & IBV_REG_MR_MASK_IOVA != 0 {
            extent.address = (*wanted).iova;
        }
        register(pd, extent, (*wanted).access)
    })
}
