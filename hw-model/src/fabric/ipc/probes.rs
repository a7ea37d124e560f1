//! The way of a [`Probe`]: behind the packets on its cable, and then where they went.

use crate::card::Card;
use crate::fabric::cables::End;
use crate::fabric::network::Network;
use crate::link::Probe;

impl Network {
    /// Fires a card's timers, and sends the probes that those call for.
    pub fn fire_card_timers(&mut self, card: usize) {
        self.nodes[card].card.chip.has_far_peers = self.far.outside.is_some();
        self.with_card(card, Card::fire_timers);
        for (port, probe) in std::mem::take(&mut self.nodes[card].card.chip.probes) {
            self.send_probe(self.end(card, port as u8 + 1), probe);
        }
    }

    /// Sends a probe or an echo from a card's port or a stand-in.
    pub fn send_probe(&mut self, from: End, probe: Probe) {
        if !probe.is_echo() && self.links.round_trip() >= probe.timeout() {
            // On such links silicon would time out too.
            self.hand_probe(from, probe.echo());
        } else if !self.links.queue_probe(from, probe) {
            self.route_probe(from, probe);
        }
    }

    /// Where no reply could come by way of another process, the echo comes at once.
    pub fn route_probe(&mut self, from: End, probe: Probe) {
        let to = self.route(from, probe.dlid()).map(|way| way.to);
        let is_of_use = |network: &mut Self, to: End| {
            let is_far = network.stand_in(from).is_some() || network.stand_in(to).is_some();
            is_far && (network.route(to, probe.slid())).is_some_and(|back| back.to == from)
        };
        match to {
            Some(to) if probe.is_echo() || is_of_use(self, to) => self.hand_probe(to, probe),
            _ if probe.is_echo() => {}
            _ => self.hand_probe(from, probe.echo()),
        }
    }

    fn hand_probe(&mut self, at: End, probe: Probe) {
        match self.card_at(at) {
            None => _ = self.with_outside(|outside, network| outside.probe(network, at, probe)),
            Some(card) if probe.is_echo() => self.with_card(card, |card| card.take_echo(&probe)),
            Some(card) if self.nodes[card].card.owes_replies(probe.destination) => {}
            Some(_) => self.send_probe(at, probe.echo()),
        }
    }
}
