//! From one `ibv_send_wr` to a request in a batch.

use std::ffi::c_uint;

use uhca::{
    Batch, Connected, Qpn, Quick, RawInline, RawSpan, RawSpans, Rc, Remote, Request, Transport, Uc,
    Ud,
};

use super::data_path::sges;
use super::mw::{add_local, require_card};
use crate::boundary::{Errno, Result};
use crate::ibverbs::abi::*;
use crate::ibverbs::domain::Ah;
use crate::ibverbs::qp::{Qp, Queues};

/// An `ibv_send_wr`, with what decides how it is written. Where any of that is a constant, the code
/// for the other cases falls away.
#[derive(Clone, Copy)]
pub struct SendWr<'a> {
    pub c: &'a ibv_send_wr,
    pub opcode: c_uint,
    pub is_inline: bool,
    pub sges: &'a [RawSpan],
    /// Whether its data is to be [`Quick`].
    pub is_quick: bool,
}

#[inline(always)]
pub fn is_inline(c: &ibv_send_wr) -> bool {
    c.send_flags & IBV_SEND_INLINE != 0
}

impl<'a> SendWr<'a> {
    #[inline(always)]
    pub unsafe fn of(c: &'a ibv_send_wr, max_sge: u32) -> Result<Self> {
        Ok(Self {
            c,
            opcode: c.opcode,
            is_inline: is_inline(c),
            // SAFETY: the caller vouches for it.
            sges: unsafe { sges(c.sg_list, c.num_sge, max_sge) }?,
            is_quick: false,
        })
    }
}

/// Adds `send`, with the flags of `qp` added to its own.
///
/// With no optimiser to drop the other cases, inlining this for each kind makes megabytes of code.
#[cfg_attr(not(debug_assertions), inline(always))]
pub unsafe fn add<T: Opcodes>(batch: &mut Batch<T>, send: SendWr, qp: &Qp) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe { T::add(batch, send, request_of(send.c, qp.send_flags)) }
}

/// As [`add`], also for a request that binds or invalidates a memory window.
#[inline(never)]
pub unsafe fn add_any<T: Opcodes>(batch: &mut Batch<T>, c: &ibv_send_wr, qp: &Qp) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        let send = SendWr::of(c, batch.max_sge())?;
        match c.opcode {
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_SEND_WITH_INV => {
                require_card(c, qp.card)?;
                T::add_for_window(batch, send, request_of(c, qp.send_flags))
            }
            _ => add(batch, send, qp),
        }
    }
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

/// Evaluates `$add` with the data of the request `$send` as a `$raw`.
macro_rules! with_data {
    ($send:ident as $raw:ident, $data:ident => $add:expr) => {{
        let $data = $raw::new($send.sges);
        Ok(if $send.is_quick {
            let $data = Quick($data);
            $add?
        } else {
            $add?
        })
    }};
}

/// The same, inline or not as the request says.
macro_rules! with_source {
    ($send:ident, $source:ident => $add:expr) => {
        match $send.is_inline {
            true => with_data!($send as RawInline, $source => $add),
            false => with_data!($send as RawSpans, $source => $add),
        }
    };
}

#[inline(always)]
fn with_immediate(request: Request, send: &ibv_send_wr) -> Request {
    request.immediate(u32::from_be(send.imm_data))
}

#[inline(always)]
fn remote(address: u64, rkey: u32) -> Remote {
    Remote { address, rkey }
}

/// What each transport makes of a send request.
pub trait Opcodes: Transport + Sized {
    /// The QP, if it is of this transport and not destroyed.
    fn qp(queues: &mut Queues) -> Option<&mut uhca::Qp<Self>>;

    /// # Safety
    ///
    /// The module's contract, by which the opcode says what the union holds.
    unsafe fn add(batch: &mut Batch<Self>, send: SendWr, request: Request) -> Result;

    /// # Safety
    ///
    /// As for [`Opcodes::add`].
    unsafe fn add_for_window(_: &mut Batch<Self>, _: SendWr, _: Request) -> Result {
        Err(Errno::INVAL)
    }
}

