//! The table through which the header's inline functions post and poll, the calls on a CQ in it, and
//! what its posts have in common.

use std::ffi::c_int;
use std::hint::cold_path;
use std::mem::MaybeUninit;

use uhca::{RawSpan, Trigger};

use super::mw::{alloc_mw, bind_mw, dealloc_mw};
use super::post_recv::{post_recv, post_srq_recv};
use super::post_send::post_send;
use crate::boundary::fast::{caught, errno, negative};
use crate::boundary::{Errno, Result, put, set_errno};
use crate::ibverbs::abi::*;
use crate::ibverbs::cq::{Cq, Poller};
use crate::ibverbs::qp::Qp;
use crate::sync::QueueGuard;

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

/// Most polls are for one completion. All else is out of line, so that these need save no registers.
unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, max: c_int, entries: *mut ibv_wc) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        if max == 1
            && let Some(wc) = entries.cast::<MaybeUninit<ibv_wc>>().as_mut()
            && let Ok(object) = Cq::of(cq)
            && let Some(mut queue) = object.queue.try_lock()
        {
            let polled = caught(
                #[inline(always)]
                || queue.poll_quickly(wc),
            );
            return match polled {
                Ok(true) => 1,
                Ok(false) => poll_locked(queue, wc),
                Err(error) => negative(|| Err(error)),
            };
        }
        poll_any(cq, max, entries)
    }
}

#[inline(never)]
fn poll_locked(mut queue: QueueGuard<Poller>, wc: &mut MaybeUninit<ibv_wc>) -> c_int {
    negative(|| Ok(queue.poll(std::slice::from_mut(wc))? as c_int))
}

#[inline(never)]
unsafe extern "C" fn poll_any(cq: *mut ibv_cq, max: c_int, entries: *mut ibv_wc) -> c_int {
    // SAFETY: the caller vouches for it.
    negative(|| unsafe {
        let cq = Cq::of(cq)?;
        if max <= 0 {
            cold_path();
            return Errno::INVAL.unless(max == 0).map(|()| 0);
        }
        Errno::INVAL.unless(!entries.is_null())?;
        let out = std::slice::from_raw_parts_mut(entries.cast::<MaybeUninit<_>>(), max as usize);
        Ok(cq.queue.lock().poll(out)? as c_int)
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

/// How the posting of a list ended. An error comes with the request that was refused.
pub(super) type Posted<R> = std::result::Result<(), (Errno, *mut R)>;

/// The guard for a function that posts a list. `qp` is null for an SRQ.
#[inline(always)]
pub(super) unsafe fn posting<R>(
    qp: *mut ibv_qp,
    bad_wr: *mut *mut R,
    post: impl FnOnce() -> Posted<R>,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        match caught(post) {
            Ok(Ok(())) => 0,
            Ok(Err((error, request))) => refuse(qp, request, bad_wr, error),
            Err(error) => fail(qp, error),
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn refuse<R>(qp: *mut ibv_qp, request: *mut R, bad_wr: *mut *mut R, error: Errno) -> c_int {
    // SAFETY: the caller vouches for it. Many programs do not want to know, and pass null.
    unsafe {
        _ = put(bad_wr, request);
        fail(qp, error)
    }
}

/// Whatever the manual says, only libmlx4 returns the error's number, and only for a QP.
#[cold]
#[inline(never)]
pub(super) unsafe fn fail(qp: *mut ibv_qp, Errno(code): Errno) -> c_int {
    set_errno(code);
    // SAFETY: the caller vouches for it.
    let is_mthca = || unsafe { Qp::of(qp).is_ok_and(|it| it.is_mthca) && (*qp).wr_start.is_none() };
    if qp.is_null() || is_mthca() { -1 } else { code }
}

/// A request's gather or scatter list, of up to `most` SGEs. One is allowed whatever that is.
#[inline(always)]
pub(super) unsafe fn sges<'a>(
    first: *const ibv_sge,
    count: c_int,
    most: u32,
) -> Result<&'a [RawSpan]> {
    // The driver would not count SGEs that are empty or inline, as Linux's libraries do.
    if count != 1 && count as u32 > most {
        cold_path();
        return Err(if count < 0 {
            Errno::INVAL
        } else {
            Errno::NOMEM
        });
    }
    if first.is_null() {
        cold_path();
        return Errno::INVAL.unless(count == 0).map(|()| &[][..]);
    }
    // SAFETY: the caller vouches for it, and the two structs are laid out alike.
    Ok(unsafe { std::slice::from_raw_parts(first.cast(), count as u32 as usize) })
}
