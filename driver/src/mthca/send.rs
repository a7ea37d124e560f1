//! InfiniHost's send ring: each WQE is described by the one before it, and a doorbell counts them.

use uhca_fw_cmds::mthca::{Link, MAX_REQUESTS_PER_DOORBELL, SendDoorbell};
use uhca_fw_cmds::wqe::{PostedRecord, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};

use crate::family::Doorbell;
use crate::pci::Counter;
use crate::rings::{Staged, WqeRing};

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

    /// Hands over the WQEs from number `first` on.
    #[inline(always)]
    pub fn submit(&self, ring: &WqeRing, mut first: u32, batch: &[Staged]) {
        for run in batch.chunks(MAX_REQUESTS_PER_DOORBELL as usize) {
            let mut count = first;
            for &Staged {
                opcode,
                fence,
                units,
            } in run
            {
                let next = (self.offset + ring.offset(count) as u32) / Link::OFFSET_UNIT;
                let [place, size] = Link {
                    next,
                    opcode,
                    rung: true,
                    fence,
                    units,
                    ..Default::default()
                }
                .encode();
                let previous = ring.at(count.wrapping_sub(1));
                previous.store(0, [place]);
                previous.release(size_of::<Word>(), [size]);
                count = count.wrapping_add(1);
            }
            self.record.release(
                PostedRecord {
                    count: count as u16,
                    ..Default::default()
                }
                .encode(),
            );
            let Staged {
                opcode,
                fence,
                units,
            } = run[0];
            let doorbell = SendDoorbell {
                count: run.len() as u8,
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
            first = count;
        }
    }
}
