//! `ibv_post_recv` and `ibv_post_srq_recv`.
//!
//! Each first posts the receives that have one SGE, [quickly](Quick). The rest of a list, if there is
//! any, goes with the lock to a function that takes any receive, or says why not.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use uhca::{Quick, RawSpan, RawSpans, Refused};

use super::data_path::{Posted, fail, posting, sges};
use crate::boundary::fast::caught;
use crate::boundary::put;
use crate::ibverbs::abi::*;
use crate::ibverbs::qp::{Qp, Queues};
use crate::ibverbs::srq::Srq;
use crate::sync::QueueGuard;

/// Passes each receive from `next` on to `post`, while it has one SGE and is not refused. Returns the
/// rest of the list.
#[inline(always)]
unsafe fn each_usual<const IS_LONE: bool>(
    mut next: *mut ibv_recv_wr,
    mut post: impl FnMut(Quick<RawSpans>, u64) -> Result<(), Refused>,
) -> *mut ibv_recv_wr {
    // SAFETY: the caller vouches for the list, and the program for the memory that it names.
    unsafe {
        while let Some(receive) = next.as_ref()
            && receive.num_sge == 1
            && let Some(sge) = receive.sg_list.cast::<[RawSpan; 1]>().as_ref()
            && post(Quick(RawSpans::new(sge)), receive.wr_id).is_ok()
        {
            next = if IS_LONE { null_mut() } else { receive.next };
        }
    }
    next
}

/// Passes each receive from `next` on to `post`, and stops at the first that is refused.
#[inline(always)]
unsafe fn each_receive(
    mut next: *mut ibv_recv_wr,
    max_sge: u32,
    mut post: impl FnMut(RawSpans, u64) -> Result<(), Refused>,
) -> Posted<ibv_recv_wr> {
    // SAFETY: as in `each_usual`.
    unsafe {
        while let Some(receive) = next.as_ref() {
            let sges =
                sges(receive.sg_list, receive.num_sge, max_sge).map_err(|error| (error, next))?;
            post(RawSpans::new(sges), receive.wr_id).map_err(|error| (error.into(), next))?;
            next = receive.next;
        }
    }
    Ok(())
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        match first.as_ref() {
            Some(c) if c.num_sge != 1 => post_any(qp, first, bad_wr, None),
            // Most lists are one request, and are spared a loop.
            Some(c) if c.next.is_null() => post_usual::<true>(qp, first, bad_wr),
            _ => post_usual::<false>(qp, first, bad_wr),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_usual<const IS_LONE: bool>(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        if let Ok(object) = Qp::of(qp)
            && let Some(mut queues) = object.queues.try_lock()
        {
            let rest = caught(
                #[inline(always)]
                || {
                    // As in `post_any`, it is never dropped.
                    let Ok(mut batch) = queues.receive_batch().map(ManuallyDrop::new) else {
                        return first;
                    };
                    let rest = each_usual::<IS_LONE>(
                        first,
                        #[inline(always)]
                        |sink, id| batch.receive(sink, id),
                    );
                    ManuallyDrop::into_inner(batch).submit();
                    rest
                },
            );
            return match rest {
                Ok(rest) if rest.is_null() => 0,
                Ok(rest) => post_any(qp, rest, bad_wr, Some(queues)),
                Err(error) => fail(qp, error),
            };
        }
        post_any(qp, first, bad_wr, None)
    }
}

/// With the convention of its caller, it is reached by a jump.
#[inline(never)]
unsafe extern "C" fn post_any(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
    held: Option<QueueGuard<Queues>>,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        posting(
            qp,
            bad_wr,
            #[inline(always)]
            move || {
                let object = Qp::of(qp).map_err(|error| (error, first))?;
                let mut queues = held.unwrap_or_else(|| object.queues.lock());
                let batch = queues.receive_batch().map_err(|error| (error, first))?;
                // It has no buffers to drop, and a drop would keep its counts in memory.
                let mut batch = ManuallyDrop::new(batch);
                let posted = each_receive(
                    first,
                    object.cap.max_recv_sge,
                    #[inline(always)]
                    |sink, id| batch.receive(sink, id),
                );
                ManuallyDrop::into_inner(batch).submit();
                posted
            },
        )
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

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        if let Ok(object) = Srq::of(srq)
            && let Some(mut queue) = object.queue.try_lock()
        {
            let rest = caught(
                #[inline(always)]
                || {
                    queue.post_several(
                        #[inline(always)]
                        |batch| {
                            each_usual::<false>(
                                first,
                                #[inline(always)]
                                |sink, id| batch.receive(sink, id),
                            )
                        },
                    )
                },
            );
            return match rest {
                Ok(rest) if rest.is_null() => 0,
                Ok(rest) => post_any_shared(srq, rest, bad_wr, Some(queue)),
                Err(error) => fail(null_mut(), error),
            };
        }
        post_any_shared(srq, first, bad_wr, None)
    }
}

#[inline(never)]
unsafe extern "C" fn post_any_shared(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
    held: Option<QueueGuard<uhca::Srq>>,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        posting(null_mut(), bad_wr, move || {
            let object = Srq::of(srq).map_err(|error| (error, first))?;
            let mut queue = held.unwrap_or_else(|| object.queue.lock());
            queue.post_several(
                #[inline(always)]
                |batch| {
                    each_receive(
                        first,
                        object.max_sge,
                        #[inline(always)]
                        |sink, id| batch.receive(sink, id),
                    )
                },
            )
        })
    }
}
