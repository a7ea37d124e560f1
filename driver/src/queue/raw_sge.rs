//! SGE lists as C has them, for callers that answer for the memory themselves.

#![allow(unsafe_code)]

use super::sge::{Data, Sge, Sink, Source, Span};

/// An address, a length and a key, laid out as an `ibv_sge` is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[doc(alias = "ibv_sge")]
pub struct RawSpan {
    /// The span's first byte.
    pub address: u64,
    /// The span's length. In [`RawSpans`] it is cut to [`Span::MAX_BYTES`].
    pub bytes: u32,
    /// The L_Key of the span's region.
    pub lkey: u32,
}

impl RawSpan {
    #[inline(always)]
    fn span(&self, device: u32) -> Span {
        Span {
            address: self.address,
            bytes: self.bytes,
            lkey: self.lkey,
            device,
        }
    }
}

/// A gather or scatter list that only the card checks.
#[derive(Clone, Copy, Debug)]
pub struct RawSpans<'a>(&'a [RawSpan]);

impl<'a> RawSpans<'a> {
    /// The list is copied when it is posted.
    ///
    /// # Safety
    ///
    /// As for [`Span::from_raw`], for each span, on the device of whichever queue it is posted to.
    #[inline(always)]
    pub unsafe fn new(spans: &'a [RawSpan]) -> Self {
        Self(spans)
    }
}

impl Data for RawSpans<'_> {
    const IS_RAW: bool = true;

    #[inline(always)]
    fn single_sge(&self, device: u32) -> Option<(Sge<'_>, u32)> {
        let [span] = self.0 else { return None };
        let span = span.span(device);
        ((1..=Span::MAX_BYTES).contains(&span.bytes))
            .then_some((Sge::Fresh(span.encode()), span.bytes))
    }

    #[inline(always)]
    fn spans(&self, device: u32) -> impl Iterator<Item = Span> {
        self.0.iter().map(move |span| span.span(device))
    }
}

/// Inline data that is gathered from the host's addresses. The keys are not used.
#[derive(Clone, Copy, Debug)]
pub struct RawInline<'a>(&'a [RawSpan]);

impl<'a> RawInline<'a> {
    /// The bytes are copied when it is posted.
    ///
    /// # Safety
    ///
    /// Each span that is not empty must be memory that a `&'a [u8]` could cover.
    #[inline(always)]
    pub unsafe fn new(spans: &'a [RawSpan]) -> Self {
        Self(spans)
    }

    /// The bytes of one of its spans that is not empty.
    #[inline(always)]
    fn piece(self, span: &RawSpan) -> &'a [u8] {
        let start = std::ptr::with_exposed_provenance(span.address as usize);
        // SAFETY: the caller of `new` has promised it.
        unsafe { std::slice::from_raw_parts(start, span.bytes as usize) }
    }

    /// The bytes, if they are in one piece and at most `most`.
    #[inline(always)]
    fn whole(self, most: u32) -> Option<&'a [u8]> {
        match self.0 {
            [span] if span.bytes.wrapping_sub(1) < most => Some(self.piece(span)),
            _ => None,
        }
    }

    #[inline(never)]
    fn join(self, most: u32, room: &mut Vec<u8>) -> Option<&[u8]> {
        room.clear();
        for span in self.0.iter().filter(|span| span.bytes > 0) {
            let piece = self.piece(span);
            (piece.len() <= most as usize - room.len()).then(|| room.extend_from_slice(piece))?;
        }
        Some(room)
    }
}

impl Data for RawInline<'_> {
    const IS_INLINE: bool = true;

    #[inline(always)]
    fn inline<'a>(&'a self, most: u32, room: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        self.whole(most).or_else(|| self.join(most, room))
    }
}

/// Raw data that is added to a batch with no call, which leaves the caller's registers alone.
///
/// It is refused where any data would be, and also if it has a span that is empty or too long, or is
/// inline and not one span; if its receive queue is traced; or if its SRQ's WQEs must be linked anew.
/// The reason is always [`NotQuick`](super::Reason::NotQuick): post the data again without this.
/// Such a refusal does not excuse dropping the batch.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Quick<R>(pub R);

impl Data for Quick<RawSpans<'_>> {
    const IS_RAW: bool = true;
    const IS_QUICK: bool = true;

    #[inline(always)]
    fn single_sge(&self, device: u32) -> Option<(Sge<'_>, u32)> {
        self.0.single_sge(device)
    }

    #[inline(always)]
    fn spans(&self, device: u32) -> impl Iterator<Item = Span> {
        self.0.spans(device)
    }
}

impl Data for Quick<RawInline<'_>> {
    const IS_INLINE: bool = true;
    const IS_QUICK: bool = true;

    #[inline(always)]
    fn inline<'a>(&'a self, most: u32, _: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        self.0.whole(most)
    }
}

impl Source for RawSpans<'_> {}
impl Sink for RawSpans<'_> {}
impl Source for RawInline<'_> {}
impl Source for Quick<RawSpans<'_>> {}
impl Sink for Quick<RawSpans<'_>> {}
impl Source for Quick<RawInline<'_>> {}
