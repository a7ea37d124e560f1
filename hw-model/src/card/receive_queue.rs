//! Receive queues, a QP's own and shared ones.
//!
//! No doorbell announces a receive: the card reads the queue's record when it needs one.

use std::cmp::Ordering;
use std::fmt;

use smallvec::SmallVec;
use uhca_fw_cmds::context::{QpContext, SrqContext};
use uhca_fw_cmds::mthca::{Link, RecordKind};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::wqe::{self, DataSegment, PostedRecord, SrqLink, UNIT_BYTES};
use uhca_fw_cmds::{Family, Layout, Word};
use zerocopy::IntoBytes;

use super::memory::{Denied, Ring, Space};
use super::resources::{Charge, Chip, Queue, Record};
use super::seeded::Counted;
use crate::rules::{Named, Rule};

/// A receive request that the card has taken.
pub struct Receive {
    /// What its CQE calls it.
    pub id: u32,
    /// The domain of its segments.
    pub pd: u32,
    pub segments: SmallVec<[DataSegment; 2]>,
}

pub struct ReceiveRing {
    pub name: Named,
    pub buffer: Ring,
    pub record: Record,
    pd: u32,
    start: u32,
    pub entries: u32,
    stride: u32,
    /// An SRQ's WQEs are a linked list. A QP's own are taken in turn.
    is_list: bool,
    /// The slot of the next WQE.
    next: u32,
    taken: u16,
    /// The next WQEs, with their slots, if a seeded card has read them early.
    early: Queue<(u32, Box<[Word]>, Charge)>,
    /// The WQE that was read last.
    wqe: Box<[Word]>,
}

impl ReceiveRing {
    pub fn of_srq(chip: &mut Chip, number: u32, context: &SrqContext) -> Self {
        let SrqContext { lkey, pd, .. } = *context;
        let mut ring = Self {
            name: Named("SRQ", number),
            buffer: chip.ring((Space::Region { lkey, pd }, 0), (context.pages, 0)),
            record: chip.record(context.record, context.uar, number, RecordKind::SRQ),
            pd: context.pd,
            start: 0,
            entries: 1 << context.log_entries,
            stride: (UNIT_BYTES as u32) << context.log_stride,
            is_list: true,
            next: 0,
            taken: 0,
            early: Queue::default(),
            wqe: blank_wqe(context.log_stride),
        };
        ring.check_links(chip);
        ring
    }

    /// How many receives are posted and not taken.
    #[inline(always)]
    pub(super) fn available(&self, chip: &mut Chip) -> u16 {
        let Some(PostedRecord { count, .. }) = chip.read_record(self.record) else {
            return 0;
        };
        let available = count.wrapping_sub(self.taken);
        let rule = match u32::from(available).cmp(&self.entries) {
            Ordering::Greater => Rule::DoorbellRecord,
            Ordering::Equal if self.is_list => Rule::SrqList,
            _ => return available,
        };
        let detail = format_args!(
            "a receive queue of {} claims {available} receives",
            self.entries
        );
        chip.rules.broke(rule, self.name, detail);
        0
    }

    fn offset(&self, slot: u32) -> u32 {
        (self.start).wrapping_add((slot & (self.entries - 1)) * self.stride)
    }

    #[inline(always)]
    fn read(&mut self, chip: &Chip, slot: u32) -> Result<(), Denied> {
        (chip.memory).read_ring(self.buffer, self.offset(slot), self.wqe.as_mut_bytes())
    }

    fn slot_after(&self, family: Family, slot: u32, wqe: &[Word]) -> u32 {
        if self.is_list {
            SrqLink::decode_for(family, &[wqe[0]]).index(family, self.stride)
        } else {
            (slot + 1) & (self.entries - 1)
        }
    }

    pub(super) fn prefetch(&mut self, chip: &mut Chip) {
        let available = self.available(chip);
        self.read_early(chip, available);
    }

    fn read_early(&mut self, chip: &Chip, available: u16) {
        let account = &chip.budget.work;
        while self.early.len() < available.into()
            && !account.is_tight()
            && self.early.make_room(account)
        {
            let last = self.early.back();
            let slot = last.map_or(self.next, |(slot, wqe, _)| {
                self.slot_after(chip.family, *slot, wqe)
            });
            // A ring that cannot be read is reported when a receive is taken.
            if self.read(chip, slot).is_err() {
                return;
            }
            let charge = account.charge(size_of_val(&*self.wqe));
            self.early.push_back((slot, self.wqe.clone(), charge));
        }
    }

    /// Goes by what was read early of the next WQE, if that has changed since.
    fn prefer_early(&mut self, chip: &mut Chip) {
        let early = self.early.pop_front();
        self.early.trim();
        if let Some((slot, early, _)) = early.filter(|(_, early, _)| *early != self.wqe) {
            let [was, is] =
                [&early, &self.wqe].map(|wqe| Vec::from_iter(self.list(chip.family, wqe)));
            let detail =
                format_args!("receive {slot} had {was:x?} when prefetched, and then {is:x?}");
            chip.rules.broke(Rule::WqeChanged, self.name, detail);
            self.wqe = early;
        }
    }

