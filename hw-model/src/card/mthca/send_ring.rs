//! InfiniHost's send ring, in which each doorbell starts a chain of linked WQEs.

use uhca_fw_cmds::mthca::{Link, SendDoorbell};
use uhca_fw_cmds::wqe::PostedRecord;
use uhca_fw_cmds::{Layout, Word};

use crate::card::memory::{Denied, Memory};
use crate::card::resources::{Chip, Queue, Record};
use crate::card::seeded::Prefetched;
use crate::card::send_queue::{Head, SendRing, WqeBytes};
use crate::rules::{Named, Rule};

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

    pub(super) fn announce(&mut self, chip: &mut Chip, ring: &SendRing, doorbell: SendDoorbell) {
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
