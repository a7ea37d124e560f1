//! From a send ring to requests in common terms.

mod request;

use uhca_fw_cmds::context::QpContext;
use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::wqe::{self, SendOpcode, UNIT_BYTES};
use uhca_fw_cmds::{Family, mlx4};

use super::memory::{Denied, Memory, Ring};
use super::mlx4::OwnedCursor;
use super::mthca::LinkedCursor;
use super::resources::Chip;
use super::seeded::{Counted, Prefetched};
use crate::rules::{Named, Rule};
pub use request::{Local, Request, Spares};

/// Room for the largest WQE.
pub type WqeBytes = [u8; wqe::MAX_UNITS * UNIT_BYTES];

/// What a family's ring says of a WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// What its CQE calls it.
    pub id: u32,
    pub opcode: SendOpcode,
    pub fence: bool,
    pub units: u8,
}

pub struct SendRing {
    pub name: Named,
    pub buffer: Ring,
    start: u32,
    pub entries: u32,
    pub stride: u32,
    /// The entries past the last request that the card may prefetch.
    pub headroom: u32,
}

impl SendRing {
    /// Where request number `count` is.
    pub fn offset(&self, count: u32) -> u32 {
        self.start
            .wrapping_add((count & (self.entries - 1)) * self.stride)
    }

    #[inline(always)]
    pub fn address(&self, memory: &Memory, count: u32) -> Result<u64, Denied> {
        memory.ring_entry(self.buffer, self.offset(count), self.stride, |rights| {
            rights.local_read
        })
    }

    /// The bytes that a WQE which claims `units` can have.
    pub fn room_for(&self, units: u8) -> usize {
        (usize::from(units.max(1)) * UNIT_BYTES).min(self.stride as usize)
    }
}

pub enum Cursor {
    Linked(LinkedCursor),
    Owned(OwnedCursor),
}

pub struct SendQueue {
    pub(super) ring: SendRing,
    pub(super) cursor: Cursor,
    early: Prefetched,
    wqe: Box<WqeBytes>,
}

impl SendQueue {
    pub fn new(chip: &mut Chip, context: &QpContext, start: u32) -> Self {
        let (qpn, stride) = (context.number, UNIT_BYTES << context.log_send_stride);
        let prefetches = chip.family == Family::Mlx4 && !context.no_prefetch;
        let ring = SendRing {
            name: Named("QP", qpn),
            buffer: chip.qp_ring(context),
            start,
            entries: 1 << context.log_send_entries,
            stride: stride as u32,
            headroom: if prefetches {
                mlx4::headroom(stride)
            } else {
                0
            },
        };
        let cursor = match chip.family {
            Family::Mthca => {
                let record = chip.record(context.send_record, context.uar, qpn, RecordKind::SEND);
                chip.check_first_count(ring.name, record, 0);
                chip.watch_record(record, Counted::Sends(qpn));
                Cursor::Linked(LinkedCursor::new(record))
            }
            Family::Mlx4 => Cursor::Owned(OwnedCursor::new(chip, &ring)),
        };
        if chip.is_seeded() {
            chip.watch.add_send_ring(&chip.memory, qpn, &ring);
        }
        Self {
            ring,
            cursor,
            early: Prefetched::new(chip.budget.work.clone()),
            wqe: Box::new([0; size_of::<WqeBytes>()]),
        }
    }

    pub fn entries(&self) -> usize {
        self.ring.entries as usize
    }

    /// Reads early all that is handed over, after the host has `stored` at an offset and address.
    pub(super) fn notice(&mut self, chip: &mut Chip, stored: Option<(u32, u64)>) {
        let (ring, early) = (&self.ring, &mut self.early);
        // A ring that cannot be read is reported when its requests are fetched.
        let _ = match &self.cursor {
            Cursor::Linked(cursor) => cursor.prefetch(chip, ring, early, stored),
            Cursor::Owned(cursor) => cursor.prefetch(&chip.memory, ring, early, stored.is_some()),
        };
    }

    /// Takes the next request, if the host has handed one over. Those before it are `unended`.
    #[inline(always)]
    pub fn fetch(
        &mut self,
        chip: &mut Chip,
        context: &QpContext,
        unended: usize,
    ) -> Result<Option<Box<Request>>, Denied> {
        let (ring, wqe) = (&self.ring, &mut *self.wqe);
        let (count, head) = match &mut self.cursor {
            Cursor::Linked(cursor) => (cursor.fetched(), cursor.fetch(chip, ring, wqe)?),
            Cursor::Owned(cursor) => (cursor.fetched, cursor.fetch(&chip.memory, ring, wqe)?),
        };
        let Some(mut head) = head else {
            return Ok(None);
        };
        if chip.is_seeded() {
            self.early
                .prefer(&mut chip.rules, ring, count, &mut head, wqe);
        }
        if ring.headroom > 0 && unended as u32 + ring.headroom >= ring.entries {
            let SendRing {
                entries, stride, ..
            } = ring;
            let detail = format_args!(
                "{} of its {entries} WQEs of {stride} bytes are in use",
                unended + 1
            );
            chip.rules.broke(Rule::Headroom, ring.name, detail);
        }
        let mut request = chip.spares.take(&head);
        let wqe = &wqe[..ring.room_for(head.units)];
        chip.trace(
            Kind::Send(context.service, head.opcode),
            context.number,
            wqe,
        );
        request.flaw = if wqe.len() == usize::from(head.units) * UNIT_BYTES {
            request.parse(chip, context, wqe).err()
        } else {
            Some(Syndrome::LOCAL_QP_OPERATION)
        };
        request.pay(&chip.budget.work);
        Ok(Some(request))
    }
}
