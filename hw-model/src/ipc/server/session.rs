//! What the hub knows of one member, and keeps it told of.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use uhca_ib_wire::Lid;
use zerocopy::{FromBytes, IntoBytes};

use super::fallback::Proxy;
use crate::fabric::{Network, NodeId, Pacing};
use crate::ipc::cable::{Cable, PORTS};
use crate::ipc::link::Plug;
use crate::ipc::paths::{DirectTraffic, Hops, MAX_LINKS, Path};
use crate::ipc::record::{Head, kind};
use crate::ipc::{broken_rules, handshake};
use crate::link::{Burst, Lids};

/// Members come and go for as long as the fabric runs, so their broken rules share one limit.
const RULES_KEPT: usize = 1024;
/// How long a member goes without new links after one could not be made.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Seat {
    /// No other member has had it.
    pub serial: u32,
    pub cable: Cable,
    pub lids: [Lids; 2],
    pub proxy: Proxy,
    /// Whether its process has link faults of its own, for which the others must send by packet.
    pub has_faults: bool,
    socket: UnixStream,
    peers: Vec<Peer>,
    /// When it may be sent another link. That waits until it has opened the last: descriptors in a
    /// socket count against one limit for the user, which stopped members would otherwise use up.
    next_link: Duration,
    /// The direct paths that it has been told of.
    paths: Vec<Path>,
    traffic: DirectTraffic,
    /// That of the links, as it has been told.
    pacing: Pacing,
    /// The state of the network that it knows.
    knows: Option<(u64, bool)>,
}

/// A member that a seat has a link to.
#[derive(Clone, Copy)]
struct Peer {
    serial: u32,
    place: usize,
    /// The lowest number that no other peer of the seat's had when it came.
    slot: u8,
}

impl Seat {
    pub fn new(serial: u32, cable: Cable, socket: UnixStream) -> Self {
        Self {
            serial,
            cable,
            lids: Default::default(),
            proxy: Proxy::default(),
            has_faults: false,
            socket,
            peers: Vec::new(),
            next_link: Duration::ZERO,
            paths: Vec::new(),
            traffic: DirectTraffic::default(),
            pacing: Pacing::default(),
            knows: None,
        }
    }

    pub fn has_lid(&self, lid: Lid) -> bool {
        self.lids.iter().any(|lids| lids.contains(lid))
    }

    pub fn is_linked_to(&self, serial: u32) -> bool {
        self.peers.iter().any(|peer| peer.serial == serial)
    }

    /// Gives two members a link, if both can take one now. Until then they talk through the hub.
    pub fn link(mut pair: [&mut Self; 2], now: Duration) {
        let is_ready = |seat: &&mut Self| seat.next_link <= now && seat.peers.len() < MAX_LINKS;
        if !pair.iter().all(is_ready) || pair[0].is_linked_to(pair[1].serial) {
            return;
        }
        pair.iter_mut()
            .for_each(|seat| seat.next_link = now + PAUSE);
        let others = [1, 0].map(|other| (pair[other].serial, pair[other].cable.place));
        for ((seat, (serial, _)), plug) in
            (pair.iter_mut().zip(others)).zip(Plug::pair().into_iter().flatten())
        {
            if handshake::introduce(&seat.socket, serial, &plug) {
                seat.next_link = Duration::MAX;
            }
        }
        if pair.iter().all(|seat| seat.next_link == Duration::MAX) {
            for (seat, (serial, place)) in pair.into_iter().zip(others) {
                seat.add_peer(serial, place);
            }
        }
    }

    fn add_peer(&mut self, serial: u32, place: usize) {
        let is_free = |slot: &u8| self.peers.iter().all(|peer| peer.slot != *slot);
        let slot = (0..=u8::MAX).find(is_free).unwrap_or_default();
        self.peers.push(Peer {
            serial,
            place,
            slot,
        });
        self.knows = None;
    }

    /// Tells it that a member has left. Their link may not show that: a forked child has its bell.
    pub fn part_from(&mut self, serial: u32, now: Duration) {
        if self.is_linked_to(serial) {
            self.peers.retain(|peer| peer.serial != serial);
            self.cable.post(kind::LEFT, serial, now);
        }
        self.cable.link.unblock();
    }

    pub fn count_direct_traffic(&mut self, network: &mut Network) {
        self.traffic.collect(&self.cable.link, network);
    }

    /// Takes a record that is for the hub itself. `None` if it makes no sense.
    pub fn take_note(&mut self, network: &mut Network, head: &Head, burst: &Burst) -> Option<()> {
        match head.kind {
            kind::FACE => {
                self.cable.see(network, head, &burst.payload)?;
                for (port, lids) in PORTS.into_iter().zip(&mut self.lids) {
                    *lids = network.stand_in(self.cable.end(port))?.face.lids;
                }
            }
            kind::PACING => {
                let pacing = Pacing::read_from_bytes(&burst.payload.to_vec()).ok()?;
                self.has_faults = pacing.is_by_packet();
            }
            kind::RULE => {
                let card = network.nodes.len() + self.serial as usize - 1;
                let broken = broken_rules::decode(&burst.payload.to_vec(), card)?;
                if network.far.broken_rules.len() < RULES_KEPT {
                    network.far.broken_rules.push(broken);
                }
            }
            kind::PROBE => self.cable.take_probe(network, head, &burst.payload)?,
            kind::OPENED => self.next_link = Duration::ZERO,
            kind::DIRECT => {}
            _ => return None,
        }
        Some(())
    }

    /// Brings it up to date. This goes before any packet that follows from the change, so a port
    /// that has become active has its direct paths.
    pub fn inform(&mut self, network: &mut Network) {
        let (now, pacing) = (network.now, network.links.pacing());
        self.cable.send_posted(now);
        if self.pacing != pacing && (self.cable.link).tell(kind::PACING, 0, pacing.as_bytes(), now)
        {
            self.pacing = pacing;
        }
        let state = (network.far.changes, network.meddles());
        if self.knows == Some(state) {
            return;
        }
        self.count_direct_traffic(network);
        let mut paths = Vec::new();
        for (path, hops) in self.find_paths(network) {
            self.traffic.follow(paths.push_mut(path), hops);
        }
        if paths != self.paths && (self.cable.link).tell(kind::PATHS, 0, paths.as_bytes(), now) {
            self.paths.clone_from(&paths);
        }
        self.knows = (self.cable.show(network) && paths == self.paths).then_some(state);
    }

    fn find_paths(&self, network: &mut Network) -> Vec<(Path, Hops)> {
        let mut paths = Vec::new();
        if !network.meddles() {
            for peer in &self.peers {
                for from in PORTS.map(|port| self.cable.end(port)) {
                    let ends = PORTS.map(|port| NodeId::Place(peer.place).port(port));
                    let find = |to| Path::find(network, [from, to], peer.serial, peer.slot);
                    paths.extend(ends.into_iter().flat_map(find));
                }
            }
        }
        paths
    }
}
