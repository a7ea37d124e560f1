//! MCMemberRecord: multicast groups, joins and leaves.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use uhca_ib_wire::mad::sa::status::{INVALID_REQUEST, NO_RESOURCES, TOO_FEW_COMPONENTS};
use uhca_ib_wire::mad::{McMemberRecord, Rate, broadcast_mgid, join_state};
use uhca_ib_wire::{Gid, Guid, Lid, Mtu, Pkey};
use zerocopy::FromZeros;

use super::query::{HasMtuRate, MtuRate, Query};
use super::{SaResult, Subnet};
use crate::lids::Lids;
use crate::switch::Switch;
use crate::topology::PortId;
use crate::{MAX_GROUPS, PACKET_LIFE};

use McMemberRecord as R;

/// The broadcast group's MTU and rate, which every supported card can carry.
const BROADCAST: MtuRate = MtuRate {
    mtu: Mtu::B2048,
    rate: Rate::GBPS_10,
};

#[derive(Clone, Copy)]
struct McMember {
    states: u8,
    /// Whether another port made the join, in which case any port may change it.
    by_proxy: bool,
}

struct Group {
    /// The group's record, with no member's fields.
    record: R,
    mtu_rate: MtuRate,
    members: BTreeMap<Guid, McMember>,
}

impl Group {
    fn mlid(&self) -> Lid {
        Lid(self.record.mlid.get())
    }

    fn record_of(&self, guid: Guid, member: McMember) -> R {
        let mut record = self.record;
        record.port_gid = Gid::new(Gid::LINK_LOCAL_PREFIX, guid).0;
        record.set_join_state(member.states);
        record.set_proxy(member.by_proxy);
        record
    }

    /// Whether the fields that the query names, and that all members share, are the group's.
    fn shares_fields(&self, query: &Query<R>) -> bool {
        let group = &self.record;
        query.matches(group, R::BY_QKEY, |r| r.qkey)
            && query.matches(group, R::BY_PKEY, |r| Pkey(r.pkey.get()).full())
            && query.matches(group, R::BY_TRAFFIC_CLASS, |r| r.traffic_class)
            && query.matches(group, R::BY_SL, R::sl)
            && query.matches(group, R::BY_FLOW_LABEL, R::flow_label)
            && query.matches(group, R::BY_HOP_LIMIT, R::hop_limit)
    }

    fn satisfies(&self, query: &Query<R>) -> bool {
        self.shares_fields(query)
            && query
                .selector()
                .is_ok_and(|selector| selector.admits(self.mtu_rate))
    }
}

pub struct Groups {
    /// The join states on offer.
    states: u8,
    groups: BTreeMap<Gid, Group>,
    mgids: BTreeMap<Lid, Gid>,
    /// The MTU and rate of each group that ended with the loss of its members, who may all return.
    lost_groups: BTreeMap<Gid, MtuRate>,
    /// The MLIDs whose trees are out of date.
    to_route: BTreeSet<Lid>,
    /// How many MGIDs the SA has assigned.
    assigned: u32,
}

impl Groups {
    /// Starts with IPoIB's broadcast group, since IPoIB's join names too few fields to create it.
    pub fn new(send_only_full_members: bool) -> Self {
        let mut states = join_state::RECEIVING | join_state::SEND_ONLY_NON_MEMBER;
        if send_only_full_members {
            states |= join_state::SEND_ONLY_FULL;
        }
        let mut groups = Self {
            states,
            groups: BTreeMap::new(),
            mgids: BTreeMap::new(),
            lost_groups: BTreeMap::new(),
            to_route: BTreeSet::new(),
            assigned: 0,
        };
        let mut record = R::new_zeroed();
        record.qkey.set(R::IPOIB_QKEY);
        let mgid = broadcast_mgid(Pkey::DEFAULT);
        groups.add(mgid, Lid::FIRST_MULTICAST, record, BROADCAST);
        groups
    }

    pub fn has_send_only_full_members(&self) -> bool {
        self.states & join_state::SEND_ONLY_FULL != 0
    }

    pub fn get(&self, mgid: Gid) -> Option<(R, MtuRate)> {
        let group = self.groups.get(&mgid)?;
        Some((group.record, group.mtu_rate))
    }