/// [`Opcodes::add`] for sends and writes.
///
/// # Safety
///
/// As for [`Opcodes::add`].
#[inline(always)]
unsafe fn add_outgoing<T: Connected>(
    batch: &mut Batch<T>,
    send: SendWr,
    request: Request,
) -> Result {
    // SAFETY: the caller vouches for it.
    unsafe {
        let target = || remote(send.c.wr.rdma.remote_addr, send.c.wr.rdma.rkey);
        match send.opcode {
            IBV_WR_RDMA_WRITE => {
                with_source!(send, source => batch.write(source, target(), request))
            }
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                let request = with_immediate(request, send.c);
                with_source!(send, source => batch.write(source, target(), request))
            }
            IBV_WR_SEND => with_source!(send, source => batch.send(source, request)),
            IBV_WR_SEND_WITH_IMM => {
                let request = with_immediate(request, send.c);
                with_source!(send, source => batch.send(source, request))
            }
            _ => Err(Errno::INVAL),
        }
    }
}

impl Opcodes for Rc {
    #[inline(always)]
    fn qp(queues: &mut Queues) -> Option<&mut uhca::Qp<Self>> {
        let Queues::Rc(qp) = queues else { return None };
        Some(qp)
    }

    #[inline(always)]
    unsafe fn add(batch: &mut Batch<Self>, send: SendWr, request: Request) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            let operand = |atomic: &ibv_wr_atomic| remote(atomic.remote_addr, atomic.rkey);
            match send.opcode {
                IBV_WR_RDMA_READ => {
                    let source = remote(send.c.wr.rdma.remote_addr, send.c.wr.rdma.rkey);
                    with_data!(send as RawSpans, sink => batch.read(sink, source, request))
                }
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    let atomic @ ibv_wr_atomic {
                        compare_add, swap, ..
                    } = &send.c.wr.atomic;
                    with_data!(send as RawSpans, sink => batch.compare_swap(sink, operand(atomic), *compare_add, *swap, request))
                }
                IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    let atomic = &send.c.wr.atomic;
                    with_data!(send as RawSpans, sink => batch.fetch_add(sink, operand(atomic), atomic.compare_add, request))
                }
                _ => add_outgoing(batch, send, request),
            }
        }
    }

    unsafe fn add_for_window(batch: &mut Batch<Self>, send: SendWr, request: Request) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe {
            if send.opcode != IBV_WR_SEND_WITH_INV {
                return add_local(batch, send.c, request);
            }
            with_source!(send, source => batch.send_invalidating(source, send.c.imm_data, request))
        }
    }
}

impl Opcodes for Uc {
    #[inline(always)]
    fn qp(queues: &mut Queues) -> Option<&mut uhca::Qp<Self>> {
        let Queues::Uc(qp) = queues else { return None };
        Some(qp)
    }

    #[inline(always)]
    unsafe fn add(batch: &mut Batch<Self>, send: SendWr, request: Request) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { add_outgoing(batch, send, request) }
    }

    unsafe fn add_for_window(batch: &mut Batch<Self>, send: SendWr, request: Request) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { add_local(batch, send.c, request) }
    }
}

impl Opcodes for Ud {
    #[inline(always)]
    fn qp(queues: &mut Queues) -> Option<&mut uhca::Qp<Self>> {
        let Queues::Ud(qp) = queues else { return None };
        Some(qp)
    }

    #[inline(always)]
    unsafe fn add(batch: &mut Batch<Self>, send: SendWr, request: Request) -> Result {
        let request = match send.opcode {
            IBV_WR_SEND => request,
            IBV_WR_SEND_WITH_IMM => with_immediate(request, send.c),
            _ => return Err(Errno::INVAL),
        };
        // SAFETY: the caller vouches for it.
        unsafe {
            let to = send.c.wr.ud;
            let (address, qpn) = (Ah::of(to.ah)?, Qpn::new(to.remote_qpn));
            with_source!(send, source => batch.send_to(source, address, qpn, to.remote_qkey, request))
        }
    }
}
