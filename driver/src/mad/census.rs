//! Who else is on the subnet.

use uhca_ib_wire::mad::{NodeInfo, NodeRecord, PortInfo, Route, SwitchInfo, method, sa};
use zerocopy::FromZeros;

use crate::{Device, Error, Gid, Guid, Lid, Mad, MadAddress, Patience, Result};

impl Device {
    /// The LID and GID of each card's port on the subnet of `port`, which is among them.
    ///
    /// It asks the administrator about one LID at a time, up to the highest that is routed.
    pub fn subnet_ports(&self, port: u8) -> Result<Vec<(Lid, Gid)>> {
        let managed = self.0.mad_port(port)?;
        let own = managed.require_active()?;
        let mut found: Vec<(Lid, Gid)> = Vec::new();
        for lid in (1..=self.last_lid_beyond(port)?.max(own.lid.0)).map(Lid) {
            let mut wanted = NodeRecord::new_zeroed();
            wanted.lid.set(lid.0);
            let request = Mad::query(method::GET, NodeRecord::BY_LID, &wanted);
            let answer: Result<NodeRecord> = managed.block_on(|then| {
                (managed.ask_administrator(request, Patience::default(), |_| None, then)).map(drop)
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
    fn last_lid_beyond(&self, port: u8) -> Result<u16> {
        let route = Route::new(&[port]).ok_or(Error::BadRoute { port })?;
        let (to, patience) = (MadAddress::default(), Patience::default());
        let ask = |get: Mad| self.request_mad(port, &get.along(&route), &to, patience);
        let switch = ask(Mad::get::<SwitchInfo>(0))?;
        let last = match switch.outcome() {
            0 => switch.value::<SwitchInfo>().linear_top,
            _ => ask(Mad::get::<PortInfo>(0))?.value::<PortInfo>().lid,
        };
        Ok(last.get().min(Lid::LAST_UNICAST.0))
    }
}
