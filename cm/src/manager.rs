//! A port's table of cm_ids, their timers, and the dispatch of the MADs that arrive.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Duration;

use uhca_ib_wire::cm::Message;
use uhca_ib_wire::{Gid, Guid, MadAddress, Mtu};

use crate::cm_id::{Key, Retry};
use crate::{Backlog, CmId, Event, Filter, LocalId, State};

/// The port that a [`ConnectionManager`] serves, and its card's limits.
#[derive(Clone, Copy)]
pub struct LocalPort {
    /// The node's GUID.
    pub guid: Guid,
    /// The port's number.
    pub port: u8,
    /// The timer code within which the card acknowledges a packet.
    pub ack_delay: u8,
    /// The port's largest MTU.
    pub max_mtu: Mtu,
    /// The most reads and atomics that a QP can serve at once.
    pub responder_resources: u8,
    /// The most that a QP can have in flight.
    pub initiator_depth: u8,
}

/// A CM message, with its address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CmMad {
    /// Its sender or receiver.
    pub peer: MadAddress,
    /// Its transaction ID.
    pub transaction: u64,
    /// The message.
    pub message: Message,
}

/// The connection manager of one port.
pub struct ConnectionManager {
    /// The time, which the caller moves on before a call.
    pub now: Duration,
    /// The MADs that the caller is to send after a call.
    pub outbox: Vec<CmMad>,
    /// The wakers that the caller is to wake after a call, with no lock held.
    pub woken: Vec<Waker>,
    pub(crate) local: LocalPort,
    pub(crate) random: fastrand::Rng,
    pub(crate) cm_ids: BTreeMap<LocalId, CmId>,
    pub(crate) index: BTreeMap<Key, LocalId>,
    deadlines: BTreeSet<(Duration, LocalId)>,
    pub(crate) backlogs: BTreeMap<Filter, Backlog>,
    /// How many cm_ids are released and not yet closed.
    pub(crate) released: usize,
}

impl ConnectionManager {
    /// A manager with no cm_ids. `seed` must differ from that of the port's last manager, whose
    /// communication IDs peers may still know.
    pub fn new(local: LocalPort, seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            outbox: Vec::new(),
            woken: Vec::new(),
            local,
            random: fastrand::Rng::with_seed(seed),
            cm_ids: BTreeMap::new(),
            index: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            backlogs: BTreeMap::new(),
            released: 0,
        }
    }

    /// Handles a MAD that came to the port, whose GID is now `own_gid`.
    pub fn receive(&mut self, mad: &CmMad, own_gid: Gid) {
        match &mad.message {
            Message::Req(req) => self.on_req(mad, req, own_gid),
            Message::Mra(mra) => self.on_mra(mra),
            Message::Rej(rej) => self.on_rej(rej),
            Message::Rep(rep) => self.on_rep(mad, rep),
            Message::Rtu(rtu) => self.on_rtu(rtu),
            Message::Dreq(dreq) => self.on_dreq(mad, dreq),
            Message::Drep(drep) => self.on_drep(drep),
            Message::SidrReq(req) => self.on_sidr_req(mad, req),
            Message::SidrRep(rep) => self.on_sidr_rep(rep),
            _ => {}
        }
    }

    /// Runs the retries and timeouts that are due, and returns the next deadline.
    pub fn run_timers(&mut self) -> Option<Duration> {
        loop {
            let &(deadline, id) = self.deadlines.first()?;
            if deadline > self.now {
                return Some(deadline);
            }
            self.set_timer(id, None);
            let cm_id = self.cm_id(id);
            if cm_id.retries_left == 0 {
                self.on_timeout(id);
                continue;
            }
            cm_id.retries_left -= 1;
            let wait = cm_id.mra_wait.unwrap_or(cm_id.retry.timeout);
            self.resend(id);
            self.set_timer(id, Some(wait));
        }
    }

    /// The cm_id `id`. It may panic once that has been [released](Self::release).
    pub fn cm_id(&mut self, id: LocalId) -> &mut CmId {
        let cm_id = self.cm_ids.get_mut(&id);
        cm_id.expect("a cm_id outlives its handle, keys and timer")
    }

    /// Every cm_id, including the released ones that are not yet closed.
    pub fn cm_ids(&self) -> impl ExactSizeIterator<Item = &CmId> {
        self.cm_ids.values()
    }

    /// Whether nothing is left of any cm_id.
    pub fn is_empty(&self) -> bool {
        self.cm_ids.is_empty() && self.index.is_empty() && self.released == 0
    }

    /// The state of the cm_id that a message names, if both communication IDs are right.
    pub(crate) fn state_of(&self, id: LocalId, remote_id: u32) -> Option<State> {
        let cm_id = self.cm_ids.get(&id)?;
        (cm_id.state == State::ReqSent || cm_id.remote_id == remote_id).then_some(cm_id.state)
    }

    pub(crate) fn insert(&mut self, cm_id: CmId) -> LocalId {
        loop {
            let id = self.random.u32(1..);
            if let Entry::Vacant(entry) = self.cm_ids.entry(id) {
                entry.insert(cm_id);
                return id;
            }
        }
    }

    pub(crate) fn add_key(&mut self, id: LocalId, key: Key) {
        self.index.insert(key, id);
        self.cm_id(id).keys.push(key);
    }

    pub(crate) fn remove_keys(&mut self, id: LocalId, which: impl Fn(&Key) -> bool) {
        let mut keys = std::mem::take(&mut self.cm_id(id).keys);
        for key in keys.extract_if(.., |key| which(key)) {
            self.index.remove(&key);
        }
        self.cm_id(id).keys = keys;
    }

    pub(crate) fn set_timer(&mut self, id: LocalId, wait: Option<Duration>) {
        let new = wait.map(|wait| self.now + wait);
        if let Some(old) = std::mem::replace(&mut self.cm_id(id).deadline, new) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(new.map(|new| (new, id)));
    }

    /// Enters `state`, for at most `limit`.
    pub(crate) fn enter(&mut self, id: LocalId, state: State, limit: Option<Duration>) {
        let cm_id = self.cm_id(id);
        (cm_id.state, cm_id.retries_left, cm_id.mra_wait) = (state, 0, None);
        self.set_timer(id, limit);
    }

    /// Enters `state`, and retries `message` until the cm_id leaves that.
    pub(crate) fn send_with_retry(&mut self, id: LocalId, state: State, message: Message) {
        let Retry { timeout, retries } = self.cm_id(id).retry;
        self.enter(id, state, Some(timeout));
        self.cm_id(id).retries_left = retries;
        self.send(id, message);
    }

    pub(crate) fn send(&mut self, id: LocalId, message: impl Into<Message>) {
        self.cm_id(id).last_sent = Some(message.into());
        self.resend(id);
    }

    pub(crate) fn resend(&mut self, id: LocalId) {
        let cm_id = self.cm_id(id);
        let mad = cm_id.last_sent.map(|message| CmMad {
            peer: cm_id.peer,
            transaction: cm_id.transaction,
            message,
        });
        self.outbox.extend(mad);
    }

    /// Answers `mad`, and keeps no state for that.
    pub(crate) fn respond(&mut self, mad: &CmMad, message: impl Into<Message>) {
        let message = message.into();
        self.outbox.push(CmMad { message, ..*mad });
    }

    pub(crate) fn report(&mut self, id: LocalId, event: Event) {
        self.cm_id(id).events.push_back(event);
        self.wake(id);
    }

    pub(crate) fn wake(&mut self, id: LocalId) {
        let waker = self.cm_id(id).waker.clone();
        self.woken.extend(waker);
    }
}
