//! The way of a train: out of a port, through switches, and into cards.

use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::PortState;

use super::cables::{End, NodeId, Occupant, index_of};
use super::network::Network;
use crate::link::{Burst, Train};

/// The most switches that a unicast packet crosses. Only a forwarding loop has more, and on a real
/// fabric the packet's lifetime would end it.
pub(super) const HOP_LIMIT: usize = 64;

/// Capture and link faults meet a packet once, on a card's cable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// They met it on the sender's.
    Card,
    /// They will meet it on the receiver's.
    Switch,
}

impl Network {
    /// Sends a train that a card has made. What it addresses to the port itself comes straight back.
    #[inline]
    pub(super) fn transmit(&mut self, card: usize, index: usize, train: &Train) {
        let node = &mut self.nodes[card];
        let (port, dlid) = (&node.card.chip.ports[index], train.header.dlid);
        let from = NodeId::Place(node.place).port(index as u8 + 1);
        if port.has_lid(dlid) {
            return self.send_to(from, Some(from), train);
        }
        if dlid.is_multicast() && port.state() == PortState::Active {
            node.card.receive_multicast(index, &train.bursts[0], true);
        }
        let to = self.peer(from);
        self.send_to(from, to, train);
    }

    /// Sends a burst over the cable of a place's port.
    #[inline]
    pub fn send(&mut self, from: End, burst: &Burst) {
        let to = self.peer(from);
        self.send_to(from, to, &Train::of(burst));
    }

    #[inline]
    fn send_to(&mut self, from: End, to: Option<End>, train: &Train) {
        if (self.port_mut(from)).is_some_and(|port| port.lets_out(0, train.header, train.load))
            && let Some(to) = to
        {
            self.cross(from, to, train);
        }
    }

    /// Takes a train that `from` has let out over a card's cable.
    #[inline]
    fn cross(&mut self, from: End, to: End, train: &Train) {
        if let Some(capture) = &mut self.capture {
            (train.bursts.iter()).for_each(|burst| capture.record(burst, self.now));
        }
        if !self.links.are_clear() {
            return self.cross_lossy(from, to, train);
        }
        if let Some(port) = self.port_mut(from) {
            port.counters.count_sent(train.header, train.load);
        }
        self.arrive(to, train, Origin::Card);
    }

    #[cold]
    fn cross_lossy(&mut self, from: End, to: End, train: &Train) {
        for packet in train.bursts.iter().map(Burst::detached) {
            let load = packet.load();
            let sent = self.links.carry(from, to, packet, self.now);
            match self.port_mut(from) {
                Some(port) if sent => port.counters.count_sent(train.header, load),
                Some(port) => port.counters.send_discards += load.packets,
                None => {}
            }
        }
        if let NodeId::Place(_) = from.node {
            self.review_credit(from);
        }
    }

    /// Takes a train from the port that it has reached to wherever the tables lead.
    pub(super) fn arrive(&mut self, at: End, train: &Train, origin: Origin) {
        let mut hops = HOP_LIMIT;
        if train.header.dlid.is_multicast() {
            // A tree reaches each switch once, so this leaves a loop room to show.
            hops += 2 * self.switches.len();
        }
        let mut next = Some(at);
        while let Some(at) = next.take().or_else(|| self.branches.pop_front()) {
            match at.node {
                NodeId::Place(place) => self.hand_over(place, at, train),
                NodeId::Switch(switch) if hops > 0 => {
                    hops -= 1;
                    next = self.relay(switch, at.port, train, origin);
                }
                NodeId::Switch(switch) => {
                    self.switches[switch].ports[usize::from(at.port)]
                        .counters
                        .relay_errors += train.load.packets
                }
            }
        }
    }

    /// Returns the port that a unicast train reaches next. Those of a multicast go in `branches`.
    #[inline]
    fn relay(&mut self, index: usize, entry: u8, train: &Train, origin: Origin) -> Option<End> {
        let (switch, header) = (&mut self.switches[index], train.header);
        if entry != 0 && !switch.ports[usize::from(entry)].lets_in(header, train.load) {
            return None;
        }
        if header.dlid.is_multicast() && !header.is_management() {
            for exit in switch
                .tables
                .exits(header.dlid)
                .filter(|&exit| exit != entry)
            {
                let next = self.leave(index, entry, exit, train, origin);
                self.branches.extend(next);
            }
            return None;
        }
        let exit = if header.dlid == Lid::PERMISSIVE || switch.ports[0].has_lid(header.dlid) {
            Some(0)
        } else {
            (switch.tables.exit(header.dlid)).filter(|&exit| exit != entry && exit != 0)
        };
        match exit {
            Some(0) => self.take_in(index, entry, &train.bursts[0], train.load),
            Some(exit) => return self.leave(index, entry, exit, train, origin),
            None => switch.ports[usize::from(entry)].counters.relay_errors += train.load.packets,
        }
        None
    }

    /// Sends a train out of a switch's port, and returns where it arrives now, if it does.
    #[inline]
    pub(super) fn leave(
        &mut self,
        index: usize,
        entry: u8,
        exit: u8,
        train: &Train,
        origin: Origin,
    ) -> Option<End> {
        let switch = &mut self.switches[index];
        let port = &mut switch.ports[usize::from(exit)];
        if !port.lets_out(entry, train.header, train.load) {
            return None;
        }
        let to = switch.sockets[usize::from(exit)].peer?;
        if origin == Origin::Switch && matches!(to.node, NodeId::Place(_)) {
            self.cross(NodeId::Switch(index).port(exit), to, train);
            return None;
        }
        port.counters.count_sent(train.header, train.load);
        Some(to)
    }

    /// Gives a train to whoever is in a place. Switches cut through, so only here does a CRC fail.
    #[inline]
    fn hand_over(&mut self, place: usize, at: End, train: &Train) {
        let is_far = matches!(self.places[place].occupant, Some(Occupant::Far));
        let Some(port) = self.port_mut(at) else {
            return;
        };
        if train.header.damaged && !is_far {
            port.counters.receive_errors += train.load.packets;
        } else if port.lets_in(train.header, train.load) {
            match self.places[place].occupant {
                Some(Occupant::Card(card)) => {
                    self.with_card(card, |card| card.receive(index_of(at.port), train))
                }
                Some(Occupant::Far) => {
                    self.with_outside(|outside, network| {
                        (train.bursts.iter()).for_each(|burst| outside.carry(network, at, burst))
                    });
                }
                None => {}
            }
        }
    }
}