    /// The groups that match, or their members. A query for one port gets that port's records.
    pub fn find(&self, query: Query<R>, with_members: bool) -> impl Iterator<Item = R> {
        let with_members = with_members || query.has(R::BY_PORT_GID);
        let groups = self.groups.values().filter(move |group| {
            query.matches(&group.record, R::BY_MGID, |r| r.mgid)
                && query.matches(&group.record, R::BY_MLID, |r| r.mlid)
                && query.matches(&group.record, R::BY_SCOPE, R::scope)
                && group.satisfies(&query)
        });
        let records = groups.flat_map(move |group| {
            let members = group.members.iter().take_while(move |_| with_members);
            let members = members.map(|(&guid, &member)| group.record_of(guid, member));
            members.chain((!with_members).then_some(group.record))
        });
        records.filter(move |record| {
            query.matches(record, R::BY_PORT_GID, |r| r.port_gid)
                && query.matches(record, R::BY_JOIN_STATE, R::join_state)
        })
    }

    pub fn join(&mut self, subnet: &Subnet, query: Query<R>, requester: Lid) -> SaResult<R> {
        let (guid, lid) = member_port(subnet, &query)?;
        let states = query.record.join_state();
        let port = MtuRate::of(subnet.port_info(lid).ok_or(INVALID_REQUEST)?);
        if states == 0 || states & !self.states != 0 {
            return Err(INVALID_REQUEST);
        }
        let mgid = match self.groups.get(&Gid(query.record.mgid)) {
            None => self.create(subnet, &query, port)?,
            Some(group) if group.satisfies(&query) && port.covers(group.mtu_rate) => {
                Gid(group.record.mgid)
            }
            Some(_) => return Err(INVALID_REQUEST),
        };
        let group = self.groups.get_mut(&mgid).ok_or(INVALID_REQUEST)?;
        let by_proxy = requester != lid;
        let member = (group.members.entry(guid)).or_insert(McMember { states, by_proxy });
        if by_proxy && !member.by_proxy {
            return Err(INVALID_REQUEST);
        }
        member.states |= states;
        let member = *member;
        self.to_route.insert(group.mlid());
        Ok(group.record_of(guid, member))
    }

    pub fn leave(&mut self, subnet: &Subnet, query: Query<R>, requester: Lid) -> SaResult<R> {
        let (guid, lid) = member_port(subnet, &query)?;
        let (mgid, states) = (Gid(query.record.mgid), query.record.join_state());
        let group = self.groups.get_mut(&mgid).ok_or(INVALID_REQUEST)?;
        let member = group.members.get_mut(&guid).ok_or(INVALID_REQUEST)?;
        if states == 0 || states & !member.states != 0 || (requester != lid && !member.by_proxy) {
            return Err(INVALID_REQUEST);
        }
        member.states &= !states;
        let member = *member;
        let record = group.record_of(guid, member);
        if member.states == 0 {
            group.members.remove(&guid);
        }
        self.on_member_left(mgid);
        Ok(record)
    }

    /// Takes a port that is gone out of every group.
    pub fn remove_port(&mut self, guid: Guid) {
        let groups = self.groups.iter_mut();
        let left = groups.filter_map(|(&mgid, group)| group.members.remove(&guid).map(|_| mgid));
        for mgid in left.collect::<Vec<Gid>>() {
            let mtu_rate = self.groups[&mgid].mtu_rate;
            self.on_member_left(mgid);
            if !self.groups.contains_key(&mgid) {
                if self.lost_groups.len() == MAX_GROUPS.into() {
                    self.lost_groups.pop_first();
                }
                self.lost_groups.insert(mgid, mtu_rate);
            }
        }
    }

    /// Deletes a group that has no full member left, unless it is the broadcast group.
    fn on_member_left(&mut self, mgid: Gid) {
        let group = &self.groups[&mgid];
        let is_full_member = |member: &McMember| member.states & join_state::SUSTAINING != 0;
        self.to_route.insert(group.mlid());
        if mgid != broadcast_mgid(Pkey::DEFAULT) && !group.members.values().any(is_full_member) {
            self.mgids.remove(&group.mlid());
            self.groups.remove(&mgid);
        }
    }

