//! Protection domains, regions and address handles.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{context_at, owner};
use crate::boundary::{Errno, Result, errno, given, is_there, minus_one, pointer, put};
use crate::verbs::abi::*;
use crate::verbs::address;
use crate::verbs::context::Context;
use crate::verbs::domain::{self, Ah, Mr, Pd, Region};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(|| {
        // SAFETY: the module's contract.
        let owner = unsafe { context_at(context) }?;
        let c = ibv_pd { context, handle: 0 };
        Ok(owner.adopt(c, owner.device.create_pd()?).c())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe { owner(pd) }?.release(pd).map(drop::<Arc<Pd>>))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the module's contract.
    pointer(|| unsafe { register(pd, start, length, start.addr() as u64, access) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    address: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the module's contract.
    pointer(|| unsafe { register(pd, start, length, address, access) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    address: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the module's contract.
    pointer(|| unsafe { register(pd, start, length, address, access) })
}

/// # Safety
///
/// The module's contract, and the program keeps the memory for as long as the card uses it.
pub(super) unsafe fn register(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    address: u64,
    flags: c_uint,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller vouches for it.
    let context = unsafe { owner(pd) }?;
    let (domain, (access, writable)): (Arc<Pd>, _) = (context.hold(pd)?, domain::rights(flags)?);
    Errno::INVAL.unless(length > 0)?;
    let first = NonNull::new(start.cast()).filter(|_| is_there(start, length, writable));
    let first = first.ok_or(Errno(libc::EFAULT))?;
    let memory = NonNull::slice_from_raw_parts(first, length);
    // SAFETY: the caller vouches for it, and we neither read nor write through the region.
    let inner = unsafe { domain.register_at(memory, address, access, writable) }?;
    let key = inner.remote().rkey;
    let c = ibv_mr {
        context: context.handle(),
        pd,
        addr: start,
        length,
        handle: 0,
        lkey: key,
        rkey: key,
    };
    let region = Region {
        _inner: inner,
        _pd: domain,
    };
    Ok(context.adopt(c, region).c())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe { owner(mr) }?.release(mr).map(drop::<Arc<Mr>>))
}

fn create_ah(context: &Context, pd: *mut ibv_pd, address: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let domain: Arc<Pd> = context.hold(pd)?;
    let inner = domain.create_ah(address.port_num, &address::path_of(address))?;
    let c = ibv_ah {
        context: context.handle(),
        pd,
        handle: 0,
    };
    Ok(context.adopt(c, inner).c())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, address: *const ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the module's contract.
    pointer(|| unsafe { create_ah(owner(pd)?, pd, given(address)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe { owner(ah) }?.release(ah).map(drop::<Arc<Ah>>))
}

/// # Safety
///
/// The module's contract. `grh` is the start of a receive's buffer, which may lie anywhere.
unsafe fn sender(
    context: &Context,
    port: u8,
    completion: *const ibv_wc,
    grh: *const ibv_grh,
) -> Result<ibv_ah_attr> {
    // SAFETY: the caller vouches for it.
    let completion = unsafe { given(completion) }?;
    let has_grh = completion.wc_flags & IBV_WC_GRH != 0;
    Errno::INVAL.unless(!(has_grh && grh.is_null()))?;
    // SAFETY: as above.
    let grh = has_grh.then(|| unsafe { grh.read_unaligned() });
    address::of_sender(&context.device, port, completion, grh)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    completion: *const ibv_wc,
    grh: *const ibv_grh,
    address: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the module's contract.
    minus_one(|| unsafe {
        put(
            address,
            sender(context_at(context)?, port, completion, grh)?,
        )
        .map(|()| 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    completion: *const ibv_wc,
    grh: *const ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    // SAFETY: the module's contract.
    pointer(|| unsafe {
        let context = owner(pd)?;
        create_ah(context, pd, &sender(context, port, completion, grh)?)
    })
}
