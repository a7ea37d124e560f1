//! The fabric's side of its links: it passes on what members send, and links those who talk.

mod acceptor;
mod fallback;
mod session;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use uhca_ib_wire::Lid;

use super::cable::PORTS;
use super::link::Link;
use super::record::{self, Head, kind};
use super::thread::Process;
use crate::fabric::{End, Network, NodeId, Outside, Pacing};
use crate::link::{Burst, Jam, Lids, Probe};
pub use acceptor::FabricServer;
use acceptor::Porter;
use fallback::Farewells;
use session::Seat;

pub struct Hub {
    porter: Porter,
    seats: Vec<Seat>,
    /// The seat whose turn it is in this round.
    turn: usize,
    /// The MADs that are to go out in a member's name, each with the port that sends it.
    outbox: VecDeque<(End, Burst)>,
    farewells: Farewells,
}

impl Hub {
    pub fn new(porter: Porter) -> Self {
        Self {
            porter,
            seats: Vec::new(),
            turn: 0,
            outbox: VecDeque::new(),
            farewells: Farewells::default(),
        }
    }

    fn seat_at(&self, at: End) -> Option<usize> {
        (self.seats.iter()).position(|seat| NodeId::Place(seat.cable.place) == at.node)
    }

    /// The next burst from the seat in turn.
    fn next_in_turn(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        loop {
            let link = &mut self.seats[self.turn].cable.link;
            let head = link.next(burst)?;
            // As at a switch, what cannot leave holds up its own link and no other.
            let needs_credit = head.kind == kind::BURST && burst.needs_credit();
            let jam = needs_credit.then(|| self.jam()).flatten();
            let seat = &mut self.seats[self.turn];
            if jam.is_some_and(|jam| jam.stops(Some(burst.header.dlid)))
                || needs_credit && !network.review_credit(seat.cable.end(head.port))
            {
                seat.cable.link.put_back();
            } else if head.kind == kind::BURST {
                seat.proxy.note_sent(head.port, burst);
                return Some(seat.cable.end(head.port));
            } else if self.take_note(network, &head, burst).is_none() {
                self.seats[self.turn].cable.link.condemn();
            }
        }
    }

    /// Takes a record of the seat in turn that is not a burst. `None` if it makes no sense.
    fn take_note(&mut self, network: &mut Network, head: &Head, burst: &Burst) -> Option<()> {
        let from = self.seats[self.turn].serial;
        if let kind::OPENED | kind::DIRECT = head.kind {
            let to = record::serial(&burst.payload)?;
            let peer = self.seats.iter_mut().find(|seat| seat.serial == to);
            if let Some(peer) = peer.filter(|peer| peer.is_linked_to(from)) {
                peer.cable.post(head.kind, from, network.now);
            }
        }
        self.seats[self.turn].take_note(network, head, burst)
    }

    /// Links the seat in turn to the one at `index`, if `burst` is data from the one to the other.
    fn link_on_use(&mut self, network: &Network, index: usize, burst: &Burst) {
        if !burst.is_mad()
            && burst.header.dlid.is_unicast()
            && !network.meddles()
            && let Ok(pair) = self.seats.get_disjoint_mut([self.turn, index])
            && pair[0].has_lid(burst.header.slid)
        {
            Seat::link(pair, network.now);
        }
    }

    fn see_off(&mut self, network: &mut Network) {
        while let Some(index) = self.seats.iter().position(|seat| seat.cable.link.is_over()) {
            let mut gone = self.seats.remove(index);
            gone.count_direct_traffic(network);
            network.unseat_far(gone.cable.place);
            for seat in &mut self.seats {
                seat.part_from(gone.serial, network.now);
            }
            (self.outbox).retain(|(from, _)| from.node != NodeId::Place(gone.cable.place));
            for port in PORTS {
                // Its cable is out, so they start at the switch that it led to.
                if let Some(node @ NodeId::Switch(_)) =
                    network.peer(gone.cable.end(port)).map(|end| end.node)
                {
                    self.farewells.add(node.port(0), gone.proxy.farewells(port));
                }
            }
        }
    }
}

/// Whether `lid` is a member's whose link has no room.
fn is_congested(seats: &[Seat], lid: Lid) -> bool {
    (seats.iter()).any(|seat| seat.cable.link.is_congested() && seat.has_lid(lid))
}

impl Outside for Hub {
    fn begin_round(&mut self, now: Duration) {
        self.turn = 0;
        self.links().for_each(|link| link.begin_round(now));
        let can_go = |lid| !is_congested(&self.seats, lid);
        self.farewells.release(now, can_go, &mut self.outbox);
    }

    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        while self.turn < self.seats.len() {
            if let Some(from) = self.next_in_turn(network, burst) {
                return Some(from);
            }
            self.turn += 1;
        }
        self.see_off(network);
        let (from, mad) = self.outbox.pop_front()?;
        *burst = mad;
        Some(from)
    }

    fn carry(&mut self, network: &mut Network, at: End, burst: &Burst) {
        let Some(index) = self.seat_at(at) else {
            return;
        };
        self.link_on_use(network, index, burst);
        let seat = &mut self.seats[index];
        seat.inform(network);
        let link = &mut seat.cable.link;
        if burst.is_mad() {
            seat.proxy.note_received(at.port, burst);
            if let Some(answer) = seat.proxy.answer(at.port, burst, link, network.now)
                && network.is_active_towards(at)
            {
                self.outbox.push_back((at, answer));
                // An SMP needs no second answer, and a manager's sweeps would fill the link.
                if burst.header.is_management() {
                    return;
                }
            }
        }
        link.carry(at.port, burst, network.now);
    }

    fn probe(&mut self, network: &mut Network, at: End, probe: Probe) {
        if let Some(index) = self.seat_at(at) {
            (self.seats[index].cable.link).probe(at.port, probe, network.now);
        }
    }

    fn publish(&mut self, network: &mut Network) {
        let by_packet = self.seats.iter().any(|seat| seat.has_faults);
        (network.links).set_far_pacing(Pacing::at_any_rate(by_packet));
        self.seats.iter_mut().for_each(|seat| seat.inform(network));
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
        let lifetimes = self.seats.iter().map(|seat| seat.cable.link.deadline());
        let outbox = self.outbox.front().map(|_| Duration::ZERO);
        let farewells = (self.farewells).deadline(|lid| !is_congested(&self.seats, lid));
        lifetimes.chain([outbox, farewells]).flatten().min()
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