    fn create(&mut self, subnet: &Subnet, query: &Query<R>, creator: MtuRate) -> SaResult<Gid> {
        let asked = &query.record;
        if asked.join_state() & join_state::SUSTAINING == 0 {
            return Err(INVALID_REQUEST);
        }
        if !query.has(R::TO_CREATE) {
            return Err(TOO_FEW_COMPONENTS);
        }
        let mut mgid = Gid(asked.mgid);
        if mgid == Gid::default() {
            mgid = self.assign_mgid();
        } else if !self.may_create(mgid, query) {
            return Err(INVALID_REQUEST);
        }
        // Unless it asks for more, the group is one that every card here can join, and every member
        // that it has lost.
        let cards = subnet
            .topo
            .ports
            .iter()
            .filter(|(id, port)| port.configured && port.guid.is_some() && id.port != 0);
        let cards = cards.filter_map(|(_, port)| port.info).map(MtuRate::of);
        let former = self.lost_groups.get(&mgid).copied();
        let usual = cards.chain(former).fold(creator, MtuRate::min);
        let mtu_rate = query.selector()?.best(usual, creator);
        let mtu_rate = mtu_rate.filter(|_| Pkey(asked.pkey.get()).full() == Pkey::DEFAULT);
        let mtu_rate = mtu_rate.ok_or(INVALID_REQUEST)?;

        let mut record = R::new_zeroed();
        (record.qkey, record.traffic_class) = (asked.qkey, asked.traffic_class);
        record.set_sl(asked.sl());
        record.set_flow_label(asked.flow_label());
        record.set_hop_limit(query.get(R::BY_HOP_LIMIT, R::hop_limit).unwrap_or(0));
        let mlid = self.free_mlid(subnet, Lid(asked.mlid.get()));
        self.add(mgid, mlid.ok_or(NO_RESOURCES)?, record, mtu_rate);
        Ok(mgid)
    }

    fn may_create(&self, mgid: Gid, query: &Query<R>) -> bool {
        if let Some(pkey) = mgid.ipoib_partition() {
            // An interface's groups are all like its broadcast group.
            let broadcast = self.groups.get(&broadcast_mgid(pkey));
            return broadcast.is_some_and(|broadcast| broadcast.shares_fields(query));
        }
        mgid.is_valid_group() && !(mgid.is_assigned() && mgid.scope() == R::LINK_LOCAL)
    }

    fn assign_mgid(&mut self) -> Gid {
        loop {
            self.assigned = self.assigned.wrapping_add(1);
            let mgid = Gid::assigned(Gid::LINK_LOCAL_PREFIX, self.assigned);
            if !self.groups.contains_key(&mgid) {
                return mgid;
            }
        }
    }

    /// The MLID that is `wanted` for, or else the lowest.
    fn free_mlid(&self, subnet: &Subnet, wanted: Lid) -> Option<Lid> {
        let capacities = subnet
            .topo
            .switches
            .values()
            .filter(|switch| switch.info.is_some());
        let capacity = capacities
            .map(Switch::mft_capacity)
            .fold(MAX_GROUPS, u16::min);
        let all = Lid::FIRST_MULTICAST.0..Lid::FIRST_MULTICAST.0 + capacity;
        let wanted = all.contains(&wanted.0).then_some(wanted);
        (wanted.into_iter().chain(all.map(Lid))).find(|mlid| !self.mgids.contains_key(mlid))
    }

    fn add(&mut self, mgid: Gid, mlid: Lid, mut record: R, mtu_rate: MtuRate) {
        (record.mgid, record.mlid) = (mgid.0, mlid.0.into());
        record.pkey.set(Pkey::DEFAULT.0);
        record.set_scope(mgid.scope());
        record.set_exactly(mtu_rate, PACKET_LIFE);
        self.lost_groups.remove(&mgid);
        let group = Group {
            record,
            mtu_rate,
            members: BTreeMap::new(),
        };
        self.groups.insert(mgid, group);
        self.mgids.insert(mlid, mgid);
        self.to_route.insert(mlid);
    }

    pub fn reroute_all(&mut self) {
        self.to_route.extend(self.mgids.keys());
    }

    /// An MLID whose tree is out of date, with each member and whether it receives.
    pub fn next_to_route(&mut self, lids: &Lids) -> Option<(Lid, Vec<(PortId, bool)>)> {
        let mlid = self.to_route.pop_first()?;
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
fn member_port(subnet: &Subnet, query: &Query<R>) -> SaResult<(Guid, Lid)> {
    if !query.has(R::TO_JOIN) {
        return Err(TOO_FEW_COMPONENTS);
    }
    let gid = Gid(query.record.port_gid);
    Ok((gid.guid(), subnet.lid_of(gid)?.ok_or(INVALID_REQUEST)?))
}
