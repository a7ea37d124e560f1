//! The fabric's hooks for [`crate::ipc`]: cables whose other end is in another process.
//!
//! Here that end is a place with [`ProxyPort`]s, which train as the real ones would. What reaches
//! them is given to the [`IpcEndpoint`], which does the I/O.

mod attach;
mod probes;

use std::any::Any;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use uhca_ib_wire::Lid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cables::{NodeId, PortId, index_of};
use super::forward::{HOP_LIMIT, Origin};
use super::network::{BUDGET, Network};
use super::places::Occupant;
use crate::card::Card;
use crate::link::{Batch, Burst, FullLinks, LidRange, Operation, Probe};
use crate::port::{LinkMode, PacketFilter, Port};
use crate::rules::BrokenRule;

/// This process's links to other processes. A method that is given the network must send no burst
/// through it, as the endpoint is out of the network for the time of the call.
pub trait IpcEndpoint: Any + Send {
    /// Whether a round would do nothing, which saves most doorbells one.
    fn is_quiet(&self) -> bool {
        false
    }
    /// Notes what has arrived, and which links have room again.
    fn begin_round(&mut self, now: Duration);
    /// Fills `burst` with the next of the round, and returns the proxy port, or the switch's port
    /// 0, that is to send it. Its payload holds until the next call.
    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<PortId>;
    /// Sends on a burst that has reached a proxy port.
    fn send_burst(&mut self, network: &mut Network, at: PortId, burst: &Burst);
    /// Sends on a probe that has reached a proxy port.
    fn send_probe(&mut self, network: &mut Network, at: PortId, probe: Probe);
    /// Tells the other processes what has changed.
    fn publish(&mut self, network: &mut Network);
    /// Adds the traffic on direct paths to the counters of the switches that it bypassed.
    fn count_direct_traffic(&mut self, _network: &mut Network) {}
    /// Whether the process with the switches has yet to read a MAD that this one has sent it.
    fn is_behind(&self) -> bool {
        false
    }
    /// The destinations that must wait, if any link is full.
    fn full_links(&self) -> Option<FullLinks>;
    /// When a round is needed though nothing arrives.
    fn deadline(&self) -> Option<Duration>;
    /// What a round would find. The program asks this at each empty poll.
    fn poll(&mut self) -> Polled;
    /// Closes the links, which unplugs their cables.
    fn close(&mut self, network: &mut Network);
}

/// What a program's poll finds on a link. Of several links, the greatest counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Polled {
    Nothing,
    /// Nothing, and the thread that would answer waits for the poller's CPU.
    PeerNeedsCpu,
    /// The same, after many yields. Those of a real-time thread never give way to an ordinary one.
    PeerIsStarved,
    Work,
}

/// A port's state, as the process at the other end of its cable is told it.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortStatus {
    /// The widths that it offers: 0 while it is off.
    pub widths: u8,
    pub speeds: u8,
    /// How often it has dropped the link, which may be up again before the other end looks.
    pub drops: u16,
    pub lids: LidRange,
}

/// Where data from a port ends up.
pub struct UnicastRoute {
    pub to: PortId,
    /// Which packets get there.
    pub filter: PacketFilter,
    /// The ports by which they enter and leave each switch.
    pub hops: Vec<[PortId; 2]>,
}

pub struct ProxyPort {
    pub port: Port,
    /// The real port's last status.
    pub status: PortStatus,
    /// How often the link has been dropped from this process's end.
    pub drops: u16,
}

impl ProxyPort {
    pub fn set_link(&mut self, link: Option<LinkMode>) {
        self.drops = self.drops.wrapping_add(self.port.is_linked().into());
        self.port.set_link(link);
        self.port.pass_all();
    }
}

