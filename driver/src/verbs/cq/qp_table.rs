//! Which work queues complete in a CQ.
//!
//! QPs come and go on other threads than the one that polls, and polling takes no lock. So QPs log
//! updates, which the poller applies in step with the CQEs: a QP is removed at the index after its
//! last CQE. None of its CQEs is lost, or mistaken for a later QP's with the same number.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;
use uhca_fw_cmds::cqe::{Arrival, Cqe};
use uhca_fw_cmds::{Family, Layout};

use super::decode::Arrivals;
use crate::queue::{Consumer, EntryRing, SharedSlots, WrSlot};
use crate::sync::lock;
use crate::uverbs::Kept;

/// The map from a CQE's `wqe` field to an index in a WQE ring.
#[derive(Clone, Copy)]
pub(crate) struct WqeIndex {
    start: u32,
    shift: u32,
    mask: u32,
}

impl WqeIndex {
    /// For a ring at `offset` of its buffer.
    pub fn new(offset: usize, entries: u32, stride: usize) -> Self {
        Self {
            start: offset as u32,
            shift: stride.ilog2(),
            mask: entries - 1,
        }
    }

    /// The index of a WQE, which mthca names by its offset and mlx4 by its number.
    #[inline(always)]
    pub fn index(&self, family: Family, wqe: u32) -> u32 {
        match family {
            Family::Mthca => wqe.wrapping_sub(self.start) >> self.shift,
            Family::Mlx4 => wqe,
        }
    }

    /// How many sends, from number `oldest` on, come before the one with an `index`.
    #[inline(always)]
    pub fn between(&self, oldest: u32, index: u32) -> usize {
        (index.wrapping_sub(oldest) & self.mask) as usize
    }
}

#[repr(u8)] // A plain tag is quicker to test than a niche.
pub(crate) enum Receives {
    Own(Consumer),
    Shared(Arc<SharedSlots>, WqeIndex),
    Elsewhere,
}

/// The queues of one QP that complete in one CQ.
#[repr(align(64))]
pub(crate) struct CqQp {
    pub qpn: u32,
    pub sends: Option<(Consumer, WqeIndex)>,
    pub receives: Receives,
    pub takes_datagrams: bool,
}

impl CqQp {
    #[inline(always)]
    pub(super) fn arrivals(&self, family: Family, arrival: Arrival) -> Arrivals {
        Arrivals {
            family,
            arrival,
            are_datagrams: self.takes_datagrams,
        }
    }

    fn own_queues(&mut self) -> impl Iterator<Item = &mut Consumer> {
        let receives = match &mut self.receives {
            Receives::Own(receives) => Some(receives),
            Receives::Elsewhere | Receives::Shared(..) => None,
        };
        let sends = self.sends.iter_mut().map(|(sends, _)| sends);
        sends.chain(receives)
    }

    /// Takes the oldest request that is left.
    fn take_any(&mut self) -> Option<(u32, WrSlot)> {
        let qpn = self.qpn;
        self.own_queues()
            .find_map(|queue| queue.outstanding().next())
            .map(|slot| (qpn, slot))
    }
}

enum QpUpdate {
    Add(CqQp),
    Remove { qpn: u32, at: u32 },
}

/// The side of a CQ that QPs see.
pub(crate) struct QpUpdates {
    family: Family,
    is_pending: AtomicBool,
    /// The poller's index, stored before it gives an entry back.
    consumer: CachePadded<AtomicU32>,
    pub log: Mutex<UpdateLog>,
}

pub(crate) struct UpdateLog {
    /// In the order that they were logged.
    updates: BTreeMap<u64, QpUpdate>,
    /// The key of each QP's latest `Add`, until it is applied or the QP is removed.
    adds: FxHashMap<u32, u64>,
    /// How many of the updates are `Remove`s.
    removals: usize,
    /// The index after the last entry that a leaving QP has seen.
    seen: u32,
    pub ring: EntryRing,
    /// What keeps the ring mapped for the card.
    pub ring_kept: Kept,
    /// The poller's table, once the `Cq` has been dropped.
    pub last_table: Option<QpTable>,
}

