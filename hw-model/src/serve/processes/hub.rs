//! The fabric's side of its links: it passes on what members send, and tells them what changes.

use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::attendant::Process;
use super::cable::{Cable, PORTS};
use super::link::Link;
use super::paths::{DirectTraffic, Hops, Path};
use super::record::{Head, kind};
use super::rules;
use super::server::Porter;
use crate::card::{Jam, Lids};
use crate::fabric::{End, Network, NodeId, Outside, Pacing};
use crate::transport::Burst;

/// Members come and go for as long as the fabric runs, so their broken rules share one limit.
const RULES_KEPT: usize = 1024;

pub struct Seat {
    /// No other member has had it.
    pub serial: u32,
    /// The lowest number that no other seat had when it came.
    slot: u8,
    pub cable: Cable,
    pub socket: UnixStream,
    /// The members that it has a link to.
    pub peers: Vec<u32>,
    /// The direct paths that it has been told of.
    paths: Vec<Path>,
    traffic: DirectTraffic,
    /// That of the links, as it has been told.
    pacing: Pacing,
    /// Whether its process has link faults of its own, for which the others must send by packet.
    has_faults: bool,
    /// The state of the network that it knows.
    knows: Option<(u64, bool)>,
    lids: [Lids; 2],
}

impl Seat {
    pub fn new(serial: u32, others: &[Self], cable: Cable, socket: UnixStream) -> Self {
        let is_free = |slot: &u8| others.iter().all(|other| other.slot != *slot);
        Self {
            serial,
            slot: (0..=u8::MAX).find(is_free).unwrap_or_default(),
            traffic: DirectTraffic::default(),
            pacing: Pacing::default(),
            has_faults: false,
            cable,
            socket,
            peers: Vec::new(),
            paths: Vec::new(),
            knows: None,
            lids: Default::default(),
        }
    }

    fn count_direct_traffic(&mut self, network: &mut Network) {
        self.traffic.collect(&self.cable.link, network);
    }

    /// Takes a record that is not a burst. `None` if it makes no sense.
    fn take_note(&mut self, network: &mut Network, head: &Head, burst: &Burst) -> Option<()> {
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
                let broken = rules::decode(&burst.payload.to_vec(), card)?;
                if network.far.broken_rules.len() < RULES_KEPT {
                    network.far.broken_rules.push(broken);
                }
            }
            _ => return None,
        }
        Some(())
    }
}

pub struct Hub {
    porter: Porter,
    seats: Vec<Seat>,
    /// The seat whose turn it is in this round.
    turn: usize,
}

impl Hub {
    pub fn new(porter: Porter) -> Self {
        Self {
            porter,
            seats: Vec::new(),
            turn: 0,
        }
    }

    /// Brings a member up to date. This goes before any packet that follows from the change, so a
    /// port that has become active has its direct paths.
    fn inform(&mut self, network: &mut Network, index: usize) {
        let (seat, pacing) = (&mut self.seats[index], network.links.pacing());
        if seat.pacing != pacing
            && (seat.cable.link).tell(kind::PACING, 0, pacing.as_bytes(), network.now)
        {
            seat.pacing = pacing;
        }
        let state = (network.far.changes, network.meddles());
        if seat.knows == Some(state) {
            return;
        }
        seat.count_direct_traffic(network);
        let found = self.paths_from(network, &self.seats[index]);
        let (seat, mut paths) = (&mut self.seats[index], Vec::new());
        for (path, hops) in found {
            seat.traffic.follow(paths.push_mut(path), hops);
        }
        if paths != seat.paths
            && (seat.cable.link).tell(kind::PATHS, 0, paths.as_bytes(), network.now)
        {
            seat.paths.clone_from(&paths);
        }
        seat.knows = (seat.cable.show(network) && paths == seat.paths).then_some(state);
    }

