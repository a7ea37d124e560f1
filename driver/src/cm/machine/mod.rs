//! The protocol on one port. Calls, messages and the time go in; messages and events come out.

mod accepting;
mod ending;
mod listening;
mod lookups;
mod requesting;
#[cfg(test)]
mod tests;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Waker;
use std::time::Duration;

use uhca_ib_wire::cm::Message;

use self::listening::Backlog;
pub(super) use self::listening::Filter;
use super::terms::{Agreement, time_of};
use super::{Event, Failure, Found, ServiceId, Terms};
use crate::error::within;
use crate::{Gid, Guid, Lid, MadAddress, Mtu, PathRecord, Qpn, Result};

/// Ended exchanges that nobody holds are remembered up to this many, so that a repeated message
/// gets the same answer.
const MOST_REMEMBERED: usize = 4096;

/// Our name for an exchange, which is never 0.
pub(super) type Id = u32;

/// What the peers are told of our card.
#[derive(Clone, Copy)]
pub(super) struct Card {
    pub guid: Guid,
    pub port: u8,
    pub ack_delay: u8,
    pub max_mtu: Mtu,
    pub responder_resources: u8,
    pub initiator_depth: u8,
}

/// A message, with whom it is from or for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Letter {
    pub peer: MadAddress,
    pub transaction: u64,
    pub message: Message,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    LookupSent,
    LookupReceived,
    /// Over, but packets and messages of it may still come.
    TimeWait,
    #[default]
    Closed,
}

/// What else an exchange can be found by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Request(Guid, u32),
    Lookup(Lid, u32),
    PeerQp(Guid, Qpn),
    OwnQp(Qpn),
}

/// A connection or a lookup, from either side.
#[derive(Default)]
pub(super) struct Exchange {
    pub phase: Phase,
    pub agreement: Agreement,
    pub events: VecDeque<Event>,
    /// The private data with which the peer said that our QP may send.
    pub go_ahead: Option<Vec<u8>>,
    pub found: Option<Found>,
    pub failure: Option<Failure>,
    pub waker: Option<Waker>,
    service: ServiceId,
    /// Whom it came for, unless we began it.
    listener: Option<Filter>,
    peer: MadAddress,
    peer_id: u32,
    transaction: u64,
    /// The timer code of a packet's life on the path, at the requester.
    lifetime: u8,
    /// What we said last, to say again.
    last: Option<Message>,
    pace: Pace,
    repeats_left: u8,
    /// The wait between repeats that the peer has asked for in a receipt.
    grace: Option<Duration>,
    deadline: Option<Duration>,
    keys: Vec<Key>,
    /// Whether its handle is gone.
    released: bool,
}

/// How a message is repeated until it is answered.
#[derive(Clone, Copy, Default)]
struct Pace {
    interval: Duration,
    repeats: u8,
}

impl Pace {
    fn of(terms: &Terms) -> Self {
        Self {
            interval: time_of(terms.response_time),
            repeats: terms.message_retries,
        }
    }
}

pub(super) struct Machine {
    pub now: Duration,
    /// To send.
    pub outbox: Vec<Letter>,
    /// To wake.
    pub woken: Vec<Waker>,
    card: Card,
    random: fastrand::Rng,
    exchanges: BTreeMap<Id, Exchange>,
    index: BTreeMap<Key, Id>,
    deadlines: BTreeSet<(Duration, Id)>,
    backlogs: BTreeMap<Filter, Backlog>,
    /// How many exchanges are released and not yet closed.
    remembered: usize,
}

