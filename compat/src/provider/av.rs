//! Address vectors.
//!
//! A datagram endpoint's name is a socket address. Inserting one asks that port's connection
//! manager for the QP behind it, as `rdma_cm` does in its UDP port space.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use uhca::cm::{IpHeader, Lookup, ServiceId, Terms};
use uhca::{Ah, Mtu, Qpn};

use super::abi::*;
use super::domain::Domain;
use super::errors::{self, BAD_FLAGS, UNSERVED};
use super::name::{RESOLVE_TIMEOUT, of_port, port_or_default};
use crate::address::{self, Route};
use crate::boundary::{Errno, Result};
use crate::process::lock;

/// A second between tries, so that a silent peer holds an insertion up for 17 s and not for 69.
const RESPONSE_TIME: u8 = 18;
/// The lookups in flight at once, which one port's backlog can hold.
const LOOKUPS: usize = 64;

/// Where a datagram goes.
#[derive(Clone)]
pub struct Target {
    pub ah: Ah,
    pub qpn: Qpn,
    pub qkey: u32,
    pub mtu: Mtu,
}

pub struct Av {
    table: Mutex<Table>,
    /// The card's port from which its paths start: its first endpoint's, or else its domain's.
    port: OnceLock<u8>,
    pub domain: Arc<Domain>,
}

#[derive(Default)]
struct Table {
    peers: Vec<Option<(SocketAddr, Target)>>,
    /// The places of those that have been removed.
    free: BTreeSet<usize>,
}

impl Av {
    /// Both types of vector are a table.
    pub fn open(domain: &Arc<Domain>, attributes: &mut fi_av_attr) -> Result<Arc<Self>> {
        UNSERVED.unless(attributes.name.is_null() && attributes.rx_ctx_bits == 0)?;
        // Insertion with events is a flag, `FI_EVENT`.
        UNSERVED.unless(attributes.flags & FI_COMPLETION == 0)?;
        BAD_FLAGS.unless(attributes.flags & !FI_SYMMETRIC == 0)?;
        if attributes.r#type == FI_AV_UNSPEC {
            attributes.r#type = FI_AV_TABLE;
        }
        Ok(Arc::new(Self {
            table: Mutex::default(),
            port: OnceLock::new(),
            domain: domain.clone(),
        }))
    }

    /// Fails if its paths start from another port.
    pub fn serve(&self, port: u8) -> Result {
        let own = *self.port.get_or_init(|| port);
        if own != port {
            tracing::warn!("this address vector is port {own}'s; open another for port {port}");
        }
        Errno::INVAL.unless(own == port)
    }

    fn port(&self) -> Result<u8> {
        if let Some(&port) = self.port.get() {
            return Ok(port);
        }
        let device = self.domain.device();
        let port = port_or_default(device, address::local_port(device, self.domain.source)?)?;
        Ok(*self.port.get_or_init(|| port))
    }

    /// Each one's place, or why it has none.
    pub fn insert(&self, peers: &[Result<SocketAddr>]) -> Vec<Result<u64>> {
        let each_at_once = |peers: &[Result<SocketAddr>]| {
            let asked: Vec<_> = peers.iter().map(|&peer| self.ask(peer?)).collect();
            let answers = peers.iter().zip(asked);
            let places = answers.map(|(&peer, asked)| self.add(peer?, asked?));
            places.collect::<Vec<_>>()
        };
        peers.chunks(LOOKUPS).flat_map(each_at_once).collect()
    }

    fn ask(&self, peer: SocketAddr) -> Result<(Route, Lookup)> {
        Errno::INVAL.unless(peer.is_ipv6() == self.domain.source.is_ipv6())?;
        // A group is joined, and has no manager to ask.
        Errno::INVAL.unless(!peer.ip().is_multicast())?;
        let device = self.domain.device();
        let source = Some(of_port(device, self.port()?, peer.is_ipv6())?);
        let route = address::resolve(device, source, peer, ServiceId::udp, RESOLVE_TIMEOUT)?;
        let header = IpHeader {
            source: (route.source, 0).into(),
            destination: peer.ip(),
        };
        let terms = Terms::default().response_time(RESPONSE_TIME);
        let service = ServiceId::udp(peer.port());
        let lookup = device.look_up(&route.path, service, &header.before(&[]), &terms)?;
        Ok((route, lookup))
    }

    fn add(&self, peer: SocketAddr, (route, lookup): (Route, Lookup)) -> Result<u64> {
        // The lookup's own tries run out.
        let found = lookup.wait(Duration::MAX).map_err(|error| {
            tracing::warn!("cannot insert {peer}: {error}");
            errors::of_exchange(&error)
        })?;
        let target = Target {
            ah: self.domain.pd.create_ah(route.port, &found.path)?,
            qpn: found.qpn,
            qkey: found.qkey,
            mtu: route.path.mtu,
        };
        let Table { peers, free } = &mut *lock(&self.table);
        let place = free.pop_first().unwrap_or_else(|| {
            peers.push(None);
            peers.len() - 1
        });
        peers[place] = Some((peer, target));
        Ok(place as u64)
    }

    /// Removes all of them, or if one is not there, none.
    pub fn remove(&self, places: &[u64]) -> Result {
        let mut table = lock(&self.table);
        (places.iter()).try_for_each(|&place| table.peer(place).map(drop))?;
        for &place in places {
            table.peers[place as usize] = None;
            table.free.insert(place as usize);
        }
        Ok(())
    }

    pub fn name(&self, place: u64) -> Result<SocketAddr> {
        lock(&self.table).peer(place).map(|peer| peer.0)
    }

    pub fn target(&self, place: u64) -> Result<Target> {
        lock(&self.table).peer(place).map(|peer| peer.1.clone())
    }
}

impl Table {
    fn peer(&self, place: u64) -> Result<&(SocketAddr, Target)> {
        let peer = self.peers.get(usize::try_from(place)?);
        peer.and_then(Option::as_ref).ok_or(Errno::INVAL)
    }
}
