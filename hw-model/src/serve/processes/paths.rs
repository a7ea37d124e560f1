//! Direct paths between members: those that the hub's switches would carry anyway.

use uhca_ib_wire::Qpn;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::card::Lids;
use crate::fabric::{End, Network};
use crate::port::Passage;
use crate::transport::Burst;

/// What leaves a port for these LIDs may go straight to a port of `peer`.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    pub peer: u32,
    pub lids: Lids,
    passage: Passage,
    port: u8,
    pub peer_port: u8,
}

impl Path {
    /// The path between two stand-ins, if the switches carry every LID of the second there.
    pub fn find(network: &mut Network, from: End, to: End, peer: u32) -> Option<Self> {
        let (lids, mut passage) = (network.stand_in(to)?.face.lids, Passage::CLEAR);
        for lid in lids.iter() {
            let route = network.route(from, lid);
            let (_, way) = route.filter(|&(end, _)| end == to && lid.is_unicast())?;
            passage = passage.and(way);
        }
        Some(Self {
            peer,
            lids,
            passage,
            port: from.port,
            peer_port: to.port,
        })
    }

    /// Management is left to the hub, whose switches count it and may be its target.
    #[inline]
    pub fn carries(&self, port: u8, burst: &Burst) -> bool {
        let header = &burst.header;
        self.lids.contains(header.dlid)
            && self.port == port
            && !is_mad(burst)
            && self.passage.admits(header, burst.load())
    }
}

pub fn is_mad(Burst { header, .. }: &Burst) -> bool {
    header.is_management() || header.destination <= Qpn::GENERAL_SERVICES
}
