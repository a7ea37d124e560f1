//! The SA's node records: which ports are on the subnet.

use uhca_ib_wire::mad::{
    DirectedRoute, Mad, NodeInfo, NodeRecord, PortInfo, SwitchInfo, method, sa,
};
use uhca_ib_wire::{Gid, Guid, Lid, MadAddress};
use zerocopy::FromZeros;

use crate::error::{Error, Result};
use crate::mad::{MadPort, Patience};

impl MadPort {
    /// Asks the SA for the NodeRecord of each LID, up to the highest that is routed.
    pub fn subnet_ports(&self) -> Result<Vec<(Lid, Gid)>> {
        let own = self.require_active()?;
        let mut found: Vec<(Lid, Gid)> = Vec::new();
        for lid in (1..=self.last_lid_beyond()?.max(own.lid.0)).map(Lid) {
            let mut wanted = NodeRecord::new_zeroed();
            wanted.lid.set(lid.0);
            let request = Mad::query(method::GET, NodeRecord::BY_LID, &wanted);
            let answer: Result<NodeRecord> = self.block_on(|on_done| {
                (self.query_sa(request, Patience::default(), |_| None, on_done)).map(drop)
            });
            let info = match answer {
                Err(Error::AdministratorRefused { status, .. })
                    if status == sa::status::NO_RECORDS =>
                {
                    continue;
                }
                answer => answer?.info,
            };
            let gid = Gid::new(own.gid.prefix(), Guid(info.port_guid.get()));
            // A port may have several LIDs in a row.
            let is_new = found.last().is_none_or(|&(_, last)| last != gid);
            if info.node_type == NodeInfo::CHANNEL_ADAPTER && is_new {
                found.push((lid, gid));
            }
        }
        Ok(found)
    }

    /// The highest LID that the switch at the end of the cable routes, or that of a card there.
    fn last_lid_beyond(&self) -> Result<u16> {
        let port = self.number;
        let route = DirectedRoute::new(&[port]).ok_or(Error::BadRoute { port })?;
        let (to, patience) = (MadAddress::default(), Patience::default());
        let ask = |get: Mad| self.request_and_wait(get.along(&route), to, patience);
        let switch = ask(Mad::get::<SwitchInfo>(0))?;
        let last = match switch.outcome() {
            0 => switch.value::<SwitchInfo>().linear_top,
            _ => ask(Mad::get::<PortInfo>(0))?.value::<PortInfo>().lid,
        };
        Ok(last.get().min(Lid::LAST_UNICAST.0))
    }
}
