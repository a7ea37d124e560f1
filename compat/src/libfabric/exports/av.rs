//! The calls on an address vector.

use std::ffi::{c_char, c_int, c_void};
use std::net::SocketAddr;
use std::sync::Arc;

use super::UNSUPPORTED;
use super::arguments::{bytes_of, fill_sized, fill_text, socket_address, status, text};
use super::handle::{Class, make};
use crate::address::{length_of, loopback};
use crate::boundary::{Errno, Result, list, negative, or};
use crate::libfabric::abi::*;
use crate::libfabric::av::Av;
use crate::libfabric::errors::BAD_FLAGS;
use crate::libfabric::name::{NodeService, to_addr_str};

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: UNSUPPORTED,
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: UNSUPPORTED,
};

pub extern "C" fn open(
    domain: Handle,
    attributes: Option<&mut fi_av_attr>,
    out: Out<Handle>,
    context: usize,
) -> c_int {
    make(out, || {
        let av = Av::open(domain.get()?, attributes.ok_or(Errno::INVAL)?)?;
        let head = fid_av {
            fid: Arc::<Av>::fid(context),
            ops: Some(&OPS),
        };
        Ok(Handle::new(head, av))
    })
}

unsafe extern "C" fn insert(
    av: Handle,
    addresses: *const c_void,
    count: usize,
    fi_addrs: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> c_int {
    negative(|| {
        let av = av.get::<Arc<Av>>()?;
        Errno::INVAL.unless(count == 0 || !addresses.is_null())?;
        let bytes = length_of(av.domain.source.is_ipv6());
        // SAFETY: there are that many, end to end, in the domain's format.
        let peer = |index| unsafe { socket_address(addresses.byte_add(index * bytes), bytes) };
        let peers: Vec<_> = (0..count).map(peer).collect();
        // SAFETY: the arrays are as long.
        unsafe { insert_each(av, &peers, fi_addrs, flags, errors) }
    })
}

unsafe extern "C" fn insertsvc(
    av: Handle,
    node: *const c_char,
    service: *const c_char,
    fi_addr: *mut u64,
    flags: u64,
    error: *mut c_int,
) -> c_int {
    // SAFETY: they are strings, and space for one result.
    negative(|| unsafe {
        let wanted = NodeService {
            node: text(node)?,
            service: text(service)?,
            is_numeric: false,
        };
        let av = av.get::<Arc<Av>>()?;
        let peer = wanted.find(loopback(av.domain.source.is_ipv6()));
        insert_each(av, &[peer], fi_addr, flags, error)
    })
}

/// Inserts `peers`, and returns how many succeeded.
///
/// # Safety
///
/// `fi_addrs`, and with `FI_SYNC_ERR` `errors`, must be null or have space for each peer's.
unsafe fn insert_each(
    av: &Av,
    peers: &[Result<SocketAddr>],
    fi_addrs: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> Result<c_int> {
    BAD_FLAGS.unless(flags & !(FI_MORE | FI_SYNC_ERR) == 0)?;
    let outcomes = av.insert(peers);
    for (index, outcome) in outcomes.iter().enumerate() {
        if !fi_addrs.is_null() {
            let fi_addr = outcome.unwrap_or(FI_ADDR_NOTAVAIL);
            // SAFETY: the caller vouches for it.
            unsafe { fi_addrs.add(index).write(fi_addr) };
        }
        if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
            // SAFETY: as above.
            unsafe { errors.add(index).write(outcome.err().map_or(0, |it| it.0)) };
        }
    }
    Ok(outcomes.iter().flatten().count().try_into()?)
}

unsafe extern "C" fn remove(av: Handle, fi_addrs: *const u64, count: usize, flags: u64) -> c_int {
    status(|| {
        BAD_FLAGS.unless(flags == 0)?;
        // SAFETY: there are that many.
        av.get::<Arc<Av>>()?
            .remove(unsafe { list(fi_addrs, count) }?)
    })
}

unsafe extern "C" fn lookup(
    av: Handle,
    fi_addr: u64,
    to: *mut u8,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let name = bytes_of(av.get::<Arc<Av>>()?.name(fi_addr)?);
        // SAFETY: the buffer has that length.
        unsafe { fill_sized(to, len, &name) }.map(drop)
    })
}

unsafe extern "C" fn straddr(
    _av: Handle,
    address: *const c_void,
    to: *mut c_char,
    len: Option<&mut usize>,
) -> *const c_char {
    // SAFETY: it is an address, and the buffer has that length.
    or(std::ptr::null(), || unsafe {
        let text = to_addr_str(socket_address(address, usize::MAX)?);
        let len = std::mem::replace(len.ok_or(Errno::INVAL)?, text.len() + 1);
        fill_text(to, len, text.as_bytes())?;
        Ok(to.cast_const())
    })
}
