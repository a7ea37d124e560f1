//! The queue that each of the host's stores belongs to, so that a seeded card can read it at once.
//!
//! The order of a driver's stores cannot be seen in memory afterwards. But what the card reads
//! after one store, it can compare with what is there when it comes to use it.

use rustc_hash::FxHashMap;

use crate::card::memory::{Memory, PAGE};
use crate::card::send_queue::SendRing;

/// The owner of a doorbell record, by its number.
#[derive(Clone, Copy)]
pub enum RecordOwner {
    Sends(u32),
    Receives(u32),
    SharedReceives(u32),
    Completions(u32),
}

/// The watched addresses. An entry may outlive its queue: reading another, or none, does no harm.
#[derive(Default)]
pub struct StoreWatch {
    /// Doorbell records, by bus address.
    pub records: FxHashMap<u64, RecordOwner>,
    /// By page number: a QP, and an offset that the page has in its buffer.
    pub send_rings: FxHashMap<u64, (u32, u32)>,
}

impl StoreWatch {
    /// Past this many places, a guest's new queues go unwatched.
    const CAPACITY: usize = 1 << 20;

    pub fn has_room(&self) -> bool {
        self.records.len() + self.send_rings.len() < Self::CAPACITY
    }

    pub fn add_send_ring(&mut self, memory: &Memory, qpn: u32, ring: &SendRing) {
        if !self.has_room() {
            return;
        }
        for slot in 0..ring.entries {
            if let Ok(iova) = ring.address(memory, slot) {
                let page_offset = ring.offset(slot).wrapping_sub((iova % PAGE) as u32);
                self.send_rings.insert(iova / PAGE, (qpn, page_offset));
            }
        }
    }
}
