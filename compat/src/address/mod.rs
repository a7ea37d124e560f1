//! How a socket address maps to a port, for librdmacm and the libfabric provider alike.
//!
//! [`Hosts`] gives each port its addresses. Those of the host itself, such as `127.0.0.1`, stand for
//! our own card, or on a model fabric for whichever card [listens](port_locks) there.

mod binding;
mod error;
mod port_locks;
mod sockaddr;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

pub use binding::{Binding, Listeners, Sharing};
pub use error::{Error, Result};
use nix::ifaddrs::getifaddrs;
pub use sockaddr::{family, length_of, read, write};
use uhca::cm::{Hosts, ServiceId, mgid_of};
pub use uhca::cm::{PortSpace, UDP_QKEY};
use uhca::{Device, JoinOptions, PathQuery, PathRecord, Patience, Port, PortState};

use crate::process::ports;
use crate::sync::PerProcess;

/// One of `rdma_cm`'s port spaces, such as [`ServiceId::tcp`].
pub type Space = fn(u16) -> ServiceId;

/// The tries of a path query, which share the caller's time-out.
const TRIES: u8 = 2;

static HOSTS: PerProcess<OnceLock<Result<Hosts, String>>> = PerProcess::new();

/// A resolved destination: the local port and the SA's path record.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub port: u8,
    /// Our address, as the destination sees it.
    pub source: IpAddr,
    pub path: PathRecord,
}

fn hosts() -> Result<&'static Hosts> {
    let read = || Hosts::from_env().map_err(|error| error.to_string());
    let hosts = HOSTS.get().get_or_init(read).as_ref();
    hosts.map_err(|why| Error::BadHosts(why).printed())
}

/// `port` if it is given, or else the first active port, or else the first.
pub fn port_or_default(device: &Device, port: Option<u8>) -> Result<u8> {
    let default = || ports(device).min_by_key(|port| port.state != PortState::Active);
    let port = port.or_else(|| Some(default()?.number));
    Ok(port.map_or_else(|| device.port(1).map(|port| port.number), Ok)?)
}

/// The address by which peers reach `port`.
pub fn of_port(device: &Device, port: u8, v6: bool) -> Result<IpAddr> {
    let Port { lid, gid, .. } = device.port(port)?;
    let found = hosts()?.addresses(lid, gid).find(|own| own.is_ipv6() == v6);
    found.ok_or(Error::NoLid(port))
}

pub fn wildcard(v6: bool) -> IpAddr {
    match v6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    }
}

pub fn loopback(v6: bool) -> IpAddr {
    match v6 {
        true => Ipv6Addr::LOCALHOST.into(),
        false => Ipv4Addr::LOCALHOST.into(),
    }
}

/// Whether `address` is every port's, as the wildcard and loopback are to rdma_cm.
fn is_any(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_unspecified() || address.is_loopback()
}

/// The card port that has `address`. `None` for the wildcard and loopback.
pub fn local_port(device: &Device, address: IpAddr) -> Result<Option<u8>> {
    if is_any(address) {
        return Ok(None);
    }
    match owner(device, address)? {
        Some(port) => Ok(Some(port)),
        None if is_on_host(address) => port_or_default(device, None).map(Some),
        None => Err(Error::NotOurs(address, describe_ports(device)?).printed()),
    }
}

fn owner(device: &Device, address: IpAddr) -> Result<Option<u8>> {
    let hosts = hosts()?;
    let owns = |port: &Port| {
        (hosts.addresses(port.lid, port.gid)).any(|own| own == address.to_canonical())
    };
    Ok(ports(device).find(owns).map(|port| port.number))
}

/// Whether a socket that connected to `address` would stay on this host.
fn is_on_host(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let interfaces = || getifaddrs().into_iter().flatten();
    is_any(address)
        || (interfaces().filter_map(|interface| interface.address)).any(|own| match address {
            IpAddr::V4(v4) => own.as_sockaddr_in().is_some_and(|own| own.ip() == v4),
            IpAddr::V6(v6) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == v6),
        })
}

