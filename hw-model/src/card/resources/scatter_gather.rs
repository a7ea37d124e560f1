//! Moving payload between a burst and registered memory.

use std::ops::Range;

use uhca_fw_cmds::context::{QpContext, Rights};
use uhca_fw_cmds::wqe::DataSegment;

use super::Chip;
use crate::card::memory::{Access, Denied};
use crate::host::{Held, Payload, Writer};
use crate::link::Target;

/// An access that failed. If the driver is to blame, that is on record.
pub struct Refused;

/// A burst's share of the message that is arriving.
pub struct Part<'a> {
    pub payload: &'a Payload,
    /// Where it starts in the message.
    pub offset: u32,
    pub last: bool,
    pub held: &'a mut Held,
}

impl Part<'_> {
    /// The range of the message that it has the bytes for.
    #[inline(always)]
    fn range(&mut self) -> Range<u64> {
        if self.offset == 0 {
            self.held.clear();
        }
        let offset = u64::from(self.offset);
        offset - self.held.backlog() as u64..offset + u64::from(self.payload.len())
    }
}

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
    pub fn permit(&self, access: Access) -> Result<(), Refused> {
        if access.bytes == 0 {
            return Ok(());
        }
        self.memory.permit(access).map(drop).map_err(|_| Refused)
    }

    #[inline(always)]
    pub fn lend(&mut self, access: Access, payload: &mut Payload) -> Result<(), Refused> {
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

    /// Borrows `range` of a message of `total` bytes, with its overhang, by calls of `lend`.
    pub fn lend_part(
        &mut self,
        range: Range<u32>,
        total: u32,
        payload: &mut Payload,
        lend: impl Fn(&mut Self, Range<u32>, &mut Payload) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        lend(self, range.clone(), payload)?;
        if let rest @ 1.. = payload.rest_of_word().min(total - range.end) {
            let mut next = Payload::default();
            lend(self, range.end..range.end + rest, &mut next)?;
            payload.load_last_word(&next);
        }
        Ok(())
    }

    /// Stores a part in the `accesses` that cover its range.
    #[inline(always)]
    fn fill(
        &mut self,
        mut accesses: impl Iterator<Item = Access>,
        part: Part<'_>,
    ) -> Result<(), Refused> {
        let mut writer = Writer::new(&self.memory.host, part.held, part.payload);
        let result = accesses.try_for_each(
            #[inline(always)]
            |access| {
                let added = self.memory.runs(
                    access,
                    #[inline(always)]
                    |iova, len| writer.add(iova, len),
                );
                added.map_err(|denied| (access.key, denied))
            },
        );
        if part.last {
            writer.finish();
        } else {
            *part.held = writer.pause();
        }
        result.map_err(|(key, denied)| self.refuse(key, denied))
    }

    /// Stores a part of the message that `whole` has room for.
    #[inline(always)]
    pub fn store(&mut self, whole: Access, mut part: Part<'_>) -> Result<(), Refused> {
        let Range { start, end } = part.range();
        let access = Access {
            address: whole.address.wrapping_add(start),
            bytes: (end - start) as u32,
            ..whole
        };
        self.fill((start < end).then_some(access).into_iter(), part)
    }

    /// Replaces the 8 bytes of `access` as `change` says, and returns what they were.
    pub fn update(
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
    pub fn gather(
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

    /// Stores a part of the message that a scatter list has room for.
    #[inline(always)]
    pub fn scatter(
        &mut self,
        list: &[DataSegment],
        pd: u32,
        mut part: Part<'_>,
    ) -> Result<(), Refused> {
        let accesses = accesses(list, pd, part.range(), |rights| rights.local_write);
        self.fill(accesses, part)
    }
}
