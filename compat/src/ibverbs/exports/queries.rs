//! Querying the device and its ports.

use std::ffi::{c_int, c_uint, c_void};

use super::context_at;
use crate::boundary::{Errno, errno, minus_one, negative, put};
use crate::ibverbs::abi::*;
use crate::ibverbs::query;

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attributes: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe { put(attributes, query::device_attr(&context_at(context)?.device)) })
}

/// The struct is as long as the program's header made it: shorter than ours, or longer.
pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _asked: *const c_void,
    out: *mut u8,
    bytes: usize,
) -> c_int {
    // SAFETY: the module's contract.
    errno(|| unsafe {
        Errno::INVAL.unless(!out.is_null() && bytes >= size_of::<ibv_device_attr>())?;
        let found = query::device_attr_ex(&context_at(context)?.device);
        out.write_bytes(0, bytes);
        out.copy_from((&raw const found).cast(), bytes.min(size_of_val(&found)));
        Ok(())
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
        put(attributes, query::port_attr(device, port)?)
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
        let found = query::gid(&context_at(context)?.device, port, index.try_into()?)?;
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
        query::gid(&context_at(context)?.device, port, index)?;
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
        put(entry, query::gid_entry(device, port, index)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    max: usize,
    flags: u32,
    entry_bytes: usize,
) -> isize {
    // SAFETY: the module's contract.
    negative(|| unsafe {
        Errno::INVAL.unless(flags == 0 && entry_bytes == size_of::<ibv_gid_entry>())?;
        let table = query::gid_table(&context_at(context)?.device)?;
        Errno::INVAL.unless(table.len() <= max && !entries.is_null())?;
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
        let table = context_at(context)?.device.pkeys(port).unwrap_or_default();
        // The real library reads a file for each.
        let found = table.get(index as usize).ok_or(Errno(libc::ENOENT))?;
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
