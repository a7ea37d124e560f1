//! How far each of a client's connections has got, and so which message would end it.
//!
//! The messages are those that Linux's `cm_destroy_id` sends in each state.

use std::collections::BTreeMap;

use uhca_ib_wire::cm::{
    Drep, Dreq, Message, MessageCode, Mra, Rej, RejectReason, ServiceId, SidrRep, SidrStatus,
};
use uhca_ib_wire::mad::Mad;
use uhca_ib_wire::{Guid, Lid, Qpn};

use crate::link::Header;

/// More than a card has QPs. Peers can open connections that the client never hears of.
const MAX_CONNECTIONS: usize = 1 << 20;
/// The timer code that an MRA asks for: 69 s, as rdma_cm's does.
const SERVICE_TIME: u8 = 24;

/// The requester's communication id, which is the only one that a connection has from the start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    Ours(u32),
    Theirs(u32),
    Sidr(u32),
}

/// The client's port, the peer's, and the name.
type Key = (u8, Lid, Name);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// With the client's node GUID.
    ReqSent(Guid),
    ReqReceived,
    RepSent,
    RepReceived,
    /// It stays so after the client's own DREQ, which may be lost, until the DREP.
    Established,
    DreqReceived,
    SidrReqReceived(ServiceId),
}

struct Connection {
    state: State,
    /// The header of a MAD to the peer.
    header: Header,
    transaction: u64,
    local_id: u32,
    remote_id: u32,
    remote_qpn: Qpn,
}

#[derive(Default)]
pub struct Connections(BTreeMap<Key, Connection>);

impl Connections {
    pub fn note_sent(&mut self, port: u8, header: &Header, mad: &Mad, message: &Message) {
        let key = |name| (port, header.dlid, name);
        match *message {
            Message::Req(req) => {
                let new = Connection {
                    local_id: req.local_id,
                    ..Connection::new(State::ReqSent(req.guid), header, mad)
                };
                self.open(key(Name::Ours(req.local_id)), new);
            }
            Message::Rep(rep) => {
                let key = key(Name::Theirs(rep.remote_id));
                if let Some(found) = self.step(key, State::ReqReceived, State::RepSent) {
                    found.local_id = rep.local_id;
                }
            }
            Message::Rtu(rtu) => {
                let key = key(Name::Ours(rtu.local_id));
                self.step(key, State::RepReceived, State::Established);
            }
            // A packet can establish a connection ahead of its RTU.
            Message::Dreq(dreq) => {
                let key = key(Name::Theirs(dreq.remote_id));
                self.step(key, State::RepSent, State::Established);
            }
            Message::Rej(rej) => self.close(key, rej.local_id, rej.remote_id),
            Message::Drep(drep) => self.close(key, drep.local_id, drep.remote_id),
            Message::SidrRep(rep) => _ = self.0.remove(&key(Name::Sidr(rep.id))),
            _ => {}
        }
    }

    /// Follows a message that the client has received. `header` is that of an answer to it.
    pub fn note_received(&mut self, port: u8, header: &Header, mad: &Mad, message: &Message) {
        let key = |name| (port, header.dlid, name);
        match *message {
            Message::Req(req) => {
                let new = Connection {
                    remote_id: req.local_id,
                    remote_qpn: req.qpn,
                    ..Connection::new(State::ReqReceived, header, mad)
                };
                self.open(key(Name::Theirs(req.local_id)), new);
            }
            Message::Rep(rep) => {
                if let Some(found) = self.0.get_mut(&key(Name::Ours(rep.remote_id)))
                    && let State::ReqSent(_) = found.state
                {
                    found.state = State::RepReceived;
                    (found.remote_id, found.remote_qpn) = (rep.local_id, rep.qpn);
                }
            }
            Message::Rtu(rtu) => {
                let key = key(Name::Theirs(rtu.local_id));
                self.step(key, State::RepSent, State::Established);
            }
            Message::Dreq(dreq) => {
                let key = self.find(key, dreq.remote_id, dreq.local_id);
                if let Some(found) = self.0.get_mut(&key) {
                    found.state = State::DreqReceived;
                    found.transaction = mad.transaction.get();
                }
            }
            Message::Rej(rej) => self.close(key, rej.remote_id, rej.local_id),
            Message::Drep(drep) => self.close(key, drep.remote_id, drep.local_id),
            Message::SidrReq(req) => {
                let new = Connection {
                    remote_id: req.id,
                    ..Connection::new(State::SidrReqReceived(req.service), header, mad)
                };
                self.open(key(Name::Sidr(req.id)), new);
            }
            _ => {}
        }
    }

