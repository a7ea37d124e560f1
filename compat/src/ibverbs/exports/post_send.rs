//! `ibv_post_send`: from a list of `ibv_send_wr` to a batch.
//!
//! The code that adds a request is compiled for each usual kind, and what is for the others falls
//! away. It is [quick](uhca::Quick), and leaves any request that it refuses to [`add_any`].

use std::ffi::{c_int, c_uint};
use std::hint::cold_path;
use std::mem::ManuallyDrop;

use uhca::{Batch, Rc, Uc, Ud};

use super::data_path::{Posted, fail, posting, sges};
use super::opcodes::{Opcodes, SendWr, add, add_any, is_inline};
use crate::boundary::Errno;
use crate::boundary::fast::caught;
use crate::ibverbs::abi::*;
use crate::ibverbs::qp::Qp;

/// What becomes of the requests before one that is refused.
#[derive(Clone, Copy)]
#[repr(C)]
enum OnRefusal {
    SendEarlier,
    SendNone,
}

/// How a request has its data.
type Form = usize;
const ONE_SGE: Form = 0;
const INLINE: Form = 1;
const SGE_LIST: Form = 2;

#[inline(always)]
fn form(c: &ibv_send_wr) -> Form {
    if is_inline(c) {
        cold_path();
        INLINE
    } else if c.num_sge != 1 {
        cold_path();
        SGE_LIST
    } else {
        ONE_SGE
    }
}

/// The functions for one kind of request: an opcode and a [`Form`]. Each is small enough to keep a
/// request in registers.
struct Kind<T: Opcodes> {
    post_one: unsafe extern "C" fn(&Qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    add_alike: unsafe fn(&mut Batch<T>, *mut ibv_send_wr, &Qp) -> *mut ibv_send_wr,
}

impl<T: Opcodes> Kind<T> {
    /// By opcode, which counts from 0, and form.
    const ALL: &[[Self; 3]] = &[
        Self::sends::<IBV_WR_RDMA_WRITE>(),
        Self::sends::<IBV_WR_RDMA_WRITE_WITH_IMM>(),
        Self::sends::<IBV_WR_SEND>(),
        Self::sends::<IBV_WR_SEND_WITH_IMM>(),
        [
            Self::new::<IBV_WR_RDMA_READ, ONE_SGE>(),
            Self::UNUSUAL,
            Self::new::<IBV_WR_RDMA_READ, SGE_LIST>(),
        ],
        [
            Self::new::<IBV_WR_ATOMIC_CMP_AND_SWP, ONE_SGE>(),
            Self::UNUSUAL,
            Self::UNUSUAL,
        ],
        [
            Self::new::<IBV_WR_ATOMIC_FETCH_AND_ADD, ONE_SGE>(),
            Self::UNUSUAL,
            Self::UNUSUAL,
        ],
    ];

    /// It leaves every request to [`add_any`].
    const UNUSUAL: Self = Self {
        post_one: post_unusual::<T>,
        add_alike: |_, first, _| first,
    };

    const fn new<const OPCODE: c_uint, const FORM: Form>() -> Self {
        Self {
            post_one: post_one::<T, OPCODE, FORM>,
            add_alike: add_alike::<T, OPCODE, FORM>,
        }
    }

    const fn sends<const OPCODE: c_uint>() -> [Self; 3] {
        [
            Self::new::<OPCODE, ONE_SGE>(),
            Self::new::<OPCODE, INLINE>(),
            Self::new::<OPCODE, SGE_LIST>(),
        ]
    }

    #[inline(always)]
    fn of(c: &ibv_send_wr) -> Option<&'static Self> {
        Some(&Self::ALL.get(c.opcode as usize)?[form(c)])
    }
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe { post(qp, first, bad_wr, OnRefusal::SendEarlier) }
}

/// As [`post_send`], but if a request is refused none is sent.
#[inline(always)]
pub(super) unsafe fn post_all_or_none(qp: *mut ibv_qp, first: *mut ibv_send_wr) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe { post(qp, first, std::ptr::null_mut(), OnRefusal::SendNone) }
}

#[inline(always)]
unsafe fn post(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
    on_refusal: OnRefusal,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        let Ok(object) = Qp::of(qp) else {
            return refuse_qp(qp, first, bad_wr);
        };
        if object.qp_type == IBV_QPT_RC {
            return post_on::<Rc>(object, first, bad_wr, on_refusal);
        }
        // With a second test for equality, the compiler would not try RC first.
        match object.qp_type > IBV_QPT_UC {
            true => post_on::<Ud>(object, first, bad_wr, on_refusal),
            false => post_on::<Uc>(object, first, bad_wr, on_refusal),
        }
    }
}

/// Says what is wrong with `qp`. With the signature of its caller, it is reached by a jump.
#[cold]
#[inline(never)]
unsafe extern "C" fn refuse_qp(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        posting(qp, bad_wr, || {
            Qp::of(qp).map(drop).map_err(|error| (error, first))
        })
    }
}