#[derive(Default)]
pub struct IpcState {
    pub endpoint: Option<Box<dyn IpcEndpoint>>,
    /// Whether it has had an endpoint, which is out of the network while that is at work.
    pub is_served: bool,
    /// Grows whenever a link, a port's state or a forwarding table may have changed.
    pub changes: u64,
    /// The cards that have something for a full link.
    pub stalled: BTreeSet<usize>,
    /// Whether a proxy port's cable has got room since the last round.
    pub has_credit: bool,
    /// The probes that have come in this round, each with the proxy port that is to send it.
    pub probes: Vec<(PortId, Probe)>,
    /// The probes that wait out a path's delay, by their time, each with the port that it is for.
    delayed_probes: VecDeque<(Duration, PortId, Probe)>,
    /// The faults that are for joined cards' own processes to apply: a card's number, and the words.
    pub forwarded_faults: Vec<(usize, String)>,
    /// The rules that drivers in other processes have broken.
    pub broken_rules: Vec<BrokenRule>,
    /// The ports that the built-in SM of a joined fabric could reach at the time.
    pub managed: Vec<PortId>,
    /// Why this process's card is no longer on the fabric that it joined.
    pub disconnect_reason: Option<String>,
    burst: Option<Box<Burst>>,
}

impl IpcState {
    #[inline(always)]
    pub fn full_links(&self) -> Option<FullLinks> {
        self.endpoint.as_ref()?.full_links()
    }
}

impl Network {
    #[inline]
    pub fn with_ipc<T>(
        &mut self,
        work: impl FnOnce(&mut dyn IpcEndpoint, &mut Self) -> T,
    ) -> Option<T> {
        let mut endpoint = self.ipc.endpoint.take()?;
        let result = work(&mut *endpoint, self);
        self.ipc.endpoint = Some(endpoint);
        Some(result)
    }

    #[inline]
    pub fn proxy(&mut self, PortId { node, port }: PortId) -> Option<&mut ProxyPort> {
        match node {
            NodeId::Place(place) => match &mut self.places[place].occupant {
                Some(Occupant::Proxy(proxies)) => proxies.get_mut(index_of(port)),
                _ => None,
            },
            NodeId::Switch(_) => None,
        }
    }

    /// The route that data would take from a place's port. It sends nothing.
    pub fn route(&mut self, from: PortId, dlid: Lid) -> Option<UnicastRoute> {
        let (mut exit, mut entry, mut filter) = (from, 0, PacketFilter::CLEAR);
        let mut hops = Vec::new();
        for _ in 0..=HOP_LIMIT {
            let at = self.peer(exit)?;
            filter = (filter.and(self.port_mut(exit)?.egress_filter(entry)?))
                .and(self.port_mut(at)?.ingress_filter()?);
            let NodeId::Switch(index) = at.node else {
                return Some(UnicastRoute {
                    to: at,
                    filter,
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
        let mut burst = self.ipc.burst.take().unwrap_or_default();
        self.with_ipc(|endpoint, network| endpoint.begin_round(network.now));
        while let Some(card) = self.ipc.stalled.pop_first() {
            self.with_card(card, |_| ());
        }
        let mut spent: u64 = 0;
        while let Some(Some(from)) =
            self.with_ipc(|endpoint, network| endpoint.next(network, &mut burst))
        {
            let Some(card) = self.peer(from).and_then(|to| self.card_at(to)) else {
                match from.node {
                    NodeId::Place(_) => self.send(from, &burst),
                    NodeId::Switch(_) => self.arrive(from, &Batch::of(&burst), Origin::Switch),
                }
                continue;
            };
            let is_read = matches!(burst.header.operation, Operation::Read(_));
            self.deliver_from_ipc(from, card, &mut burst);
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
        self.ipc.burst = Some(burst);
        while let Some((from, probe)) = self.ipc.probes.pop() {
            self.send_probe(from, probe);
        }
    }

    /// Delivers a burst to a card, and sends its ACK before its receive completes: a program that
    /// has seen the CQE may exit.
    fn deliver_from_ipc(&mut self, from: PortId, card: usize, burst: &mut Burst) {
        if !burst.header.takes_a_receive() {
            return self.send(from, burst);
        }
        self.nodes[card].card.defer_receive_cqe();
        self.send(from, burst);
        if let Some(port) = self.nodes[card].card.ack_deferred_cqe(burst) {
            self.transmit(card, port, &Batch::of(burst));
        }
        self.with_card(card, Card::write_deferred_cqe);
    }
}
