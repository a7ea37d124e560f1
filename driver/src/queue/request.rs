//! A work request's id and flags, and why a post was refused.

use super::buffer::Buffer;
use super::sge::Data;

/// A send request's `wr_id` and flags. A plain `u64` stands for a signalled request with that id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[doc(alias("ibv_send_wr", "wr_id"))]
pub struct Request {
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) fence: bool,
    /// The request waits for every earlier one, as those on windows must.
    pub(crate) in_order: bool,
    pub(crate) immediate: Option<u32>,
}

impl Request {
    /// A signalled request whose completion carries `wr_id`.
    #[inline(always)]
    pub const fn new(wr_id: u64) -> Self {
        Self {
            id: wr_id,
            signalled: true,
            solicited: false,
            fence: false,
            in_order: false,
            immediate: None,
        }
    }

    /// Whether the card is to report success (`IBV_SEND_SIGNALED`), which costs it a write.
    ///
    /// An unsignalled request keeps its place in the queue until a later one completes. It then
    /// yields a completion only if it has a [`Buffer`] to return. Failure is always reported, and
    /// the card is always asked to report the request that fills the queue.
    #[inline(always)]
    pub const fn signalled(self, signalled: bool) -> Self {
        Self { signalled, ..self }
    }

    /// Raises the receiver's event even if armed for solicited ones only (`IBV_SEND_SOLICITED`).
    #[inline(always)]
    pub const fn solicited(self) -> Self {
        Self {
            solicited: true,
            ..self
        }
    }

    /// Holds the request back until earlier reads and atomics have completed (`IBV_SEND_FENCE`).
    #[inline(always)]
    pub const fn fenced(self) -> Self {
        Self {
            fence: true,
            ..self
        }
    }

    /// Passes `value` to the receiver's completion (`imm_data`). A write with one takes a receive,
    /// as a send does. No other request can have one.
    #[inline(always)]
    pub const fn immediate(self, value: u32) -> Self {
        Self {
            immediate: Some(value),
            ..self
        }
    }
}

impl From<u64> for Request {
    #[inline(always)]
    fn from(wr_id: u64) -> Self {
        Self::new(wr_id)
    }
}

/// A request that was not posted. Those before it in its batch remain, to submit or cancel.
#[derive(Debug, thiserror::Error)]
#[error("the request was not posted: {reason}")]
#[non_exhaustive]
#[doc(alias = "bad_wr")]
pub struct Refused {
    /// Why.
    pub reason: Reason,
    /// The request's buffer, if it had one.
    pub buffer: Option<Buffer>,
}

impl Refused {
    #[inline(always)]
    pub(crate) fn new<D: Data>(reason: Reason, data: D) -> Self {
        if !D::IS_QUICK {
            super::unsubmitted::note_refusal();
        }
        Self {
            reason: if D::IS_QUICK {
                Reason::NotQuick
            } else {
                reason
            },
            buffer: data.into_buffer(),
        }
    }
}

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum Reason {
    #[error("the queue is full; poll its CQ to make room, or make it deeper")]
    QueueFull,
    #[error("it has more than {most} segments; use fewer, or make the queue with room for more")]
    TooManySges { most: u32 },
    #[error(
        "it has more than {most} bytes of inline data; use a buffer, or raise QpOptions::inline_bytes"
    )]
    InlineTooLong { most: u32 },
    #[error("the QP has not reached a state that takes it; connect the QP first")]
    NotReady,
    #[error("the QP takes its receives from an SRQ; post it there")]
    UsesSrq,
    #[error("its memory or address belongs to another device; make it from this QP's domain")]
    OtherDevice,
    #[error("only a plain send or a write can carry an immediate; leave it out")]
    UnexpectedImmediate,
    #[error("this card does not offer atomics; see Limits::atomics")]
    NoAtomics,
    #[error("this card does not offer memory windows; see Limits::windows")]
    NoWindows,
    #[error("it cannot be posted as Quick data; post the same data without that")]
    #[doc(hidden)]
    NotQuick,
}

/// The kind of a completed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_opcode")]
pub enum Operation {
    /// A send (`IBV_WC_SEND`).
    Send,
    /// An RDMA write (`IBV_WC_RDMA_WRITE`).
    Write,
    /// An RDMA read (`IBV_WC_RDMA_READ`).
    Read,
    /// A compare-and-swap (`IBV_WC_COMP_SWAP`).
    CompareSwap,
    /// A fetch-and-add (`IBV_WC_FETCH_ADD`).
    FetchAdd,
    /// The binding of a window (`IBV_WC_BIND_MW`).
    Bind,
    /// The invalidation of a window (`IBV_WC_LOCAL_INV`).
    Invalidate,
    /// A receive (`IBV_WC_RECV`).
    Receive,
    /// A receive taken by a write (`IBV_WC_RECV_RDMA_WITH_IMM`). Its buffer is untouched.
    ReceiveRdmaWithImm,
}

impl Operation {
    #[inline(always)]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }
}
