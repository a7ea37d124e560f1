//! Protection domains and address handles.

use std::ffi::c_int;
use std::sync::Arc;

use super::{context_at, owner, remove};
use crate::boundary::{Errno, Result, errno, given, minus_one, pointer, put};
use crate::ibverbs::abi::*;
use crate::ibverbs::address;
use crate::ibverbs::context::Context;
use crate::ibverbs::domain::{Ah, Pd};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(|| {
        // SAFETY: the module's contract.
        let owner = unsafe { context_at(context) }?;
        let c = ibv_pd { context, handle: 0 };
        Ok(owner.objects.insert(c, owner.device.create_pd()?).c())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe { remove(pd) }.map(drop::<Arc<Pd>>))
}

fn create_ah(context: &Context, pd: *mut ibv_pd, address: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let domain: Arc<Pd> = context.objects.find(pd)?;
    let inner = domain.create_ah(address.port_num, &address::path_of(address))?;
    let c = ibv_ah {
        context: context.handle(),
        pd,
        handle: 0,
    };
    Ok(context.objects.insert(c, inner).c())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, address: *const ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the module's contract.
    pointer(|| unsafe { create_ah(owner(pd)?, pd, given(address)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe { remove(ah) }.map(drop::<Arc<Ah>>))
}

/// # Safety
///
/// The module's contract. `grh` is the start of a receive's buffer, which may lie anywhere.
unsafe fn reply_ah_attr(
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
    address::ah_attr_from_wc(&context.device, port, completion, grh)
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
        let found = reply_ah_attr(context_at(context)?, port, completion, grh)?;
        put(address, found).map(|()| 0)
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
        create_ah(context, pd, &reply_ah_attr(context, port, completion, grh)?)
    })
}
