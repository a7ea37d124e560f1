//! Listing and opening the device.

use std::ffi::{c_char, c_int, c_uint};
use std::os::fd::AsRawFd;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use super::data_path::OPERATIONS;
use super::queries::query_device_ex;
use crate::boundary::{self, Errno, HandleTable, Object, Result, c_text, minus_one, pointer, put};
use crate::discovery::{self, DEVICE_PATH, VERBS_PATH};
use crate::ibverbs::abi::*;
use crate::ibverbs::context::{Context, ContextInner};
use crate::process::{self, NAME};
use crate::sync::PerProcess;

/// libmlx5 and libefa read what libibverbs keeps after a device, to see whether it is theirs.
#[repr(C)]
struct Padded(ibv_device, [usize; 8]);

/// The device, if any, and a null.
type List = [*mut ibv_device; 2];

static CONTEXTS: PerProcess<HandleTable> = PerProcess::new();

fn the_device() -> *mut ibv_device {
    static DEVICE: LazyLock<Object<Padded, ()>> = LazyLock::new(|| {
        let device = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(NAME),
            dev_name: c_text(NAME),
            dev_path: c_text(VERBS_PATH),
            ibdev_path: c_text(DEVICE_PATH),
            ..Default::default()
        };
        Object::new(Padded(device, [0; _]), ())
    });
    DEVICE.c().cast()
}

/// A context of ours. A program that has also loaded the real library by hand may have others.
///
/// # Safety
///
/// `context` must be null, or open during `'a`.
pub(super) unsafe fn context_at<'a>(context: *mut ibv_context) -> Result<&'a Context> {
    // SAFETY: the caller vouches for it, and only ours name our device.
    unsafe {
        Errno::INVAL.unless(!context.is_null() && (*context).device == the_device())?;
        Object::of(context.byte_sub(Context::HANDLE_OFFSET).cast())
    }
}

pub fn open_context() -> Result<*mut ibv_context> {
    discovery::warn_of_unknown_exports();
    let inner = ContextInner::open()?;
    let context = ibv_context {
        device: the_device(),
        ops: OPERATIONS,
        cmd_fd: inner.file.as_raw_fd(),
        async_fd: inner.events.descriptor(),
        num_comp_vectors: 1,
        abi_compat: __VERBS_ABI_IS_EXTENDED,
        ..Default::default()
    };
    let c = verbs_context {
        modify_cq: Some(super::modify_cq),
        create_cq_ex: Some(super::cq_ex::create_cq_ex),
        create_qp_ex: Some(super::create_qp_ex),
        query_device_ex: Some(query_device_ex),
        sz: size_of::<verbs_context>(),
        context,
        ..Default::default()
    };
    Ok(CONTEXTS.get().insert(c, inner).handle())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    pointer(|| {
        let device = process::name().map(|_| the_device());
        // SAFETY: the module's contract. The count need not be wanted.
        let _ = unsafe { put(count, device.is_some().into()) };
        let list: List = [device.unwrap_or(null_mut()), null_mut()];
        Ok(Box::into_raw(Box::new(list)).cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: `ibv_get_device_list` made the box.
        drop(unsafe { Box::from_raw(list.cast::<List>()) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    boundary::or(null(), || {
        // SAFETY: the module's contract.
        Ok(unsafe { boundary::given(device) }?.name.as_ptr())
    })
}

/// Opens the card, since only the firmware knows the GUID.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    boundary::or(0, || {
        Errno::NODEV.unless(device == the_device())?;
        Ok(process::device()?.info().node_guid.0.to_be())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    pointer(|| {
        Errno::NODEV.unless(device == the_device())?;
        open_context()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    minus_one(|| {
        // SAFETY: the module's contract.
        let c = unsafe { context_at(context) }?.c();
        CONTEXTS.get().remove::<_, ContextInner>(c).map(|_| 0)
    })
}

/// Since 5.12 Linux gives a child its own copy of pinned pages, and a model pins none.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_uint {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}
