//! The program's memory that a transfer names.

#![allow(unsafe_code)]

use libc::iovec;
use uhca::{Mr, RawInline, RawSpan, RawSpans};

use super::errors::TOO_LONG;
use super::info::MAX_PIECES;
use crate::boundary::{Errno, Result};

/// What a datagram's receive adds to the program's pieces.
pub const MARGINS: usize = 2;
const GRH_BYTES: u32 = 40;

pub struct Pieces {
    /// The program's start at the second, and have a key of 0 if it gave no descriptor.
    spans: [RawSpan; MAX_PIECES + MARGINS],
    count: usize,
    pub bytes: usize,
}

impl Pieces {
    /// # Safety
    ///
    /// The memory must be readable during the call that posts it. Each descriptor must be null, or
    /// that of a region which the program leaves to the card until the transfer ends.
    pub unsafe fn new(vector: &[iovec], descriptors: &[usize]) -> Result<Self> {
        Errno::INVAL.unless(vector.len() <= MAX_PIECES)?;
        let none = RawSpan {
            address: 0,
            bytes: 0,
            lkey: 0,
        };
        let mut pieces = Self {
            spans: [none; _],
            count: 0,
            bytes: 0,
        };
        for (index, piece) in vector.iter().enumerate() {
            if piece.iov_len == 0 {
                continue;
            }
            Errno::INVAL.unless(!piece.iov_base.is_null())?;
            TOO_LONG.unless(piece.iov_len <= uhca::Span::MAX_BYTES as usize)?;
            pieces.count += 1;
            pieces.bytes = pieces.bytes.saturating_add(piece.iov_len);
            pieces.spans[pieces.count] = RawSpan {
                address: piece.iov_base.expose_provenance() as u64,
                bytes: piece.iov_len as u32,
                lkey: descriptors.get(index).map_or(0, |&key| key as u32),
            };
        }
        Ok(pieces)
    }

    /// For the driver to copy into the request.
    pub fn inline(&self) -> RawInline<'_> {
        // SAFETY: `new`'s caller vouches for the memory.
        unsafe { RawInline::new(&self.spans[1..=self.count]) }
    }

    /// For the card to read or write.
    pub fn registered(&self) -> Result<RawSpans<'_>> {
        let spans = &self.spans[1..=self.count];
        Errno::INVAL.unless(spans.iter().all(|span| span.lkey != 0))?;
        // SAFETY: `new`'s caller vouches for the keys.
        Ok(unsafe { RawSpans::new(spans) })
    }

    /// For a datagram, whose GRH and whatever does not fit go to `waste`.
    pub fn with_margins(&mut self, waste: &Mr) -> Result<RawSpans<'_>> {
        self.registered()?;
        let margin = |bytes| RawSpan {
            address: waste.remote().address,
            bytes,
            lkey: waste.remote().rkey,
        };
        self.spans[0] = margin(GRH_BYTES);
        self.spans[self.count + 1] = margin(waste.size() as u32);
        // SAFETY: as in `registered`, and the card may write an `Mr` at any time.
        Ok(unsafe { RawSpans::new(&self.spans[..self.count + MARGINS]) })
    }
}

/// The length of a datagram that a receive [with margins](Pieces::with_margins) has taken.
pub fn datagram_bytes(received: u32) -> usize {
    received.saturating_sub(GRH_BYTES) as usize
}
