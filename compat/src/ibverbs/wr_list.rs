//! The requests that `ibv_wr_*` builds, until they are posted as one list.

use std::ffi::c_uint;

use super::abi::*;
use crate::boundary::{Errno, Result};

/// A list of work requests in the making. Its vectors are reused from one list to the next.
#[derive(Default)]
pub struct WrList {
    requests: Vec<ibv_send_wr>,
    /// All the requests' SGEs, in order. An inline request has one, with only its length.
    sges: Vec<ibv_sge>,
    inline: Vec<u8>,
    /// The first error, kept for `ibv_wr_complete`, as the calls that build return none.
    error: Option<Errno>,
}

impl WrList {
    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        self.inline.clear();
        self.error = None;
    }

    /// Makes a `change`, unless one has failed.
    pub fn attempt(&mut self, change: impl FnOnce(&mut Self) -> Result) {
        if self.error.is_none() {
            self.error = change(self).err();
        }
    }

    pub fn add(&mut self, request: ibv_send_wr, cap: &ibv_qp_cap) -> Result {
        Errno::NOMEM.unless(self.requests.len() < cap.max_send_wr as usize)?;
        self.requests.push(request);
        Ok(())
    }

    pub fn last(&mut self) -> Result<&mut ibv_send_wr> {
        self.requests.last_mut().ok_or(Errno::INVAL)
    }

    /// Gives the last request `sges` and `flags`, unless it has data already.
    fn give(&mut self, sges: &[ibv_sge], flags: c_uint) -> Result {
        let last = self.last()?;
        Errno::INVAL.unless(last.num_sge == 0)?;
        last.num_sge = sges.len().try_into()?;
        last.send_flags |= flags;
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    pub fn set_sges(&mut self, sges: &[ibv_sge], cap: &ibv_qp_cap) -> Result {
        Errno::NOMEM.unless(sges.len() <= cap.max_send_sge as usize)?;
        self.give(sges, 0)
    }

    /// The buffers are copied now, as the program may use their memory again at once.
    pub fn set_inline<'a>(
        &mut self,
        buffers: impl Iterator<Item = Result<&'a [u8]>>,
        cap: &ibv_qp_cap,
    ) -> Result {
        Errno::INVAL.unless(
            self.last()?.opcode <= IBV_WR_SEND_WITH_IMM
                || self.last()?.opcode == IBV_WR_SEND_WITH_INV,
        )?;
        let mut length = 0;
        for buffer in buffers {
            let buffer = buffer?;
            Errno::NOMEM.unless(buffer.len() <= (cap.max_inline_data - length) as usize)?;
            length += buffer.len() as u32;
            self.inline.extend_from_slice(buffer);
        }
        let whole = ibv_sge {
            length,
            ..Default::default()
        };
        self.give(&[whole], IBV_SEND_INLINE)
    }

    /// The requests, each pointing to its data until the next change.
    pub fn finish(&mut self) -> Result<&[ibv_send_wr]> {
        self.error.map_or(Ok(()), Err)?;
        let (mut sges, mut inline) = (&mut self.sges[..], &self.inline[..]);
        for request in &mut self.requests {
            let own = (sges.split_off_mut(..request.num_sge as usize)).ok_or(Errno::IO)?;
            if request.send_flags & IBV_SEND_INLINE != 0 {
                let bytes = inline
                    .split_off(..own[0].length as usize)
                    .ok_or(Errno::IO)?;
                own[0].addr = bytes.as_ptr().expose_provenance() as u64;
            }
            request.sg_list = own.as_mut_ptr();
        }
        Ok(&self.requests)
    }
}
