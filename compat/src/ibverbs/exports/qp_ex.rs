//! Extended QPs, and their `ibv_wr_*` calls.
//!
//! Besides the module's contract, each call but `wr_start` comes between that and `wr_complete` or
//! `wr_abort`, on one thread.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use super::context_at;
use super::post_send::post_all_or_none;
use crate::boundary::{Errno, Result, fast, given, given_mut, list, pointer};
use crate::ibverbs::abi::*;
use crate::ibverbs::qp::Qp;
use crate::ibverbs::wr_list::WrList;

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    wanted: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_MAX_TSO_HEADER
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    pointer(|| {
        // SAFETY: the module's contract.
        let (context, wanted) = unsafe { (context_at(context)?, given_mut(wanted)?) };
        let has = |bit: u32| wanted.comp_mask & bit != 0;
        Errno::OPNOTSUPP.unless(!has(!KNOWN))?;
        Errno::INVAL.unless(has(IBV_QP_INIT_ATTR_PD))?;
        Errno::OPNOTSUPP
            .unless(!has(IBV_QP_INIT_ATTR_MAX_TSO_HEADER) || wanted.max_tso_header == 0)?;
        if !has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
            return Qp::create(context, wanted, ibv_qp::default());
        }
        let supported = operations(wanted.qp_type, &context.device.info().limits);
        Errno::OPNOTSUPP.unless(wanted.send_ops_flags & !supported == 0)?;
        let qp = Qp::create(context, wanted, with_calls())?;
        // SAFETY: the context is open. A thread that is posting reads the old call or the new, and
        // either serves the QPs that it can have.
        unsafe { (*context.handle()).ops.post_recv = Some(super::post_recv::post_recv_strictly) };
        Ok(qp)
    })
}

fn operations(qp_type: c_uint, limits: &uhca::Limits) -> u64 {
    let offered = |flags: u64, is_offered: bool| if is_offered { flags } else { 0 };
    let (is_connected, is_reliable) = (qp_type != IBV_QPT_UD, qp_type == IBV_QPT_RC);
    let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    let windows = IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW;
    (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
        | offered(writes, is_connected)
        | offered(IBV_QP_EX_WITH_RDMA_READ, is_reliable)
        | offered(atomics, is_reliable && limits.atomics)
        | offered(windows, is_connected && limits.windows)
        | offered(IBV_QP_EX_WITH_SEND_WITH_INV, is_reliable && limits.windows)
}

fn with_calls() -> ibv_qp {
    ibv_qp {
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_rdma_write: Some(rdma_write),
        wr_rdma_write_imm: Some(rdma_write_imm),
        wr_rdma_read: Some(rdma_read),
        wr_atomic_cmp_swp: Some(atomic_cmp_swp),
        wr_atomic_fetch_add: Some(atomic_fetch_add),
        wr_bind_mw: Some(bind_mw),
        wr_local_inv: Some(local_inv),
        wr_send_inv: Some(send_inv),
        wr_set_ud_addr: Some(set_ud_addr),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sge_list),
        wr_set_inline_data: Some(set_inline_data),
        wr_set_inline_data_list: Some(set_inline_data_list),
        ..Default::default()
    }
}

/// Null unless the QP was made with `send_ops_flags`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp {
    pointer(|| {
        // SAFETY: the module's contract, and the field never changes.
        let start = unsafe { (*Qp::of(qp)?.c()).wr_start };
        start.map(|_| qp).ok_or(Errno::OPNOTSUPP)
    })
}

unsafe extern "C" fn start(qp: *mut ibv_qp) {
    // SAFETY: the module's contract.
    let _ = unsafe { Qp::of(qp) }.map(|qp| qp.wr_list.lock());
}

unsafe extern "C" fn complete(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        let list = Qp::of(qp).and_then(|qp| qp.wr_list.with(WrList::finish));
        let status = match list {
            Ok(first) => post_all_or_none(qp, first),
            Err(error) => fast::errno(|| Err(error)),
        };
        abort(qp);
        status
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp) {
    // SAFETY: the module's contract.
    unsafe {
        if let Ok(qp) = Qp::of(qp) {
            qp.wr_list.with(WrList::clear);
            qp.wr_list.unlock();
        }
    }
}

