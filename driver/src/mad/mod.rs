//! Management datagrams: QP0 and QP1, the agents that answer on them, and what we ask through them.

mod address;
mod administrator;
mod agent;
mod census;
mod changes;
mod manager;
mod multicast;
mod path;
mod port;
mod queues;
mod settings;
mod traffic;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use changes::News;
pub use manager::{Manager, SmRole};
pub use multicast::{Group, JoinOptions, JoinState, Membership};
pub use path::{PathQuery, PathRecord};
pub(crate) use port::{Handler, MadPort};
pub(crate) use settings::PortSettings;
pub use traffic::{Flow, Traffic};
pub use transaction::Patience;
use uhca_fw_cmds::Family;
use uhca_fw_cmds::command::{ClosePort, ConfGeneralQp, ConfSpecialQp};
use uhca_fw_cmds::context::SpecialQps;
use uhca_ib_wire::mad::{GuidInfo, PortInfo};

use crate::error::within;
use crate::firmware::{Commands, Undo};
use crate::verbs::Hca;
use crate::{Device, Error, Gid, Guid, Mad, MadAddress, Pd, Pkey, Port, PortState, Result};

const GUIDS_PER_BLOCK: u8 = 8;
/// How long a close waits for the subnet to acknowledge what we have left.
const FAREWELL_TIME: Duration = Duration::from_secs(1);

/// Gives each InfiniBand port its QP0 and QP1, and then its link.
pub(crate) fn start_ports(hca: &Arc<Hca>, undo: &mut Undo) -> Result<Vec<Arc<MadPort>>> {
    let (firmware, commands) = (&hca.firmware, &hca.firmware.commands);
    let numbers = SpecialQps::after(&firmware.limits);
    commands.run::<ConfSpecialQp>(numbers.subnet_management(1), &())?;
    let is_mthca = firmware.family == Family::Mthca;
    // Linux gives both up in the order that it named them.
    if is_mthca {
        undo.push(|commands| commands.run::<ConfGeneralQp>(0, &()));
    }
    undo.push(|commands| commands.run::<ConfSpecialQp>(0, &()));
    if is_mthca {
        commands.run::<ConfGeneralQp>(numbers.general_services(1), &())?;
    }

    let (pd, mut ports) = (Pd::new(hca)?, Vec::new());
    for (number, limits) in (1u8..).zip(&firmware.ports) {
        if !limits.runs_infiniband() {
            continue;
        }
        hca.dialect.configure_port(commands, number, limits)?;
        let port = Arc::new(MadPort::new(&pd, number, numbers)?);
        ports.push(port.clone());
        undo.push(move |_| {
            port.close();
            Ok(())
        });
        hca.dialect.start_port(commands, number, limits)?;
        undo.push(move |commands| commands.run::<ClosePort>(number.into(), &()));
    }

    ports.iter().for_each(|port| hca.service.watch_port(port));
    let (service, leaving) = (hca.service.clone(), ports.clone());
    undo.push(move |_: &Commands| {
        let settled = || leaving.iter().all(|port| port.is_settled());
        // A card that has failed has nothing more to say, and the close reports that.
        let _ = service.wait(service.deadline(FAREWELL_TIME), settled);
        Ok(())
    });
    Ok(ports)
}

impl Port {
    /// Itself if it is active, and otherwise why it is not.
    pub(crate) fn active(self) -> Result<Self> {
        match self.state {
            PortState::Active => Ok(self),
            PortState::Down => Err(Error::NoLink {
                port: self.number,
                dual_protocol: self.dual_protocol,
            }),
            state => Err(Error::NoManager {
                port: self.number,
                state,
            }),
        }
    }
}

impl Device {
    /// Waits until a subnet manager has made `port` active.
    ///
    /// After `timeout` the error says what is missing: [`Error::NoLink`] or [`Error::NoManager`].
    /// [`Error::EthernetPort`] comes at once, as does [`Error::FabricLost`].
    pub fn wait_until_active(&self, port: u8, timeout: Duration) -> Result<Port> {
        let (service, managed) = (&self.0.service, self.0.mad_port(port)?);
        let (deadline, mut in_time) = (service.deadline(timeout), true);
        loop {
            let changes = managed.link_changes();
            match managed.query()?.active() {
                Err(_) if in_time => {}
                outcome => return outcome,
            }
            in_time = service.wait(deadline, || managed.link_changes() != changes)?
                && service.deadline(Duration::ZERO) < deadline;
        }
    }

    /// How many entries a port's table of GIDs has.
    pub fn gid_table_len(&self, port: u8) -> Result<u8> {
        Ok(1 << self.0.port_limits(port)?.log_gids.min(7))
    }

    /// An entry of that table. One to which no manager has given a GUID has only the subnet's prefix.
    pub fn gid(&self, port: u8, index: u8) -> Result<Gid> {
        within("the GID index", index, 0, self.gid_table_len(port)? - 1)?;
        let commands = &self.0.firmware.commands;
        let info: PortInfo = commands.ask(port, port.into())?;
        let block: GuidInfo = commands.ask(port, (index / GUIDS_PER_BLOCK).into())?;
        let guid = block.guids[usize::from(index % GUIDS_PER_BLOCK)];
        Ok(Gid::new(info.gid_prefix.get(), Guid(guid.get())))
    }

    /// A port's table of partition keys, as its manager has set it.
    pub fn pkeys(&self, port: u8) -> Result<Vec<Pkey>> {
        Ok(self.0.mad_port(port)?.settings().pkeys.to_vec())
    }

    /// Where a port's table has the partition of `pkey`, for a QP's
    /// [`pkey_index`](crate::Attributes#structfield.pkey_index).
    pub fn pkey_index(&self, port: u8, pkey: Pkey) -> Result<u8> {
        self.0.mad_port(port)?.settings().pkey_index(pkey)
    }

    /// Sends a MAD, and expects no answer. SMPs go by QP0, and all others by QP1.
    ///
    /// A directed SMP follows its own route, and `to` does not matter.
    pub fn send_mad(&self, port: u8, mad: &Mad, to: &MadAddress) -> Result<()> {
        self.0.mad_port(port)?.send(mad, to)
    }

    /// Sends a request as [`Device::send_mad`] does, under a transaction id of the driver's, and
    /// waits for its response, whatever status that has. An empty route asks our own card.
    pub fn request_mad(
        &self,
        port: u8,
        mad: &Mad,
        to: &MadAddress,
        patience: Patience,
    ) -> Result<Mad> {
        let port = self.0.mad_port(port)?;
        port.block_on(|then| port.request(*mad, *to, patience, then).map(drop))
    }
}
