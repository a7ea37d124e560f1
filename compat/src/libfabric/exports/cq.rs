//! The calls on a completion queue.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::arguments::{status, strerror};
use super::handle::{Class, make};
use crate::boundary::{Errno, Result, negative};
use crate::libfabric::abi::*;
use crate::libfabric::cq::Cq;
use crate::libfabric::errors::number_of;
use crate::libfabric::wait::Deadline;

/// From this version on, an error entry ends with a source address.
const ERRORS_HAVE_SOURCES: u32 = version(1, 20);

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: Some(sread),
    sreadfrom: Some(sreadfrom),
    signal: Some(signal),
    strerror: Some(strerror),
};

pub extern "C" fn open(
    domain: Handle,
    attributes: Option<&mut fi_cq_attr>,
    out: Out<Handle>,
    context: usize,
) -> c_int {
    make(out, || {
        let cq = Cq::open(domain.get()?, attributes.ok_or(Errno::INVAL)?)?;
        let head = fid_cq {
            fid: Arc::<Cq>::fid(context),
            ops: Some(&OPS),
        };
        Ok(Handle::new(head, cq))
    })
}

/// # Safety
///
/// `entries` and `sources` must each be null, or have space for `count`.
unsafe fn take(cq: &Cq, entries: *mut u8, count: usize, sources: *mut u64) -> Result<isize> {
    Errno::INVAL.unless(count == 0 || !entries.is_null())?;
    // SAFETY: the caller vouches for them, and the program's format is a prefix of ours.
    let taken = cq.read(count, |index, entry| unsafe {
        let to = entries.add(index * cq.entry_bytes);
        to.copy_from_nonoverlapping(std::ptr::from_ref(entry).cast(), cq.entry_bytes);
        if !sources.is_null() {
            sources.add(index).write(FI_ADDR_NOTAVAIL);
        }
    })?;
    Ok(taken as isize)
}

unsafe extern "C" fn read(cq: Handle, entries: *mut u8, count: usize) -> isize {
    // SAFETY: it wants no sources.
    unsafe { readfrom(cq, entries, count, null_mut()) }
}

unsafe extern "C" fn readfrom(
    cq: Handle,
    entries: *mut u8,
    count: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: the arrays hold that many.
    negative(|| unsafe { take(cq.get::<Arc<Cq>>()?, entries, count, sources) })
}

unsafe extern "C" fn sread(
    cq: Handle,
    entries: *mut u8,
    count: usize,
    condition: usize,
    timeout: c_int,
) -> isize {
    // SAFETY: it wants no sources.
    unsafe { sreadfrom(cq, entries, count, null_mut(), condition, timeout) }
}

/// The condition is only a hint, and is ignored.
unsafe extern "C" fn sreadfrom(
    cq: Handle,
    entries: *mut u8,
    count: usize,
    sources: *mut u64,
    _condition: usize,
    timeout: c_int,
) -> isize {
    negative(|| {
        let cq = cq.get::<Arc<Cq>>()?;
        // SAFETY: the arrays hold that many.
        let read = || unsafe { take(cq, entries, count, sources) };
        cq.wait(Deadline::after(timeout), read)
    })
}

unsafe extern "C" fn readerr(cq: Handle, to: *mut fi_cq_err_entry, _flags: u64) -> isize {
    negative(|| {
        let cq = cq.get::<Arc<Cq>>()?;
        Errno::INVAL.unless(!to.is_null())?;
        let (fields, failure) = cq.read_failure()?;
        // SAFETY: it is an entry of the program's version, and gives the size of its data buffer.
        unsafe {
            let has_buffer = (*to).err_data_size > 0;
            to.write(fi_cq_err_entry {
                op_context: fields.op_context,
                flags: fields.flags,
                len: fields.len,
                data: fields.data,
                olen: failure.excess,
                err: failure.number(),
                prov_errno: number_of(failure.status),
                err_data: if has_buffer { (*to).err_data } else { 0 },
                ..Default::default()
            });
            if cq.domain.fabric.version >= ERRORS_HAVE_SOURCES {
                to.add(1).cast::<u64>().write(FI_ADDR_NOTAVAIL);
            }
        }
        Ok(1)
    })
}

extern "C" fn signal(cq: Handle) -> c_int {
    status(|| cq.get::<Arc<Cq>>()?.signal())
}
