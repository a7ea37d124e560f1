//! Records of nodes, ports and the manager, as `saquery` lists them.

use uhca_ib_wire::Guid;
use uhca_ib_wire::mad::{NodeRecord, PortInfoRecord, SmInfoRecord};
use zerocopy::FromZeros;

use super::query::Query;
use super::{Answer, Subnet};

pub fn nodes(
    subnet: &Subnet,
    query: Query<NodeRecord>,
) -> Answer<impl Iterator<Item = NodeRecord>> {
    use NodeRecord as R;
    let guids = R::BY_SYSTEM_IMAGE_GUID | R::BY_NODE_GUID | R::BY_PORT_GUID;
    let query = query.only_by(R::BY_LID | R::BY_NODE_TYPE | R::BY_DESCRIPTION | guids)?;
    let all = subnet.lids.all().filter_map(|(lid, end)| {
        let node = subnet.map.nodes.get(&end.node)?;
        let mut record = R::new_zeroed();
        (record.lid, record.info, record.description) = (lid.0.into(), node.info, node.description);
        record.info.port_guid.set(subnet.gid_of(lid)?.guid().0);
        record.info.local_port = end.port;
        Some(record)
    });
    Ok(all.filter(move |record| {
        query.agrees(record, R::BY_LID, |r| r.lid)
            && query.agrees(record, R::BY_NODE_TYPE, |r| r.info.node_type)
            && query.agrees(record, R::BY_SYSTEM_IMAGE_GUID, |r| {
                r.info.system_image_guid
            })
            && query.agrees(record, R::BY_NODE_GUID, |r| r.info.node_guid)
            && query.agrees(record, R::BY_PORT_GUID, |r| r.info.port_guid)
            && query.agrees(record, R::BY_DESCRIPTION, |r| r.description)
    }))
}

pub fn ports(
    subnet: &Subnet,
    query: Query<PortInfoRecord>,
) -> Answer<impl Iterator<Item = PortInfoRecord>> {
    use PortInfoRecord as R;
    let fields = R::BY_LID | R::BY_PORT | R::BY_OPTIONS | R::BY_BASE_LID | R::BY_CAPABILITIES;
    let query = query.only_by(fields)?;
    let all = subnet.lids.all().flat_map(|(lid, addressed)| {
        let ports = subnet.map.ports_of(addressed.node);
        let under_lid = ports.filter(move |&(end, _)| addressed.port == 0 || end == addressed);
        under_lid.filter_map(move |(end, port)| {
            let mut record = R::new_zeroed();
            (record.lid, record.port, record.info) = (lid.0.into(), end.port, port.info?);
            record.info.m_key.set(0);
            Some(record)
        })
    });
    let offered = query.wants(R::BY_CAPABILITIES, |r| r.info.capabilities.get());
    Ok(all.filter(move |record| {
        query.agrees(record, R::BY_LID, |r| r.lid)
            && query.agrees(record, R::BY_PORT, |r| r.port)
            && query.agrees(record, R::BY_BASE_LID, |r| r.info.lid)
            && record.info.offers(offered.unwrap_or(0))
    }))
}

pub fn managers(subnet: &Subnet, query: Query<SmInfoRecord>) -> Answer<Option<SmInfoRecord>> {
    use SmInfoRecord as R;
    let query = query.only_by(R::BY_LID | R::BY_GUID)?;
    let own = subnet.lids.of(Guid(subnet.manager.guid.get())).map(|lid| {
        let mut record = R::new_zeroed();
        (record.lid, record.info) = (lid.0.into(), subnet.manager);
        record
    });
    Ok(own.filter(|record| {
        query.agrees(record, R::BY_LID, |r| r.lid)
            && query.agrees(record, R::BY_GUID, |r| r.info.guid)
    }))
}
