//! The calls that move data. Each is one [`Verb`] on a vector, with its own kind of [`Flags`].

use std::ffi::c_void;

use libc::iovec;
use uhca::Remote;

use super::UNSUPPORTED;
use super::arguments::status;
use super::control::with_endpoint;
use crate::boundary::{Errno, Result, list};
use crate::libfabric::abi::*;
use crate::libfabric::queues::{Flags, Verb};
use crate::libfabric::sg_list::SgList;

pub static MSG_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

pub static RMA_OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject_write),
    writedata: Some(writedata),
    injectdata: Some(inject_writedata),
};

pub static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    _unsupported: [UNSUPPORTED; _],
};

pub static ATOMIC_OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    _unsupported: [UNSUPPORTED; _],
};

pub static COLLECTIVE_OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    _unsupported: [UNSUPPORTED; _],
};

/// Declares calls by their arguments after the endpoint, and what those stand for.
macro_rules! transfers {
    ($(
        $name:ident($($argument:ident: $ty:ty),*) $(let $message:ident)?
            => $verb:expr, $sg_list:expr, $flags:expr, $data:expr, $context:expr;
    )*) => {$(
        unsafe extern "C" fn $name(endpoint: Handle, $($argument: $ty),*) -> isize {
            status(|| {
                $(let $message = $message.ok_or(Errno::INVAL)?;)?
                // SAFETY: the program's vectors are as long as it says, and it leaves their
                // memory to the transfer.
                let (verb, sg_list) = unsafe { ($verb, $sg_list?) };
                with_endpoint(endpoint, |open| open.post(verb, sg_list, $flags, $data, $context))
            })
        }
    )*};
}

type Buffer = *mut c_void;
const PLAIN: Flags = Flags::Default(0);
const WITH_DATA: Flags = Flags::Default(FI_REMOTE_CQ_DATA);
const INJECTED: Flags = Flags::Injected(0);
const INJECTED_WITH_DATA: Flags = Flags::Injected(FI_REMOTE_CQ_DATA);

transfers! {
    recv(buf: Buffer, len: usize, desc: usize, _from: u64, context: usize)
        => Verb::Receive, one(buf, len, desc), PLAIN, 0, context;
    recvv(iov: *const iovec, desc: *const usize, count: usize, _from: u64, context: usize)
        => Verb::Receive, many(iov, desc, count), PLAIN, 0, context;
    recvmsg(msg: Option<&fi_msg>, flags: u64) let msg
        => Verb::Receive, many(msg.msg_iov, msg.desc, msg.iov_count),
           Flags::Given(flags), 0, msg.context;

    send(buf: Buffer, len: usize, desc: usize, to: u64, context: usize)
        => Verb::Send(to), one(buf, len, desc), PLAIN, 0, context;
    sendv(iov: *const iovec, desc: *const usize, count: usize, to: u64, context: usize)
        => Verb::Send(to), many(iov, desc, count), PLAIN, 0, context;
    sendmsg(msg: Option<&fi_msg>, flags: u64) let msg
        => Verb::Send(msg.addr), many(msg.msg_iov, msg.desc, msg.iov_count),
           Flags::Given(flags), msg.data, msg.context;
    senddata(buf: Buffer, len: usize, desc: usize, data: u64, to: u64, context: usize)
        => Verb::Send(to), one(buf, len, desc), WITH_DATA, data, context;
    inject(buf: Buffer, len: usize, to: u64)
        => Verb::Send(to), one(buf, len, 0), INJECTED, 0, 0;
    injectdata(buf: Buffer, len: usize, data: u64, to: u64)
        => Verb::Send(to), one(buf, len, 0), INJECTED_WITH_DATA, data, 0;

    read(buf: Buffer, len: usize, desc: usize, _peer: u64, at: u64, key: u64, context: usize)
        => Verb::Read(remote(at, key)?), one(buf, len, desc), PLAIN, 0, context;
    readv(
        iov: *const iovec, desc: *const usize, count: usize, _peer: u64, at: u64, key: u64,
        context: usize
    ) => Verb::Read(remote(at, key)?), many(iov, desc, count), PLAIN, 0, context;
    readmsg(msg: Option<&fi_msg_rma>, flags: u64) let msg
        => Verb::Read(remote_of(msg)?), many(msg.msg_iov, msg.desc, msg.iov_count),
           Flags::Given(flags), 0, msg.context;

    write(buf: Buffer, len: usize, desc: usize, _peer: u64, at: u64, key: u64, context: usize)
        => Verb::Write(remote(at, key)?), one(buf, len, desc), PLAIN, 0, context;
    writev(
        iov: *const iovec, desc: *const usize, count: usize, _peer: u64, at: u64, key: u64,
        context: usize
    ) => Verb::Write(remote(at, key)?), many(iov, desc, count), PLAIN, 0, context;
    writemsg(msg: Option<&fi_msg_rma>, flags: u64) let msg
        => Verb::Write(remote_of(msg)?), many(msg.msg_iov, msg.desc, msg.iov_count),
           Flags::Given(flags), msg.data, msg.context;
    writedata(
        buf: Buffer, len: usize, desc: usize, data: u64, _peer: u64, at: u64, key: u64,
        context: usize
    ) => Verb::Write(remote(at, key)?), one(buf, len, desc), WITH_DATA, data, context;
    inject_write(buf: Buffer, len: usize, _peer: u64, at: u64, key: u64)
        => Verb::Write(remote(at, key)?), one(buf, len, 0), INJECTED, 0, 0;
    inject_writedata(buf: Buffer, len: usize, data: u64, _peer: u64, at: u64, key: u64)
        => Verb::Write(remote(at, key)?), one(buf, len, 0), INJECTED_WITH_DATA, data, 0;
}

/// # Safety
///
/// As for [`SgList::new`].
unsafe fn one(iov_base: Buffer, iov_len: usize, descriptor: usize) -> Result<SgList> {
    // SAFETY: the caller vouches for it.
    unsafe { SgList::new(&[iovec { iov_base, iov_len }], &[descriptor]) }
}

/// # Safety
///
/// As for [`SgList::new`], and each array must be null or have `count` elements.
unsafe fn many(vector: *const iovec, descriptors: *const usize, count: usize) -> Result<SgList> {
    // SAFETY: the caller vouches for them.
    unsafe {
        SgList::new(
            list(vector, count)?,
            list(descriptors, count).unwrap_or(&[]),
        )
    }
}

fn remote(address: u64, key: u64) -> Result<Remote> {
    let rkey = key.try_into()?;
    Ok(Remote { address, rkey })
}

/// The one remote buffer that a message names, which must be as long as its local vector.
///
/// # Safety
///
/// Its vectors must be null, or as long as it says.
unsafe fn remote_of(message: &fi_msg_rma) -> Result<Remote> {
    // SAFETY: the caller vouches for them.
    let (local, targets) = unsafe {
        let local = list(message.msg_iov, message.iov_count)?;
        (local, list(message.rma_iov, message.rma_iov_count)?)
    };
    let bytes = (local.iter()).fold(0usize, |sum, iov| sum.saturating_add(iov.iov_len));
    match targets {
        [target] if target.len >= bytes => remote(target.addr, target.key),
        _ => Err(Errno::INVAL),
    }
}
