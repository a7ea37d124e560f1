//! Direct paths between members: those that the hub's switches would carry anyway, and still count.

use std::collections::BTreeMap;

use uhca_ib_wire::Lid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::link::Link;
use super::ring::TOTALS;
use crate::fabric::{End, Network};
use crate::link::{Burst, Lids, Load};
use crate::port::Passage;

/// The most links that a member has to others. Each takes a descriptor, and a look at every poll.
pub const MAX_LINKS: usize = 64;
/// From each of two ports to each of two.
pub const MAX_PATHS: usize = 4 * MAX_LINKS;
const _: () = assert!(MAX_PATHS <= TOTALS);

/// The ports by which a path enters and leaves each switch.
pub type Hops = Vec<[End; 2]>;

/// What leaves a port for these LIDs may go straight to a port of `peer`.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    pub peer: u32,
    pub lids: Lids,
    passage: Passage,
    port: u8,
    pub peer_port: u8,
    /// Which totals of the member's link to the hub have its packets and words.
    totals: u8,
    spare: [u8; 3],
}

impl Path {
    /// The path between two stand-ins, if the switches carry every LID of the second there by one
    /// way. No other peer of the member's has this `slot`.
    pub fn find(
        network: &mut Network,
        [from, to]: [End; 2],
        peer: u32,
        slot: u8,
    ) -> Option<(Self, Hops)> {
        let (lids, mut hops) = (network.stand_in(to)?.face.lids, None);
        let mut passage = Passage::CLEAR;
        for lid in lids.iter() {
            let way = (network.route(from, lid)).filter(|way| way.to == to && lid.is_unicast())?;
            if *hops.get_or_insert_with(|| way.hops.clone()) != way.hops {
                return None;
            }
            passage = way.passage;
        }
        let path = Self {
            peer,
            lids,
            passage,
            port: from.port,
            peer_port: to.port,
            totals: 4 * slot + 2 * (from.port - 1) + (to.port - 1),
            spare: [0; 3],
        };
        Some((path, hops?))
    }

    /// Management is left to the hub, whose switches may be its target.
    #[inline]
    pub fn carries(&self, port: u8, burst: &Burst, load: Load) -> bool {
        let header = &burst.header;
        self.leads(port, header.dlid) && !burst.is_mad() && self.passage.admits(header, load)
    }

    #[inline]
    pub fn leads(&self, from: u8, to: Lid) -> bool {
        self.lids.contains(to) && self.port == from
    }

    /// Leaves the hub a count of what goes by it.
    #[inline]
    pub fn count(&self, load: Load, hub: &Link) {
        (hub.rings()).add_to_totals(self.totals, [load.packets, load.words]);
    }
}

/// The hub's record of one member's direct traffic.
#[derive(Default)]
pub struct DirectTraffic {
    /// For each pair of totals: how much of them the switches have counted, and which switches.
    /// A path that is withdrawn stays, as the member may not know yet.
    paths: BTreeMap<u8, ([u64; 2], Hops)>,
}

impl DirectTraffic {
    pub fn follow(&mut self, path: &Path, hops: Hops) {
        self.paths.entry(path.totals).or_default().1 = hops;
    }

    /// Has the switches count what the member has sent since the last call.
    pub fn collect(&mut self, member: &Link, network: &mut Network) {
        for (&index, (counted, hops)) in &mut self.paths {
            let totals = member.rings().totals(index);
            let [packets, words] = [0, 1].map(|half| totals[half].saturating_sub(counted[half]));
            *counted = totals;
            network.count_along(hops, packets, words);
        }
    }
}
