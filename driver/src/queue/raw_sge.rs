//! SGE lists as C has them, for callers that answer for the memory themselves.

#![allow(unsafe_code)]

use super::sge::{Data, NO_DEVICE, NO_FAST_PATH, SingleSge, Sink, Source, Span};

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
    fn span(&self) -> Span {
        Span {
            address: self.address,
            bytes: self.bytes.min(Span::MAX_BYTES),
            lkey: self.lkey,
            device: NO_DEVICE,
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
    #[inline(always)]
    fn spans(&self) -> impl Iterator<Item = Span> {
        self.0.iter().map(RawSpan::span)
    }

    #[inline(always)]
    fn is_usable_on(_: &Span, _: u32) -> bool {
        true
    }

    #[inline(always)]
    fn single_sge(&self, device: u32) -> Option<SingleSge> {
        match self.0 {
            [span] if device != NO_FAST_PATH && span.bytes <= Span::MAX_BYTES => {
                span.span().single()
            }
            _ => None,
        }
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
}

impl Data for RawInline<'_> {
    const IS_INLINE: bool = true;

    fn spans(&self) -> impl Iterator<Item = Span> {
        std::iter::empty()
    }

    #[inline(always)]
    fn bytes(&self) -> u32 {
        (self.0.iter()).fold(0, |sum, span| sum.saturating_add(span.bytes))
    }

    #[inline(always)]
    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(|span| span.bytes > 0).map(|span| {
            let start = std::ptr::with_exposed_provenance(span.address as usize);
            // SAFETY: the caller of `new` has promised it.
            unsafe { std::slice::from_raw_parts(start, span.bytes as usize) }
        })
    }
}

impl Source for RawSpans<'_> {}
impl Sink for RawSpans<'_> {}
impl Source for RawInline<'_> {}
