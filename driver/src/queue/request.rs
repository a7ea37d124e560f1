//! What goes with a send request, and what comes back if it is not taken.

use super::buffer::Buffer;
use super::sge::Data;

/// A send request's id and flags. A plain `u64` stands for a signalled request with that id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) fence: bool,
    /// It waits for every earlier request, as those on windows must.
    pub(crate) in_order: bool,
    pub(crate) immediate: Option<u32>,
}

impl Request {
    /// A signalled request whose completion carries `id`.
    #[inline(always)]
    pub const fn new(id: u64) -> Self {
        Self {
            id,
            signalled: true,
            solicited: false,
            fence: false,
            in_order: false,
            immediate: None,
        }
    }

    /// Whether the card is to report its success, which costs it a write.
    ///
    /// An unsignalled request keeps its place in the queue until a later one completes. It then
    /// yields a completion only if it has a [`Buffer`] to return. Failure is always reported, and
    /// the card is always asked to report the request that fills the queue.
    #[inline(always)]
    pub const fn signalled(self, signalled: bool) -> Self {
        Self { signalled, ..self }
    }

    /// Raises the receiver's event even if its CQ is armed for solicited completions only.
    #[inline(always)]
    pub const fn solicited(self) -> Self {
        Self {
            solicited: true,
            ..self
        }
    }

    /// Holds the request back until earlier reads and atomics have completed.
    #[inline(always)]
    pub const fn fenced(self) -> Self {
        Self {
            fence: true,
            ..self
        }
    }

    /// Passes `value` to the receiver's completion. A write with one takes a receive, as a send
    /// does. No other request can have one.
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
    fn from(id: u64) -> Self {
        Self::new(id)
    }
}

/// A request that was not posted. Those before it in its batch are still there, to submit or cancel.
#[derive(Debug, thiserror::Error)]
#[error("the request was not posted: {reason}")]
#[non_exhaustive]
pub struct Refused {
    /// Why.
    pub reason: Reason,
    /// Its buffer, if it had one.
    pub buffer: Option<Buffer>,
}

impl Refused {
    #[inline(always)]
    pub(crate) fn new(reason: Reason, data: impl Data) -> Self {
        Self {
            reason,
            buffer: data.into_buffer(),
        }
    }
}

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each message says what its variant and fields are"
)]
pub enum Reason {
    #[error("the queue is full; poll its CQ to make room, or make it deeper")]
    QueueFull,
    #[error("it has more than {most} segments; use fewer, or make the queue with room for more")]
    TooManySegments { most: u32 },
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
}

/// What a request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// The opening of a window.
    Bind,
    /// The closing of a window.
    Invalidate,
    /// A receive.
    Receive,
    /// A receive that a write with an immediate took. Its buffer is untouched.
    ReceiveRdmaWithImm,
}

impl Operation {
    #[inline(always)]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }
}