/// Each port's addresses, for a message.
fn describe_ports(device: &Device) -> Result<String> {
    let hosts = hosts()?;
    let describe = |port: Port| {
        let addresses = hosts.addresses(port.lid, port.gid);
        let addresses: Vec<String> = addresses.map(|own| own.to_string()).collect();
        format!("port {} is {}", port.number, addresses.join(" or "))
    };
    Ok(ports(device).map(describe).collect::<Vec<_>>().join(", "))
}

/// Resolves `destination` by an SA path query, within `timeout`. A multicast address gets the path to
/// our own port.
pub fn resolve(
    device: &Device,
    source: Option<IpAddr>,
    destination: SocketAddr,
    space: Space,
    timeout: Duration,
) -> Result<Route> {
    let (start, address) = (Instant::now(), destination.ip());
    let source = source.filter(|source| !source.is_unspecified());
    let chosen = match source {
        Some(source) => local_port(device, source)?,
        None => owner(device, address)?,
    };
    let number = port_or_default(device, chosen)?;
    let port =
        (device.wait_until_active(number, timeout)).map_err(|why| Error::from(why).printed())?;

    let service = space(destination.port());
    let (query, source) = match hosts()?.query(&port, address) {
        Some(query) => (query, source),
        None if address.to_canonical().is_multicast() => (PathQuery::to(port.gid), source),
        None if is_on_host(address) => {
            let lid = port_locks::listener((service, address.is_ipv6())).unwrap_or(port.lid);
            // As a destination, the wildcard stands for the loopback address.
            let own = match address.is_unspecified() {
                true => loopback(address.is_ipv6()),
                false => address,
            };
            (PathQuery::to_lid(lid), source.or(Some(own)))
        }
        None => return Err(Error::Unmapped(address, describe_ports(device)?).printed()),
    };
    let left = timeout.saturating_sub(start.elapsed());
    let query = query.service(Some(service.0)).patience(retry_policy(left));
    let path = match device.find_path(number, &query) {
        Err(uhca::Error::AdministratorRefused { .. }) => {
            return Err(Error::Unmapped(address, describe_ports(device)?).printed());
        }
        outcome => outcome.map_err(|why| Error::from(why).printed())?,
    };
    Ok(Route {
        port: number,
        source: source.map_or_else(|| of_port(device, number, address.is_ipv6()), Ok)?,
        path,
    })
}

fn retry_policy(timeout: Duration) -> Patience {
    let each = Patience::default().timeout(timeout / TRIES.into());
    each.retries(TRIES - 1)
}

/// `route`, with the path that the SA gives for a QoS class.
pub fn with_qos_class(
    device: &Device,
    route: Route,
    service: ServiceId,
    class: u8,
    timeout: Duration,
) -> Result<Route> {
    let query = PathQuery::to(route.path.route.dgid).service(Some(service.0));
    let query = query.qos_class(Some(class)).patience(retry_policy(timeout));
    let path = device.find_path(route.port, &query)?;
    Ok(Route { path, ..route })
}

/// `route`, or a new one if another process has begun to listen at `destination` since it was found.
pub fn refresh(
    device: &Device,
    route: Route,
    destination: SocketAddr,
    space: Space,
    timeout: Duration,
) -> Result<Route> {
    let of_a_port = hosts()?.query(&device.port(route.port)?, destination.ip());
    if of_a_port.is_some() || !is_on_host(destination.ip()) {
        return Ok(route);
    }
    match port_locks::server((space(destination.port()), destination.is_ipv6())) {
        Some(lid) if lid != route.path.path.dlid => {
            resolve(device, Some(route.source), destination, space, timeout)
        }
        _ => Ok(route),
    }
}

/// The options with which Linux's `rdma_cm` would join `address` on `port`. It waits for the SA.
pub fn group(device: &Device, port: u8, address: IpAddr, space: PortSpace) -> Result<JoinOptions> {
    let pkey = device.pkeys(port)?[0];
    let wanted = JoinOptions::of(mgid_of(address, pkey, space)).port(port);
    Ok(device.rdma_cm_group(&wanted, space)?)
}
