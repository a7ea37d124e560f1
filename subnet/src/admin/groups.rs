//! Multicast groups and their members.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use uhca_ib_wire::mad::sa::status::{INVALID_REQUEST, NO_RESOURCES, TOO_FEW_COMPONENTS};
use uhca_ib_wire::mad::{McMemberRecord, Rate, broadcast_mgid, join_state};
use uhca_ib_wire::{Gid, Guid, Lid, Mtu, Pkey};
use zerocopy::FromZeros;

use super::query::{Capacity, Carrier, Query};
use super::{Answer, Subnet};
use crate::lids::Lids;
use crate::map::End;
use crate::switch::Switch;
use crate::{MAX_GROUPS, PACKET_LIFE};

use McMemberRecord as R;

/// What every card of the kind can carry.
const BROADCAST: Capacity = Capacity {
    mtu: Mtu::B2048,
    rate: Rate::GBPS_10,
};

#[derive(Clone, Copy)]
struct Member {
    states: u8,
    /// Whether another port made the join, in which case any port may change it.
    by_proxy: bool,
}

struct Group {
    /// With no member in it.
    record: R,
    capacity: Capacity,
    members: BTreeMap<Guid, Member>,
}

impl Group {
    fn mlid(&self) -> Lid {
        Lid(self.record.mlid.get())
    }

    fn record_of(&self, guid: Guid, member: Member) -> R {
        let mut record = self.record;
        record.port_gid = Gid::new(Gid::LINK_LOCAL_PREFIX, guid).0;
        record.set_join_state(member.states);
        record.set_proxy(member.by_proxy);
        record
    }

    /// Whether the fields that the query names, and that all members share, are the group's.
    fn agrees_with(&self, query: &Query<R>) -> bool {
        let group = &self.record;
        query.agrees(group, R::BY_QKEY, |r| r.qkey)
            && query.agrees(group, R::BY_PKEY, |r| Pkey(r.pkey.get()).full())
            && query.agrees(group, R::BY_TRAFFIC_CLASS, |r| r.traffic_class)
            && query.agrees(group, R::BY_SL, R::sl)
            && query.agrees(group, R::BY_FLOW_LABEL, R::flow_label)
            && query.agrees(group, R::BY_HOP_LIMIT, R::hop_limit)
    }

    fn suits(&self, query: &Query<R>) -> bool {
        self.agrees_with(query)
            && query
                .demand()
                .is_ok_and(|demand| demand.admits(self.capacity))
    }
}

pub struct Groups {
    /// The join states on offer.
    states: u8,
    groups: BTreeMap<Gid, Group>,
    mgids: BTreeMap<Lid, Gid>,
    /// What the groups carried that ended with the loss of their members, who may all return.
    lapsed: BTreeMap<Gid, Capacity>,
    /// The MLIDs whose trees are out of date.
    to_span: BTreeSet<Lid>,
    /// How many MGIDs it has made up.
    assigned: u32,
}

impl Groups {
    /// IPoIB's join names too few fields to create its broadcast group, so that is there already.
    pub fn new(send_only_full_members: bool) -> Self {
        let basic = join_state::RECEIVING | join_state::SEND_ONLY_NON_MEMBER;
        let mut groups = Self {
            states: basic
                | if send_only_full_members {
                    join_state::SEND_ONLY_FULL
                } else {
                    0
                },
            groups: BTreeMap::new(),
            mgids: BTreeMap::new(),
            lapsed: BTreeMap::new(),
            to_span: BTreeSet::new(),
            assigned: 0,
        };
        let mut record = R::new_zeroed();
        record.qkey.set(R::IPOIB_QKEY);
        groups.add(
            broadcast_mgid(Pkey::DEFAULT),
            Lid::FIRST_MULTICAST,
            record,
            BROADCAST,
        );
        groups
    }

    pub fn has_send_only_full_members(&self) -> bool {
        self.states & join_state::SEND_ONLY_FULL != 0
    }

    pub fn get(&self, mgid: Gid) -> Option<(R, Capacity)> {
        let group = self.groups.get(&mgid)?;
        Some((group.record, group.capacity))
    }

