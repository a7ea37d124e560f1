//! Scatter/gather entries (SGEs): the local memory of a request.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::wqe::DataSegment;
use zerocopy::IntoBytes;

use super::buffer::Buffer;
use super::request::Reason;
use crate::error::Result;
use crate::pci::{RingEntry, WordPair};

/// The id of no device, as devices are numbered from 1.
pub(crate) const NO_DEVICE: u32 = 0;

/// An SGE, encoded as a WQE's data segment.
pub(crate) type EncodedSge = [WordPair; 2];

/// An SGE to post. It is not empty: silicon may take a length of 0 for 2 GiB.
#[derive(Clone, Copy)]
pub(crate) enum Sge<'a> {
    /// It is in memory, and moves in one piece.
    Kept(&'a EncodedSge),
    /// It is in registers.
    Fresh(EncodedSge),
}

impl Sge<'_> {
    #[inline(always)]
    pub fn pairs(self) -> EncodedSge {
        match self {
            Self::Kept(&pairs) | Self::Fresh(pairs) => pairs,
        }
    }

    #[inline(always)]
    pub fn write(self, wqe: RingEntry<'_>, offset: usize) {
        match self {
            Self::Kept(pairs) => wqe.write(offset, pairs.as_bytes()),
            Self::Fresh(pairs) => wqe.store_pairs(offset, &pairs),
        }
    }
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
        WordPair::all(sge.encode())
    }

    /// The span's SGE and length, unless it is empty.
    #[inline(always)]
    pub(crate) fn sge(&self) -> Option<(Sge<'static>, u32)> {
        (self.bytes > 0).then_some((Sge::Fresh(self.encode()), self.bytes))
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
    /// Whether it has [`Self::inline`] bytes in place of SGEs.
    const IS_INLINE: bool = false;
    /// Whether it is taken to be any device's.
    const IS_RAW: bool = false;
    /// Whether it is to be refused where posting it would take a call.
    const IS_QUICK: bool = false;

    /// The data's SGE and length, if it has just one and `device` can use that. This spares most
    /// requests a loop.
    #[inline(always)]
    fn single_sge(&self, _device: u32) -> Option<(Sge<'_>, u32)> {
        None
    }

    /// Its spans, for a queue of `device`.
    #[inline(always)]
    fn spans(&self, _device: u32) -> impl Iterator<Item = Span> {
        std::iter::empty()
    }

    /// Passes its SGEs to `write`, and returns their bytes. It gives up if `write` does, or if the
    /// spans need the care that [`write_spans`] takes.
    #[inline(always)]
    fn write_usual(&self, device: u32, mut write: impl WriteSge) -> Option<u32> {
        let mut sum = 0;
        each_unrolled(
            self.spans(device),
            #[inline(always)]
            |index, span| {
                if !(1..=Span::MAX_BYTES).contains(&span.bytes) || span.device != device {
                    return None;
                }
                sum += u64::from(span.bytes);
                write(index, Sge::Fresh(span.encode()))
            },
        )?;
        Some(sum.try_into().unwrap_or(u32::MAX))
    }

    /// Its inline bytes, unless they are more than `most`. Pieces are joined in `room`.
    #[inline(always)]
    fn inline<'a>(&'a self, _most: u32, _room: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        Some(&[])
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        None
    }
}

/// Puts the SGE with an index in a WQE, unless that has no room for it.
pub(crate) trait WriteSge: FnMut(u32, Sge<'_>) -> Option<()> {}

impl<F: FnMut(u32, Sge<'_>) -> Option<()>> WriteSge for F {}

/// Passes `items` and their indexes to `each`, until that fails. For as many as a send's first
/// block holds, the index is a constant, and so is all that follows from an SGE's place.
#[inline(always)]
fn each_unrolled<T>(
    mut items: impl Iterator<Item = T>,
    mut each: impl FnMut(u32, T) -> Option<()>,
) -> Option<()> {
    const UNROLLED: u32 = 3;
    for index in 0..UNROLLED {
        let Some(item) = items.next() else {
            return Some(());
        };
        each(index, item)?;
    }
    let mut index = UNROLLED;
    #[expect(
        clippy::explicit_counter_loop,
        reason = "a zip is set up even if none is left"
    )]
    for item in items {
        std::hint::cold_path();
        each(index, item)?;
        index += 1;
    }
    Some(())
}

/// Passes the SGEs of any `spans` to `write`, and returns how many there were, and their bytes. A
/// span that is empty is left out, and one that is too long is cut.
pub(super) fn write_spans(
    spans: impl Iterator<Item = Span>,
    device: u32,
    most: u32,
    mut write: impl FnMut(u32, Sge<'_>),
) -> Result<(u32, u32), Reason> {
    let (mut count, mut sum) = (0, 0);
    for mut span in spans.filter(|span| span.bytes > 0) {
        // Another card's key could stand for anything here, a buffer in use included.
        if span.device != device {
            return Err(Reason::OtherDevice);
        }
        if count == most {
            return Err(Reason::TooManySges { most });
        }
        span.bytes = span.bytes.min(Span::MAX_BYTES);
        write(count, Sge::Fresh(span.encode()));
        (count, sum) = (count + 1, span.bytes.saturating_add(sum));
    }
    Ok((count, sum))
}

impl Data for Buffer {
    #[inline(always)]
    fn single_sge(&self, device: u32) -> Option<(Sge<'_>, u32)> {
        self.single_sge_on(device)
    }

    #[inline(always)]
    fn spans(&self, _: u32) -> impl Iterator<Item = Span> {
        self.parts().map(|(span, _)| span)
    }

    #[inline(always)]
    fn write_usual(&self, device: u32, write: impl WriteSge) -> Option<u32> {
        let bytes = self.chain_bytes_on(device)?;
        each_unrolled(self.parts().map(|(_, sge)| sge), write).map(|()| bytes)
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        Some(self)
    }
}

impl Data for Inline<'_> {
    const IS_INLINE: bool = true;

    #[inline(always)]
    fn inline<'a>(&'a self, most: u32, _: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        (self.0.len() <= most as usize).then_some(self.0)
    }
}

/// Those that hold their spans give copies, so that the spans can stay in registers.
macro_rules! lists_of_spans {
    ($([$($generics:tt)*] $ty:ty => |$list:pat_param| $spans:expr;)*) => {$(
        impl<$($generics)*> Data for $ty {
            #[inline(always)]
            fn spans(&self, _: u32) -> impl Iterator<Item = Span> {
                let &$list = self;
                $spans.into_iter()
            }

            #[inline(always)]
            fn single_sge(&self, device: u32) -> Option<(Sge<'_>, u32)> {
                let mut spans = self.spans(device);
                match (spans.next(), spans.next()) {
                    (Some(span), None) if span.device == device => span.sge(),
                    _ => None,
                }
            }
        }

        impl<$($generics)*> Source for $ty {}
        impl<$($generics)*> Sink for $ty {}
    )*};
}

lists_of_spans! {
    [] () => |_| None;
    [] Span => |span| Some(span);
    [] &[Span] => |spans| spans.iter().copied();
    [const N: usize] [Span; N] => |spans| spans;
}

impl Source for Buffer {}
impl Sink for Buffer {}
impl Source for Inline<'_> {}
