//! NodeRecord, PortInfoRecord and SMInfoRecord, as `saquery` lists them.

use uhca_ib_wire::Guid;
use uhca_ib_wire::mad::{NodeRecord, PortInfoRecord, SmInfoRecord};
use zerocopy::FromZeros;

use super::query::Query;
use super::{SaResult, Subnet};

pub fn nodes(
    subnet: &Subnet,
    query: Query<NodeRecord>,
) -> SaResult<impl Iterator<Item = NodeRecord>> {
    use NodeRecord as R;
    let guids = R::BY_SYSTEM_IMAGE_GUID | R::BY_NODE_GUID | R::BY_PORT_GUID;
    let query = query.allow_only(R::BY_LID | R::BY_NODE_TYPE | R::BY_DESCRIPTION | guids)?;
    let all = subnet.lids.all().filter_map(|(lid, id)| {
        let node = subnet.topo.nodes.get(&id.node)?;
        let mut record = R::new_zeroed();
        (record.lid, record.info, record.description) = (lid.0.into(), node.info, node.description);
        record.info.port_guid.set(subnet.gid_of(lid)?.guid().0);
        record.info.local_port = id.port;
        Some(record)
    });
    Ok(all.filter(move |record| {
        query.matches(record, R::BY_LID, |r| r.lid)
            && query.matches(record, R::BY_NODE_TYPE, |r| r.info.node_type)
            && query.matches(record, R::BY_SYSTEM_IMAGE_GUID, |r| {
                r.info.system_image_guid
            })
            && query.matches(record, R::BY_NODE_GUID, |r| r.info.node_guid)
            && query.matches(record, R::BY_PORT_GUID, |r| r.info.port_guid)
            && query.matches(record, R::BY_DESCRIPTION, |r| r.description)
    }))
}

pub fn ports(
    subnet: &Subnet,
    query: Query<PortInfoRecord>,
) -> SaResult<impl Iterator<Item = PortInfoRecord>> {
    use PortInfoRecord as R;
    let fields = R::BY_LID | R::BY_PORT | R::BY_OPTIONS | R::BY_BASE_LID | R::BY_CAPABILITIES;
    let query = query.allow_only(fields)?;
    let all = subnet.lids.all().flat_map(|(lid, addressed)| {
        let ports = subnet.topo.ports_of(addressed.node);
        let under_lid = ports.filter(move |&(id, _)| addressed.port == 0 || id == addressed);
        under_lid.filter_map(move |(id, port)| {
            let mut record = R::new_zeroed();
            (record.lid, record.port, record.info) = (lid.0.into(), id.port, port.info?);
            record.info.m_key.set(0);
            Some(record)
        })
    });
    let offered = query.get(R::BY_CAPABILITIES, |r| r.info.capabilities.get());
    Ok(all.filter(move |record| {
        query.matches(record, R::BY_LID, |r| r.lid)
            && query.matches(record, R::BY_PORT, |r| r.port)
            && query.matches(record, R::BY_BASE_LID, |r| r.info.lid)
            && record.info.offers(offered.unwrap_or(0))
    }))
}

pub fn sm_info(subnet: &Subnet, query: Query<SmInfoRecord>) -> SaResult<Option<SmInfoRecord>> {
    use SmInfoRecord as R;
    let query = query.allow_only(R::BY_LID | R::BY_GUID)?;
    let own = subnet.lids.of(Guid(subnet.sm_info.guid.get())).map(|lid| {
        let mut record = R::new_zeroed();
        (record.lid, record.info) = (lid.0.into(), subnet.sm_info);
        record
    });
    Ok(own.filter(|record| {
        query.matches(record, R::BY_LID, |r| r.lid)
            && query.matches(record, R::BY_GUID, |r| r.info.guid)
    }))
}
