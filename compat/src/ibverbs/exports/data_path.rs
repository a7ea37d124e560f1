//! `ibv_poll_cq`, `ibv_req_notify_cq` and `ibv_post_recv`, which the header's inline functions reach
//! through a context's table.

use std::ffi::c_int;
use std::hint::cold_path;
use std::mem::MaybeUninit;

use uhca::{RawSpan, RawSpans, Trigger};

use super::mw::{alloc_mw, bind_mw, dealloc_mw};
use super::post_send::post_send;
use crate::boundary::fast::{errno, negative, status};
use crate::boundary::{Errno, Result, list, put};
use crate::ibverbs::abi::*;
use crate::ibverbs::cq::Cq;
use crate::ibverbs::qp::{Qp, Queues, on_any};
use crate::ibverbs::srq::Srq;
use crate::sync::lock;

pub const OPERATIONS: ibv_context_ops = ibv_context_ops {
    _before_windows: [0; _],
    alloc_mw: Some(alloc_mw),
    bind_mw: Some(bind_mw),
    dealloc_mw: Some(dealloc_mw),
    _before_poll: [0; _],
    poll_cq: Some(poll_cq),
    req_notify_cq: Some(req_notify_cq),
    _before_srq: [0; _],
    post_srq_recv: Some(post_srq_recv),
    _before_qp: [0; _],
    post_send: Some(post_send),
    post_recv: Some(post_recv),
    _rest: [0; _],
};

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, max: c_int, entries: *mut ibv_wc) -> c_int {
    // SAFETY: the module's contract.
    negative(|| unsafe {
        let cq = Cq::of(cq)?;
        if max <= 0 || entries.is_null() {
            cold_path();
            return Errno::INVAL.unless(max == 0).map(|()| 0);
        }
        let out = std::slice::from_raw_parts_mut(entries.cast::<MaybeUninit<_>>(), max as usize);
        Ok(lock(&cq.queue).poll(out)? as c_int)
    })
}

unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let trigger = match solicited_only {
        0 => Trigger::Any,
        _ => Trigger::Solicited,
    };
    // SAFETY: the module's contract.
    errno(|| unsafe { Cq::of(cq) }.map(|cq| cq.arm(trigger)))
}

/// Runs `post`, which moves `next` along a list. If it fails, `bad_wr` gets the request that failed.
/// `qp` is null for an SRQ.
#[inline(always)]
pub(super) unsafe fn posting<R>(
    qp: *mut ibv_qp,
    mut next: *mut R,
    bad_wr: *mut *mut R,
    post: impl FnOnce(&mut *mut R) -> Result,
) -> c_int {
    #[cold]
    #[inline(never)]
    unsafe fn set_bad_wr<R>(bad_wr: *mut *mut R, request: *mut R) {
        // SAFETY: the caller vouches for it. Many programs do not want to know, and pass null.
        _ = unsafe { put(bad_wr, request) };
    }
    /// Whatever the manual says, only libmlx4 returns the error's number, and only for a QP.
    #[cold]
    #[inline(never)]
    unsafe fn failure(qp: *mut ibv_qp, code: c_int) -> c_int {
        // SAFETY: the caller vouches for it.
        let is_mthca =
            || unsafe { Qp::of(qp).is_ok_and(|it| it.is_mthca) && (*qp).wr_start.is_none() };
        if qp.is_null() || is_mthca() { -1 } else { code }
    }
    // SAFETY: the caller vouches for it.
    unsafe {
        let post = || post(&mut next).inspect_err(|_| set_bad_wr(bad_wr, next));
        status(post, |code| failure(qp, code))
    }
}

/// A request's gather or scatter list.
#[inline(always)]
pub(super) unsafe fn sges<'a>(first: *const ibv_sge, count: c_int) -> Result<&'a [RawSpan]> {
    // SAFETY: the caller vouches for it, and the two structs are laid out alike.
    unsafe { list(first.cast(), count) }
}

