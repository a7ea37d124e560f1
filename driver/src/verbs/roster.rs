//! Which work queues complete in a CQ.
//!
//! QPs come and go on other threads than the one that polls, and polling takes no lock. So they
//! leave notes, which the poller reads in step with the entries: a QP leaves at the index after its
//! last CQE. Nothing of its is lost, and nothing is mistaken for a later QP's with the same number.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;
use uhca_fw_cmds::cqe::Cqe;
use uhca_fw_cmds::{Family, Layout};

use crate::firmware::Undo;
use crate::lock;
use crate::rings::{Consumer, EntryRing, SharedSlots, Slot};

/// How a CQE's `wqe` field becomes a place in a ring.
#[derive(Clone, Copy)]
pub(super) struct Naming {
    start: u32,
    shift: u32,
    mask: u32,
}

impl Naming {
    /// For a ring at `offset` of its buffer.
    pub fn new(offset: usize, entries: u32, stride: usize) -> Self {
        Self {
            start: offset as u32,
            shift: stride.ilog2(),
            mask: entries - 1,
        }
    }

    /// mthca names a WQE by its offset, mlx4 by its number.
    #[inline(always)]
    pub fn place(&self, family: Family, wqe: u32) -> u32 {
        match family {
            Family::Mthca => wqe.wrapping_sub(self.start) >> self.shift,
            Family::Mlx4 => wqe,
        }
    }

    /// How many sends, from number `oldest` on, come before the one that is named.
    #[inline(always)]
    pub fn before(&self, family: Family, wqe: u32, oldest: u32) -> usize {
        (self.place(family, wqe).wrapping_sub(oldest) & self.mask) as usize
    }
}

pub(super) enum Receives {
    Elsewhere,
    Messages(Consumer),
    /// Apart from messages, as only these have a sender to decode.
    Datagrams(Consumer),
    Shared(Arc<SharedSlots>, Naming),
}

/// The queues of one QP that complete in one CQ.
#[repr(align(64))]
pub(super) struct Member {
    pub qpn: u32,
    pub sends: Option<(Consumer, Naming)>,
    pub receives: Receives,
    pub takes_datagrams: bool,
}

impl Member {
    fn own_queues(&mut self) -> impl Iterator<Item = &mut Consumer> {
        let receives = if let Receives::Messages(receives) | Receives::Datagrams(receives) =
            &mut self.receives
        {
            Some(receives)
        } else {
            None
        };
        self.sends
            .iter_mut()
            .map(|(sends, _)| sends)
            .chain(receives)
    }

    /// Takes the oldest request that is left.
    fn take_any(&mut self) -> Option<(u32, Slot)> {
        let qpn = self.qpn;
        self.own_queues()
            .find_map(|queue| queue.front().next())
            .map(|slot| (qpn, slot))
    }
}

enum Note {
    Join(Member),
    Leave { qpn: u32, at: u32 },
}

/// The side of a CQ that QPs see.
pub(super) struct Noticeboard {
    family: Family,
    has_notes: AtomicBool,
    /// The poller's index, stored before it gives an entry back.
    consumer: CachePadded<AtomicU32>,
    pub board: Mutex<Board>,
}

pub(super) struct Board {
    /// By the order of their coming.
    notes: BTreeMap<u64, Note>,
    /// The key of each QP's latest `Join`, until it is read or the QP leaves.
    joins: FxHashMap<u32, u64>,
    /// How many of the notes are `Leave`s.
    leavers: usize,
    /// The index after the last entry that a leaving QP has seen.
    seen: u32,
    pub ring: EntryRing,
    /// What makes the ring reachable.
    pub ring_undo: Undo,
    /// What the poller knew when it was dropped.
    pub last_roster: Option<Roster>,
}

impl Board {
    fn pin(&mut self, note: Note) {
        let key = self.notes.last_key_value().map_or(0, |(last, _)| last + 1);
        match &note {
            Note::Join(member) => drop(self.joins.insert(member.qpn, key)),
            Note::Leave { .. } => self.leavers += 1,
        }
        self.notes.insert(key, note);
    }

    fn take_oldest(&mut self) -> Option<Note> {
        let (key, note) = self.notes.pop_first()?;
        match &note {
            Note::Join(member) if self.joins.get(&member.qpn) == Some(&key) => {
                self.joins.remove(&member.qpn);
            }
            Note::Join(_) => {}
            Note::Leave { .. } => self.leavers -= 1,
        }
        Some(note)
    }

    /// The entries have all moved one place on.
    pub fn shift(&mut self) {
        for note in self.notes.values_mut() {
            if let Note::Leave { at, .. } = note {
                *at = at.wrapping_add(1);
            }
        }
    }
}

impl Noticeboard {
    pub fn new(family: Family, ring: EntryRing, ring_undo: Undo) -> Self {
        let board = Mutex::new(Board {
            notes: BTreeMap::new(),
            joins: FxHashMap::default(),
            leavers: 0,
            seen: 0,
            ring,
            ring_undo,
            last_roster: None,
        });
        Self {
            family,
            has_notes: AtomicBool::new(false),
            consumer: CachePadded::default(),
            board,
        }
    }

    #[inline(always)]
    pub fn has_notes(&self) -> bool {
        self.has_notes.load(Ordering::Acquire)
    }

    /// Whether a QP has left that the poller has not yet seen off.
    pub fn has_leavers(&self) -> bool {
        self.has_notes() && lock(&self.board).leavers > 0
    }

    #[inline(always)]
    pub fn set_consumer(&self, index: u32) {
        self.consumer.store(index, Ordering::Release);
    }