    fn paths_from(&self, network: &mut Network, seat: &Seat) -> Vec<(Path, Hops)> {
        let mut paths = Vec::new();
        if !network.meddles() {
            for peer in (self.seats.iter()).filter(|peer| seat.peers.contains(&peer.serial)) {
                for from in PORTS.map(|port| seat.cable.end(port)) {
                    let ends = PORTS.map(|port| peer.cable.end(port)).into_iter();
                    let find = |to: End| Path::find(network, [from, to], peer.serial, peer.slot);
                    paths.extend(ends.flat_map(find));
                }
            }
        }
        paths
    }

    /// The next burst from the seat in turn.
    fn next_in_turn(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        loop {
            let link = &mut self.seats[self.turn].cable.link;
            let head = link.next(burst)?;
            // As at a switch, what cannot leave holds up its own link and no other.
            let needs_credit = head.kind == kind::BURST && burst.needs_credit();
            let jam = self.jam().filter(|_| needs_credit);
            let seat = &mut self.seats[self.turn];
            if jam.is_some_and(|jam| jam.stops(Some(burst.header.dlid)))
                || needs_credit && !network.review_credit(seat.cable.end(head.port))
            {
                seat.cable.link.put_back();
            } else if head.kind == kind::BURST {
                return Some(seat.cable.end(head.port));
            } else if seat.take_note(network, &head, burst).is_none() {
                seat.cable.link.condemn();
            }
        }
    }

    fn see_off(&mut self, network: &mut Network) {
        while let Some(index) = self.seats.iter().position(|seat| seat.cable.link.is_over()) {
            let mut gone = self.seats.remove(index);
            gone.count_direct_traffic(network);
            network.unseat_far(gone.cable.place);
            for seat in &mut self.seats {
                seat.peers.retain(|&peer| peer != gone.serial);
                seat.cable.link.unblock();
            }
        }
    }
}

impl Outside for Hub {
    fn begin_round(&mut self, now: Duration) {
        self.turn = 0;
        self.links().for_each(|link| link.begin_round(now));
    }

    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        while self.turn < self.seats.len() {
            if let Some(from) = self.next_in_turn(network, burst) {
                return Some(from);
            }
            self.turn += 1;
        }
        self.see_off(network);
        None
    }

    fn carry(&mut self, network: &mut Network, at: End, burst: &Burst) {
        let sits_there = |seat: &Seat| NodeId::Place(seat.cable.place) == at.node;
        if let Some(index) = self.seats.iter().position(sits_there) {
            self.inform(network, index);
            (self.seats[index].cable.link).carry(at.port, burst, network.now);
        }
    }

    fn publish(&mut self, network: &mut Network) {
        let by_packet = self.seats.iter().any(|seat| seat.has_faults);
        (network.links).set_far_pacing(Pacing::at_any_rate(by_packet));
        (0..self.seats.len()).for_each(|index| self.inform(network, index));
        self.links().for_each(Link::end_round);
    }

    fn count_direct_traffic(&mut self, network: &mut Network) {
        (self.seats.iter_mut()).for_each(|seat| seat.count_direct_traffic(network));
    }

    fn jam(&self) -> Option<Jam> {
        let full = self.seats.iter().filter(|seat| seat.cable.link.is_full());
        let lids: Vec<Lids> = full.flat_map(|seat| seat.lids).collect();
        (!lids.is_empty()).then_some(Jam::Towards(lids))
    }

    fn deadline(&self) -> Option<Duration> {
        (self
            .seats
            .iter()
            .filter_map(|seat| seat.cable.link.deadline()))
        .min()
    }

    fn poll(&mut self) -> bool {
        self.links().any(Link::poll)
    }

    fn close(&mut self, network: &mut Network) {
        for seat in self.seats.drain(..) {
            network.unseat_far(seat.cable.place);
        }
    }
}

impl Process for Hub {
    fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.seats.iter_mut().map(|seat| &mut seat.cable.link)
    }

    fn hear(&mut self, ready: RawFd, network: &mut Network) {
        // Whoever has left makes room for whoever comes.
        self.see_off(network);
        self.porter.hear(ready, network, &mut self.seats);
    }
}
