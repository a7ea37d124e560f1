//! Which queue a store of the host's belongs to, so that a seeded card can look at that moment.
//!
//! The order of a driver's stores cannot be seen in memory afterwards. But what the card reads
//! after one store, it can compare with what is there when it comes to use it.

use rustc_hash::FxHashMap;
use uhca_fw_cmds::{PAGE_BYTES, Word};

use super::chip::Record;
use super::send_queue::SendRing;
use super::{Card, Chip};

const PAGE: u64 = PAGE_BYTES as u64;

/// The owner of a doorbell record, by its number.
#[derive(Clone, Copy)]
pub enum Counted {
    Sends(u32),
    Receives(u32),
    SharedReceives(u32),
    Completions(u32),
}

/// An entry may outlive its queue. Looking at another queue, or at none, does no harm.
#[derive(Default)]
pub struct Watch {
    /// By bus address.
    records: FxHashMap<u64, Counted>,
    /// By page number: a QP, and an offset that the page has in its buffer.
    send_rings: FxHashMap<u64, (u32, u32)>,
}

impl Watch {
    /// Past this many places, a guest's new queues go unwatched.
    const CAPACITY: usize = 1 << 20;

    fn has_room(&self) -> bool {
        self.records.len() + self.send_rings.len() < Self::CAPACITY
    }
}

impl Chip {
    pub(super) fn watch_record(&mut self, record: Record, owner: Counted) {
        if self.is_seeded()
            && self.watch.has_room()
            && let Ok(iova) = self.record_address(record)
        {
            self.watch.records.insert(iova, owner);
        }
    }

    pub(super) fn watch_send_ring(&mut self, qpn: u32, ring: &SendRing) {
        if !self.is_seeded() || !self.watch.has_room() {
            return;
        }
        for slot in 0..ring.entries {
            if let Ok(iova) = ring.address(&self.memory, slot) {
                let page_offset = ring.offset(slot).wrapping_sub((iova % PAGE) as u32);
                self.watch
                    .send_rings
                    .insert(iova / PAGE, (qpn, page_offset));
            }
        }
    }
}

impl Card {
    /// Looks at the queue, if there is one, that the word at this bus address is part of.
    pub fn notice(&mut self, iova: u64) {
        if !self.is_bus_master() {
            return;
        }
        let watch = &self.chip.watch;
        let counted = watch.records.get(&(iova - iova % size_of::<Word>() as u64));
        match (
            counted.copied(),
            watch.send_rings.get(&(iova / PAGE)).copied(),
        ) {
            (Some(Counted::Sends(qpn)), _) => self.look_at_sends(qpn, None),
            (Some(Counted::Receives(qpn)), _) => {
                self.with_qp(qpn, |qp, chip| qp.receive.prefetch(chip));
            }
            (Some(Counted::SharedReceives(srq)), _) => self.chip.prefetch_shared(srq),
            (Some(Counted::Completions(cq)), _) => self.chip.refresh_consumer(cq),
            (None, Some((qpn, page_offset))) => {
                self.look_at_sends(
                    qpn,
                    Some((page_offset.wrapping_add((iova % PAGE) as u32), iova)),
                );
            }
            (None, None) => {}
        }
    }

    fn look_at_sends(&mut self, qpn: u32, stored: Option<(u32, u64)>) {
        self.with_qp(qpn, |qp, chip| qp.send.notice(chip, stored));
    }
}
