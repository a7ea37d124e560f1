//! How far each of a member's connections has got, and so which message would end it.
//!
//! The messages are those that Linux's `cm_destroy_id` sends in each state.

use std::collections::BTreeMap;

use uhca_ib_wire::cm::{
    Drep, Dreq, Message, Mra, Rej, RejectReason, ServiceId, SidrRep, SidrStatus, Subject,
};
use uhca_ib_wire::mad::Mad;
use uhca_ib_wire::{Guid, Lid, Qpn};

use crate::link::Header;

/// More than a card has QPs. Peers can open connections that the member never hears of.
const MAX_CONNECTIONS: usize = 1 << 20;
/// The timer code that an MRA asks for: 69 s, as rdma_cm's does.
const SERVICE_TIME: u8 = 24;

/// The requester's name for a connection, which is the only one that it has from the start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    Ours(u32),
    Theirs(u32),
    Lookup(u32),
}

/// The member's port, the peer's, and the name.
type Key = (u8, Lid, Name);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// With the member's node.
    RequestSent(Guid),
    RequestReceived,
    ReplySent,
    ReplyReceived,
    /// It stays so after the member's own DREQ, which may be lost, until the DREP.
    Established,
    DisconnectReceived,
    LookupReceived(ServiceId),
}

struct Connection {
    state: State,
    /// That of a MAD to the peer.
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
            Message::Req(request) => {
                let new = Connection {
                    local_id: request.local_id,
                    ..Connection::new(State::RequestSent(request.guid), header, mad)
                };
                self.open(key(Name::Ours(request.local_id)), new);
            }
            Message::Rep(reply) => {
                let key = key(Name::Theirs(reply.remote_id));
                if let Some(found) = self.step(key, State::RequestReceived, State::ReplySent) {
                    found.local_id = reply.local_id;
                }
            }
            Message::Rtu(ready) => {
                let key = key(Name::Ours(ready.local_id));
                self.step(key, State::ReplyReceived, State::Established);
            }
            // A packet can establish a connection ahead of its RTU.
            Message::Dreq(disconnect) => {
                let key = key(Name::Theirs(disconnect.remote_id));
                self.step(key, State::ReplySent, State::Established);
            }
            Message::Rej(Rej {
                local_id,
                remote_id,
                ..
            })
            | Message::Drep(Drep {
                local_id,
                remote_id,
                ..
            }) => self.close(key, local_id, remote_id),
            Message::SidrRep(reply) => _ = self.0.remove(&key(Name::Lookup(reply.id))),
            _ => {}
        }
    }

    /// `header` is that of an answer.
    pub fn note_received(&mut self, port: u8, header: &Header, mad: &Mad, message: &Message) {
        let key = |name| (port, header.dlid, name);
        match *message {
            Message::Req(request) => {
                let new = Connection {
                    remote_id: request.local_id,
                    remote_qpn: request.qpn,
                    ..Connection::new(State::RequestReceived, header, mad)
                };
                self.open(key(Name::Theirs(request.local_id)), new);
            }
            Message::Rep(reply) => {
                if let Some(found) = self.0.get_mut(&key(Name::Ours(reply.remote_id)))
                    && let State::RequestSent(_) = found.state
                {
                    found.state = State::ReplyReceived;
                    (found.remote_id, found.remote_qpn) = (reply.local_id, reply.qpn);
                }
            }
            Message::Rtu(ready) => {
                let key = key(Name::Theirs(ready.local_id));
                self.step(key, State::ReplySent, State::Established);
            }
            Message::Dreq(disconnect) => {
                let key = self.find(key, disconnect.remote_id, disconnect.local_id);
                if let Some(found) = self.0.get_mut(&key) {
                    found.state = State::DisconnectReceived;
                    found.transaction = mad.transaction.get();
                }
            }
            Message::Rej(Rej {
                local_id,
                remote_id,
                ..
            })
            | Message::Drep(Drep {
                local_id,
                remote_id,
                ..
            }) => self.close(key, remote_id, local_id),
            Message::SidrReq(lookup) => {
                let new = Connection {
                    remote_id: lookup.id,
                    ..Connection::new(State::LookupReceived(lookup.service), header, mad)
                };
                self.open(key(Name::Lookup(lookup.id)), new);
            }
            _ => {}
        }
    }

    /// The MADs that end those of `port`, with their headers.
    pub fn farewells(&self, port: u8) -> impl Iterator<Item = (Header, Mad)> {
        let of_port = self.0.iter().filter(move |(key, _)| key.0 == port);
        of_port.map(|(_, each)| (each.header, each.farewell().to_mad(each.transaction)))
    }

    /// A repeated message changes nothing.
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

    fn farewell(&self) -> Message {
        let (local_id, remote_id) = (self.local_id, self.remote_id);
        let reject = |subject, reason| Rej {
            local_id,
            remote_id,
            subject,
            reason,
            ..Default::default()
        };
        match self.state {
            State::RequestSent(guid) => {
                let mut reject = reject(Subject::OTHER, RejectReason::TIMEOUT);
                reject.detail[..size_of::<Guid>()].copy_from_slice(&guid.0.to_be_bytes());
                reject.detail_bytes = size_of::<Guid>() as u8;
                reject.into()
            }
            State::RequestReceived => reject(Subject::REQUEST, RejectReason::BY_PROGRAM).into(),
            State::ReplySent => reject(Subject::OTHER, RejectReason::BY_PROGRAM).into(),
            State::ReplyReceived => reject(Subject::REPLY, RejectReason::BY_PROGRAM).into(),
            State::Established => Message::Dreq(Dreq {
                local_id,
                remote_id,
                remote_qpn: self.remote_qpn,
                ..Default::default()
            }),
            State::DisconnectReceived => Message::Drep(Drep {
                local_id,
                remote_id,
                ..Default::default()
            }),
            State::LookupReceived(service) => Message::SidrRep(SidrRep {
                id: remote_id,
                status: SidrStatus::BY_PROGRAM,
                service,
                ..Default::default()
            }),
        }
    }
}

/// The MRA with which Linux answers the repeat of a REQ or a REP that its program has yet to read.
pub fn receipt(message: &Message) -> Option<Message> {
    let (subject, local_id, remote_id) = match message {
        Message::Req(request) => (Subject::REQUEST, 0, request.local_id),
        Message::Rep(reply) => (Subject::REPLY, reply.remote_id, reply.local_id),
        _ => return None,
    };
    Some(Message::Mra(Mra {
        local_id,
        remote_id,
        subject,
        service_time: SERVICE_TIME,
    }))
}