impl UpdateLog {
    fn push(&mut self, update: QpUpdate) {
        let last = self.updates.last_key_value();
        let key = last.map_or(0, |(last, _)| last + 1);
        match &update {
            QpUpdate::Add(qp) => drop(self.adds.insert(qp.qpn, key)),
            QpUpdate::Remove { .. } => self.removals += 1,
        }
        self.updates.insert(key, update);
    }

    fn take_oldest(&mut self) -> Option<QpUpdate> {
        let (key, update) = self.updates.pop_first()?;
        match &update {
            QpUpdate::Add(qp) if self.adds.get(&qp.qpn) == Some(&key) => {
                self.adds.remove(&qp.qpn);
            }
            QpUpdate::Add(_) => {}
            QpUpdate::Remove { .. } => self.removals -= 1,
        }
        Some(update)
    }

    /// Follows a resize, which has moved every CQE one index on.
    pub fn shift(&mut self) {
        for update in self.updates.values_mut() {
            if let QpUpdate::Remove { at, .. } = update {
                *at = at.wrapping_add(1);
            }
        }
    }
}

impl QpUpdates {
    pub fn new(family: Family, ring: EntryRing, ring_kept: Kept) -> Self {
        let log = Mutex::new(UpdateLog {
            updates: BTreeMap::new(),
            adds: FxHashMap::default(),
            removals: 0,
            seen: 0,
            ring,
            ring_kept,
            last_table: None,
        });
        Self {
            family,
            is_pending: AtomicBool::new(false),
            consumer: CachePadded::default(),
            log,
        }
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Acquire)
    }

    /// Whether the poller has yet to apply a QP's removal.
    pub fn has_removals(&self) -> bool {
        self.is_pending() && lock(&self.log).removals > 0
    }

    #[inline(always)]
    pub fn set_consumer(&self, index: u32) {
        self.consumer.store(index, Ordering::Release);
    }

    /// Adds a QP, before it can complete anything.
    pub fn add_qp(&self, qp: CqQp) {
        let mut log = lock(&self.log);
        log.push(QpUpdate::Add(qp));
        self.is_pending.store(true, Ordering::Release);
    }

    /// Removes a QP that can complete nothing more. Returns whether an update was logged.
    /// Its CQEs stay to be polled, where `mlx4_cq_clean` and `mthca_cq_clean` would drop them.
    pub fn remove_qp(&self, qpn: u32) -> bool {
        let mut log = lock(&self.log);
        let (consumer, at) = self.unread(&log);
        log.seen = at;
        // A QP that the poller never heard of, and that left nothing, needs no updates. Without
        // this, they would pile up in a CQ that is not polled.
        if let Some(key) = log.adds.remove(&qpn)
            && let Some(QpUpdate::Add(qp)) = log.updates.get_mut(&key)
            && qp.own_queues().all(|queue| queue.outstanding().is_empty())
            && (consumer == at || !matches!(qp.receives, Receives::Shared(..)))
        {
            log.updates.remove(&key);
            return false;
        }
        log.push(QpUpdate::Remove { qpn, at });
        self.is_pending.store(true, Ordering::Release);
        true
    }

    /// The indexes of the first unread entry and of the first unwritten one.
    fn unread(&self, UpdateLog { ring, seen, .. }: &UpdateLog) -> (u32, u32) {
        let mut end = self.consumer.load(Ordering::Acquire);
        // Go on from the last look, unless the poller has passed that.
        let last_seen = seen.wrapping_sub(1);
        if last_seen.wrapping_sub(end) < ring.entries() && ring.is_written(self.family, last_seen) {
            end = *seen;
        }
        loop {
            // The poller may take a CQE meanwhile, but stores its index first.
            let written = ring.is_written(self.family, end);
            let consumer = self.consumer.load(Ordering::Acquire);
            match end.wrapping_sub(consumer) {
                ahead if (ahead as i32) < 0 => end = consumer,
                ahead if written && ahead < ring.entries() => end = end.wrapping_add(1),
                _ => return (consumer, end),
            }
        }
    }
}

