//! The subnet administrator, which answers questions from the map and keeps the multicast groups.

mod groups;
mod inventory;
mod paths;
mod query;
mod transfer;

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::time::Duration;

use uhca_ib_wire::mad::{
    Attribute, ClassPortInfo, Mad, McMemberRecord, NodeRecord, PathRecord, PortInfo,
    PortInfoRecord, SmInfo, SmInfoRecord, class, method, sa, status,
};
use uhca_ib_wire::{Gid, Lid};
use zerocopy::FromZeros;

use self::groups::Groups;
use self::query::Query;
use self::transfer::Transfers;
use crate::lids::Lids;
use crate::manager::BACKLOG;
use crate::map::Map;
use crate::{Options, PACKET_LIFE, Peer};

/// The most records in one answer.
const MAX_RECORDS: usize = 16_384;

/// A result whose error is the status of the refusal.
type Answer<T> = Result<T, u16>;

/// What the administrator knows of the subnet.
pub struct Subnet<'a> {
    pub map: &'a Map,
    pub lids: &'a Lids,
    pub manager: SmInfo,
}

impl Subnet<'_> {
    fn lid_of(&self, gid: Gid) -> Answer<Option<Lid>> {
        match gid.prefix() {
            Gid::LINK_LOCAL_PREFIX => Ok(self.lids.of(gid.guid())),
            _ => Err(sa::status::INVALID_GID),
        }
    }

    fn gid_of(&self, lid: Lid) -> Option<Gid> {
        let guid = self.map.ports.get(&self.lids.port(lid)?)?.guid?;
        Some(Gid::new(Gid::LINK_LOCAL_PREFIX, guid))
    }

    fn port_info(&self, lid: Lid) -> Option<PortInfo> {
        self.map.ports.get(&self.lids.port(lid)?)?.info
    }
}

pub struct Administrator {
    pub groups: Groups,
    transfers: Transfers,
    answers: VecDeque<(Mad, Peer)>,
    /// Answers to joins and leaves, held until the switches have the new trees.
    unconfirmed: Vec<(Mad, Peer)>,
}

impl Administrator {
    pub fn new(options: Options) -> Self {
        Self {
            groups: Groups::new(options.send_only_full_members),
            transfers: Transfers::default(),
            answers: VecDeque::new(),
            unconfirmed: Vec::new(),
        }
    }

    pub fn receive(&mut self, now: Duration, subnet: &Subnet, mad: &Mad, from: Peer) {
        let is_one_way = matches!(mad.method, method::SEND | method::TRAP) || mad.is_response();
        let has_room = self.answers.len() + self.unconfirmed.len() < BACKLOG;
        if self.transfers.steer(now, mad, from) || is_one_way || !has_room {
            return;
        }
        // There would be no way back to a port that the manager does not know.
        if subnet.lids.port(from.lid).is_none() {
            return;
        }
        let mut blank = *mad;
        blank.sa_mut().rmpp.zero();
        blank.sa_mut().sm_key.zero();
        blank.sa_mut().stride.zero();
        if let Err(status) = self.serve(subnet, mad, blank, from) {
            self.answers.push_back((blank.refused(status), from));
        }
    }

    /// Answers `request`, with `blank` as the start of the response.
    fn serve(&mut self, subnet: &Subnet, request: &Mad, blank: Mad, from: Peer) -> Answer<()> {
        use method::{DELETE, GET, GET_TABLE, SET};
        if !request.has_known_version() {
            return Err(status::BAD_VERSION);
        }
        match (request.method, request.attribute.get()) {
            (GET, ClassPortInfo::ID) => self.list(blank, from, [self.class_port_info()]),
            (GET | GET_TABLE, NodeRecord::ID) => {
                self.list(blank, from, inventory::nodes(subnet, Query::of(request))?)
            }
            (GET | GET_TABLE, PortInfoRecord::ID) => {
                self.list(blank, from, inventory::ports(subnet, Query::of(request))?)
            }
            (GET | GET_TABLE, SmInfoRecord::ID) => self.list(
                blank,
                from,
                inventory::managers(subnet, Query::of(request))?,
            ),
            (GET | GET_TABLE, PathRecord::ID) => {
                let paths = paths::find(subnet, &self.groups, Query::of(request))?;
                self.list(blank, from, paths)
            }
            (GET | GET_TABLE, McMemberRecord::ID) => {
                let with_members = request.sa().sm_key != 0;
                let found = self.groups.find(Query::of(request), with_members);
                let found: Vec<McMemberRecord> = found.take(MAX_RECORDS + 1).collect();
                self.list(blank, from, found)
            }
            (SET | DELETE, McMemberRecord::ID) => {
                let record = match request.method {
                    SET => self.groups.join(subnet, Query::of(request), from.lid)?,
                    _ => self.groups.leave(subnet, Query::of(request), from.lid)?,
                };
                self.unconfirmed.push((single(blank, &record), from));
                Ok(())
            }
            (GET | GET_TABLE | SET | DELETE, _) => Err(status::UNSUPPORTED),
            _ => Err(status::UNSUPPORTED_METHOD),
        }
    }

    /// Answers a Get with its one record, or a GetTable with all.
    fn list<A: Attribute>(
        &mut self,
        blank: Mad,
        to: Peer,
        records: impl IntoIterator<Item = A>,
    ) -> Answer<()> {
        let mut records = records.into_iter();
        if blank.method == method::GET_TABLE {
            let records: Vec<A> = records.take(MAX_RECORDS + 1).collect();
            return match records.len() {
                ..=MAX_RECORDS => self.transfers.start(blank.refused(0), to, &records),
                _ => Err(sa::status::NO_RESOURCES),
            };
        }
        let record = records.next().ok_or(sa::status::NO_RECORDS)?;
        if records.next().is_some() {
            return Err(sa::status::TOO_MANY_RECORDS);
        }
        self.answers.push_back((single(blank, &record), to));
        Ok(())
    }

    fn class_port_info(&self) -> ClassPortInfo {
        let mut info = ClassPortInfo::new(class::SA);
        (info.capabilities).set(ClassPortInfo::MULTICAST | ClassPortInfo::MATCHES_CAPABILITIES);
        if self.groups.has_send_only_full_members() {
            info.set_more_capabilities(ClassPortInfo::SEND_ONLY_FULL_MEMBERS);
        }
        info.set_response_time(PACKET_LIFE);
        info
    }

    /// The switches have every tree: whoever hears that it has joined can rely on that.
    pub fn confirm_joins(&mut self) {
        self.answers.extend(self.unconfirmed.drain(..));
    }

    pub fn poll(&mut self, now: Duration) -> Option<(Mad, Peer)> {
        (self.answers.pop_front()).or_else(|| self.transfers.poll(now))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.transfers.next_deadline()
    }
}

fn single<A: Attribute>(mut blank: Mad, record: &A) -> Mad {
    blank.sa_mut().set_record_bytes(size_of::<A>());
    blank.answered(record)
}
