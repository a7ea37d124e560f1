//! Posting and polling, which the header's inline functions reach through a context's table.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

use uhca::{
    Batch, Connected, Qpn, RawInline, RawSpan, RawSpans, Rc, Remote, Request, Transport, Trigger,
    Uc, Ud,
};

use crate::boundary::{Errno, Result, errno, list, negative, put};
use crate::process::lock;
use crate::verbs::abi::*;
use crate::verbs::cq::Cq;
use crate::verbs::domain::Ah;
use crate::verbs::qp::{Qp, Queues, on_any};
use crate::verbs::srq::Srq;

pub const OPERATIONS: ibv_context_ops = ibv_context_ops {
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

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, entries: *mut ibv_wc) -> c_int {
    // SAFETY: the module's contract.
    negative(|| unsafe {
        let cq = Cq::of(cq)?;
        if most <= 0 || entries.is_null() {
            return Errno::INVAL.unless(most == 0).map(|()| 0);
        }
        let room = std::slice::from_raw_parts_mut(entries.cast::<MaybeUninit<_>>(), most as usize);
        Ok(lock(&cq.queue).poll(room)? as c_int)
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

/// Runs `post`, which moves `next` along a list. If it fails, `refused` gets where it had come to.
///
/// # Safety
///
/// The module's contract.
#[inline(always)]
unsafe fn posting<R>(
    mut next: *mut R,
    refused: *mut *mut R,
    post: impl FnOnce(&mut *mut R) -> Result,
) -> c_int {
    // SAFETY: the caller vouches for it. Many programs do not want to know, and pass null.
    errno(|| post(&mut next).inspect_err(|_| _ = unsafe { put(refused, next) }))
}

/// A request's gather or scatter list.
///
/// # Safety
///
/// The module's contract.
#[inline(always)]
unsafe fn spans<'a>(first: *const ibv_sge, count: c_int) -> Result<&'a [RawSpan]> {
    // SAFETY: the caller vouches for it, and the two structs are laid out alike.
    unsafe { list(first.cast(), count) }
}

/// Passes each receive from `next` on to `post`, and stops at the first that is refused.
///
/// # Safety
///
/// The module's contract.
#[inline(always)]
unsafe fn each_receive(
    next: &mut *mut ibv_recv_wr,
    mut post: impl FnMut(RawSpans, u64) -> Result,
) -> Result {
    // SAFETY: the caller vouches for the list, and the program for the memory that it names.
    unsafe {
        while let Some(receive) = next.as_ref() {
            let sink = RawSpans::new(spans(receive.sg_list, receive.num_sge)?);
            post(sink, receive.wr_id)?;
            *next = receive.next;
        }
    }
    Ok(())
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        posting(first, refused, |next| {
            let mut queues = lock(&Qp::of(qp)?.queues);
            let mut batch = on_any!(&mut *queues, qp => qp.receive_batch());
            let outcome = each_receive(next, |sink, id| Ok(batch.receive(sink, id)?));
            batch.submit();
            outcome
        })
    }
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        posting(first, refused, |next| {
            let mut queue = lock(&Srq::of(srq)?.queue);
            each_receive(next, |sink, id| Ok(queue.post(sink, id)?))
        })
    }
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        posting(first, refused, |next| {
            let record = Qp::of(qp)?;
            on_any!(&mut *lock(&record.queues), qp => send_all(qp.batch(), next, record.send_flags))
        })
    }
}

/// Sends the requests from `next` on, up to the first that is refused, each with `flags` added.
///
/// # Safety
///
/// The module's contract.
#[inline(always)]
unsafe fn send_all<T: Opcodes>(
    mut batch: Batch<T>,
    next: &mut *mut ibv_send_wr,
    flags: c_uint,
) -> Result {
    let mut outcome = Ok(());
    // SAFETY: the caller vouches for it.
    while let Some(send) = unsafe { next.as_ref() } {
        let flags = send.send_flags | flags;
        let mut request = Request::new(send.wr_id).signalled(flags & IBV_SEND_SIGNALED != 0);
        if flags & IBV_SEND_SOLICITED != 0 {
            request = request.solicited();
        }
        if flags & IBV_SEND_FENCE != 0 {
            request = request.fenced();
        }
        // SAFETY: as above.
        outcome = unsafe { T::add(&mut batch, send, request) };
        if outcome.is_err() {
            break;
        }
        *next = send.next;
    }
    batch.submit();
    outcome
}

