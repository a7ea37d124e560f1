//! Moving payload between a burst and registered memory.

use std::ops::Range;

use uhca_fw_cmds::context::{QpContext, Rights};
use uhca_fw_cmds::wqe::DataSegment;

use super::burst::{Payload, Target};
use crate::card::Chip;
use crate::card::memory::{Access, Denied};

/// An access that failed. If the driver is to blame, that is on record.
pub struct Refused;

impl Target {
    pub fn access(self, qp: &QpContext, right: fn(&Rights) -> bool) -> Access {
        Access {
            key: self.rkey,
            pd: qp.pd,
            qpn: Some(qp.number),
            address: self.address,
            bytes: self.bytes,
            right,
        }
    }

    /// The `bytes` that come after the first `skipped`.
    pub fn part(self, skipped: u32, bytes: u32) -> Self {
        Self {
            address: self.address.wrapping_add(skipped.into()),
            bytes,
            ..self
        }
    }
}

/// The accesses that cover `range` of a gather or scatter list.
fn accesses(
    list: &[DataSegment],
    pd: u32,
    range: Range<u64>,
    right: fn(&Rights) -> bool,
) -> impl Iterator<Item = Access> {
    let mut start: u64 = 0;
    list.iter().filter_map(move |segment| {
        let here = start;
        start += u64::from(segment.bytes);
        let (from, to) = (range.start.max(here), range.end.min(start));
        let address = segment.address.wrapping_add(from - here);
        (from < to).then(|| Access {
            key: segment.lkey,
            pd,
            address,
            bytes: (to - from) as u32,
            qpn: None,
            right,
        })
    })
}

impl Chip {
    #[cold]
    fn refuse(&mut self, key: u32, denied: Denied) -> Refused {
        denied.blame(
            &mut self.rules,
            format_args!("the region with key {key:#x}"),
        );
        Refused
    }

    /// Checks an access without making it. An empty one needs no key.
    #[inline(always)]
    pub(super) fn permit(&self, access: Access) -> Result<(), Refused> {
        if access.bytes == 0 {
            return Ok(());
        }
        self.memory.permit(access).map(drop).map_err(|_| Refused)
    }

    #[inline(always)]
    pub(super) fn lend(&mut self, access: Access, payload: &mut Payload) -> Result<(), Refused> {
        if access.bytes == 0 {
            return Ok(());
        }
        let host = &self.memory.host;
        let result = (self.memory).runs(
            access,
            #[inline(always)]
            move |iova, len| payload.borrow(host, iova, len),
        );
        result.map_err(|denied| self.refuse(access.key, denied))
    }

    /// Fills `access` with the payload from `start` on.
    #[inline(always)]
    pub(super) fn store(
        &mut self,
        access: Access,
        payload: &Payload,
        mut start: usize,
    ) -> Result<(), Refused> {
        if access.bytes == 0 {
            return Ok(());
        }
        let host = &*self.memory.host;
        let result = self.memory.runs(
            access,
            #[inline(always)]
            move |iova, len| {
                start += len;
                payload.copy_to(start - len..start, host, iova)
            },
        );
        result.map_err(|denied| self.refuse(access.key, denied))
    }

    /// Replaces the 8 bytes of `access` as `change` says, and returns what they were.
    pub(super) fn update(
        &mut self,
        access: Access,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, Refused> {
        let mut original = 0;
        let result = self.memory.runs(access, |iova, _| {
            original = self.memory.host.update(iova, &change)?;
            Ok(())
        });
        result.map_err(|denied| self.refuse(access.key, denied))?;
        Ok(original)
    }

    /// Borrows `range` of a gather list.
    #[inline(always)]
    pub(super) fn gather(
        &mut self,
        list: &[DataSegment],
        pd: u32,
        range: Range<u32>,
        payload: &mut Payload,
    ) -> Result<(), Refused> {
        let range = range.start.into()..range.end.into();
        for access in accesses(list, pd, range, |rights| rights.local_read) {
            self.lend(access, payload)?;
        }
        Ok(())
    }

    /// Stores a payload at `offset` of a scatter list, which has room for it.
    #[inline(always)]
    pub(super) fn scatter(
        &mut self,
        list: &[DataSegment],
        pd: u32,
        offset: u32,
        payload: &Payload,
    ) -> Result<(), Refused> {
        let range = offset.into()..u64::from(offset) + u64::from(payload.len());
        let mut start = 0;
        for access in accesses(list, pd, range, |rights| rights.local_write) {
            self.store(access, payload, start)?;
            start += access.bytes as usize;
        }
        Ok(())
    }
}