impl Machine {
    /// `seed` must differ from the port's last driver's: peers may still know that one's names.
    pub fn new(card: Card, seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            outbox: Vec::new(),
            woken: Vec::new(),
            card,
            random: fastrand::Rng::with_seed(seed),
            exchanges: BTreeMap::new(),
            index: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            backlogs: BTreeMap::new(),
            remembered: 0,
        }
    }

    /// Takes a message that came to the port whose GID is `own_gid`.
    pub fn receive(&mut self, letter: &Letter, own_gid: Gid) {
        match &letter.message {
            Message::Req(request) => self.on_request(letter, request, own_gid),
            Message::Mra(receipt) => self.on_receipt(receipt),
            Message::Rej(reject) => self.on_reject(reject),
            Message::Rep(reply) => self.on_reply(letter, reply),
            Message::Rtu(ready) => self.on_ready(ready),
            Message::Dreq(disconnect) => self.on_disconnect(letter, disconnect),
            Message::Drep(disconnected) => self.on_disconnected(disconnected),
            Message::SidrReq(lookup) => self.on_lookup(letter, lookup),
            Message::SidrRep(reply) => self.on_lookup_reply(reply),
            _ => {}
        }
    }

    /// Does what is due, and says when more will be.
    pub fn run_timers(&mut self) -> Option<Duration> {
        loop {
            let &(deadline, id) = self.deadlines.first()?;
            if deadline > self.now {
                return Some(deadline);
            }
            self.set_timer(id, None);
            let exchange = self.exchange(id);
            if exchange.repeats_left == 0 {
                self.on_timeout(id);
                continue;
            }
            exchange.repeats_left -= 1;
            let wait = exchange.grace.unwrap_or(exchange.pace.interval);
            self.repeat(id);
            self.set_timer(id, Some(wait));
        }
    }

    /// An exchange that is held, or was just found.
    pub fn exchange(&mut self, id: Id) -> &mut Exchange {
        let exchange = self.exchanges.get_mut(&id);
        exchange.expect("an exchange outlives its handle, keys and timer")
    }

    /// The phase of the exchange that a message names, if both names are right.
    fn phase_of(&self, id: Id, peer_id: u32) -> Option<Phase> {
        let exchange = self.exchanges.get(&id)?;
        let is_named = exchange.phase == Phase::RequestSent || exchange.peer_id == peer_id;
        is_named.then_some(exchange.phase)
    }

    fn open(&mut self, exchange: Exchange) -> Id {
        loop {
            let id = self.random.u32(1..);
            if let Entry::Vacant(place) = self.exchanges.entry(id) {
                place.insert(exchange);
                return id;
            }
        }
    }

    fn file(&mut self, id: Id, key: Key) {
        self.index.insert(key, id);
        self.exchange(id).keys.push(key);
    }

    fn unfile(&mut self, id: Id, which: impl Fn(&Key) -> bool) {
        let mut keys = std::mem::take(&mut self.exchange(id).keys);
        for key in keys.extract_if(.., |key| which(key)) {
            self.index.remove(&key);
        }
        self.exchange(id).keys = keys;
    }

    fn set_timer(&mut self, id: Id, wait: Option<Duration>) {
        let new = wait.map(|wait| self.now + wait);
        if let Some(old) = std::mem::replace(&mut self.exchange(id).deadline, new) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(new.map(|new| (new, id)));
    }

    /// Goes into `phase`, for at most `limit`.
    fn enter(&mut self, id: Id, phase: Phase, limit: Option<Duration>) {
        let exchange = self.exchange(id);
        (exchange.phase, exchange.repeats_left, exchange.grace) = (phase, 0, None);
        self.set_timer(id, limit);
    }

    /// Goes into `phase`, and repeats `message` until something ends that.
    fn insist(&mut self, id: Id, phase: Phase, message: impl Into<Message>) {
        let Pace { interval, repeats } = self.exchange(id).pace;
        self.enter(id, phase, Some(interval));
        self.exchange(id).repeats_left = repeats;
        self.say(id, message);
    }

    fn say(&mut self, id: Id, message: impl Into<Message>) {
        self.exchange(id).last = Some(message.into());
        self.repeat(id);
    }

    fn repeat(&mut self, id: Id) {
        let exchange = self.exchange(id);
        let letter = exchange.last.map(|message| Letter {
            peer: exchange.peer,
            transaction: exchange.transaction,
            message,
        });
        self.outbox.extend(letter);
    }

    /// Answers a message, and keeps no trace of that.
    fn answer(&mut self, letter: &Letter, message: impl Into<Message>) {
        let message = message.into();
        self.outbox.push(Letter { message, ..*letter });
    }

    fn report(&mut self, id: Id, event: Event) {
        self.exchange(id).events.push_back(event);
        self.wake(id);
    }

    fn wake(&mut self, id: Id) {
        let waker = self.exchange(id).waker.clone();
        self.woken.extend(waker);
    }

    /// Fails unless the exchange is in `phase`, and says what became of it.
    fn expect(&mut self, id: Id, phase: Phase) -> Result<(), Failure> {
        let exchange = self.exchange(id);
        match exchange.phase {
            now if now == phase => Ok(()),
            Phase::RequestSent => Err(Failure::NoReplyYet),
            _ => Err(exchange.failure.clone().unwrap_or(Failure::Ended)),
        }
    }
}

/// The connection manager at the far end of `record`.
fn manager_at(record: &PathRecord) -> MadAddress {
    let address = MadAddress::to(record.path.dlid);
    address.path(record.path).pkey_index(record.pkey_index)
}

/// `data` as a message's field of private data.
fn padded<const N: usize>(data: &[u8]) -> Result<[u8; N]> {
    check_length(data, N)?;
    let mut field = [0; N];
    field[..data.len()].copy_from_slice(data);
    Ok(field)
}

fn check_length(data: &[u8], room: usize) -> Result<()> {
    within("the length of the private data", data.len(), 0, room as u64)
}
