//! InfiniHost's own registers, commands and send ring, put into common terms.

use uhca_fw_cmds::command::{Command, InitIb, MadIfc, ResetMthcaQp, ResizeMthcaCq};
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::mthca::{self, Link, SendDoorbell};
use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::wqe::PostedRecord;
use uhca_fw_cmds::{Layout, Word};
use zerocopy::IntoBytes;

use super::bring_up::Phase;
use super::budget::Queue;
use super::chip::Record;
use super::command::{Answer, Refusal};
use super::memory::{Denied, Memory};
use super::prefetch::Prefetched;
use super::send_queue::{Cursor, Head, SendRing, WqeBytes};
use super::{Card, Chip};
use crate::Rule;
use crate::rules::Named;

impl Card {
    pub(super) fn write_mthca_register(&mut self, offset: usize, word: Word) -> bool {
        let firmware = &self.chip.spec.firmware;
        let consumer = offset.wrapping_sub(firmware.eq_consumers as usize);
        let eq = consumer / mthca::EQ_CONSUMER_STRIDE;
        if offset == firmware.eq_arm as usize + mthca::EQ_ARM_OFFSET {
            self.chip.trace(Kind::EqArm, 0, word.as_bytes());
            let armed = (0..mthca::EQS).filter(|eq| word.get() >> eq & 1 != 0);
            armed.for_each(|eq| self.chip.ring_eq(eq, None, true));
        } else if eq < mthca::EQS as usize && consumer.is_multiple_of(mthca::EQ_CONSUMER_STRIDE) {
            self.chip
                .trace(Kind::EqDoorbell, eq as u32, word.as_bytes());
            self.chip.ring_eq(eq as u32, Some(word.get()), false);
        } else {
            return false;
        }
        true
    }

    pub(super) fn dispatch_mthca(&mut self, call: &Hcr) -> Answer<u64> {
        let running = self.volatile.firmware.phase == Phase::Running;
        match (call.control.opcode, call.control.variant) {
            (Opcode::ENABLE_LAM | Opcode::DISABLE_LAM | Opcode::SYS_DIS, _) => {
                Err(Refusal::plain(Status::NO_ATTACHED_MEMORY))
            }
            (Opcode::INIT_PORT, _) if running => {
                self.serve::<InitIb>(call, |card, port, start| card.chip.start_port(port, start))
            }
            (Opcode::CONF_SPECIAL_QP, kind @ (0 | 1)) if running => self
                .place_special_qps(kind.into(), call.modifier, 2)
                .map(|()| 0),
            (Opcode::MODIFY_CQ, ResizeMthcaCq::VARIANT) if running => self
                .serve::<ResizeMthcaCq>(call, |card, number, context| {
                    card.chip.resize_cq(number, context)
                }),
            // iPXE asks after port 2 of every InfiniHost, and goes on without an answer.
            (Opcode::MAD_IFC, _)
                if running && (MadIfc::port(call.modifier), self.chip.ports.len()) == (2, 1) =>
            {
                Err(Refusal::plain(Status::BAD_PARAMETER))
            }
            (Opcode::TO_RST_QP, _) if running => {
                self.serve::<ResetMthcaQp>(call, |card, number, ()| card.reset_qp(number))
            }
            _ => self.dispatch_running(call),
        }
    }

    pub(super) fn ring_mthca(&mut self, uar: u32, doorbell: SendDoorbell) {
        self.chip.counters.doorbells += 1;
        self.ring_send_queue(doorbell.qpn, uar, |chip, ring, cursor| {
            if let Cursor::Linked(cursor) = cursor {
                cursor.announce(chip, ring, doorbell);
            }
        });
    }
}

/// The requests that doorbells have announced. Each doorbell starts a chain of linked WQEs.
pub struct LinkedCursor {
    record: Record,
    /// How many requests doorbells have counted.
    announced: u16,
    /// The link to each chain's next WQE, and how many WQEs it has left.
    chains: Queue<(Link, u32)>,
    unfetched: u32,
}

impl LinkedCursor {
    pub fn new(record: Record) -> Self {
        Self {
            record,
            announced: 0,
            chains: Queue::default(),
            unfetched: 0,
        }
    }