/// As [`sges`], if the list has exactly one SGE.
///
/// # Safety
///
/// The module's contract, and the program must vouch for the memory that the SGE names.
#[inline(always)]
pub(super) unsafe fn single_sge<'a>(first: *const ibv_sge, count: c_int) -> Option<RawSpans<'a>> {
    if count != 1 {
        return None;
    }
    // SAFETY: as in `sges`, and the caller vouches for the rest.
    unsafe {
        let sge = first.cast::<RawSpan>().as_ref()?;
        Some(RawSpans::new(std::slice::from_ref(sge)))
    }
}

/// Passes each receive from `next` on to `post`, and stops at the first that is refused.
#[inline(always)]
unsafe fn each_receive(
    next: &mut *mut ibv_recv_wr,
    max_sge: u32,
    mut post: impl FnMut(RawSpans, u64) -> Result,
) -> Result {
    // SAFETY: the caller vouches for the list, and the program for the memory that it names.
    unsafe {
        while let Some(receive) = next.as_ref() {
            let sink = match single_sge(receive.sg_list, receive.num_sge) {
                Some(sink) => sink,
                None => {
                    cold_path();
                    // The driver would not count SGEs that are empty, as Linux's libraries do.
                    Errno::NOMEM.unless(receive.num_sge <= max_sge as c_int)?;
                    RawSpans::new(sges(receive.sg_list, receive.num_sge)?)
                }
            };
            post(sink, receive.wr_id)?;
            *next = receive.next;
        }
    }
    Ok(())
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        posting(qp, first, bad_wr, |next| {
            let object = Qp::of(qp)?;
            let queues = &mut *lock(&object.queues);
            // Most lists have one request, and are spared the loop.
            if let Some(receive) = first.as_ref()
                && receive.next.is_null()
                && let Some(sink) = single_sge(receive.sg_list, receive.num_sge)
            {
                let mut batch = on_any!(queues, qp => qp.receive_batch());
                batch.receive(sink, receive.wr_id)?;
                batch.submit();
                return Ok(());
            }
            // A copy, so that the fast path need not keep `next` in memory.
            let mut reached = first;
            receive_list(queues, &mut reached, &object.cap).inspect_err(|_| *next = reached)
        })
    }
}

/// `post_recv` for a context that has made a QP with `ibv_wr_*`, so that no other pays for it.
///
/// Linux's libraries for these cards make no such QP, so it refuses what rdma-core's suite expects.
pub(super) unsafe extern "C" fn post_recv_strictly(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        let (object, state) = match Qp::of(qp) {
            Ok(object) if (*qp).wr_start.is_some() => (object, (*qp).state),
            _ => return post_recv(qp, first, bad_wr),
        };
        let mut stopped_at = first;
        let code = match state {
            IBV_QPS_RESET => libc::EINVAL,
            _ => post_recv(qp, first, &raw mut stopped_at),
        };
        if code == 0 {
            return 0;
        }
        _ = put(bad_wr, stopped_at);
        let is_too_long = |it: &ibv_recv_wr| it.num_sge > object.cap.max_recv_sge as c_int;
        match stopped_at.as_ref().is_some_and(is_too_long) {
            true => libc::EINVAL,
            false => code,
        }
    }
}

#[inline(never)]
unsafe fn receive_list(
    queues: &mut Queues,
    next: &mut *mut ibv_recv_wr,
    cap: &ibv_qp_cap,
) -> Result {
    let mut batch = on_any!(queues, qp => qp.receive_batch());
    // SAFETY: the caller vouches for it.
    let outcome = unsafe {
        each_receive(next, cap.max_recv_sge, |sink, id| {
            Ok(batch.receive(sink, id)?)
        })
    };
    batch.submit();
    outcome
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        posting(std::ptr::null_mut(), first, bad_wr, |next| {
            let srq = Srq::of(srq)?;
            let mut queue = lock(&srq.queue);
            each_receive(next, srq.max_sge, |sink, id| Ok(queue.post(sink, id)?))
        })
    }
}
