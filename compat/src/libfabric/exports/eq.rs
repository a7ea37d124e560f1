//! The calls on an event queue.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::arguments::{fill, strerror};
use super::handle::{Class, make};
use super::info;
use crate::boundary::{Errno, Result, becomes_readable, list, negative};
use crate::libfabric::abi::*;
use crate::libfabric::connreq::ConnReq;
use crate::libfabric::eq::Eq;
use crate::libfabric::errors::{BAD_FLAGS, UNSUPPORTED};
use crate::libfabric::wait::Deadline;

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

pub extern "C" fn open(
    fabric: Handle,
    attributes: Option<&fi_eq_attr>,
    out: Out<Handle>,
    context: usize,
) -> c_int {
    make(out, || {
        let eq = Eq::open(fabric.get()?, attributes.ok_or(Errno::INVAL)?)?;
        let head = fid_eq {
            fid: Arc::<Eq>::fid(context),
            ops: Some(&OPS),
        };
        Ok(Handle::new(head, eq))
    })
}

/// The `fi_info` of an `FI_CONNREQ`. Its handle lasts until the request is rejected, or the
/// endpoint that has accepted it is closed.
fn describe(request: &Arc<ConnReq>) -> usize {
    let handle = Handle::new(Arc::<ConnReq>::fid(0), request.clone());
    info::write(&request.info, null_mut(), handle, Some(request.version)).expose_provenance()
}

/// # Safety
///
/// `to` must be null, or have `len` bytes.
unsafe fn take(eq: &Eq, kind: &mut Out<u32>, to: *mut u8, len: usize, flags: u64) -> Result<isize> {
    let kind = kind.as_mut().filter(|_| len == 0 || !to.is_null());
    let kind = kind.ok_or(Errno::INVAL)?;
    let (event, entry) = eq.read(len, flags, describe)?;
    kind.write(event);
    // SAFETY: the caller vouches for it.
    unsafe { fill(to, len, &entry) }?;
    Ok(entry.len() as isize)
}

unsafe extern "C" fn read(
    eq: Handle,
    mut kind: Out<u32>,
    to: *mut u8,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the buffer has that length.
    negative(|| unsafe { take(eq.get::<Arc<Eq>>()?, &mut kind, to, len, flags) })
}

/// An EQ has no call that ends a wait, so programs cancel the thread. It sleeps as in
/// [`wait_for_event`](crate::boundary::wait_for_event).
unsafe extern "C-unwind" fn sread(
    eq: Handle,
    mut kind: Out<u32>,
    to: *mut u8,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    let deadline = Deadline::after(timeout);
    loop {
        let mut empty = None;
        let outcome = negative(|| {
            let eq = eq.get::<Arc<Eq>>()?;
            let descriptor = eq.descriptor().ok_or(UNSUPPORTED)?;
            // SAFETY: the buffer has that length.
            let taken = unsafe { take(eq, &mut kind, to, len, flags) };
            empty = (taken == Err(Errno::AGAIN)).then_some(descriptor);
            taken
        });
        if !empty.is_some_and(|descriptor| becomes_readable(descriptor, deadline.left())) {
            return outcome;
        }
    }
}

extern "C" fn readerr(eq: Handle, to: Option<&mut fi_eq_err_entry>, flags: u64) -> isize {
    negative(|| {
        let to = to.ok_or(Errno::INVAL)?;
        BAD_FLAGS.unless(flags == 0)?;
        let (given, len) = (to.err_data, to.err_data_size);
        Errno::INVAL.unless(len == 0 || !given.is_null())?;
        *to = eq.get::<Arc<Eq>>()?.read_error(|data| {
            if len == 0 {
                return (data.as_ptr().cast_mut(), data.len());
            }
            let data = &data[..data.len().min(len)];
            // SAFETY: the program's buffer has that length.
            unsafe { given.copy_from(data.as_ptr(), data.len()) };
            (given, data.len())
        })?;
        if to.err_data_size == 0 && len == 0 {
            to.err_data = null_mut();
        }
        Ok(size_of::<fi_eq_err_entry>() as isize)
    })
}

unsafe extern "C" fn write(
    eq: Handle,
    kind: u32,
    entry: *const u8,
    bytes: usize,
    flags: u64,
) -> isize {
    negative(|| {
        BAD_FLAGS.unless(flags == 0)?;
        // SAFETY: there are that many.
        let entry = unsafe { list(entry, bytes) }?;
        eq.get::<Arc<Eq>>()?.write(kind, entry);
        Ok(bytes as isize)
    })
}
