//! Forwarding a batch: out of a port, through switches, and into cards.

use uhca_ib_wire::mad::PortState;

use super::cables::{NodeId, PortId, index_of};
use super::lossy_links::InFlight;
use super::network::Network;
use super::places::Occupant;
use crate::link::{Batch, Burst};
use crate::port::Port;

/// The most switches that a unicast packet crosses. Only a forwarding loop has more, and on a real
/// fabric the packet's lifetime would end it.
pub(super) const HOP_LIMIT: usize = 64;

/// Where a packet comes from. Capture and link faults apply to it once, on a card's cable, and then
/// the faults of its path, at that path's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A switch made it, and it has yet to cross the receiver's cable.
    Switch,
    /// It has crossed a card's cable from this port.
    Cable(PortId),
    /// It has met the faults of its path too.
    Routed,
}

impl Network {
    /// Sends a batch that a card has made. What it addresses to its own LID is looped back.
    #[inline(always)]
    pub(super) fn transmit(&mut self, card: usize, index: usize, batch: &Batch) {
        let node = &mut self.nodes[card];
        let (port, dlid) = (&node.card.res.ports[index], batch.header.dlid);
        let from = NodeId::Place(node.place).port(index as u8 + 1);
        let is_looped = port.has_lid(dlid);
        if dlid.is_multicast() && port.state() == PortState::Active {
            node.card.receive_multicast(index, &batch.bursts[0], true);
        }
        let to = if is_looped {
            Some(from)
        } else {
            self.peer(from)
        };
        self.send_to(from, to, batch);
    }

    /// Sends a burst over the cable of a place's port.
    #[inline]
    pub fn send(&mut self, from: PortId, burst: &Burst) {
        let to = self.peer(from);
        self.send_to(from, to, &Batch::of(burst));
    }

    #[inline(always)]
    fn send_to(&mut self, from: PortId, to: Option<PortId>, batch: &Batch) {
        let passes = |port: &mut Port| port.may_transmit(0, batch.header, batch.size);
        if self.port_mut(from).is_some_and(passes)
            && let Some(to) = to
        {
            self.cross(from, to, batch);
        }
    }

    /// Takes a batch that `from` has sent over a card's cable.
    #[inline(always)]
    fn cross(&mut self, from: PortId, to: PortId, batch: &Batch) {
        if let Some(capture) = &mut self.capture {
            std::hint::cold_path();
            (batch.bursts.iter()).for_each(|burst| capture.record(burst, self.now));
        }
        if !self.links.are_clear() {
            return self.cross_lossy(from, to, batch);
        }
        if let Some(port) = self.port_mut(from) {
            port.counters.count_sent(batch.header, batch.size);
        }
        match to.node {
            NodeId::Place(place) => self.deliver(place, to, batch),
            NodeId::Switch(_) => self.arrive(to, batch, Origin::Cable(from)),
        }
    }

    #[cold]
    fn cross_lossy(&mut self, from: PortId, to: PortId, batch: &Batch) {
        for packet in batch.bursts.iter().map(Burst::detached) {
            let size = packet.size();
            let sent = self.links.send(from, to, packet, self.now);
            match self.port_mut(from) {
                Some(port) if sent => port.counters.count_sent(batch.header, size),
                Some(port) => port.counters.send_discards += size.packets,
                None => {}
            }
        }
        if let NodeId::Place(_) = from.node {
            self.update_credit(from);
        }
    }

    /// Takes a batch from the port that it has reached to wherever the forwarding tables lead.
    pub(super) fn arrive(&mut self, at: PortId, batch: &Batch, origin: Origin) {
        let mut hops = HOP_LIMIT;
        if batch.header.dlid.is_multicast() {
            // A tree reaches each switch once, so this leaves a loop room to show.
            hops += 2 * self.switches.len();
        }
        let mut next = Some(at);
        while let Some(at) = next.take().or_else(|| self.multicast_pending.pop_front()) {
            if self.links.have_path_faults() && self.divert_to_path_faults(at, batch, origin) {
                continue;
            }
            match at.node {
                NodeId::Place(place) => self.deliver(place, at, batch),
                NodeId::Switch(switch) if hops > 0 => {
                    hops -= 1;
                    next = self.relay(switch, at.port, batch, origin);
                }
                NodeId::Switch(switch) => {
                    self.switches[switch].ports[usize::from(at.port)]
                        .counters
                        .relay_errors += batch.size.packets
                }
            }
        }
    }

