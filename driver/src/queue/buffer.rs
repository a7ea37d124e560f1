//! Memory that is either yours or the card's, and never both.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::sge::{EncodedSge, NO_DEVICE, Sge, Span};
use crate::error::{Result, within};
use crate::pci::Dma;

/// Registered memory that no peer can reach: a slice of bytes while you have it.
///
/// Posting moves it into the queue, and its [`Completion`](crate::Completion) hands it back. A
/// request uses all of its [length](Buffer::set_len). For scatter-gather, [chain](Buffer::chain)
/// several: they are posted, and come back, as one.
pub struct Buffer(ManuallyDrop<Box<Inner>>);

struct Inner {
    span: Span,
    /// The span, encoded for a WQE.
    sge: EncodedSge,
    /// The bytes of the chain from here on, saturated.
    chain_bytes: u32,
    /// The device of all of those links, if they have one and none is empty; else [`NO_DEVICE`].
    chain_on: u32,
    /// The same, if this is also the last.
    single_on: u32,
    next: Option<Buffer>,
    start: NonNull<u8>,
    capacity: u32,
    /// Keeps the memory registered.
    _region: Arc<dyn Send + Sync>,
}

// SAFETY: a buffer owns its bytes, as a `Box` does.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

impl Buffer {
    /// Cuts `memory`, a region that nothing else uses, into buffers like `first`, `stride` apart.
    pub(crate) fn cut(
        memory: &Dma,
        first: Span,
        stride: usize,
        region: Arc<dyn Send + Sync>,
    ) -> Vec<Self> {
        let bytes = first.bytes;
        assert!(bytes as usize <= stride);
        let buffer = |offset: usize| {
            let start = memory.part(offset, bytes as usize).start();
            let address = first.address + offset as u64;
            let span = Span { address, ..first };
            Self(ManuallyDrop::new(Box::new(Inner {
                span,
                sge: span.encode(),
                chain_bytes: bytes,
                chain_on: span.device,
                single_on: span.device,
                next: None,
                start,
                capacity: bytes,
                _region: region.clone(),
            })))
        };
        (0..memory.len()).step_by(stride).map(buffer).collect()
    }

    /// The size that it was made with.
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Sets how many bytes it shows, and the next request uses. The bytes themselves stay.
    pub fn set_len(&mut self, bytes: usize) -> Result<()> {
        within("a buffer's length", bytes, 0, self.0.capacity)?;
        self.0.span.bytes = bytes as u32;
        self.0.refresh();
        Ok(())
    }

    /// Adds `next`, with all that is chained to it, to the end of this buffer's chain.
    pub fn chain(&mut self, next: Self) {
        let mut link = &mut **self.0;
        loop {
            link.count_in(&next.0);
            match link.next {
                Some(ref mut later) => link = &mut later.0,
                None => return link.next = Some(next),
            }
        }
    }

    /// Takes off the rest of the chain.
    pub fn unchain(&mut self) -> Option<Self> {
        let rest = self.0.next.take();
        self.0.refresh();
        rest
    }

    /// This buffer, and those chained to it.
    #[inline(always)]
    pub fn links(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |buffer| buffer.0.next.as_ref())
    }

    /// Each link's span and SGE. Unlike [`Self::links`] it does not take this handle's address,
    /// which would keep the handle in memory during a post.
    #[inline(always)]
    pub(crate) fn parts(&self) -> impl Iterator<Item = (Span, Sge<'_>)> {
        let links = std::iter::successors(Some(&**self.0), |link| Some(&**link.next.as_ref()?.0));
        links.map(|link| (link.span, Sge::Kept(&link.sge)))
    }

    /// The chain's bytes, if `device` can take the SGEs of its [`Self::parts`] as they are.
    #[inline(always)]
    pub(crate) fn chain_bytes_on(&self, device: u32) -> Option<u32> {
        (self.0.chain_on == device).then_some(self.0.chain_bytes)
    }

    #[inline(always)]
    pub(crate) fn single_sge_on(&self, device: u32) -> Option<(Sge<'_>, u32)> {
        (self.0.single_on == device).then_some((Sge::Kept(&self.0.sge), self.0.span.bytes))
    }
}

impl Inner {
    #[inline]
    fn refresh(&mut self) {
        let Span { bytes, device, .. } = self.span;
        let device = if bytes > 0 { device } else { NO_DEVICE };
        self.sge = self.span.encode();
        (self.chain_bytes, self.chain_on, self.single_on) = (bytes, device, device);
        if let Some(next) = self.next.take() {
            self.count_in(&next.0);
            self.next = Some(next);
        }
    }

    /// Records that the chain from `rest` on comes after this link.
    #[inline]
    fn count_in(&mut self, rest: &Self) {
        self.chain_bytes = self.chain_bytes.saturating_add(rest.chain_bytes);
        self.single_on = NO_DEVICE;
        if self.chain_on != rest.chain_on {
            self.chain_on = NO_DEVICE;
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: vfio-ioctls asks that no reference cover mapped memory, because a device may
        // write it. This memory has no remote right, its key is never shown, and a request names it
        // only while the buffer is out of the user's hands, so the card has no cause to.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr(), self.0.span.bytes as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no two buffers overlap.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.span.bytes as usize) }
    }
}

impl Drop for Buffer {
    /// So small that it is always inlined. If it were called, whatever holds a buffer and might be
    /// dropped by a panic would have to be kept in memory.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Frees a chain link by link, since recursion would overflow the stack on a long one.
#[inline(never)]
#[expect(clippy::boxed_local, reason = "the box is what it frees")]
fn free(mut inner: Box<Inner>) {
    while let Some(mut next) = inner.next.take() {
        inner.next = next.unchain();
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Buffer")?;
        f.debug_list()
            .entries(self.links().map(|buffer| buffer.len()))
            .finish()
    }
}
