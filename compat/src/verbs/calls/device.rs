//! Listing, opening and querying the device.

use std::ffi::{c_char, c_int, c_uint};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use super::work::OPERATIONS;
use crate::boundary::{self, Errno, Object, Result, errno, minus_one, negative, pointer, put};
use crate::process::{self, NAME};
use crate::verbs::abi::*;
use crate::verbs::context::{Context, Session};
use crate::verbs::description::{self, c_text};

/// libmlx5 and libefa read what libibverbs keeps after a device, to see whether it is theirs.
#[repr(C)]
struct Padded(ibv_device, [usize; 8]);

/// The device, if any, and a null.
type List = [*mut ibv_device; 2];

fn the_device() -> *mut ibv_device {
    static DEVICE: LazyLock<Object<Padded, ()>> = LazyLock::new(|| {
        let device = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(NAME),
            dev_name: c_text(NAME),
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
        Object::of(context)
    }
}

pub fn open_context() -> Result<*mut ibv_context> {
    let session = Session::open()?;
    let c = ibv_context {
        device: the_device(),
        ops: OPERATIONS,
        cmd_fd: -1,
        async_fd: session.notices.descriptor(),
        num_comp_vectors: 1,
        ..Default::default()
    };
    Ok(Object::create(c, session))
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
    // SAFETY: the module's contract.
    boundary::or(null(), || {
        Ok(unsafe { boundary::given(device) }?.name.as_ptr())
    })
}

/// Only the firmware knows it, so this opens the card.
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
    // SAFETY: the module's contract.
    minus_one(|| unsafe {
        context_at(context)?;
        Context::destroy(context).map(|_| 0)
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

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attributes: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe {
        put(
            attributes,
            description::of_device(&context_at(context)?.device),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attributes: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe {
        let device = &context_at(context)?.device;
        put(attributes, description::of_port(device, port)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the module's contract.
    minus_one(|| unsafe {
        let found = description::gid(&context_at(context)?.device, port, index.try_into()?)?;
        put(gid, found.into()).map(|()| 0)
    })
}

/// Private to rdma-core, whose `ibv_devinfo` calls it.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: c_uint,
    kind: *mut c_uint,
) -> c_int {
    // SAFETY: the module's contract.
    minus_one(|| unsafe {
        description::gid(&context_at(context)?.device, port, index)?;
        put(kind, IBV_GID_TYPE_IB).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    entry_bytes: usize,
) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe {
        Errno::INVAL.unless(flags == 0 && entry_bytes == size_of::<ibv_gid_entry>())?;
        let device = &context_at(context)?.device;
        put(entry, description::gid_entry(device, port, index)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    most: usize,
    flags: u32,
    entry_bytes: usize,
) -> isize {
    // SAFETY: the module's contract.
    negative(|| unsafe {
        Errno::INVAL.unless(flags == 0 && entry_bytes == size_of::<ibv_gid_entry>())?;
        let table = description::gid_table(&context_at(context)?.device)?;
        Errno::INVAL.unless(table.len() <= most && !entries.is_null())?;
        entries.copy_from_nonoverlapping(table.as_ptr(), table.len());
        Ok(table.len().try_into()?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: the module's contract.
    minus_one(|| unsafe {
        let table = context_at(context)?.device.pkeys(port)?;
        let found = table.get(usize::try_from(index)?).ok_or(Errno::INVAL)?;
        put(pkey, found.0.to_be()).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: u16) -> c_int {
    minus_one(|| {
        // SAFETY: the module's contract.
        let table = unsafe { context_at(context) }?.device.pkeys(port)?;
        let index = table.iter().position(|entry| entry.0.to_be() == pkey);
        Ok(index.ok_or(Errno(libc::ENOENT))?.try_into()?)
    })
}
