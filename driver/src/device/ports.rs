//! A device's ports: their state, tables and counters, and raw MADs.

use std::time::Duration;

use uhca_ib_wire::mad::{GuidInfo, Mad};
use uhca_ib_wire::{Gid, Guid, MadAddress, Pkey};

use super::Device;
use crate::error::{Error, Result, within};
use crate::mad::{MadPorts, Patience, Traffic};
use crate::verbs::Port;

const GUIDS_PER_BLOCK: u8 = 8;
const SLOW_WAIT: Duration = Duration::from_secs(3);

impl Device {
    /// Waits until a subnet manager has made `port` active.
    ///
    /// After `timeout` the [`Error`] says what is missing: `NoLink` or `NoManager`.
    /// `EthernetPort` comes at once, as does `FabricLost`.
    pub fn wait_until_active(&self, port: u8, timeout: Duration) -> Result<Port> {
        let (event_loop, managed) = (&self.hca().event_loop, self.mad_port(port)?);
        let (deadline, mut in_time) = (event_loop.deadline(timeout), true);
        loop {
            let changes = managed.link_changes();
            match managed.query()?.active() {
                Err(_) if in_time => {}
                outcome => return outcome,
            }
            in_time = event_loop.wait(deadline, || managed.link_changes() != changes)?
                && event_loop.now() < deadline;
        }
    }

    /// Waits, as [`Device::wait_until_active`] does, for each port that `awaited` names, until it
    /// names none. It is asked again every `interval`, since no event tells of a link in INIT.
    ///
    /// `on_slow` hears once what is missing, if the wait goes on long enough to be worth a message.
    #[doc(hidden)]
    pub fn wait_for_ports(
        &self,
        timeout: Duration,
        interval: Duration,
        mut awaited: impl FnMut() -> Option<u8>,
        on_slow: impl FnOnce(&Error),
    ) -> Result<()> {
        let (event_loop, mut on_slow) = (&self.hca().event_loop, Some(on_slow));
        let (slow, deadline) = (event_loop.deadline(SLOW_WAIT), event_loop.deadline(timeout));
        while let Some(port) = awaited() {
            let left = deadline.saturating_sub(event_loop.now());
            match self.wait_until_active(port, left.min(interval)) {
                Ok(_) => {}
                Err(error) if !error.is_port_inactive() || left.is_zero() => return Err(error),
                Err(error) => {
                    let is_slow = (slow..deadline).contains(&event_loop.now());
                    if is_slow && let Some(tell) = on_slow.take() {
                        tell(&error);
                    }
                }
            }
        }
        Ok(())
    }

    /// How many entries a port's table of GIDs has.
    pub fn gid_table_len(&self, port: u8) -> Result<u8> {
        Ok(1 << self.hca().port_limits(port)?.log_gids.min(7))
    }

    /// An entry of the GID table. One to which no SM has given a GUID has only the subnet prefix.
    #[doc(alias = "ibv_query_gid")]
    pub fn gid(&self, port: u8, index: u8) -> Result<Gid> {
        within("the GID index", index, 0, self.gid_table_len(port)? - 1)?;
        let commands = self.hca().commands();
        let info = commands.port_info(port)?;
        let block: GuidInfo = commands.sma_get(port, (index / GUIDS_PER_BLOCK).into())?;
        let guid = block.guids[usize::from(index % GUIDS_PER_BLOCK)];
        Ok(Gid::new(info.gid_prefix.get(), Guid(guid.get())))
    }

    /// A port's P_Key table, as the SM has set it.
    #[doc(alias = "ibv_query_pkey")]
    pub fn pkeys(&self, port: u8) -> Result<Vec<Pkey>> {
        Ok(self.mad_port(port)?.settings().pkeys.to_vec())
    }

    /// Where a port's table has the partition of `pkey`, for a QP's
    /// [`pkey_index`](crate::Attributes#structfield.pkey_index).
    #[doc(alias = "ibv_get_pkey_index")]
    pub fn pkey_index(&self, port: u8, pkey: Pkey) -> Result<u8> {
        self.mad_port(port)?.settings().pkey_index(pkey)
    }

    /// Sends a MAD, and expects no answer. SMPs go by QP0, and all others by QP1.
    ///
    /// A directed SMP follows its own route, and `to` does not matter.
    #[doc(alias = "umad_send")]
    pub fn send_mad(&self, port: u8, mad: &Mad, to: &MadAddress) -> Result<()> {
        self.mad_port(port)?.send(mad, to)
    }

    /// Sends a request as [`Device::send_mad`] does, under a transaction id of the driver's, and
    /// waits for its response, whatever status that has. An empty route asks our own card.
    #[doc(alias = "umad_recv")]
    pub fn request_mad(
        &self,
        port: u8,
        mad: &Mad,
        to: &MadAddress,
        patience: Patience,
    ) -> Result<Mad> {
        self.mad_port(port)?.request_and_wait(*mad, *to, patience)
    }

    /// What the ports have carried since the card was opened, by their own counters.
    ///
    /// The driver's MADs are left out, and a real port may not count what one of its QPs sends to
    /// another. A port's counters stop at 16 GiB each way, and a performance manager can clear
    /// them. In secure-host mode this fails, as they then count SMPs that the driver never sees.
    pub fn traffic(&self) -> Result<Traffic> {
        let feature = "a count of traffic apart from SMPs, in secure-host mode";
        self.hca()
            .require(!self.hca().ops.is_secure_host(), feature)?;
        let mut ports = MadPorts::of(&self.context).iter();
        ports.try_fold(Traffic::default(), |sum, port| Ok(sum + port.traffic()?))
    }
}
