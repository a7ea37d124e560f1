//! A seeded card's prefetching of send WQEs.
//!
//! It reads a WQE as soon as that is handed over, and on mlx4 any block in the headroom that has no
//! stamp. It later executes what it read, and breaks a rule if memory has changed since.

use std::collections::BTreeMap;

use uhca_fw_cmds::mlx4::{BLOCK_BYTES, PREFETCH_BYTES, STAMP};
use uhca_fw_cmds::wqe::{CONTROL_BYTES, MAX_UNITS, SendFlags, UNIT_BYTES};
use uhca_fw_cmds::{Layout, Word};

use crate::card::memory::{Denied, Memory};
use crate::card::resources::{Account, Charge, ChargedQueue};
use crate::card::send_queue::{Head, SendRing};
use crate::rules::{Rule, RuleLog};

/// Where a WQE's own contents start. The words before are a [`Head`], or on mthca the next one's.
const BODY: usize = CONTROL_BYTES - SendFlags::BYTES;

pub struct Prefetched {
    account: Account,
    /// The next requests, in order.
    requests: ChargedQueue<(Head, Vec<u8>, Charge)>,
    /// The headroom's blocks that had no stamp, by offset in the buffer.
    blocks: BTreeMap<u32, ([u8; BLOCK_BYTES], Charge)>,
}

impl Prefetched {
    pub fn new(account: Account) -> Self {
        Self {
            account,
            requests: ChargedQueue::default(),
            blocks: BTreeMap::new(),
        }
    }

    /// How many WQEs are prefetched, if there is room in the ring and the budget for another.
    pub fn ahead(&mut self, ring: &SendRing) -> Option<u32> {
        let count = self.requests.len() as u32;
        let has_room = count < ring.entries && !self.account.is_low();
        (has_room && self.requests.make_room(&self.account)).then_some(count)
    }

    pub fn read_request(
        &mut self,
        memory: &Memory,
        ring: &SendRing,
        count: u32,
        head: Head,
    ) -> Result<(), Denied> {
        let mut wqe = vec![0; ring.room_for(head.units)];
        memory.host.read(ring.address(memory, count)?, &mut wqe)?;
        let charge = self.account.charge(wqe.len());
        self.requests.push_back((head, wqe, charge));
        Ok(())
    }

    /// Reads the later blocks of the WQEs from number `first` on, unless they are stamped.
    pub fn read_headroom(
        &mut self,
        memory: &Memory,
        ring: &SendRing,
        first: u32,
    ) -> Result<(), Denied> {
        let stride = ring.stride as usize;
        // Linux stamps a new ring by a size field, which the longest stride overflows to nothing.
        let is_empty = |word: Word| word == STAMP || word == 0 && stride > MAX_UNITS * UNIT_BYTES;
        let wqes = if stride > BLOCK_BYTES {
            PREFETCH_BYTES / stride
        } else {
            0
        };
        for count in (0..wqes as u32).map(|ahead| first.wrapping_add(ahead)) {
            let iova = ring.address(memory, count)?;
            for block in (0..ring.stride).step_by(BLOCK_BYTES).skip(1) {
                let (offset, iova) = (
                    ring.offset(count).wrapping_add(block),
                    iova + u64::from(block),
                );
                if !is_empty(memory.host.acquire(iova)?) && !self.blocks.contains_key(&offset) {
                    let mut bytes = [0; BLOCK_BYTES];
                    memory.host.read(iova, &mut bytes)?;
                    // A tree's nodes may be half empty.
                    let charge = self
                        .account
                        .charge(2 * size_of::<(u32, Charge)>() + 2 * BLOCK_BYTES);
                    self.blocks.insert(offset, (bytes, charge));
                }
            }
        }
        Ok(())
    }

    /// Replaces request number `count`, as it was just read, with what was read of it earlier.
    pub fn apply(
        &mut self,
        rules: &mut RuleLog,
        ring: &SendRing,
        count: u32,
        head: &mut Head,
        wqe: &mut [u8],
    ) {
        let offset = ring.offset(count);
        let mut restore = |rule: Rule, wqe: &mut [u8], at: usize, early: &[u8]| {
            let changed = |(_, (early, now)): &(usize, (&u8, &u8))| early != now;
            if let Some((place, _)) = early.iter().zip(&wqe[at..]).enumerate().find(changed) {
                let unit = (at + place) / UNIT_BYTES * UNIT_BYTES;
                let shown = unit.max(at)..unit + UNIT_BYTES;
                let (was, is) = (
                    &early[shown.start - at..shown.end - at],
                    &wqe[shown.clone()],
                );
                let detail = format_args!(
                    "request {count} had {was:02x?} at bytes {shown:?} when prefetched, and then {is:02x?}"
                );
                rules.broke(rule, ring.name, detail);
                wqe[at..][..early.len()].copy_from_slice(early);
            }
        };
        let early = (self.requests.pop_front()).map(|(head, bytes, _)| (head, bytes));
        self.requests.trim();
        if let Some((_, bytes)) = early.as_ref().filter(|(early, _)| early == head) {
            restore(Rule::WqeChanged, wqe, BODY, &bytes[BODY..]);
        }
        for (start, (block, _)) in self
            .blocks
            .extract_if(offset..offset.saturating_add(ring.stride), |_, _| true)
        {
            let (at, used) = ((start - offset) as usize, ring.room_for(head.units));
            if at < used {
                restore(Rule::Stamp, wqe, at, &block[..BLOCK_BYTES.min(used - at)]);
            }
        }
        if let Some((early, bytes)) = early.filter(|(early, _)| early != head) {
            let detail =
                format_args!("request {count} was {early:?} when prefetched, and then {head:?}");
            rules.broke(Rule::WqeChanged, ring.name, detail);
            wqe[..bytes.len()].copy_from_slice(&bytes);
            *head = early;
        }
    }
}