    /// The MADs that end the connections of `port`, with their headers.
    pub fn teardowns(&self, port: u8) -> impl Iterator<Item = (Header, Mad)> {
        let of_port = self.0.iter().filter(move |(key, _)| key.0 == port);
        of_port.map(|(_, each)| (each.header, each.teardown().to_mad(each.transaction)))
    }

    /// Adds a connection, unless the message is a repeat.
    fn open(&mut self, key: Key, new: Connection) {
        if self.0.len() < MAX_CONNECTIONS {
            self.0.entry(key).or_insert(new);
        }
    }

    fn step(&mut self, key: Key, from: State, to: State) -> Option<&mut Connection> {
        let found = self.0.get_mut(&key).filter(|found| found.state == from)?;
        found.state = to;
        Some(found)
    }

    /// The key of a connection that either side may have requested.
    fn find(&self, key: impl Fn(Name) -> Key, ours: u32, theirs: u32) -> Key {
        let requested = Some(key(Name::Ours(ours))).filter(|key| self.0.contains_key(key));
        requested.unwrap_or(key(Name::Theirs(theirs)))
    }

    fn close(&mut self, key: impl Fn(Name) -> Key, ours: u32, theirs: u32) {
        self.0.remove(&self.find(key, ours, theirs));
    }
}

impl Connection {
    fn new(state: State, header: &Header, mad: &Mad) -> Self {
        Self {
            state,
            header: *header,
            transaction: mad.transaction.get(),
            local_id: 0,
            remote_id: 0,
            remote_qpn: Qpn::default(),
        }
    }

    fn teardown(&self) -> Message {
        let (local_id, remote_id) = (self.local_id, self.remote_id);
        let rej = |subject, reason| Rej {
            local_id,
            remote_id,
            subject,
            reason,
            ..Default::default()
        };
        match self.state {
            State::ReqSent(guid) => {
                let mut rej = rej(MessageCode::OTHER, RejectReason::TIMEOUT);
                rej.detail[..size_of::<Guid>()].copy_from_slice(&guid.0.to_be_bytes());
                rej.detail_bytes = size_of::<Guid>() as u8;
                rej.into()
            }
            State::ReqReceived => rej(MessageCode::REQUEST, RejectReason::BY_CONSUMER).into(),
            State::RepSent => rej(MessageCode::OTHER, RejectReason::BY_CONSUMER).into(),
            State::RepReceived => rej(MessageCode::REPLY, RejectReason::BY_CONSUMER).into(),
            State::Established => Message::Dreq(Dreq {
                local_id,
                remote_id,
                remote_qpn: self.remote_qpn,
                ..Default::default()
            }),
            State::DreqReceived => Message::Drep(Drep {
                local_id,
                remote_id,
                ..Default::default()
            }),
            State::SidrReqReceived(service) => Message::SidrRep(SidrRep {
                id: remote_id,
                status: SidrStatus::BY_CONSUMER,
                service,
                ..Default::default()
            }),
        }
    }
}

/// The MRA with which Linux answers the repeat of a REQ or a REP that its program has yet to read.
pub fn mra(message: &Message) -> Option<Message> {
    let (subject, local_id, remote_id) = match message {
        Message::Req(req) => (MessageCode::REQUEST, 0, req.local_id),
        Message::Rep(rep) => (MessageCode::REPLY, rep.remote_id, rep.local_id),
        _ => return None,
    };
    Some(Message::Mra(Mra {
        local_id,
        remote_id,
        subject,
        service_time: SERVICE_TIME,
    }))
}
