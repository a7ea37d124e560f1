//! Path records: the way that the switches' tables give, and what its narrowest cable carries.

use alloc::vec::Vec;

use uhca_ib_wire::mad::{PathRecord, Route, sa};
use uhca_ib_wire::{Gid, Lid, Pkey};
use zerocopy::FromZeros;

use super::groups::Groups;
use super::query::{Bound, Capacity, Carrier, Query};
use super::{Answer, MAX_RECORDS, Subnet};
use crate::PACKET_LIFE;
use crate::map::End;

use PathRecord as R;

pub fn find(subnet: &Subnet, groups: &Groups, query: Query<R>) -> Answer<Vec<R>> {
    let demand = query.demand()?;
    let life = Bound::new(
        query.wants(R::BY_LIFE_SELECTOR, R::life_selector),
        query.wants(R::BY_LIFE, |record| Some(record.life())),
    )?;
    let sgid = query.wants(R::BY_SGID, |record| Gid(record.sgid));
    let dgid = query.wants(R::BY_DGID, |record| Gid(record.dgid));
    let sources = ports(subnet, sgid, query.wants(R::BY_SLID, |r| Lid(r.slid.get())))?;
    let pkey = query.wants(R::BY_PKEY, |record| Pkey(record.pkey.get()));
    if pkey.is_some_and(|pkey| pkey.full() != Pkey::DEFAULT) {
        return Ok(Vec::new());
    }
    if let Some(mgid) = dgid.filter(|gid| gid.is_multicast()) {
        let paths = sources
            .iter()
            .map(|&source| to_group(subnet, groups, source, mgid));
        return Ok(paths.flatten().collect());
    }
    let destinations = ports(subnet, dgid, query.wants(R::BY_DLID, |r| Lid(r.dlid.get())))?;
    if sources.len() * destinations.len() > MAX_RECORDS {
        return Err(sa::status::NO_RESOURCES);
    }
    let path = |from: Lid, to: Lid| {
        let most = capacity(subnet, from, to)?.shared_with(capacity(subnet, to, from)?);
        let mut record = starting_at(subnet, from)?;
        (record.dlid, record.dgid) = (to.0.into(), subnet.gid_of(to)?.0);
        record.pkey.set(pkey.unwrap_or(Pkey::DEFAULT).0);
        record.service = query
            .wants(R::BY_SERVICE, |r| r.service)
            .unwrap_or_default();
        record.traffic_class = query
            .wants(R::BY_TRAFFIC_CLASS, |r| r.traffic_class)
            .unwrap_or(0);
        record.set_flow_label(query.wants(R::BY_FLOW_LABEL, R::flow_label).unwrap_or(0));
        record.set_sl(query.wants(R::BY_SL, R::sl).unwrap_or(0));
        let life = life.largest(0..=PACKET_LIFE, PACKET_LIFE)?;
        record.state_exactly(demand.best(most, most)?, life);
        Some(record)
    };
    let pairs = (sources.iter()).flat_map(|&from| destinations.iter().map(move |&to| (from, to)));
    Ok(pairs.filter_map(|(from, to)| path(from, to)).collect())
}

/// The ports that have this GID and this LID, where either is given.
fn ports(subnet: &Subnet, gid: Option<Gid>, lid: Option<Lid>) -> Answer<Vec<Lid>> {
    let by_gid = gid.map(|gid| subnet.lid_of(gid)).transpose()?;
    Ok(match (by_gid, lid) {
        (Some(Some(found)), Some(lid)) if found != lid => return Err(sa::status::INVALID_REQUEST),
        (Some(found), _) => found.into_iter().collect(),
        (None, Some(lid)) => subnet.lids.port(lid).map(|_| lid).into_iter().collect(),
        (None, None) => subnet.lids.all().map(|(lid, _)| lid).collect(),
    })
}

fn starting_at(subnet: &Subnet, source: Lid) -> Option<R> {
    let mut record = R::new_zeroed();
    (record.slid, record.sgid) = (source.0.into(), subnet.gid_of(source)?.0);
    record.set_reversible(true);
    Some(record)
}

fn to_group(subnet: &Subnet, groups: &Groups, source: Lid, mgid: Gid) -> Option<R> {
    let (group, capacity) = groups.get(mgid)?;
    let mut record = starting_at(subnet, source)?;
    (record.dlid, record.dgid, record.pkey) = (group.mlid, group.mgid, group.pkey);
    record.traffic_class = group.traffic_class;
    record.set_flow_label(group.flow_label());
    record.set_hop_limit(group.hop_limit());
    record.set_sl(group.sl());
    record.set_reversible(false);
    record.state_exactly(capacity, group.life());
    Some(record)
}

/// What the way from one LID to another carries, if there is one.
fn capacity(subnet: &Subnet, from: Lid, to: Lid) -> Option<Capacity> {
    let Subnet { map, lids, .. } = subnet;
    let (mut at, goal) = (lids.port(from)?, lids.port(to)?);
    let mut most = Capacity::of(subnet.port_info(from)?);
    for _ in 0..=Route::MAX_HOPS {
        if let Some(switch) = map.switches.get(&at.node) {
            let port = switch.way_to(to)?;
            at = End { port, ..at };
        }
        if at == goal {
            return Some(most);
        }
        let exit = map.ports.get(&at)?;
        let info = exit.info?;
        let speed = info.link_speed(map.capabilities(at)?);
        most = most.shared_with(Capacity {
            rate: speed.rate(info.link_lanes()),
            ..Capacity::of(info)
        });
        at = exit.peer?;
    }
    None
}
