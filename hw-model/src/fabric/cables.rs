//! The cables between ports, and the links that come and go on them.

use std::time::Duration;

use uhca_ib_wire::Guid;
use uhca_ib_wire::mad::PortState;

use super::ipc::ProxyPort;
use super::network::Network;
use super::switch::Switch;
use super::timers::Alarm;
use super::topology::{self, Topology};
use crate::port::{Identity, Port};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NodeId {
    Place(usize),
    Switch(usize),
}

/// A node's port, by its number: one end of a cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId {
    pub node: NodeId,
    pub port: u8,
}

impl NodeId {
    pub fn port(self, port: u8) -> PortId {
        PortId { node: self, port }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Connector {
    /// The other end of its cable.
    pub peer: Option<PortId>,
    /// Whether that cable is out for now.
    pub pulled: bool,
    /// On the lesser end of a cable: since when its link has been coming up.
    pub training_since: Option<Duration>,
}

/// A position for a card in the topology. Its cables are there whether a card is or not.
pub struct Place {
    pub identity: Identity,
    pub occupant: Option<Occupant>,
    connectors: [Connector; 2],
    /// The ports of an [`Occupant::Proxy`].
    pub proxies: Vec<ProxyPort>,
}

#[derive(Clone, Copy)]
pub enum Occupant {
    Card(usize),
    /// A card or a switch in another process.
    Proxy,
}

impl Network {
    pub(super) fn build(&mut self, topology: &Topology) {
        self.grows = topology.grows;
        for &(identity, ports) in &topology.switches {
            self.switches.push(Switch::new(identity, ports));
        }
        for &identity in &topology.places {
            let place = self.add_place(identity);
            self.vacant.insert(place);
        }
        for &[one, other] in &topology.cables {
            self.lay_cable(one, other);
        }
    }

    fn add_place(&mut self, identity: Identity) -> usize {
        self.places.push(Place {
            identity,
            occupant: None,
            connectors: Default::default(),
            proxies: Vec::new(),
        });
        self.places.len() - 1
    }

    /// The first free place that has cables, which the caller is to occupy.
    pub fn take_place(&mut self) -> Option<usize> {
        self.vacant.pop_first().or_else(|| self.grow())
    }

    /// A place that has no cables.
    pub(super) fn spare_place(&mut self) -> usize {
        self.add_place(topology::card_identity(self.places.len()))
    }

    /// Makes a place on the default fabric, and a switch for it if the last one is full.
    fn grow(&mut self) -> Option<usize> {
        if !self.grows || self.places.len() >= Topology::MAX_CARDS {
            return None;
        }
        let place = self.spare_place();
        let (switch, ports) = topology::default_ports(place);
        if switch == self.switches.len() {
            let identity = topology::switch_identity(switch);
            (self.switches).push(Switch::new(identity, topology::DEFAULT_SWITCH_PORTS));
            let [child, parent] = topology::default_uplink(switch);
            self.lay_cable(child, parent);
        }
        for (own, port) in (1..).zip(ports) {
            self.lay_cable(
                NodeId::Place(place).port(own),
                NodeId::Switch(switch).port(port),
            );
        }
        Some(place)
    }

    fn lay_cable(&mut self, one: PortId, other: PortId) {
        for (end, peer) in [(one, other), (other, one)] {
            if let Some(connector) = self.connector(end) {
                connector.peer = Some(peer);
            }
        }
        self.retrain(one);
    }

    /// The port of the switch with this GUID.
    pub fn switch_port(&self, switch: Guid, port: u8) -> Option<PortId> {
        let index = (self.switches.iter()).position(|each| each.identity.node == switch)?;
        Some(NodeId::Switch(index).port(port))
    }

    #[inline]
    pub fn connector(&mut self, PortId { node, port }: PortId) -> Option<&mut Connector> {
        match node {
            NodeId::Place(place) => self.places[place].connectors.get_mut(index_of(port)),
            NodeId::Switch(switch) => self.switches[switch].connectors.get_mut(usize::from(port)),
        }
    }

    /// The other end of the port's cable, whether that is in or out.
    #[inline]
    pub fn peer(&mut self, end: PortId) -> Option<PortId> {
        self.connector(end)?.peer
    }

    pub fn card_at(&self, end: PortId) -> Option<usize> {
        match end.node {
            NodeId::Place(place) => match self.places[place].occupant? {
                Occupant::Card(card) => Some(card),
                Occupant::Proxy => None,
            },
            NodeId::Switch(_) => None,
        }
    }

    /// The port, or `None` for an empty place or a port that its occupant lacks.
    #[inline]
    pub fn port_mut(&mut self, PortId { node, port }: PortId) -> Option<&mut Port> {
        match node {
            NodeId::Place(place) => match self.places[place].occupant? {
                Occupant::Card(card) => self.nodes[card].card.res.ports.get_mut(index_of(port)),
                Occupant::Proxy => Some(&mut self.proxy(node.port(port))?.port),
            },
            NodeId::Switch(switch) => self.switches[switch].ports.get_mut(usize::from(port)),
        }
    }

    /// Pulls a cable, for good or for a time. Returns whether there is one.
    pub fn unplug(&mut self, end: PortId, time: Option<Duration>) -> bool {
        self.move_plug(end, true, time.map(|time| self.now.saturating_add(time)))
    }

    pub fn plug(&mut self, end: PortId) -> bool {
        self.move_plug(end, false, None)
    }

    fn move_plug(&mut self, end: PortId, pulled: bool, until: Option<Duration>) -> bool {
        let Some(peer) = self.peer(end) else {
            return false;
        };
        for end in [end, peer] {
            if let Some(connector) = self.connector(end) {
                connector.pulled = pulled;
            }
        }
        self.timers.set(Alarm::Plug(end.min(peer)), until);
        self.retrain(end);
        true
    }

    /// Brings the link on a port's cable into line with what its ends now offer. If either has lost
    /// it, so does the other.
    pub fn retrain(&mut self, end: PortId) {
        self.ipc.changes += 1;
        let Connector { peer, pulled, .. } = self.connector(end).copied().unwrap_or_default();
        let ends = [Some(end), peer];
        let [near, far] = ends.map(|end| self.port_mut(end?)?.offer());
        let mut link =
            (near.zip(far).filter(|_| !pulled)).and_then(|(near, far)| near.negotiate(far));
        if let Some(peer) = peer {
            let is_down = |port: &mut Port| port.state() == PortState::Down;
            let is_down = [end, peer].map(|end| self.port_mut(end).is_some_and(is_down));
            if !self.has_trained([end, peer], link.is_some() && is_down.contains(&true)) {
                link = None;
            }
        }
        let steady = ends
            .into_iter()
            .flatten()
            .all(|end| (self.port_mut(end)).is_none_or(|port| port.is_linked() == link.is_some()));
        for end in ends.into_iter().flatten().filter(|_| !steady) {
            if let Some(proxy) = self.proxy(end) {
                proxy.set_link(link);
            } else if let Some(port) = self.port_mut(end) {
                port.set_link(link);
            }
            if let NodeId::Switch(switch) = end.node {
                self.switches[switch].note_link_change();
                self.timers.set(Alarm::Trap(switch), Some(self.now));
            }
        }
        for end in ends.into_iter().flatten() {
            if let NodeId::Place(place) = end.node
                && let Some(Occupant::Card(card)) = self.places[place].occupant
            {
                self.raise_port_events(card);
            }
        }
    }
}

/// The index of a card's port, whose numbers start at 1.
#[inline]
pub fn index_of(port: u8) -> usize {
    usize::from(port).wrapping_sub(1)
}