    fn announce(&mut self, chip: &mut Chip, ring: &SendRing, doorbell: SendDoorbell) {
        let SendDoorbell {
            count,
            first,
            fence,
            opcode,
            units,
            ..
        } = doorbell;
        if count == 0 || first != self.announced || self.unfetched + u32::from(count) > ring.entries
        {
            let detail = format_args!("{doorbell:?} came after {} requests", self.announced);
            return chip
                .rules
                .broke(Rule::Doorbell, Named("QP", doorbell.qpn), detail);
        }
        self.announced = first.wrapping_add(count.into());
        // The record may be ahead, when later doorbells are on their way, but never behind.
        if let Some(PostedRecord {
            count: recorded, ..
        }) = chip.read_record(self.record)
            && u32::from(recorded.wrapping_sub(self.announced)) > ring.entries
        {
            chip.rules.broke(
                Rule::DoorbellRecord,
                Named("QP", doorbell.qpn),
                format_args!("{doorbell:?} is ahead of its record, {recorded}"),
            );
        }
        let next = ring.offset(first.into()) / Link::OFFSET_UNIT;
        let link = Link {
            next,
            opcode,
            fence,
            units,
            rung: true,
            ..Default::default()
        };
        let linked = Self::link_to(&chip.memory, ring, first.into()).ok();
        if let Some(linked) = linked
            && linked != link
        {
            let detail = format_args!("{doorbell:?} follows a WQE with {linked:?}");
            chip.rules.broke(Rule::SendLink, ring.name, detail);
        }
        let work = &chip.budget.work;
        if work.is_tight()
            && linked == Some(link)
            && let Some((_, left)) = self.chains.back_mut()
        {
            // The chain before leads here, so the doorbell says nothing new.
            *left += u32::from(count);
        } else if self.chains.make_room(work) {
            self.chains.push_back((link, count.into()));
        } else {
            // These requests will never end.
            chip.lost_completion = true;
            return;
        }
        self.unfetched += u32::from(count);
    }

    /// How many requests have been fetched.
    pub fn fetched(&self) -> u32 {
        self.announced.wrapping_sub(self.unfetched as u16).into()
    }

    /// What the WQE before it says of request number `count`.
    fn link_to(memory: &Memory, ring: &SendRing, count: u32) -> Result<Link, Denied> {
        let iova = ring.address(memory, count.wrapping_sub(1))?;
        let second = memory.host.acquire(iova + size_of::<Word>() as u64)?;
        Ok(Link::decode(&[memory.host.acquire(iova)?, second]))
    }

    fn head(link: &Link) -> Head {
        Head {
            id: link.next * Link::OFFSET_UNIT,
            opcode: link.opcode,
            fence: link.fence,
            units: link.units,
        }
    }

    /// A request is handed over by the record's count, or by a store to its link's second word.
    pub fn prefetch(
        &self,
        chip: &mut Chip,
        ring: &SendRing,
        early: &mut Prefetched,
        stored: Option<(u32, u64)>,
    ) -> Result<(), Denied> {
        let recorded = chip
            .read_record::<PostedRecord>(self.record)
            .map_or(self.announced, |record| record.count);
        let posted = u32::from(recorded.wrapping_sub(self.fetched() as u16));
        let memory = &chip.memory;
        while let Some(ahead) = early.ahead(ring) {
            let count = self.fetched() + ahead;
            let (previous, word) = (count.wrapping_sub(1), size_of::<Word>() as u32);
            let second_word = (
                ring.offset(previous).wrapping_add(word),
                ring.address(memory, previous)? + u64::from(word),
            );
            if !(ahead < posted && posted <= ring.entries || stored == Some(second_word)) {
                break;
            }
            early.read_request(
                memory,
                ring,
                count,
                Self::head(&Self::link_to(memory, ring, count)?),
            )?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn fetch(
        &mut self,
        chip: &mut Chip,
        ring: &SendRing,
        wqe: &mut WqeBytes,
    ) -> Result<Option<Head>, Denied> {
        let following = ring.offset(self.fetched() + 1) / Link::OFFSET_UNIT;
        let Some((link, left)) = self.chains.front_mut() else {
            return Ok(None);
        };
        let head = Self::head(link);
        chip.memory
            .read_ring(ring.buffer, head.id, &mut wqe[..ring.room_for(head.units)])?;
        (*link, _) = Link::split_from(wqe).ok_or(Denied::Protection)?;
        *left -= 1;
        self.unfetched -= 1;
        if *left == 0 {
            self.chains.pop_front();
            self.chains.trim();
        } else if !link.rung || link.next != following {
            let detail = format_args!("the WQE at {:#x} has {link:?}, and more follow", head.id);
            chip.rules.broke(Rule::SendLink, ring.name, detail);
        }
        Ok(Some(head))
    }
}
