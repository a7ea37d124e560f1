//! Scatter/gather entries (SGEs): the local memory of a request.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::wqe::DataSegment;

use super::buffer::Buffer;
use super::request::Reason;
use crate::error::Result;
use crate::pci::WordPair;

/// The id of no device, as devices are numbered from 1.
pub(crate) const NO_DEVICE: u32 = 0;
/// A device id that nothing matches, so that every post takes the slow path.
pub(crate) const NO_FAST_PATH: u32 = u32::MAX;

/// An SGE, encoded as a WQE's data segment.
pub(crate) type EncodedSge = [WordPair; 2];

/// The only SGE of a request, and its length.
pub(crate) struct SingleSge {
    pub sge: EncodedSge,
    pub bytes: u32,
}

/// A range of registered memory, from [`Mr::span`](crate::Mr::span).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_sge")]
pub struct Span {
    pub(crate) address: u64,
    pub(crate) bytes: u32,
    pub(crate) lkey: u32,
    /// Its context's id. Another card's L_Key could name anything on ours, so a post checks this.
    pub(crate) device: u32,
}

impl Span {
    /// The longest that one span, or one [`Buffer`], can be.
    pub const MAX_BYTES: u32 = DataSegment::MAX_BYTES;

    /// The span's length.
    pub fn bytes(&self) -> u32 {
        self.bytes
    }

    #[inline(always)]
    pub(crate) fn encode(&self) -> EncodedSge {
        let Self {
            address,
            bytes,
            lkey,
            ..
        } = *self;
        let sge = DataSegment {
            bytes,
            lkey,
            address,
            ..Default::default()
        };
        WordPair::halves(sge.encode())
    }

    /// The span as a request's only SGE, unless it is empty.
    #[inline(always)]
    pub(crate) fn single(&self) -> Option<SingleSge> {
        (self.bytes > 0).then(|| SingleSge {
            sge: self.encode(),
            bytes: self.bytes,
        })
    }
}

/// Bytes that are copied into the request itself when it is posted, so need no registration.
///
/// They must fit [`QpOptions::inline_bytes`](crate::QpOptions#structfield.inline_bytes).
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_SEND_INLINE")]
pub struct Inline<'a>(pub &'a [u8]);

/// The data of a send or write: a [`Buffer`], a [`Span`], several spans, [`Inline`] bytes, or `()`.
#[expect(private_bounds, reason = "see Data")]
pub trait Source: Data {}

/// Where a receive, read or atomic can put its bytes: any [`Source`] but [`Inline`].
pub trait Sink: Source {}

/// A request's data. Not `pub`, or a bound would let its methods give out a [`Buffer`]'s span.
pub(crate) trait Data: Sized {
    /// Whether it has [`Self::pieces`] in place of spans.
    const IS_INLINE: bool = false;

    fn spans(&self) -> impl Iterator<Item = Span>;

    /// Whether `device` can use one of its spans.
    #[inline(always)]
    fn is_usable_on(span: &Span, device: u32) -> bool {
        span.device == device
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        self.spans()
            .fold(0, |sum, span| sum.saturating_add(span.bytes))
    }

    /// The fast path: the data's SGE, if it has just one and `device` can use that.
    #[inline(always)]
    fn single_sge(&self, _device: u32) -> Option<SingleSge> {
        None
    }

    #[inline(always)]
    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::empty()
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        None
    }

    /// Calls `write` for each span that is not empty, unless there are more than `most`.
    #[inline(always)]
    fn each_sge(
        &self,
        device: u32,
        most: u32,
        mut write: impl FnMut(EncodedSge),
    ) -> Result<(), Reason> {
        // Silicon may take a length of 0 for 2 GiB.
        let spans = self.spans().filter(|span| span.bytes > 0);
        for (count, span) in spans.enumerate() {
            // Another card's key could stand for anything here, a buffer in use included.
            if !Self::is_usable_on(&span, device) {
                return Err(Reason::OtherDevice);
            }
            if count == most as usize {
                return Err(Reason::TooManySges { most });
            }
            write(span.encode());
        }
        Ok(())
    }
}

impl Data for Buffer {
    #[inline(always)]
    fn spans(&self) -> impl Iterator<Item = Span> {
        self.links().map(Buffer::span)
    }

    #[inline(always)]
    fn single_sge(&self, device: u32) -> Option<SingleSge> {
        self.sge_on(device)
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        Some(self)
    }
}

impl Data for Inline<'_> {
    const IS_INLINE: bool = true;

    fn spans(&self) -> impl Iterator<Item = Span> {
        std::iter::empty()
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        self.0.len().try_into().unwrap_or(u32::MAX)
    }

    #[inline(always)]
    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.0)
    }
}

macro_rules! lists_of_spans {
    ($([$($generics:tt)*] $ty:ty => $spans:expr;)*) => {$(
        impl<$($generics)*> Data for $ty {
            #[inline(always)]
            fn spans(&self) -> impl Iterator<Item = Span> {
                let spans: fn(&Self) -> &[Span] = $spans;
                spans(self).iter().copied()
            }

            #[inline(always)]
            fn single_sge(&self, device: u32) -> Option<SingleSge> {
                let spans: fn(&Self) -> &[Span] = $spans;
                let [span] = spans(self) else { return None };
                span.single().filter(|_| span.device == device)
            }
        }

        impl<$($generics)*> Source for $ty {}
        impl<$($generics)*> Sink for $ty {}
    )*};
}

lists_of_spans! {
    [] () => |_| &[];
    [] Span => std::slice::from_ref;
    [] &[Span] => |spans| spans;
    [const N: usize] [Span; N] => |spans| spans;
}

impl Source for Buffer {}
impl Sink for Buffer {}
impl Source for Inline<'_> {}
