//! `--addresses`: the IP addresses by which a program can name each port of its subnet.

use std::time::Duration;

use anyhow::Result;
use uhca::cm::Hosts;
use uhca::{Device, DeviceName, PortState};

use crate::ports::{self, wait_until_active};

pub fn list(name: DeviceName, hosts: &Hosts, timeout: Duration) -> Result<String> {
    let card = Device::open_with(name, &ports::options(Duration::ZERO))?;
    let own = ports::infiniband(&card);
    // The first active port, or else the first, as the C library chooses.
    let first = (own.iter()).min_by_key(|port| port.state != PortState::Active);
    let number = first.map_or(1, |port| port.number);
    wait_until_active(&card, number, timeout, "run `uhca sm` or opensm")?;

    let mut lines = vec![format!("{:>5}  {:<6}  ADDRESSES", "LID", "CARD")];
    for (lid, gid) in card.subnet_ports(number)? {
        let is_own = own.iter().any(|port| port.guid == gid.guid());
        let whose = if is_own { "this" } else { "other" };
        let addresses = Vec::from_iter(hosts.addresses(lid, gid).map(|ip| ip.to_string()));
        let (lid, addresses) = (lid.0, addresses.join("  "));
        lines.push(format!("{lid:>5}  {whose:<6}  {addresses}"));
    }
    card.close()?;
    Ok(lines.join("\n"))
}
