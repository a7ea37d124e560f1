//! PathRecord: the path that the LFTs give, with the least MTU and rate of its links.

use alloc::vec::Vec;

use uhca_ib_wire::mad::{DirectedRoute, PathRecord, sa};
use uhca_ib_wire::{Gid, Lid, Pkey};
use zerocopy::FromZeros;

use super::multicast::Groups;
use super::query::{HasMtuRate, MtuRate, Query, Selector};
use super::{MAX_RECORDS, SaResult, Subnet};
use crate::PACKET_LIFE;
use crate::topology::PortId;

use PathRecord as R;

pub fn find(subnet: &Subnet, groups: &Groups, query: Query<R>) -> SaResult<Vec<R>> {
    let selector = query.selector()?;
    let life = Selector::new(
        query.get(R::BY_LIFE_SELECTOR, R::life_selector),
        query.get(R::BY_LIFE, |record| Some(record.life())),
    )?;
    let sgid = query.get(R::BY_SGID, |record| Gid(record.sgid));
    let dgid = query.get(R::BY_DGID, |record| Gid(record.dgid));
    let sources = ports(subnet, sgid, query.get(R::BY_SLID, |r| Lid(r.slid.get())))?;
    let pkey = query.get(R::BY_PKEY, |record| Pkey(record.pkey.get()));
    if pkey.is_some_and(|pkey| pkey.full() != Pkey::DEFAULT) {
        return Ok(Vec::new());
    }
    if let Some(mgid) = dgid.filter(|gid| gid.is_multicast()) {
        let paths = sources
            .iter()
            .map(|&source| to_group(subnet, groups, source, mgid));
        return Ok(paths.flatten().collect());
    }
    let destinations = ports(subnet, dgid, query.get(R::BY_DLID, |r| Lid(r.dlid.get())))?;
    if sources.len() * destinations.len() > MAX_RECORDS {
        return Err(sa::status::NO_RESOURCES);
    }
    let path = |from: Lid, to: Lid| {
        let most = mtu_rate(subnet, from, to)?.min(mtu_rate(subnet, to, from)?);
        let mut record = starting_at(subnet, from)?;
        (record.dlid, record.dgid) = (to.0.into(), subnet.gid_of(to)?.0);
        record.pkey.set(pkey.unwrap_or(Pkey::DEFAULT).0);
        record.service = query.get(R::BY_SERVICE, |r| r.service).unwrap_or_default();
        record.traffic_class = query
            .get(R::BY_TRAFFIC_CLASS, |r| r.traffic_class)
            .unwrap_or(0);
        record.set_flow_label(query.get(R::BY_FLOW_LABEL, R::flow_label).unwrap_or(0));
        record.set_sl(query.get(R::BY_SL, R::sl).unwrap_or(0));
        let life = life.largest(0..=PACKET_LIFE, PACKET_LIFE)?;
        record.set_exactly(selector.best(most, most)?, life);
        Some(record)
    };
    let pairs = (sources.iter()).flat_map(|&from| destinations.iter().map(move |&to| (from, to)));
    Ok(pairs.filter_map(|(from, to)| path(from, to)).collect())
}

/// The ports that have this GID and this LID, where either is given.
fn ports(subnet: &Subnet, gid: Option<Gid>, lid: Option<Lid>) -> SaResult<Vec<Lid>> {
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
    let (group, mtu_rate) = groups.get(mgid)?;
    let mut record = starting_at(subnet, source)?;
    (record.dlid, record.dgid, record.pkey) = (group.mlid, group.mgid, group.pkey);
    record.traffic_class = group.traffic_class;
    record.set_flow_label(group.flow_label());
    record.set_hop_limit(group.hop_limit());
    record.set_sl(group.sl());
    record.set_reversible(false);
    record.set_exactly(mtu_rate, group.life());
    Some(record)
}

/// The MTU and rate of the path from one LID to another, if there is one.
fn mtu_rate(subnet: &Subnet, from: Lid, to: Lid) -> Option<MtuRate> {
    let Subnet { topo, lids, .. } = subnet;
    let (mut at, goal) = (lids.port(from)?, lids.port(to)?);
    let mut most = MtuRate::of(subnet.port_info(from)?);
    for _ in 0..=DirectedRoute::MAX_HOPS {
        if let Some(switch) = topo.switches.get(&at.node) {
            let port = switch.lft_port(to)?;
            at = PortId { port, ..at };
        }
        if at == goal {
            return Some(most);
        }
        let exit = topo.ports.get(&at)?;
        let info = exit.info?;
        let speed = info.link_speed(topo.capabilities(at)?);
        most = most.min(MtuRate {
            rate: speed.rate(info.link_lanes()),
            ..MtuRate::of(info)
        });
        at = exit.peer?;
    }
    None
}