    /// The groups that match, or their members. A query for one port gets that port's records.
    pub fn find(&self, query: Query<R>, with_members: bool) -> impl Iterator<Item = R> {
        let with_members = with_members || query.names(R::BY_PORT_GID);
        let groups = self.groups.values().filter(move |group| {
            query.agrees(&group.record, R::BY_MGID, |r| r.mgid)
                && query.agrees(&group.record, R::BY_MLID, |r| r.mlid)
                && query.agrees(&group.record, R::BY_SCOPE, R::scope)
                && group.suits(&query)
        });
        let records = groups.flat_map(move |group| {
            let members = group.members.iter().take_while(move |_| with_members);
            let members = members.map(|(&guid, &member)| group.record_of(guid, member));
            members.chain((!with_members).then_some(group.record))
        });
        records.filter(move |record| {
            query.agrees(record, R::BY_PORT_GID, |r| r.port_gid)
                && query.agrees(record, R::BY_JOIN_STATE, R::join_state)
        })
    }

    pub fn join(&mut self, subnet: &Subnet, query: Query<R>, asker: Lid) -> Answer<R> {
        let (guid, lid) = member_named(subnet, &query)?;
        let states = query.record.join_state();
        let port = Capacity::of(subnet.port_info(lid).ok_or(INVALID_REQUEST)?);
        if states == 0 || states & !self.states != 0 {
            return Err(INVALID_REQUEST);
        }
        let mgid = match self.groups.get(&Gid(query.record.mgid)) {
            None => self.create(subnet, &query, port)?,
            Some(group) if group.suits(&query) && port.covers(group.capacity) => {
                Gid(group.record.mgid)
            }
            Some(_) => return Err(INVALID_REQUEST),
        };
        let group = self.groups.get_mut(&mgid).ok_or(INVALID_REQUEST)?;
        let by_proxy = asker != lid;
        let member = (group.members.entry(guid)).or_insert(Member { states, by_proxy });
        if by_proxy && !member.by_proxy {
            return Err(INVALID_REQUEST);
        }
        member.states |= states;
        let member = *member;
        self.to_span.insert(group.mlid());
        Ok(group.record_of(guid, member))
    }

    pub fn leave(&mut self, subnet: &Subnet, query: Query<R>, asker: Lid) -> Answer<R> {
        let (guid, lid) = member_named(subnet, &query)?;
        let (mgid, states) = (Gid(query.record.mgid), query.record.join_state());
        let group = self.groups.get_mut(&mgid).ok_or(INVALID_REQUEST)?;
        let member = group.members.get_mut(&guid).ok_or(INVALID_REQUEST)?;
        if states == 0 || states & !member.states != 0 || (asker != lid && !member.by_proxy) {
            return Err(INVALID_REQUEST);
        }
        member.states &= !states;
        let member = *member;
        let record = group.record_of(guid, member);
        if member.states == 0 {
            group.members.remove(&guid);
        }
        self.shrunk(mgid);
        Ok(record)
    }

    /// Takes a port that is gone out of every group.
    pub fn forget(&mut self, guid: Guid) {
        let groups = self.groups.iter_mut();
        let left = groups.filter_map(|(&mgid, group)| group.members.remove(&guid).map(|_| mgid));
        for mgid in left.collect::<Vec<Gid>>() {
            let capacity = self.groups[&mgid].capacity;
            self.shrunk(mgid);
            if !self.groups.contains_key(&mgid) {
                if self.lapsed.len() == MAX_GROUPS.into() {
                    self.lapsed.pop_first();
                }
                self.lapsed.insert(mgid, capacity);
            }
        }
    }

    /// A group ends with the last member that sustains it, but for the broadcast group.
    fn shrunk(&mut self, mgid: Gid) {
        let group = &self.groups[&mgid];
        let sustains = |member: &Member| member.states & join_state::SUSTAINING != 0;
        self.to_span.insert(group.mlid());
        if mgid != broadcast_mgid(Pkey::DEFAULT) && !group.members.values().any(sustains) {
            self.mgids.remove(&group.mlid());
            self.groups.remove(&mgid);
        }
    }