/// Most lists are one usual request, and are spared a loop.
#[inline(always)]
unsafe fn post_on<T: Opcodes>(
    object: &Qp,
    first: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
    on_refusal: OnRefusal,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        match first
            .as_ref()
            .filter(|c| c.next.is_null())
            .and_then(Kind::<T>::of)
        {
            Some(kind) => (kind.post_one)(object, first, bad_wr),
            None => post_list::<T>(object, first, bad_wr, on_refusal),
        }
    }
}

/// To wait for the lock, or to say why a request is refused, is left to [`post_list`].
unsafe extern "C" fn post_one<T: Opcodes, const OPCODE: c_uint, const FORM: Form>(
    object: &Qp,
    only: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller vouches for it, and has seen the request.
    unsafe {
        let sent = caught(
            #[inline(always)]
            move || {
                let queues = &mut *object.queues.try_lock()?;
                // It has no buffers to drop, and a drop would keep its counts in memory.
                let mut batch = ManuallyDrop::new(T::qp(queues)?.batch());
                add_as::<T, OPCODE, FORM>(&mut batch, &*only, object)?;
                ManuallyDrop::into_inner(batch).submit();
                Some(())
            },
        );
        match sent {
            Ok(Some(())) => 0,
            Ok(None) => {
                cold_path();
                post_unusual::<T>(object, only, bad_wr)
            }
            Err(error) => fail(object.c(), error),
        }
    }
}

unsafe extern "C" fn post_unusual<T: Opcodes>(
    object: &Qp,
    only: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe { post_list::<T>(object, only, bad_wr, OnRefusal::SendEarlier) }
}

/// Adds `c`, which is of this kind, if that can be done quickly.
#[inline(always)]
unsafe fn add_as<T: Opcodes, const OPCODE: c_uint, const FORM: Form>(
    batch: &mut Batch<T>,
    c: &ibv_send_wr,
    object: &Qp,
) -> Option<()> {
    let count = match FORM {
        SGE_LIST => c.num_sge,
        INLINE if c.num_sge != 1 => return None,
        _ => 1,
    };
    // SAFETY: the caller vouches for it.
    unsafe {
        let send = SendWr {
            c,
            opcode: OPCODE,
            is_inline: FORM == INLINE,
            sges: sges(c.sg_list, count, batch.max_sge()).ok()?,
            is_quick: true,
        };
        add(batch, send, object).ok()
    }
}

/// Adds the requests from `next` on that are of this kind, and returns the first that it has not.
unsafe fn add_alike<T: Opcodes, const OPCODE: c_uint, const FORM: Form>(
    batch: &mut Batch<T>,
    mut next: *mut ibv_send_wr,
    object: &Qp,
) -> *mut ibv_send_wr {
    // SAFETY: the caller vouches for it.
    unsafe {
        while let Some(c) = next.as_ref()
            && c.opcode == OPCODE
            && is_inline(c) == (FORM == INLINE)
            && (FORM != ONE_SGE || c.num_sge == 1)
            && add_as::<T, OPCODE, FORM>(batch, c, object).is_some()
        {
            next = c.next;
        }
    }
    next
}

#[inline(never)]
unsafe extern "C" fn post_list<T: Opcodes>(
    object: &Qp,
    first: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
    on_refusal: OnRefusal,
) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe {
        posting(
            object.c(),
            bad_wr,
            #[inline(always)]
            move || {
                let queues = &mut *object.queues.lock();
                let (qp, mut next) = (T::qp(queues).ok_or((Errno::INVAL, first))?, first);
                loop {
                    match send_list(qp.batch(), next, on_refusal, object) {
                        // A QP that the card has failed takes sends, to flush them, even if it was
                        // never ready.
                        Err((Errno::INVAL, rest))
                            if (qp.notice_early_failure())
                                .map_err(|error| (error.into(), rest))? =>
                        {
                            next = rest;
                        }
                        posted => return posted,
                    }
                }
            },
        )
    }
}

/// Sends the list that starts at `first`. An error comes with the first request that is not sent.
#[inline(always)]
unsafe fn send_list<T: Opcodes>(
    mut batch: Batch<T>,
    first: *mut ibv_send_wr,
    on_refusal: OnRefusal,
    object: &Qp,
) -> Posted<ibv_send_wr> {
    let (mut next, mut posted) = (first, Ok(()));
    // SAFETY: the caller vouches for it.
    unsafe {
        while let Some(c) = next.as_ref() {
            if let Some(kind) = Kind::<T>::of(c)
                && let rest = (kind.add_alike)(&mut batch, next, object)
                && rest != next
            {
                next = rest;
                continue;
            }
            cold_path();
            if let Err(error) = add_any(&mut batch, c, object) {
                if let OnRefusal::SendNone = on_refusal {
                    batch.cancel();
                    return Err((error, first));
                }
                posted = Err((error, next));
                break;
            }
            next = c.next;
        }
    }
    batch.submit();
    posted
}