    /// To be called before the QP can complete anything.
    pub fn join(&self, member: Member) {
        let mut board = lock(&self.board);
        board.pin(Note::Join(member));
        self.has_notes.store(true, Ordering::Release);
    }

    /// To be called once the QP can complete nothing more. Returns whether it left a note.
    pub fn leave(&self, qpn: u32) -> bool {
        let mut board = lock(&self.board);
        let (consumer, at) = self.unread(&board);
        board.seen = at;
        // A QP that the poller never heard of, and that left nothing, needs no notes. Without
        // this, they would pile up in a CQ that is not polled.
        if let Some(key) = board.joins.remove(&qpn)
            && let Some(Note::Join(member)) = board.notes.get_mut(&key)
            && member.own_queues().all(|queue| queue.front().is_empty())
            && (consumer == at || !matches!(member.receives, Receives::Shared(..)))
        {
            board.notes.remove(&key);
            return false;
        }
        board.pin(Note::Leave { qpn, at });
        self.has_notes.store(true, Ordering::Release);
        true
    }

    /// The indexes of the first unread entry and of the first unwritten one.
    fn unread(&self, Board { ring, seen, .. }: &Board) -> (u32, u32) {
        let mut end = self.consumer.load(Ordering::Acquire);
        // Go on from the last look, unless the poller has passed that.
        let last_seen = seen.wrapping_sub(1);
        if last_seen.wrapping_sub(end) < ring.entries()
            && ring.peek(self.family, last_seen).is_some()
        {
            end = *seen;
        }
        loop {
            // The poller may take an entry under our eyes, but says so first.
            let written = ring.peek(self.family, end).is_some();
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
impl Drop for Noticeboard {
    fn drop(&mut self) {
        let mut board = lock(&self.board);
        let (Some(mut roster), ring) = (board.last_roster.take(), board.ring.clone()) else {
            return;
        };
        drop(board);
        let (family, first) = (self.family, self.consumer.load(Ordering::Acquire));
        for index in (0..ring.entries()).map(|ahead| first.wrapping_add(ahead)) {
            let Some(entry) = ring.peek(family, index) else {
                return;
            };
            while roster.read_notes(self, index).is_some() {}
            let cqe = Cqe::decode_for(family, &entry);
            if !cqe.outcome(family).is_send()
                && let Some(Member {
                    receives: Receives::Shared(slots, naming),
                    ..
                }) = roster.recall(cqe.qpn)
            {
                slots.take(naming.place(family, cqe.wqe));
            }
        }
    }
}

/// QP numbers are handed out in order, so this many neighbours never displace each other.
const RECENT: usize = 256;
const NOWHERE: u32 = u32::MAX;

/// The poller's own account of the members.
pub(super) struct Roster {
    members: Vec<Member>,
    places: FxHashMap<u32, u32>,
    /// A direct-mapped cache of `places`. An entry may be stale.
    recent: [u32; RECENT],
    /// The place at which [`Self::take_any`] last found a request.
    flushing: usize,
}

impl Roster {
    pub fn new() -> Self {
        Self {
            members: Vec::new(),
            places: FxHashMap::default(),
            recent: [NOWHERE; RECENT],
            flushing: 0,
        }
    }

    /// A member, unless another has displaced it since it was [recalled](Self::recall).
    #[inline(always)]
    pub fn recent(&mut self, qpn: u32) -> Option<&mut Member> {
        let place = self.recent[qpn as usize % RECENT];
        let member = self.members.get_mut(place as usize)?;
        (member.qpn == qpn).then_some(member)
    }

    pub fn forget_recent(&mut self) {
        self.recent.fill(NOWHERE);
    }

    pub fn recall(&mut self, qpn: u32) -> Option<&mut Member> {
        if self.recent(qpn).is_none() {
            self.recent[qpn as usize % RECENT] = *self.places.get(&qpn)?;
        }
        self.recent(qpn)
    }

    /// Acts on the notes that are due at `index`. Stops to return each request that a QP left.
    #[cold]
    pub fn read_notes(&mut self, noticeboard: &Noticeboard, index: u32) -> Option<(u32, Slot)> {
        let mut board = lock(&noticeboard.board);
        loop {
            if let Some(&Note::Leave { qpn, at }) = board.notes.values().next() {
                if at.wrapping_sub(index) as i32 > 0 {
                    return None;
                }
                let member = self
                    .places
                    .get(&qpn)
                    .map(|&place| &mut self.members[place as usize]);
                if let Some(left) = member.and_then(Member::take_any) {
                    return Some(left);
                }
            }
            match board.take_oldest() {
                Some(Note::Join(member)) => {
                    self.places.insert(member.qpn, self.members.len() as u32);
                    self.members.push(member);
                }
                Some(Note::Leave { qpn, .. }) => self.remove(qpn),
                None => {
                    noticeboard.has_notes.store(false, Ordering::Relaxed);
                    return None;
                }
            }
        }
    }

    fn remove(&mut self, qpn: u32) {
        let Some(place) = self.places.remove(&qpn) else {
            return;
        };
        self.members.swap_remove(place as usize);
        if let Some(moved) = self.members.get(place as usize) {
            self.places.insert(moved.qpn, place);
        }
    }

    /// Takes any member's request, for when the card will end none of them.
    pub fn take_any(&mut self) -> Option<(u32, Slot)> {
        let first = self.flushing.min(self.members.len());
        (first..self.members.len())
            .chain(0..first)
            .find_map(|place| {
                self.flushing = place;
                self.members[place].take_any()
            })
    }
}
