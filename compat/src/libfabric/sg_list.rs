//! The scatter/gather list of a transfer.

#![allow(unsafe_code)]

use libc::iovec;
use uhca::{Mr, RawInline, RawSpan, RawSpans};

use super::errors::TOO_LONG;
use super::info::IOV_LIMIT;
use crate::boundary::{Errno, Result};

/// The SGEs that a datagram's receive adds to the program's: one for the GRH, and one for any excess.
pub const EXTRA_SGES: usize = 2;
const GRH_BYTES: u32 = 40;

pub struct SgList {
    /// The program's SGEs start at index 1, and have an `lkey` of 0 if it gave no descriptor.
    sges: [RawSpan; IOV_LIMIT + EXTRA_SGES],
    count: usize,
    pub bytes: usize,
}

impl SgList {
    /// # Safety
    ///
    /// The memory must be readable during the call that posts it. Each descriptor must be null, or
    /// that of a region which the program leaves to the card until the transfer ends.
    pub unsafe fn new(vector: &[iovec], descriptors: &[usize]) -> Result<Self> {
        Errno::INVAL.unless(vector.len() <= IOV_LIMIT)?;
        let mut sg_list = Self {
            sges: [RawSpan::default(); _],
            count: 0,
            bytes: 0,
        };
        for (index, iov) in vector.iter().enumerate() {
            if iov.iov_len == 0 {
                continue;
            }
            Errno::INVAL.unless(!iov.iov_base.is_null())?;
            TOO_LONG.unless(iov.iov_len <= uhca::Span::MAX_BYTES as usize)?;
            sg_list.count += 1;
            sg_list.bytes = sg_list.bytes.saturating_add(iov.iov_len);
            sg_list.sges[sg_list.count] = RawSpan {
                address: iov.iov_base.expose_provenance() as u64,
                bytes: iov.iov_len as u32,
                lkey: descriptors.get(index).map_or(0, |&key| key as u32),
            };
        }
        Ok(sg_list)
    }

    /// The list, for the driver to copy inline into the WQE.
    pub fn inline(&self) -> RawInline<'_> {
        // SAFETY: `new`'s caller vouches for the memory.
        unsafe { RawInline::new(&self.sges[1..=self.count]) }
    }

    /// The list, for the card to read or write.
    pub fn registered(&self) -> Result<RawSpans<'_>> {
        let sges = &self.sges[1..=self.count];
        Errno::INVAL.unless(sges.iter().all(|sge| sge.lkey != 0))?;
        // SAFETY: `new`'s caller vouches for the keys.
        Ok(unsafe { RawSpans::new(sges) })
    }

    /// The list for a datagram's receive, whose GRH and whatever does not fit go to `scratch`.
    pub fn with_scratch(&mut self, scratch: &Mr) -> Result<RawSpans<'_>> {
        self.registered()?;
        let scratch_sge = |bytes| RawSpan {
            address: scratch.remote().address,
            bytes,
            lkey: scratch.remote().rkey,
        };
        self.sges[0] = scratch_sge(GRH_BYTES);
        self.sges[self.count + 1] = scratch_sge(scratch.size() as u32);
        // SAFETY: as in `registered`, and the card may write an `Mr` at any time.
        Ok(unsafe { RawSpans::new(&self.sges[..self.count + EXTRA_SGES]) })
    }
}

/// The length of a datagram that a receive [with scratch SGEs](SgList::with_scratch) has taken.
pub fn datagram_bytes(received: u32) -> usize {
    received.saturating_sub(GRH_BYTES) as usize
}
