//! Cables whose far end is in another process.
//!
//! Here that end is a place with stand-in ports, which train as the real ones would. What reaches
//! them is given to the [`Outside`], which does the I/O.

mod attach;
mod probes;

use std::any::Any;
use std::collections::BTreeSet;
use std::time::Duration;

use uhca_ib_wire::Lid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cables::{End, NodeId, Occupant, index_of};
use super::forward::{HOP_LIMIT, Origin};
use super::network::{BUDGET, Network};
use crate::card::Card;
use crate::link::{Burst, Jam, Lids, Operation, Probe, Train};
use crate::port::{Passage, Port, Signal};
use crate::rules::BrokenRule;

/// The links to other processes. It is out of the network while it is given that, so it must set
/// no burst going.
pub trait Outside: Any + Send {
    /// Notes what has arrived, and which links have room again.
    fn begin_round(&mut self, now: Duration);
    /// Fills `burst` with the next of the round, and returns the stand-in, or the switch's port
    /// 0, that is to send it. Its payload holds until the next call.
    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End>;
    /// Takes a burst that has reached a stand-in.
    fn carry(&mut self, network: &mut Network, at: End, burst: &Burst);
    /// Takes a probe that has reached a stand-in.
    fn probe(&mut self, network: &mut Network, at: End, probe: Probe);
    /// Tells the other processes what has changed.
    fn publish(&mut self, network: &mut Network);
    /// Brings the switches' counters up to date with what has gone round them.
    fn count_direct_traffic(&mut self, _network: &mut Network) {}
    /// Whether the process with the switches has yet to read a MAD that this one has sent it.
    fn is_behind(&self) -> bool {
        false
    }
    /// Whom nothing may be sent to, if any link is full.
    fn jam(&self) -> Option<Jam>;
    /// When a round is needed though nothing arrives.
    fn deadline(&self) -> Option<Duration>;
    /// Whether a round would find anything. The program asks this at each empty poll.
    fn poll(&mut self) -> bool;
    /// Pulls its cables.
    fn close(&mut self, network: &mut Network);
}

/// What a port shows the other end of its cable.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Face {
    /// None while it is off.
    pub widths: u8,
    pub speeds: u8,
    /// How often it has dropped the link, which may be up again before the other end looks.
    pub drops: u16,
    pub lids: Lids,
}

/// Where data from a port ends up.
pub struct Way {
    pub to: End,
    /// Which packets get there.
    pub passage: Passage,
    /// The ports by which they enter and leave each switch.
    pub hops: Vec<[End; 2]>,
}

pub struct StandIn {
    pub port: Port,
    /// What the real port last showed.
    pub face: Face,
    /// How often the link has been dropped from this process's end.
    pub drops: u16,
}

impl StandIn {
    pub fn set_link(&mut self, link: Option<Signal>) {
        self.drops = self.drops.wrapping_add(self.port.is_linked().into());
        self.port.set_link(link);
        self.port.stand_aside();
    }
}

#[derive(Default)]
pub struct Far {
    pub outside: Option<Box<dyn Outside>>,
    /// Grows whenever a link, a port's state or a forwarding table may have changed.
    pub changes: u64,
    /// The cards that have something for a full link.
    pub stalled: BTreeSet<usize>,
    /// Whether a stand-in's cable has got room since the last round.
    pub has_credit: bool,
    /// The probes that have come in this round, each with the stand-in that is to send it.
    pub probes: Vec<(End, Probe)>,
    /// What the drivers of cards in other processes have broken.
    pub broken_rules: Vec<BrokenRule>,
    /// The ports that the built-in manager of a joined fabric could reach at the time.
    pub managed: Vec<End>,
    /// Why this process's card is no longer on the fabric that it joined.
    pub loss: Option<String>,
    burst: Option<Box<Burst>>,
}

impl Network {
    #[inline]
    pub fn with_outside<T>(
        &mut self,
        work: impl FnOnce(&mut dyn Outside, &mut Self) -> T,
    ) -> Option<T> {
        let mut outside = self.far.outside.take()?;
        let result = work(&mut *outside, self);
        self.far.outside = Some(outside);
        Some(result)
    }

    #[inline]
    pub fn stand_in(&mut self, End { node, port }: End) -> Option<&mut StandIn> {
        match node {
            NodeId::Place(place) => self.places[place].stand_ins.get_mut(index_of(port)),
            NodeId::Switch(_) => None,
        }
    }

    /// The way that data would take from a place's port. It moves nothing.
    pub fn route(&mut self, from: End, dlid: Lid) -> Option<Way> {
        let (mut exit, mut entry, mut passage) = (from, 0, Passage::CLEAR);
        let mut hops = Vec::new();
        for _ in 0..=HOP_LIMIT {
            let at = self.peer(exit)?;
            passage = (passage.and(self.port_mut(exit)?.passage_out(entry)?))
                .and(self.port_mut(at)?.passage_in()?);
            let NodeId::Switch(index) = at.node else {
                return Some(Way {
                    to: at,
                    passage,
                    hops,
                });
            };
            let switch = &self.switches[index];
            let onward =
                |&port: &u8| port != at.port && port != 0 && !switch.ports[0].has_lid(dlid);
            (exit, entry) = (
                at.node.port(switch.tables.exit(dlid).filter(onward)?),
                at.port,
            );
            hops.push([at, exit]);
        }
        None
    }

    /// Takes in what other processes have sent, up to what their links hold.
    pub fn exchange(&mut self) {
        let mut burst = self.far.burst.take().unwrap_or_default();
        self.with_outside(|outside, network| outside.begin_round(network.now));
        while let Some(card) = self.far.stalled.pop_first() {
            self.with_card(card, |_| ());
        }
        let mut spent: u64 = 0;
        while let Some(Some(from)) =
            self.with_outside(|outside, network| outside.next(network, &mut burst))
        {
            let Some(card) = self.peer(from).and_then(|to| self.card_at(to)) else {
                match from.node {
                    NodeId::Place(_) => self.send(from, &burst),
                    NodeId::Switch(_) => self.arrive(from, &Train::of(&burst), Origin::Switch),
                }
                continue;
            };
            let is_read = matches!(burst.header.operation, Operation::Read(_));
            self.deliver_from_far(from, card, &mut burst);
            // Later ACKs of its QP must follow the response, so that goes at once. Past the budget,
            // or once none can go, the other requests come in first: else the last QPs time out.
            if is_read && spent < BUDGET {
                spent += match self.take_turn(card, true) {
                    0 => BUDGET,
                    sent => sent,
                };
            }
        }
        burst.payload.clear();
        self.far.burst = Some(burst);
        while let Some((from, probe)) = self.far.probes.pop() {
            self.send_probe(from, probe);
        }
    }

    pub fn card_at(&self, end: End) -> Option<usize> {
        match end.node {
            NodeId::Place(place) => match self.places[place].occupant? {
                Occupant::Card(card) => Some(card),
                Occupant::Far => None,
            },
            NodeId::Switch(_) => None,
        }
    }

    /// A program that has seen a receive complete may exit, so the ACK is on the link before that.
    fn deliver_from_far(&mut self, from: End, card: usize, burst: &mut Burst) {
        self.nodes[card].card.withhold_receipt();
        self.send(from, burst);
        if let Some(port) = self.nodes[card].card.acknowledge_receipt(burst) {
            self.transmit(card, port, &Train::of(burst));
        }
        self.with_card(card, Card::release_receipt);
    }
}
