//! mckey's flags, and the port, partition and group that they name.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::value_parser;
use uhca::{Device, Gid, JoinState, Pkey};
use uhca_ib_wire::mad::{PortSpace, mgid_of};

use crate::cards::DeviceFlag;
use crate::model_flags::ModelFlags;
use crate::output::UsageError;
use crate::parse::{self, gid, seconds};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("group").required(true))]
pub struct Arguments {
    #[command(flatten)]
    pub device: DeviceFlag,
    /// The group, as an IPv4 or IPv6 address that is mapped to an MGID. With 0.0.0.0 the SA chooses
    /// one
    #[arg(short = 'm', long, value_name = "IP", group = "group", value_parser = address)]
    address: Option<IpAddr>,
    /// The group, as an MGID. Unlike mckey's, it needs no -b
    #[arg(short = 'M', long, value_name = "MGID", group = "group", value_parser = mgid)]
    mgid: Option<Gid>,
    /// Send, instead of receiving
    #[arg(short, long)]
    pub sender: bool,
    /// The port, by number or GID, and after a dot the partition's P_Key: 2, or 1.8001 [default:
    /// port 1, and its first P_Key]
    #[arg(short, long, value_name = "PORT[.PKEY]", value_parser = binding)]
    bind: Option<Binding>,
    /// How many QPs join: up to 1024, or as many as the card can attach to one group
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024), allow_negative_numbers = true)]
    pub connections: u32,
    /// The messages that each QP sends, or expects
    #[arg(short = 'C', long, default_value_t = 10, allow_negative_numbers = true)]
    pub count: u32,
    /// Bytes in a message, from 1 to the group's MTU. A receiver takes any size
    #[arg(short = 'S', long, default_value = "100", value_parser = parse::message_size, allow_negative_numbers = true)]
    pub size: u64,
    /// rdma_cm's port space: udp or 0x111; or ipoib or 0x2, for IPoIB's groups, with its broadcast
    /// group's Q_Key, MTU and rate
    #[arg(short, long, default_value = "udp", value_parser = port_space)]
    pub port_space: PortSpace,
    /// Join as a send-only full member, instead of a full member
    #[arg(short = 'o', long)]
    send_only: bool,
    /// How long to wait for the port to go active, and for each message
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, allow_negative_numbers = true)]
    pub wait: Duration,
    /// How long a sender gives the SM to route the group [default: 3, or 0 on a private model]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    pub delay: Option<Duration>,
    #[command(flatten)]
    pub model: ModelFlags,
    /// Print one JSON object instead of the table
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy)]
struct Binding {
    port: PortName,
    pkey: Option<Pkey>,
}

#[derive(Clone, Copy)]
enum PortName {
    Number(u8),
    Gid(Gid),
}

impl Arguments {
    /// The port of `device` that `-b` names.
    pub fn port(&self, device: &Device) -> Result<u8> {
        let gid = match self.bind.map(|bind| bind.port) {
            None => return Ok(1),
            Some(PortName::Number(number)) => return Ok(number),
            Some(PortName::Gid(gid)) => gid,
        };
        // Only the GUID is compared, as the SM may not have set the subnet prefix yet.
        let ports = crate::ports::infiniband(device);
        if let Some(port) = ports.iter().find(|port| port.guid == gid.guid()) {
            return Ok(port.number);
        }
        let gids = Vec::from_iter(ports.iter().map(|port| port.gid.to_string())).join(", ");
        bail!(UsageError(format!(
            "no port of this card has the GID {gid}; give -b a port's number, or one of {gids}"
        )))
    }

    pub fn join_state(&self) -> JoinState {
        match self.send_only {
            true => JoinState::SendOnlyFull,
            false => JoinState::Full,
        }
    }

    pub fn pkey(&self) -> Option<Pkey> {
        self.bind?.pkey
    }

    pub fn mgid(&self, pkey: Pkey) -> Gid {
        match self.address {
            Some(address) => mgid_of(address, pkey, self.port_space),
            None => self.mgid.unwrap_or_default(),
        }
    }
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    (text.trim().parse()).map_err(|_| "give an IPv4 or IPv6 address, such as 239.1.2.3")
}

fn mgid(text: &str) -> Result<Gid, &'static str> {
    gid(text.trim())
        .filter(|gid| gid.is_multicast() || *gid == Gid::default())
        .ok_or("give a GID that starts with ff, such as ff12:4001:ffff::1, or map an IP address with -m")
}

fn binding(text: &str) -> Result<Binding, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    if text.parse::<Ipv4Addr>().is_ok() {
        return Err(
            "there is no IPoIB interface here to own an IP address; give the port's number or GID",
        );
    }
    let (port, pkey) = text
        .split_once('.')
        .map_or((&*text, None), |(port, pkey)| (port, Some(pkey)));
    let pkey = pkey.map(|digits| {
        let pkey = u16::from_str_radix(digits.trim_start_matches("0x"), 16).map(Pkey);
        pkey.ok()
            .filter(|pkey| pkey.is_valid())
            .ok_or("give the partition's P_Key in hexadecimal, as in 1.8001")
    });
    let number = port.parse().ok().map(PortName::Number);
    let port = number.or(gid(port).map(PortName::Gid));
    Ok(Binding {
        port: port.ok_or("give a port's number or GID")?,
        pkey: pkey.transpose()?,
    })
}

fn port_space(text: &str) -> Result<PortSpace, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    match (text.as_str(), parse::number::<u16>(&text)) {
        ("udp", _) | (_, Some(0x111)) => Ok(PortSpace::Udp),
        ("ipoib", _) | (_, Some(0x2)) => Ok(PortSpace::Ipoib),
        _ => Err("give udp or 0x111, or ipoib or 0x2"),
    }
}