    /// Takes a batch out of the fabric if `at` ends its path, and that has faults.
    #[cold]
    fn divert_to_path_faults(&mut self, at: PortId, batch: &Batch, origin: Origin) -> bool {
        let Origin::Cable(from) = origin else {
            return false;
        };
        let ends = [from, at].map(|port| self.end_at(port));
        let goes_on = match at.node {
            NodeId::Place(_) => false,
            NodeId::Switch(index) => !self.switches[index].is_addressed_by(batch.header.dlid),
        };
        if goes_on || !self.links.paths().covers(ends) {
            return false;
        }
        for packet in batch.bursts.iter().map(Burst::detached) {
            let packet = InFlight {
                from,
                to: at,
                packet,
                is_routed: true,
            };
            self.links.meet_path_faults(ends, packet, self.now);
        }
        if let NodeId::Place(_) = from.node {
            self.update_credit(from);
        }
        true
    }

    /// Forwards through one switch. Returns the port that a unicast batch reaches next; those of a
    /// multicast go in `multicast_pending`.
    #[inline]
    fn relay(&mut self, index: usize, entry: u8, batch: &Batch, origin: Origin) -> Option<PortId> {
        let (switch, header) = (&mut self.switches[index], batch.header);
        if entry != 0 && !switch.ports[usize::from(entry)].may_receive(header, batch.size) {
            return None;
        }
        if header.dlid.is_multicast() && !header.is_management() {
            for exit in switch
                .tables
                .exits(header.dlid)
                .filter(|&exit| exit != entry)
            {
                let next = self.leave(index, entry, exit, batch, origin);
                self.multicast_pending.extend(next);
            }
            return None;
        }
        let exit = if switch.is_addressed_by(header.dlid) {
            Some(0)
        } else {
            (switch.tables.exit(header.dlid)).filter(|&exit| exit != entry && exit != 0)
        };
        match exit {
            Some(0) => self.receive_at_port_0(index, entry, &batch.bursts[0], batch.size),
            Some(exit) => return self.leave(index, entry, exit, batch, origin),
            None => switch.ports[usize::from(entry)].counters.relay_errors += batch.size.packets,
        }
        None
    }

    /// Sends a batch out of a switch's port, and returns where it arrives now, if it does.
    #[inline]
    pub(super) fn leave(
        &mut self,
        index: usize,
        entry: u8,
        exit: u8,
        batch: &Batch,
        origin: Origin,
    ) -> Option<PortId> {
        let switch = &mut self.switches[index];
        let port = &mut switch.ports[usize::from(exit)];
        if !port.may_transmit(entry, batch.header, batch.size) {
            return None;
        }
        let to = switch.connectors[usize::from(exit)].peer?;
        if origin == Origin::Switch && matches!(to.node, NodeId::Place(_)) {
            self.cross(NodeId::Switch(index).port(exit), to, batch);
            return None;
        }
        port.counters.count_sent(batch.header, batch.size);
        Some(to)
    }

    /// Gives a batch to a place's occupant. Switches cut through, so only here does a CRC fail.
    #[inline]
    fn deliver(&mut self, place: usize, at: PortId, batch: &Batch) {
        let index = index_of(at.port);
        let takes = |port: &mut Port| {
            if batch.header.damaged {
                port.counters.receive_errors += batch.size.packets;
            }
            !batch.header.damaged && port.may_receive(batch.header, batch.size)
        };
        match &mut self.places[place].occupant {
            &mut Some(Occupant::Card(card)) => {
                let port = self.nodes[card].card.res.ports.get_mut(index);
                if port.is_some_and(takes) {
                    self.give(card, index, batch);
                }
            }
            // The CRC is for the other process's port to check.
            Some(Occupant::Proxy(proxies)) => {
                let port = proxies.get_mut(index).map(|proxy| &mut proxy.port);
                if port.is_some_and(|port| port.may_receive(batch.header, batch.size)) {
                    self.with_ipc(|endpoint, network| {
                        (batch.bursts.iter())
                            .for_each(|burst| endpoint.send_burst(network, at, burst))
                    });
                }
            }
            Some(Occupant::Idle(_)) => {
                let port = self.port_mut(at);
                if port.is_some_and(takes) {
                    self.receive_at_idle_node(at, &batch.bursts[0]);
                }
            }
            None => {}
        }
    }
}