/// Evaluates `$add` with the data of the request `$send`, inline or not.
macro_rules! with_source {
    ($send:ident, $source:ident => $add:expr) => {{
        let spans = spans($send.sg_list, $send.num_sge)?;
        Ok(if $send.send_flags & IBV_SEND_INLINE == 0 {
            let $source = RawSpans::new(spans);
            $add?
        } else {
            let $source = RawInline::new(spans);
            $add?
        })
    }};
}

/// `request`, with the immediate of `send` if its opcode is `carrier`.
#[inline(always)]
fn with_immediate(request: Request, send: &ibv_send_wr, carrier: c_uint) -> Request {
    match send.opcode == carrier {
        true => request.immediate(u32::from_be(send.imm_data)),
        false => request,
    }
}

#[inline(always)]
fn remote(address: u64, rkey: u32) -> Remote {
    Remote { address, rkey }
}

/// What each transport makes of a send request.
trait Opcodes: Transport + Sized {
    /// # Safety
    ///
    /// The module's contract, by which the opcode says what the union holds.
    unsafe fn add(batch: &mut Batch<Self>, send: &ibv_send_wr, request: Request) -> Result;
}

/// [`Opcodes::add`] for sends and writes.
///
/// # Safety
///
/// As for that.
#[inline(always)]
unsafe fn add_outgoing<T: Connected>(
    batch: &mut Batch<T>,
    send: &ibv_send_wr,
    request: Request,
) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        match send.opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                let target = remote(send.wr.rdma.remote_addr, send.wr.rdma.rkey);
                let request = with_immediate(request, send, IBV_WR_RDMA_WRITE_WITH_IMM);
                with_source!(send, source => batch.write(source, target, request))
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                let request = with_immediate(request, send, IBV_WR_SEND_WITH_IMM);
                with_source!(send, source => batch.send(source, request))
            }
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_SEND_WITH_INV => Err(Errno::OPNOTSUPP),
            _ => Err(Errno::INVAL),
        }
    }
}

impl Opcodes for Rc {
    #[inline(always)]
    unsafe fn add(batch: &mut Batch<Self>, send: &ibv_send_wr, request: Request) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            let sink = || spans(send.sg_list, send.num_sge).map(|spans| RawSpans::new(spans));
            let operand = |atomic: &ibv_wr_atomic| remote(atomic.remote_addr, atomic.rkey);
            Ok(match send.opcode {
                IBV_WR_RDMA_READ => {
                    let source = remote(send.wr.rdma.remote_addr, send.wr.rdma.rkey);
                    batch.read(sink()?, source, request)?
                }
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    let atomic @ ibv_wr_atomic {
                        compare_add, swap, ..
                    } = &send.wr.atomic;
                    batch.compare_swap(sink()?, operand(atomic), *compare_add, *swap, request)?
                }
                IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    let atomic = &send.wr.atomic;
                    batch.fetch_add(sink()?, operand(atomic), atomic.compare_add, request)?
                }
                _ => add_outgoing(batch, send, request)?,
            })
        }
    }
}

impl Opcodes for Uc {
    #[inline(always)]
    unsafe fn add(batch: &mut Batch<Self>, send: &ibv_send_wr, request: Request) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { add_outgoing(batch, send, request) }
    }
}

impl Opcodes for Ud {
    #[inline(always)]
    unsafe fn add(batch: &mut Batch<Self>, send: &ibv_send_wr, request: Request) -> Result {
        Errno::INVAL.unless(matches!(send.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM))?;
        let request = with_immediate(request, send, IBV_WR_SEND_WITH_IMM);
        // SAFETY: the caller vouches for it.
        unsafe {
            let to = send.wr.ud;
            let (address, qpn) = (&Ah::of(to.ah)?.inner, Qpn::new(to.remote_qpn));
            with_source!(send, source => batch.send_to(source, address, qpn, to.remote_qkey, request))
        }
    }
}