/// An SRQ outlives its CQs, so the receives that ended here and were never polled are freed.
impl Drop for QpUpdates {
    fn drop(&mut self) {
        let mut log = lock(&self.log);
        let (Some(mut qp_table), ring) = (log.last_table.take(), log.ring.clone()) else {
            return;
        };
        drop(log);
        let (family, first) = (self.family, self.consumer.load(Ordering::Acquire));
        for index in (0..ring.entries()).map(|ahead| first.wrapping_add(ahead)) {
            let Some(entry) = ring.peek(family, index) else {
                return;
            };
            while qp_table.apply_updates(self, index).is_some() {}
            let cqe = Cqe::decode_for(family, &entry);
            if !cqe.outcome(family).is_send()
                && let Some(qp) = qp_table.lookup(cqe.qpn)
                && let Receives::Shared(slots, wqe_index) = &qp.receives
            {
                slots.take_if(wqe_index.index(family, cqe.wqe), |_| true);
            }
        }
    }
}

/// QP numbers are handed out in order, so this many neighbours never displace each other.
const CACHE_SIZE: usize = 256;
const NOWHERE: u32 = u32::MAX;

/// The poller's own table of the CQ's QPs.
pub(crate) struct QpTable {
    qps: Vec<CqQp>,
    places: FxHashMap<u32, u32>,
    /// A direct-mapped cache of `places`. An entry may be stale.
    cached: [u32; CACHE_SIZE],
    /// The place at which [`Self::take_any`] last found a request.
    flushing: usize,
}

impl QpTable {
    pub fn new() -> Self {
        Self {
            qps: Vec::new(),
            places: FxHashMap::default(),
            cached: [NOWHERE; CACHE_SIZE],
            flushing: 0,
        }
    }

    /// A QP, unless another has displaced it from the cache since its [`Self::lookup`].
    #[inline(always)]
    pub fn cached(&mut self, qpn: u32) -> Option<&mut CqQp> {
        let place = self.cached[qpn as usize % CACHE_SIZE];
        let qp = self.qps.get_mut(place as usize)?;
        (qp.qpn == qpn).then_some(qp)
    }

    pub fn clear_cache(&mut self) {
        self.cached.fill(NOWHERE);
    }

    pub fn lookup(&mut self, qpn: u32) -> Option<&mut CqQp> {
        if self.cached(qpn).is_none() {
            self.cached[qpn as usize % CACHE_SIZE] = *self.places.get(&qpn)?;
        }
        self.cached(qpn)
    }

    /// Applies the updates that are due at `index`. Stops to return each request that a QP left.
    #[cold]
    pub fn apply_updates(&mut self, updates: &QpUpdates, index: u32) -> Option<(u32, WrSlot)> {
        let mut log = lock(&updates.log);
        loop {
            if let Some(&QpUpdate::Remove { qpn, at }) = log.updates.values().next() {
                if at.wrapping_sub(index) as i32 > 0 {
                    return None;
                }
                let place = self.places.get(&qpn);
                let qp = place.map(|&place| &mut self.qps[place as usize]);
                if let Some(left) = qp.and_then(CqQp::take_any) {
                    return Some(left);
                }
            }
            match log.take_oldest() {
                Some(QpUpdate::Add(qp)) => {
                    self.places.insert(qp.qpn, self.qps.len() as u32);
                    self.cached[qp.qpn as usize % CACHE_SIZE] = self.qps.len() as u32;
                    self.qps.push(qp);
                }
                Some(QpUpdate::Remove { qpn, .. }) => self.remove(qpn),
                None => {
                    updates.is_pending.store(false, Ordering::Relaxed);
                    return None;
                }
            }
        }
    }

    fn remove(&mut self, qpn: u32) {
        let Some(place) = self.places.remove(&qpn) else {
            return;
        };
        self.qps.swap_remove(place as usize);
        if let Some(moved) = self.qps.get(place as usize) {
            self.places.insert(moved.qpn, place);
        }
    }

    /// Takes any QP's request, for when the card will complete none.
    pub fn take_any(&mut self) -> Option<(u32, WrSlot)> {
        let first = self.flushing.min(self.qps.len());
        (first..self.qps.len()).chain(0..first).find_map(|place| {
            self.flushing = place;
            self.qps[place].take_any()
        })
    }
}
