//! Ids, their connections and their groups.

use std::ffi::{c_int, c_uint, c_void};
use std::time::Duration;

use libc::{sockaddr, sockaddr_storage};
use uhca::JoinState;

use super::{on, with_event};
use crate::boundary::{Errno, given, given_mut, list, minus_one, optional, or, put};
use crate::ibverbs::abi::{IBV_EVENT_COMM_EST, IBV_QPT_RC, IBV_QPT_UD, ibv_qp_attr};
use crate::rdmacm::abi::*;
use crate::rdmacm::channel::Channel;
use crate::rdmacm::connect::ConnParam;
use crate::rdmacm::field::{DST_ADDR, Field, SRC_ADDR};
use crate::rdmacm::id::Id;
use crate::rdmacm::resolve::DEFAULT_TIMEOUT;
use crate::rdmacm::sockaddr::SockAddr;

fn timeout(milliseconds: c_int) -> Duration {
    match milliseconds {
        ..=0 => DEFAULT_TIMEOUT,
        given => Duration::from_millis(given as u64),
    }
}

/// Private data. A null pointer is none whatever the length, which programs that set neither rely on.
unsafe fn private_data<'a>(data: *const c_void, length: u8) -> &'a [u8] {
    // SAFETY: the caller vouches for it.
    unsafe { list(data.cast(), length) }.unwrap_or_default()
}

unsafe fn conn_param<'a>(c: *const rdma_conn_param) -> ConnParam<'a> {
    // SAFETY: the caller vouches for it, and for what it points to.
    unsafe {
        let c = c.as_ref();
        let private_data = c.map_or(&[][..], |c| {
            private_data(c.private_data, c.private_data_len)
        });
        ConnParam { c, private_data }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: c_uint,
) -> c_int {
    minus_one(|| {
        Errno::INVAL.unless(!id.is_null())?;
        let qp_type = match ps {
            RDMA_PS_UDP | RDMA_PS_IPOIB => IBV_QPT_UD,
            _ => IBV_QPT_RC,
        };
        let made = Id::open(optional(channel, Channel::find)?, context, ps, qp_type)?;
        // SAFETY: the manual's contract.
        unsafe { put(id, made.c()) }.map(|()| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    on(id, |id| {
        id.destroy();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int {
    on(id, |id| id.migrate(optional(channel, Channel::find)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    option: c_int,
    value: *const u8,
    length: usize,
) -> c_int {
    on(id, |id| {
        // SAFETY: the manual's contract.
        id.set_option(level, option, unsafe { list(value, length) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> c_int {
    // SAFETY: the manual's contract.
    on(id, |id| id.bind(unsafe { SockAddr::read(address) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const sockaddr,
    destination: *const sockaddr,
    timeout_ms: c_int,
) -> c_int {
    // SAFETY: the manual's contract.
    with_event(id, |id| unsafe {
        let source = optional(source.cast_mut(), |source| SockAddr::read(source))?;
        id.resolve_address(source, SockAddr::read(destination)?, timeout(timeout_ms))?;
        Ok(true)
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int {
    with_event(id, |id| {
        id.resolve_route(timeout(timeout_ms)).map(|()| true)
    })
}

/// The port number of one end, in network order, or 0.
fn port_of(id: *mut rdma_cm_id, end: Field<sockaddr_storage>) -> u16 {
    or(0, || {
        let address = Id::find(id)?.get(end);
        // SAFETY: the storage is large enough for any family.
        let name = unsafe { SockAddr::read((&raw const address).cast()) }?;
        Ok(name.socket.port().to_be())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    port_of(id, SRC_ADDR)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    port_of(id, DST_ADDR)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    on(id, |id| id.listen(backlog))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    given: *const rdma_conn_param,
) -> c_int {
    // SAFETY: the manual's contract.
    with_event(id, |id| unsafe {
        id.connect(conn_param(given)).map(|()| true)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(
    id: *mut rdma_cm_id,
    given: *const rdma_conn_param,
) -> c_int {
    // SAFETY: the manual's contract.
    with_event(id, |id| id.accept(unsafe { conn_param(given) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, length: u8) -> c_int {
    // SAFETY: the manual's contract.
    on(id, |id| id.reject(unsafe { private_data(data, length) }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    on(id, |id| {
        Errno::INVAL.unless(id.qp().is_none())?;
        id.establish(&mut id.state())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: c_uint) -> c_int {
    on(id, |id| {
        Errno::INVAL.unless(event == IBV_EVENT_COMM_EST)?;
        id.notify()
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    with_event(id, |id| id.disconnect())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attributes: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the manual's contract.
    on(id, |id| unsafe {
        let attributes = given_mut(attributes)?;
        let (needed, given) = id.init_qp_attr(&id.state(), attributes.qp_state)?;
        *attributes = needed;
        put(mask, given)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    address: *const sockaddr,
    context: *mut c_void,
) -> c_int {
    with_event(id, |id| {
        // SAFETY: the manual's contract.
        let group = unsafe { SockAddr::read(address) }?;
        id.join(group, JoinState::Full, context).map(|()| true)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    wanted: *const rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    // SAFETY: the manual's contract.
    with_event(id, |id| unsafe {
        let wanted = given(wanted)?;
        Errno::OPNOTSUPP.unless(wanted.comp_mask & !BOTH == 0)?;
        let kind = match (wanted.comp_mask, wanted.join_flags) {
            (BOTH, RDMA_MC_JOIN_FLAG_FULLMEMBER) => JoinState::Full,
            (BOTH, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) => JoinState::SendOnlyFull,
            _ => return Err(Errno::INVAL),
        };
        id.join(SockAddr::read(wanted.addr)?, kind, context)?;
        Ok(true)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: *mut rdma_cm_id, address: *const sockaddr) -> c_int {
    // SAFETY: the manual's contract.
    on(id, |id| id.leave(unsafe { SockAddr::read(address) }?))
}
