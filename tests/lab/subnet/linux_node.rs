//! The first port of a card under Linux, with its IPoIB interface in a namespace of its own.
//!
//! Within one namespace, IP and rdma_cm would both take a short cut past the fabric.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use super::peer::Peer;
use crate::harness::Guest;

pub struct LinuxNode {
    /// The RDMA device, after which its namespace is named too.
    pub device: String,
    pub ip: Ipv4Addr,
    pub gid: Ipv6Addr,
    pub lid: u16,
    interface: String,
}

impl LinuxNode {
    /// Returns once the interface has joined the broadcast group.
    pub fn new(guest: &mut Guest, device: &str, index: usize) -> Result<Self> {
        let folder = format!("/sys/class/infiniband/{device}");
        let mut read =
            |command: String| anyhow::Ok(guest.succeed(&command)?.stdout.trim().to_owned());
        let interface = read(format!(
            "cd {folder}/device/net && dirname $(grep -lx 0 */dev_port)"
        ))?;
        let gid = read(format!("cat {folder}/ports/1/gids/0"))?.parse()?;
        let lid = read(format!("echo $(($(cat {folder}/ports/1/lid)))"))?.parse()?;

        let ip = Ipv4Addr::new(10, 0, 0, 1 + index as u8);
        guest.succeed(&format!(
            "ip netns add {device} && ip link set {interface} netns {device} && \
             ip -n {device} address add {ip}/24 dev {interface} && \
             ip -n {device} link set {interface} up"
        ))?;
        guest.wait_until(&format!(
            "ip -n {device} link show {interface} | grep -q LOWER_UP"
        ))?;
        Ok(Self {
            device: device.into(),
            ip,
            gid,
            lid,
            interface,
        })
    }

    /// `command`, to run in its namespace.
    pub fn command(&self, command: &str) -> String {
        format!("exec nsenter -n/run/netns/{} {command}", self.device)
    }

    /// Our nodes answer no ARP. Of an IPoIB address, rdma_cm needs only the GID at its end.
    pub fn add_neighbour(&self, guest: &mut Guest, peer: &Peer) -> Result<()> {
        let gid = peer
            .gid
            .octets()
            .map(|byte| format!("{byte:02x}"))
            .join(":");
        guest.succeed(&format!(
            "ip -n {} neighbour replace {} lladdr 00:00:00:01:{gid} dev {} nud permanent",
            self.device,
            Peer::IP,
            self.interface
        ))?;
        Ok(())
    }
}