    /// Takes the next receive, if one is posted, and says how many it leaves.
    pub(super) fn take(
        &mut self,
        chip: &mut Chip,
        into: &mut Option<Receive>,
    ) -> Result<Option<u16>, Denied> {
        let available = self.available(chip);
        if available == 0 {
            return Ok(None);
        }
        let (family, slot) = (chip.family, self.next);
        if chip.is_seeded() {
            self.read_early(chip, available);
        }
        self.read(chip, slot)?;
        if chip.is_seeded() {
            self.prefer_early(chip);
        }
        let kind = if self.is_list {
            Kind::SharedReceive
        } else {
            Kind::Receive
        };
        chip.trace(kind, self.record.queue, self.wqe.as_bytes());
        let id = match family {
            Family::Mthca => self.offset(slot),
            Family::Mlx4 if self.is_list => slot,
            Family::Mlx4 => self.taken.into(),
        };
        (self.next, self.taken) = (
            self.slot_after(family, slot, &self.wqe),
            self.taken.wrapping_add(1),
        );
        let Receive { segments, .. } = into.insert(Receive {
            id,
            pd: self.pd,
            segments: SmallVec::new(),
        });
        (self.list(family, &self.wqe)).for_each(|segment| segments.push(segment));
        self.check(chip, slot, segments);
        Ok(Some(available - 1))
    }

    #[inline]
    fn list(&self, family: Family, wqe: &[Word]) -> impl Iterator<Item = DataSegment> {
        let header_bytes = if self.is_list {
            wqe::CONTROL_BYTES
        } else {
            wqe::receive_header_bytes(family)
        };
        let list = wqe.as_bytes()[header_bytes..].chunks_exact(DataSegment::BYTES);
        list.filter_map(DataSegment::split_from)
            .map(|(segment, _)| segment)
            .take_while(|segment| segment.lkey != DataSegment::END.lkey)
    }

    /// Checks that a new SRQ's list goes through all its WQEs, as the card may follow it early.
    fn check_links(&mut self, chip: &mut Chip) {
        let (mut linked, mut slot) = (vec![false; self.entries as usize], 0);
        while let Some(seen @ false) = linked.get_mut(slot as usize) {
            *seen = true;
            // A ring that cannot be read is reported when a receive is taken.
            if self.read(chip, slot).is_err() {
                return;
            }
            slot = self.slot_after(chip.family, slot, &self.wqe);
        }
        let count = linked.iter().filter(|&&seen| seen).count();
        if count < linked.len() {
            let detail = format_args!("its list goes through {count} of its {} WQEs", self.entries);
            chip.rules.broke(Rule::SrqList, self.name, detail);
        }
    }

    /// Checks the WQE that was just taken from `slot`.
    #[inline]
    fn check(&self, chip: &mut Chip, slot: u32, segments: &[DataSegment]) {
        let family = chip.family;
        let mut broke = |rule: Rule, what: fmt::Arguments<'_>| {
            chip.rules
                .broke(rule, self.name, format_args!("receive {slot} {what}"));
        };
        // iPXE leaves the last entry of an mthca WQE unwritten.
        let spare = family == Family::Mthca
            && !self.is_list
            && segments.len() + 1 == self.stride as usize / UNIT_BYTES;
        if segments[..segments.len() - usize::from(spare)].contains(&DataSegment::default()) {
            broke(
                Rule::ScatterList,
                format_args!("runs on into unwritten entries: {segments:x?}"),
            );
        }
        if self.is_list {
            if self.next >= self.entries || self.next == slot {
                broke(
                    Rule::SrqList,
                    format_args!("of {} links to {}", self.entries, self.next),
                );
            }
        } else if family == Family::Mthca {
            let link = Link::decode(&[self.wqe[0], self.wqe[1]]);
            if link.next * Link::OFFSET_UNIT != self.offset(self.next) || link.units == 0 {
                broke(Rule::ReceiveLink, format_args!("has {link:?}"));
            }
        }
    }
}

fn blank_wqe(log_stride: u8) -> Box<[Word]> {
    vec![Word::ZERO; (UNIT_BYTES << log_stride) / size_of::<Word>()].into()
}

pub enum ReceiveQueue {
    Own(ReceiveRing),
    Shared(u32),
}

impl ReceiveQueue {
    pub fn new(chip: &mut Chip, context: &QpContext, start: u32) -> Self {
        if context.uses_srq {
            return Self::Shared(context.srq);
        }
        let qpn = context.number;
        let ring = ReceiveRing {
            name: Named("QP", qpn),
            buffer: chip.qp_ring(context),
            record: chip.record(
                context.receive_record,
                context.uar,
                qpn,
                RecordKind::RECEIVE,
            ),
            pd: context.pd,
            start,
            entries: 1 << context.log_receive_entries,
            stride: (UNIT_BYTES as u32) << context.log_receive_stride,
            is_list: false,
            next: 0,
            taken: 0,
            early: Queue::default(),
            wqe: blank_wqe(context.log_receive_stride),
        };
        // Linux's libraries let a program post receives in RESET.
        chip.check_first_count(ring.name, ring.record, ring.entries);
        chip.watch_record(ring.record, Counted::Receives(qpn));
        Self::Own(ring)
    }

    /// Moves the next receive `into` its place, if one is posted.
    pub fn take(&mut self, chip: &mut Chip, into: &mut Option<Receive>) -> Result<(), Denied> {
        match self {
            Self::Shared(number) => chip.take_shared(*number, into),
            Self::Own(ring) => ring.take(chip, into).map(drop),
        }
    }

    /// How many receives are posted and not taken.
    pub(super) fn available(&self, chip: &mut Chip) -> u16 {
        match self {
            Self::Shared(number) => chip
                .with_srq(*number, |srq, chip| srq.ring.available(chip))
                .unwrap_or(0),
            Self::Own(ring) => ring.available(chip),
        }
    }

    pub(super) fn prefetch(&mut self, chip: &mut Chip) {
        if let Self::Own(ring) = self {
            ring.prefetch(chip);
        }
    }
}
