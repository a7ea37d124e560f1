//! Direct paths between clients: those that the server's switches would carry anyway, and still count.

use std::collections::BTreeMap;

use uhca_ib_wire::Lid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::link::IpcLink;
use super::ring::TOTALS;
use crate::fabric::{Network, PortId};
use crate::link::{Burst, LidRange, WireSize};
use crate::port::PacketFilter;

/// The most links that a client has to others. Each takes a descriptor, and a look at every poll.
pub const MAX_LINKS: usize = 64;
/// From each of two ports to each of two.
pub const MAX_PATHS: usize = 4 * MAX_LINKS;
const _: () = assert!(MAX_PATHS <= TOTALS);

/// The ports by which a path enters and leaves each switch.
pub type Hops = Vec<[PortId; 2]>;

/// What leaves a port for these LIDs may go straight to a port of `peer`.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    pub peer: u32,
    pub lids: LidRange,
    filter: PacketFilter,
    port: u8,
    pub peer_port: u8,
    /// Which totals of the client's link to the server have its packets and words.
    totals: u8,
    spare: [u8; 3],
}

impl Path {
    /// The path between two proxy ports, if the switches carry every LID of the second there by one
    /// route. No other peer of the client's has this `slot`.
    pub fn find(
        network: &mut Network,
        [from, to]: [PortId; 2],
        peer: u32,
        slot: u8,
    ) -> Option<(Self, Hops)> {
        let (lids, mut hops) = (network.proxy(to)?.status.lids, None);
        let mut filter = PacketFilter::CLEAR;
        for lid in lids.iter() {
            let route =
                (network.route(from, lid)).filter(|route| route.to == to && lid.is_unicast())?;
            if *hops.get_or_insert_with(|| route.hops.clone()) != route.hops {
                return None;
            }
            filter = route.filter;
        }
        let path = Self {
            peer,
            lids,
            filter,
            port: from.port,
            peer_port: to.port,
            totals: 4 * slot + 2 * (from.port - 1) + (to.port - 1),
            spare: [0; 3],
        };
        Some((path, hops?))
    }

    /// Whether a burst may take this path. MADs go to the server, as they may be for its switches.
    #[inline]
    pub fn carries(&self, port: u8, burst: &Burst, size: WireSize) -> bool {
        let header = &burst.header;
        self.leads(port, header.dlid) && !burst.is_mad() && self.filter.admits(header, size)
    }

    #[inline]
    pub fn leads(&self, from: u8, to: Lid) -> bool {
        self.lids.contains(to) && self.port == from
    }

    /// Adds to the totals that the server reads.
    #[inline]
    pub fn count(&self, size: WireSize, server: &IpcLink) {
        (server.rings()).add_to_totals(self.totals, [size.packets, size.words]);
    }
}

/// The server's record of one client's direct traffic.
#[derive(Default)]
pub struct DirectTraffic {
    /// For each pair of totals: how much of them the switches have counted, and which switches.
    /// A path that is withdrawn stays, as the client may not know yet.
    paths: BTreeMap<u8, ([u64; 2], Hops)>,
}

impl DirectTraffic {
    pub fn follow(&mut self, path: &Path, hops: Hops) {
        self.paths.entry(path.totals).or_default().1 = hops;
    }

    /// Has the switches count what the client has sent since the last call.
    pub fn collect(&mut self, client: &IpcLink, network: &mut Network) {
        for (&index, (counted, hops)) in &mut self.paths {
            let totals = client.rings().totals(index);
            let [packets, words] = [0, 1].map(|half| totals[half].saturating_sub(counted[half]));
            *counted = totals;
            network.count_along(hops, packets, words);
        }
    }
}
