//! From a list of `ibv_send_wr` to a batch.

use std::ffi::{c_int, c_uint};

use uhca::{Batch, Connected, Qpn, RawInline, RawSpans, Rc, Remote, Request, Transport, Uc, Ud};

use super::windows::add_local;
use super::work::{lone_span, posting, spans};
use crate::boundary::{Errno, Result};
use crate::process::lock;
use crate::verbs::abi::*;
use crate::verbs::domain::Ah;
use crate::verbs::qp::{Qp, Queues, on_any};

/// How [`send_all`] leaves a window's request to [`send_rest`], so that other lists pay nothing for it.
const FOR_WINDOWS: Errno = Errno::OPNOTSUPP;

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the module's contract.
    unsafe {
        posting(first, refused, |next| {
            let record = Qp::of(qp)?;
            let queues = &mut *lock(&record.queues);
            // Most lists have one request, and are spared the loop.
            if let (Queues::Rc(qp), Some(send)) = (&mut *queues, first.as_ref())
                && send.next.is_null()
            {
                let mut batch = qp.batch();
                if add_plain(&mut batch, send, record.send_flags).is_some() {
                    batch.submit();
                    return Ok(());
                }
            }
            // A copy, so that the short way need not keep `next` in memory.
            let mut reached = first;
            send_list(queues, &mut reached, record.send_flags).inspect_err(|_| *next = reached)
        })
    }
}

/// The short way, for a send, write or read that has one segment, and no flag but for its
/// completion. `None` if it is another kind, or is refused.
///
/// # Safety
///
/// The module's contract, by which the opcode says what the union holds.
#[inline(always)]
unsafe fn add_plain(batch: &mut Batch<Rc>, send: &ibv_send_wr, flags: c_uint) -> Option<()> {
    let flags = send.send_flags | flags;
    if flags & !IBV_SEND_SIGNALED != 0 {
        return None;
    }
    let request = Request::new(send.wr_id).signalled(flags != 0);
    // SAFETY: the caller vouches for the request, and the program for the memory that it names.
    unsafe {
        let data = lone_span(send.sg_list, send.num_sge)?;
        let far = || remote(send.wr.rdma.remote_addr, send.wr.rdma.rkey);
        match send.opcode {
            IBV_WR_RDMA_WRITE => batch.write(data, far(), request).ok(),
            IBV_WR_SEND => batch.send(data, request).ok(),
            IBV_WR_RDMA_READ => batch.read(data, far(), request).ok(),
            _ => None,
        }
    }
}

/// Sends a list if all of it takes the short way, and else none of it.
///
/// # Safety
///
/// The module's contract.
#[inline(never)]
unsafe fn send_plain(qp: &mut uhca::Qp<Rc>, mut next: *const ibv_send_wr, flags: c_uint) -> bool {
    let mut batch = qp.batch();
    // SAFETY: the caller vouches for it.
    unsafe {
        while let Some(send) = next.as_ref() {
            if add_plain(&mut batch, send, flags).is_none() {
                return false;
            }
            next = send.next;
        }
    }
    batch.submit();
    true
}

/// [`send_all`], on any transport.
///
/// # Safety
///
/// The module's contract.
#[inline(never)]
unsafe fn send_list(queues: &mut Queues, next: &mut *mut ibv_send_wr, flags: c_uint) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        if let (Queues::Rc(qp), Some(first)) = (&mut *queues, next.as_ref())
            && !first.next.is_null()
            && send_plain(qp, first, flags)
        {
            return Ok(());
        }
        match on_any!(&mut *queues, qp => send_all(qp.batch(), next, flags)) {
            Ok(()) => Ok(()),
            Err(refusal) => send_rest(queues, next, flags, refusal),
        }
    }
}

/// Goes on from a request that [`send_all`] has stopped at with `refusal`.
///
/// # Safety
///
/// The module's contract.
#[cold]
#[inline(never)]
unsafe fn send_rest(
    queues: &mut Queues,
    next: &mut *mut ibv_send_wr,
    flags: c_uint,
    mut refusal: Errno,
) -> Result {
    // SAFETY: the caller vouches for it, and the list has the request that was refused.
    unsafe {
        while refusal == FOR_WINDOWS {
            let outcome = send_for_window(queues, &**next, flags).and_then(|()| {
                *next = (**next).next;
                on_any!(&mut *queues, qp => send_all(qp.batch(), next, flags))
            });
            match outcome {
                Ok(()) => return Ok(()),
                Err(again) => refusal = again,
            }
        }
        refusal.unless(refusal == Errno::INVAL)?;
        flush_if_failed(queues, next, flags)
    }
}

/// A QP that the card has failed takes sends, to flush them, even if it was never ready to send.
///
/// # Safety
///
/// The module's contract.
#[cold]
#[inline(never)]
unsafe fn flush_if_failed(
    queues: &mut Queues,
    next: &mut *mut ibv_send_wr,
    flags: c_uint,
) -> Result {
    Errno::INVAL.unless(on_any!(&mut *queues, qp => qp.notice_early_failure()?))?;
    // SAFETY: the caller vouches for it.
    unsafe { send_list(queues, next, flags) }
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
        // SAFETY: as above.
        outcome = unsafe { T::add(&mut batch, send, request_of(send, flags)) };
        if outcome.is_err() {
            break;
        }
        *next = send.next;
    }
    batch.submit();
    outcome
}

#[inline(always)]
fn request_of(send: &ibv_send_wr, flags: c_uint) -> Request {
    let flags = send.send_flags | flags;
    let mut request = Request::new(send.wr_id).signalled(flags & IBV_SEND_SIGNALED != 0);
    if flags & IBV_SEND_SOLICITED != 0 {
        request = request.solicited();
    }
    if flags & IBV_SEND_FENCE != 0 {
        request = request.fenced();
    }
    request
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

/// Sends one request that opens or closes a window.
///
/// # Safety
///
/// The module's contract.
unsafe fn send_for_window(queues: &mut Queues, send: &ibv_send_wr, flags: c_uint) -> Result {
    let request = request_of(send, flags);
    // SAFETY: the caller vouches for it.
    unsafe {
        match queues {
            Queues::Rc(qp) if send.opcode == IBV_WR_SEND_WITH_INV => alone(
                qp.batch(),
                |batch| with_source!(send, source => batch.send_invalidating(source, send.imm_data, request)),
            ),
            Queues::Rc(qp) => alone(qp.batch(), |batch| add_local(batch, send, request)),
            Queues::Uc(qp) => alone(qp.batch(), |batch| add_local(batch, send, request)),
            Queues::Ud(_) | Queues::Destroyed => Err(Errno::INVAL),
        }
    }
}

fn alone<T: Transport>(mut batch: Batch<T>, add: impl FnOnce(&mut Batch<T>) -> Result) -> Result {
    add(&mut batch).map(|()| batch.submit())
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
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_SEND_WITH_INV => Err(FOR_WINDOWS),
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
            match send.opcode {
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
            }
        }
        Ok(())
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
            let (address, qpn) = (Ah::of(to.ah)?, Qpn::new(to.remote_qpn));
            with_source!(send, source => batch.send_to(source, address, qpn, to.remote_qkey, request))
        }
    }
}
