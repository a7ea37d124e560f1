//! InfiniHost's send ring: each WQE is described by the one before it, and a doorbell counts them.

use uhca_fw_cmds::mthca::{Link, MAX_REQUESTS_PER_DOORBELL, SendDoorbell};
use uhca_fw_cmds::wqe::{PostedRecord, Summary, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};

use crate::family::Doorbell;
use crate::pci::{Counter, Pair};
use crate::rings::{Published, WqeRing};

#[derive(Clone)]
pub(crate) struct Linked {
    pub doorbell: Doorbell,
    pub record: Counter,
    pub qpn: u32,
    /// Where the ring starts in the QP's buffer, from which links and CQEs count.
    pub offset: u32,
}

/// Links every WQE of a ring at `offset` to the next, which has `bytes`.
pub(crate) fn link_all(ring: &WqeRing, offset: u32, bytes: usize) {
    for slot in 0..ring.count() {
        let next = (offset + ring.offset(slot + 1) as u32) / Link::OFFSET_UNIT;
        ring.at(slot).store(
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

impl Linked {
    pub fn start(&self, ring: &WqeRing) {
        link_all(ring, self.offset, 0);
        self.record.release([Word::ZERO]);
    }

    #[inline(always)]
    pub fn submit(&self, ring: &WqeRing, mut batch: Published<'_>) {
        while batch.len > MAX_REQUESTS_PER_DOORBELL {
            std::hint::cold_path();
            self.announce(ring, batch.split_off(MAX_REQUESTS_PER_DOORBELL));
        }
        self.announce(ring, batch);
    }

    /// Hands over as many WQEs as one doorbell can count.
    #[inline(always)]
    fn announce(&self, ring: &WqeRing, batch: Published<'_>) {
        let first = Summary::decode(&batch.summary(batch.first).words());
        let mut previous = ring.at(batch.first.wrapping_sub(1));
        for count in batch.counts() {
            let link = Link {
                next: (self.offset + ring.offset(count) as u32) / Link::OFFSET_UNIT,
                rung: true,
                ..Default::default()
            };
            let link = Pair::new(link.encode()) | batch.summary(count);
            std::mem::replace(&mut previous, ring.at(count)).release_pair(0, link);
        }
        let posted = PostedRecord {
            count: batch.total() as u16,
            ..Default::default()
        };
        self.record.release(posted.encode());
        let doorbell = SendDoorbell {
            count: batch.len as u8,
            first: batch.first as u16,
            fence: first.fence,
            opcode: first.opcode,
            qpn: self.qpn,
            units: first.units,
            ..Default::default()
        };
        self.doorbell
            .bar
            .write_pair(self.doorbell.offset, doorbell.encode());
    }
}
