//! `rdma_getaddrinfo`, which is the C library's lookup with librdmacm's types.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use libc::sockaddr_storage;
use uhca::cm::ServiceId;

use crate::boundary::{Errno, HandleTable, Object, given, minus_one, put};
use crate::ibverbs::abi::{IBV_QPT_RC, IBV_QPT_UD};
use crate::rdmacm::abi::*;
use crate::rdmacm::id::space;
use crate::rdmacm::sockaddr::SockAddr;
use crate::sync::PerProcess;

/// What a result's source and destination point to.
type Addresses = Vec<Arc<Object<sockaddr_storage, ()>>>;

static RESULTS: PerProcess<HandleTable> = PerProcess::new();

/// A failed lookup returns `getaddrinfo`'s code, as the manual has it.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    // SAFETY: the manual's contract.
    minus_one(|| unsafe {
        let is_named = !(node.is_null() && service.is_null());
        Errno::INVAL.unless(!result.is_null() && (is_named || !hints.is_null()))?;
        let hints = with_defaults(given(hints).copied().unwrap_or_default());
        let hinted = |address, length| {
            SockAddr::read_optional(if length > 0 { address } else { null_mut() })
        };
        let mut source = hinted(hints.ai_src_addr, hints.ai_src_len)?;
        let mut destination = hinted(hints.ai_dst_addr, hints.ai_dst_len)?;
        if is_named {
            match look_up(node, service, &hints) {
                Ok(name) if hints.ai_flags & RAI_PASSIVE == 0 => destination = Some(name),
                Ok(name) => (source, destination) = (Some(name), None),
                Err(code) => return Ok(code),
            }
        }
        put(result, new_addrinfo(&hints, source, destination)).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_freeaddrinfo(info: *mut rdma_addrinfo) {
    crate::boundary::or((), || RESULTS.get().remove::<_, Addresses>(info).map(drop));
}

/// `hints`, where the type of QP and the port space follow from each other.
fn with_defaults(mut hints: rdma_addrinfo) -> rdma_addrinfo {
    let (qp_type, port_space) = match (hints.ai_qp_type, hints.ai_port_space) {
        (IBV_QPT_UD, _) | (_, RDMA_PS_UDP | RDMA_PS_IPOIB) => (IBV_QPT_UD, RDMA_PS_UDP),
        _ => (IBV_QPT_RC, RDMA_PS_TCP),
    };
    if hints.ai_qp_type == 0 {
        hints.ai_qp_type = qp_type;
    }
    if hints.ai_port_space == 0 {
        hints.ai_port_space = port_space;
    }
    hints
}

/// # Safety
///
/// `node` and `service` must each be null or a string.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> std::result::Result<SockAddr, c_int> {
    let flag = |ours: c_int, libcs: c_int| if hints.ai_flags & ours == 0 { 0 } else { libcs };
    let is_af_ib = hints.ai_family == AF_IB && hints.ai_flags & RAI_FAMILY != 0;
    let asked = libc::addrinfo {
        ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: match hints.ai_family {
            AF_IB if is_af_ib => libc::AF_INET6,
            AF_IB => libc::AF_UNSPEC,
            family => family,
        },
        ai_socktype: match hints.ai_qp_type {
            IBV_QPT_UD => libc::SOCK_DGRAM,
            _ => libc::SOCK_STREAM,
        },
        ai_protocol: 0,
        ai_addrlen: 0,
        ai_addr: null_mut(),
        ai_canonname: null_mut(),
        ai_next: null_mut(),
    };
    let mut found = null_mut();
    // SAFETY: the caller vouches for the strings, and a success gives at least one address.
    let name = unsafe {
        let code = libc::getaddrinfo(node, service, &asked, &mut found);
        if code != 0 {
            return Err(code);
        }
        let name = SockAddr::read((*found).ai_addr);
        libc::freeaddrinfo(found);
        name.map_err(|_| libc::EAI_FAMILY)?
    };
    Ok(SockAddr { is_af_ib, ..name })
}

fn new_addrinfo(
    hints: &rdma_addrinfo,
    source: Option<SockAddr>,
    destination: Option<SockAddr>,
) -> *mut rdma_addrinfo {
    let mut c = rdma_addrinfo {
        ai_flags: hints.ai_flags & RAI_PASSIVE,
        ai_family: hints.ai_family,
        ai_qp_type: hints.ai_qp_type,
        ai_port_space: hints.ai_port_space,
        ..Default::default()
    };
    let (mut addresses, space) = (Addresses::new(), space(hints.ai_port_space));
    for (name, address, length) in [
        (source, &mut c.ai_src_addr, &mut c.ai_src_len),
        (destination, &mut c.ai_dst_addr, &mut c.ai_dst_len),
    ] {
        if let Some(name) = name {
            let (storage, bytes) = name.write(space.unwrap_or(ServiceId::ib));
            let kept = addresses.push_mut(Arc::new(Object::new(storage, ())));
            (*address, *length) = (kept.c().cast(), bytes);
            c.ai_family = storage.ss_family.into();
        }
    }
    RESULTS.get().insert(c, addresses).c()
}