/// Nothing that changes a list can panic.
#[inline(always)]
unsafe fn change(qp: *mut ibv_qp, change: impl FnOnce(&mut WrList) -> Result) {
    // SAFETY: the caller vouches for it.
    unsafe {
        if let Ok(qp) = Qp::of(qp) {
            (qp.wr_list).with(|wrs| change(wrs).unwrap_or_else(|error| wrs.fail(error)));
        }
    }
}

/// Defines functions that each add a request with an opcode, and with the fields that they set.
macro_rules! builders {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) = $opcode:ident {
        $($($field:ident).+: $value:expr),* $(,)?
    })*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp $(, $argument: $ty)*) {
            // SAFETY: the module's contract.
            unsafe {
                change(qp, |wrs| {
                    let request = wrs.add()?;
                    request.wr_id = (*qp).wr_id;
                    request.send_flags = (*qp).wr_flags & !IBV_SEND_INLINE;
                    request.opcode = $opcode;
                    $(request.$($field).+ = $value;)*
                    Ok(())
                });
            }
        }
    )*};
}

builders! {
    // A datagram that is given no address must not have an earlier one's.
    fn send() = IBV_WR_SEND { wr.ud.ah: null_mut() }
    fn send_imm(imm_data: u32) = IBV_WR_SEND_WITH_IMM { wr.ud.ah: null_mut(), imm_data: imm_data }
    fn rdma_write(rkey: u32, remote_addr: u64) = IBV_WR_RDMA_WRITE {
        wr.rdma: ibv_wr_rdma { remote_addr, rkey },
    }
    fn rdma_write_imm(rkey: u32, remote_addr: u64, imm_data: u32) = IBV_WR_RDMA_WRITE_WITH_IMM {
        wr.rdma: ibv_wr_rdma { remote_addr, rkey },
        imm_data: imm_data,
    }
    fn rdma_read(rkey: u32, remote_addr: u64) = IBV_WR_RDMA_READ {
        wr.rdma: ibv_wr_rdma { remote_addr, rkey },
    }
    fn atomic_cmp_swp(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) = IBV_WR_ATOMIC_CMP_AND_SWP {
        wr.atomic: ibv_wr_atomic { remote_addr, compare_add, swap, rkey },
    }
    fn atomic_fetch_add(rkey: u32, remote_addr: u64, compare_add: u64) = IBV_WR_ATOMIC_FETCH_AND_ADD {
        wr.atomic: ibv_wr_atomic { remote_addr, compare_add, swap: 0, rkey },
    }
    fn send_inv(rkey: u32) = IBV_WR_SEND_WITH_INV { imm_data: rkey }
    fn local_inv(rkey: u32) = IBV_WR_LOCAL_INV { imm_data: rkey }
    fn bind_mw(mw: *mut ibv_mw, rkey: u32, bind_info: *const ibv_mw_bind_info) = IBV_WR_BIND_MW {
        bind_mw: ibv_wr_bind_mw { mw, rkey, bind_info: *given(bind_info)? },
    }
}

unsafe extern "C" fn set_ud_addr(
    qp: *mut ibv_qp,
    ah: *mut ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    let ud = ibv_wr_ud {
        ah,
        remote_qpn,
        remote_qkey,
    };
    // SAFETY: the module's contract.
    unsafe {
        change(qp, |wrs| {
            Errno::INVAL.unless((*qp).qp_type == IBV_QPT_UD)?;
            wrs.last().map(|last| last.wr.ud = ud)
        });
    }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the module's contract.
    unsafe { change(qp, |wrs| wrs.set_sges(&[ibv_sge { addr, length, lkey }])) }
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp, count: usize, first: *const ibv_sge) {
    // SAFETY: the module's contract.
    unsafe { change(qp, |wrs| wrs.set_sges(list(first, count)?)) }
}

unsafe extern "C" fn set_inline_data(qp: *mut ibv_qp, addr: *const u8, length: usize) {
    // SAFETY: the module's contract.
    unsafe { change(qp, |wrs| wrs.set_inline([list(addr, length)].into_iter())) }
}

unsafe extern "C" fn set_inline_data_list(
    qp: *mut ibv_qp,
    count: usize,
    first: *const ibv_data_buf,
) {
    // SAFETY: the module's contract.
    unsafe {
        change(qp, |wrs| {
            let buffers = list(first, count)?.iter();
            wrs.set_inline(buffers.map(|buffer| list(buffer.addr, buffer.length)))
        });
    }
}
