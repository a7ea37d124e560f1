//! InfiniHost's send ring: each WQE is described by the one before it, and a doorbell counts them.

use uhca_fw_cmds::mthca::{Link, MAX_REQUESTS_PER_DOORBELL, SendDoorbell};
use uhca_fw_cmds::wqe::{PostedRecord, SendOpcode, Summary, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};

use super::{Doorbell, Sends, WqeRing};
use crate::pci::{DoorbellRecord, WordPair};

#[derive(Clone)]
pub(crate) struct MthcaSq {
    pub doorbell: Doorbell,
    record: DoorbellRecord,
    pub qpn: u32,
    /// The same, as each doorbell has it.
    whose: WordPair,
    /// Where the ring starts in the QP's buffer, from which links and CQEs count.
    offset: u32,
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
    pub fn new(doorbell: Doorbell, record: DoorbellRecord, qpn: u32, offset: u32) -> Self {
        let whose = SendDoorbell {
            qpn,
            ..Default::default()
        };
        Self {
            doorbell,
            record,
            qpn,
            whose: WordPair::new(whose.encode()),
            offset,
        }
    }

    pub fn start(&self, ring: &WqeRing) {
        link_all(ring, self.offset, 0);
        self.record.release([Word::ZERO]);
    }

    #[inline(always)]
    pub(super) fn submit(&self, mut batch: Sends<'_>) {
        if let Some(send) = batch.lone() {
            let previous = batch.wqes.at(send.count.wrapping_sub(1));
            previous.release_pair(0, send.marks.get() | send.summary);
            self.ring_doorbell(send.count, 1, send.summary);
        } else {
            while batch.len > 0 {
                self.submit_part(batch.len.min(MAX_REQUESTS_PER_DOORBELL), &mut batch);
            }
        }
    }

    /// Hands over the first `len` WQEs of `batch`, which one doorbell can count.
    #[inline(always)]
    fn submit_part(&self, len: u32, batch: &mut Sends<'_>) {
        let head = { *batch }.take();
        let mut previous = batch.wqes.at(head.count.wrapping_sub(1));
        for _ in 0..len {
            let send = batch.take();
            std::mem::replace(&mut previous, send.wqe)
                .release_pair(0, send.marks.get() | send.summary);
        }
        self.ring_doorbell(head.count, len, head.summary);
    }

    /// The next segment that links to WQE number `count`, less its summary.
    pub fn link(&self, ring: &WqeRing, count: u32) -> WordPair {
        let link = Link {
            next: (self.offset + ring.offset(count) as u32) / Link::OFFSET_UNIT,
            rung: true,
            ..Default::default()
        };
        WordPair::new(link.encode())
    }

    #[inline(always)]
    fn ring_doorbell(&self, first: u32, len: u32, head: WordPair) {
        let posted = PostedRecord {
            count: first.wrapping_add(len) as u16,
            ..Default::default()
        };
        self.record.release(posted.encode());
        let doorbell = SendDoorbell {
            count: len as u8,
            first: first as u16,
            fence: Summary::decode(&head.words()).fence,
            ..Default::default()
        };
        // These two lie where the summary has them.
        let alike = SendDoorbell {
            opcode: SendOpcode(u8::MAX),
            units: u8::MAX,
            ..Default::default()
        };
        let words =
            self.whose | WordPair::new(doorbell.encode()) | head & WordPair::new(alike.encode());
        (self.doorbell.bar).write_pair(self.doorbell.offset, zerocopy::transmute!(words));
    }
}