    fn create(&mut self, subnet: &Subnet, query: &Query<R>, creator: Capacity) -> Answer<Gid> {
        let asked = &query.record;
        if asked.join_state() & join_state::SUSTAINING == 0 {
            return Err(INVALID_REQUEST);
        }
        if !query.names(R::TO_CREATE) {
            return Err(TOO_FEW_COMPONENTS);
        }
        let mut mgid = Gid(asked.mgid);
        if mgid == Gid::default() {
            mgid = self.make_up_mgid();
        } else if !self.may_create(mgid, query) {
            return Err(INVALID_REQUEST);
        }
        // Unless it asks for more, the group is one that every card here can join, and every member
        // that it has lost.
        let cards = subnet
            .map
            .ports
            .iter()
            .filter(|(end, port)| port.configured && port.guid.is_some() && end.port != 0);
        let cards = cards.filter_map(|(_, port)| port.info).map(Capacity::of);
        let former = self.lapsed.get(&mgid).copied();
        let usual = cards.chain(former).fold(creator, Capacity::shared_with);
        let capacity = query.demand()?.best(usual, creator);
        let capacity = capacity.filter(|_| Pkey(asked.pkey.get()).full() == Pkey::DEFAULT);
        let capacity = capacity.ok_or(INVALID_REQUEST)?;

        let mut record = R::new_zeroed();
        (record.qkey, record.traffic_class) = (asked.qkey, asked.traffic_class);
        record.set_sl(asked.sl());
        record.set_flow_label(asked.flow_label());
        record.set_hop_limit(query.wants(R::BY_HOP_LIMIT, R::hop_limit).unwrap_or(0));
        let mlid = self.free_mlid(subnet, Lid(asked.mlid.get()));
        self.add(mgid, mlid.ok_or(NO_RESOURCES)?, record, capacity);
        Ok(mgid)
    }

    fn may_create(&self, mgid: Gid, query: &Query<R>) -> bool {
        if let Some(pkey) = mgid.ipoib_partition() {
            // An interface's groups are all like its broadcast group.
            let broadcast = self.groups.get(&broadcast_mgid(pkey));
            return broadcast.is_some_and(|broadcast| broadcast.agrees_with(query));
        }
        mgid.is_valid_group() && !(mgid.is_assigned() && mgid.scope() == R::LINK_LOCAL)
    }

    fn make_up_mgid(&mut self) -> Gid {
        loop {
            self.assigned = self.assigned.wrapping_add(1);
            let mgid = Gid::assigned(Gid::LINK_LOCAL_PREFIX, self.assigned);
            if !self.groups.contains_key(&mgid) {
                return mgid;
            }
        }
    }

    /// The MLID that is `wished` for, or else the lowest.
    fn free_mlid(&self, subnet: &Subnet, wished: Lid) -> Option<Lid> {
        let capacities = subnet
            .map
            .switches
            .values()
            .filter(|switch| switch.info.is_some());
        let capacity = capacities
            .map(Switch::group_capacity)
            .fold(MAX_GROUPS, u16::min);
        let all = Lid::FIRST_MULTICAST.0..Lid::FIRST_MULTICAST.0 + capacity;
        let wished = all.contains(&wished.0).then_some(wished);
        (wished.into_iter().chain(all.map(Lid))).find(|mlid| !self.mgids.contains_key(mlid))
    }

    fn add(&mut self, mgid: Gid, mlid: Lid, mut record: R, capacity: Capacity) {
        (record.mgid, record.mlid) = (mgid.0, mlid.0.into());
        record.pkey.set(Pkey::DEFAULT.0);
        record.set_scope(mgid.scope());
        record.state_exactly(capacity, PACKET_LIFE);
        self.lapsed.remove(&mgid);
        let group = Group {
            record,
            capacity,
            members: BTreeMap::new(),
        };
        self.groups.insert(mgid, group);
        self.mgids.insert(mlid, mgid);
        self.to_span.insert(mlid);
    }

    pub fn respan_all(&mut self) {
        self.to_span.extend(self.mgids.keys());
    }

    /// An MLID whose tree is out of date, with each member and whether it receives.
    pub fn next_to_span(&mut self, lids: &Lids) -> Option<(Lid, Vec<(End, bool)>)> {
        let mlid = self.to_span.pop_first()?;
        let group = self.mgids.get(&mlid).map(|mgid| &self.groups[mgid]);
        let members = group.into_iter().flat_map(|group| &group.members);
        let ports = members.filter_map(|(&guid, member)| {
            let receives = member.states & join_state::RECEIVING != 0;
            Some((lids.port(lids.of(guid)?)?, receives))
        });
        Some((mlid, ports.collect()))
    }
}

/// The port that is to join or leave.
fn member_named(subnet: &Subnet, query: &Query<R>) -> Answer<(Guid, Lid)> {
    if !query.names(R::TO_JOIN) {
        return Err(TOO_FEW_COMPONENTS);
    }
    let gid = Gid(query.record.port_gid);
    Ok((gid.guid(), subnet.lid_of(gid)?.ok_or(INVALID_REQUEST)?))
}
