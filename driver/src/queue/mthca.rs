//! InfiniHost's send ring: each WQE is described by the one before it, and a doorbell counts them.

use uhca_fw_cmds::mthca::{Link, MAX_REQUESTS_PER_DOORBELL, SendDoorbell};
use uhca_fw_cmds::wqe::{PostedRecord, Summary, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};

use super::slots::{Published, Summaries};
use super::{Doorbell, WqeRing, counts};
use crate::pci::{DoorbellRecord, WordPair};

#[derive(Clone)]
pub(crate) struct MthcaSq {
    pub doorbell: Doorbell,
    pub record: DoorbellRecord,
    pub qpn: u32,
    /// Where the ring starts in the QP's buffer, from which links and CQEs count.
    pub offset: u32,
}

/// Links every WQE of a ring at `offset` to the next, which has `bytes`.
pub(crate) fn link_all(ring: &WqeRing, offset: u32, bytes: usize) {
    for index in 0..ring.count() {
        let next = (offset + ring.offset(index + 1) as u32) / Link::OFFSET_UNIT;
        ring.at(index).store(
            0,
            Link {
                next,
                units: (bytes / UNIT_BYTES) as u8,
                ..Default::default()
            }
            .encode(),
        );
    }
}

impl MthcaSq {
    pub fn start(&self, ring: &WqeRing) {
        link_all(ring, self.offset, 0);
        self.record.release([Word::ZERO]);
    }

    #[inline(always)]
    pub fn submit(&self, ring: &WqeRing, batch: Published<'_>) {
        let (first, len, mut summaries) = (batch.first, batch.len, batch.summaries);
        if len == 1 {
            ring.at(first.wrapping_sub(1))
                .release_pair(0, self.link(ring, first) | batch.latest);
            self.ring_doorbell(first, 1, batch.latest);
        } else if len <= MAX_REQUESTS_PER_DOORBELL {
            self.submit_part(ring, first, len, &mut summaries);
        } else {
            self.submit_in_parts(ring, first, len, summaries);
        }
    }

    #[cold]
    fn submit_in_parts(&self, ring: &WqeRing, first: u32, len: u32, mut summaries: Summaries<'_>) {
        for done in (0..len).step_by(MAX_REQUESTS_PER_DOORBELL as usize) {
            let part = MAX_REQUESTS_PER_DOORBELL.min(len - done);
            self.submit_part(ring, first.wrapping_add(done), part, &mut summaries);
        }
    }

    /// Hands over `len` WQEs, which one doorbell can count, from number `first` on.
    #[inline(always)]
    fn submit_part(&self, ring: &WqeRing, first: u32, len: u32, summaries: &mut Summaries<'_>) {
        let head = { *summaries }.take();
        let mut previous = ring.at(first.wrapping_sub(1));
        for count in counts(first, len) {
            let link = self.link(ring, count) | summaries.take();
            std::mem::replace(&mut previous, ring.at(count)).release_pair(0, link);
        }
        self.ring_doorbell(first, len, head);
    }

    /// The next segment that links to WQE number `count`, less its summary.
    #[inline(always)]
    fn link(&self, ring: &WqeRing, count: u32) -> WordPair {
        let link = Link {
            next: (self.offset + ring.offset(count) as u32) / Link::OFFSET_UNIT,
            rung: true,
            ..Default::default()
        };
        WordPair::new(link.encode())
    }

    #[inline(always)]
    fn ring_doorbell(&self, first: u32, len: u32, head: WordPair) {
        let Summary {
            opcode,
            fence,
            units,
            ..
        } = Summary::decode(&head.words());
        let posted = PostedRecord {
            count: first.wrapping_add(len) as u16,
            ..Default::default()
        };
        self.record.release(posted.encode());
        let doorbell = SendDoorbell {
            count: len as u8,
            first: first as u16,
            fence,
            opcode,
            qpn: self.qpn,
            units,
            ..Default::default()
        };
        self.doorbell
            .bar
            .write_pair(self.doorbell.offset, doorbell.encode());
    }
}
