//! What the SM knows of its subnet: nodes, ports, cables, and the directed route to each.

use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::time::Duration;

use uhca_ib_wire::mad::{
    DirectedRoute, NodeDescription, NodeInfo, PkeyTable, PortInfo, PortState, capability,
};
use uhca_ib_wire::{Guid, Lid};

use crate::switch::Switch;

/// A port of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortId {
    pub node: Guid,
    pub port: u8,
}

impl PortId {
    /// The port by which a switch is managed, and which has its LID.
    pub fn of_switch(node: Guid) -> Self {
        Self { node, port: 0 }
    }

    fn all_of(node: Guid) -> core::ops::RangeInclusive<Self> {
        let port = u8::MAX;
        Self::of_switch(node)..=Self { node, port }
    }
}

pub struct Node {
    pub info: NodeInfo,
    pub description: NodeDescription,
}

/// The attributes of a port that are still to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unread {
    pub info: bool,
    pub sm_info: bool,
    pub description: bool,
    pub pkeys: bool,
}

/// The recent failures of the node at the far end of a port's cable.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    pub failures: u8,
    pub not_before: Duration,
    /// A refused write has been put down to a change of state, which no read has shown yet.
    pub write_retried: bool,
}

pub struct Port {
    /// Only a card's ports and a switch's port 0 have a GUID, and get a LID.
    pub guid: Option<Guid>,
    pub lid: Option<Lid>,
    pub route: DirectedRoute,
    pub info: Option<PortInfo>,
    pub peer: Option<PortId>,
    pub unread: Unread,
    /// Whether an SMP about the port is pending, and whether a probe through it is.
    pub smp_pending: bool,
    pub probing: bool,
    /// Whether it has the SM's settings for the cable that is in it now.
    pub configured: bool,
    pub pkeys_to_write: Option<PkeyTable>,
    /// How often an SM on it has said that it is still discovering.
    pub sm_queries: u8,
    pub backoff: Backoff,
}

impl Port {
    fn new(guid: Option<Guid>, route: DirectedRoute) -> Self {
        Self {
            guid,
            lid: None,
            route,
            info: None,
            peer: None,
            unread: Unread {
                info: true,
                sm_info: false,
                description: guid.is_some(),
                pkeys: guid.is_some(),
            },
            smp_pending: false,
            probing: false,
            configured: false,
            pkeys_to_write: None,
            sm_queries: 0,
            backoff: Backoff::default(),
        }
    }

    pub fn state(&self) -> PortState {
        self.info.map_or(PortState::Down, |info| info.port_state())
    }
}

#[derive(Default)]
pub struct Topology {
    /// The SM's own port.
    pub sm_port: PortId,
    pub nodes: BTreeMap<Guid, Node>,
    pub switches: BTreeMap<Guid, Switch>,
    /// All of a switch's ports, and those of a card that a cable leads to.
    pub ports: BTreeMap<PortId, Port>,
    /// The ports that may need a read, and those that may need a write. No step visits the others.
    pub to_read: BTreeSet<PortId>,
    pub to_write: BTreeSet<PortId>,
    /// The ports of other SMs that are still discovering.
    pub discovering_sms: BTreeSet<PortId>,
    /// When the first discovery stops waiting for cards.
    pub discovery_deadline: Option<Duration>,
    /// Whether a switch, or a cable between two, has come or gone since the tables were planned.
    pub changed: bool,
}

impl Topology {
    /// Adds the node that answered along `route`, as far as it is new. Returns the port reached.
    pub fn add(&mut self, info: NodeInfo, route: DirectedRoute) -> PortId {
        let node = Guid(info.node_guid.get());
        let guid = Guid(info.port_guid.get());
        let description = NodeDescription::new("");
        self.nodes.entry(node).or_insert(Node { info, description });
        let reached = PortId {
            node,
            port: info.local_port,
        };
        if info.node_type != NodeInfo::SWITCH {
            (self.ports.entry(reached)).or_insert(Port::new(Some(guid), route));
            self.mark(reached);
        } else if let Entry::Vacant(entry) = self.switches.entry(node) {
            entry.insert(Switch::new(info.ports));
            self.changed = true;
            for port in 0..=info.ports {
                let id = PortId { node, port };
                (self.ports).insert(id, Port::new((port == 0).then_some(guid), route));
                self.mark(id);
            }
        }
        reached
    }

    pub fn is_switch(&self, id: PortId) -> bool {
        self.switches.contains_key(&id.node)
    }

    pub fn peer(&self, id: PortId) -> Option<&Port> {
        self.ports.get(&self.ports.get(&id)?.peer?)
    }

    /// A port's capability mask, once that is known. Of a switch's ports only port 0 shows one.
    pub fn capabilities(&self, id: PortId) -> Option<u32> {
        let addressed = match self.is_switch(id) {
            true => PortId::of_switch(id.node),
            false => id,
        };
        Some(self.ports.get(&addressed)?.info?.capabilities.get())
    }

    /// The modifier of a Get or Set of a port's PortInfo.
    pub fn modifier(&self, id: PortId) -> u32 {
        match self.capabilities(id).unwrap_or(0) & capability::EXTENDED_SPEEDS {
            0 => id.port.into(),
            _ => PortInfo::KNOWS_EXTENDED_SPEEDS | u32::from(id.port),
        }
    }

    pub fn ports_of(&self, node: Guid) -> impl Iterator<Item = (PortId, &Port)> {
        (self.ports.range(PortId::all_of(node))).map(|(&id, port)| (id, port))
    }

    /// Marks a port, and the other end of its cable, for the next step to visit.
    pub fn mark(&mut self, id: PortId) -> Option<&mut Port> {
        let port = self.ports.get_mut(&id)?;
        for id in [Some(id), port.peer].into_iter().flatten() {
            self.to_read.insert(id);
            self.to_write.insert(id);
        }
        Some(port)
    }

    pub fn read_again(&mut self, id: PortId) {
        if let Some(port) = self.mark(id) {
            port.unread.info = true;
        }
    }

    pub fn read_all_again(&mut self, node: Guid) {
        for (&id, port) in self.ports.range_mut(PortId::all_of(node)) {
            port.unread.info = true;
            self.to_read.insert(id);
        }
    }

    pub fn connect(&mut self, near: PortId, far: PortId) {
        for (id, peer) in [(near, far), (far, near)] {
            if let Some(port) = self.mark(id) {
                (port.peer, port.probing) = (Some(peer), false);
            }
        }
        if self.is_switch(near) && self.is_switch(far) {
            self.changed = true;
            // With shortest routes, one end of any cable that fails can still be asked about it.
            let [a, b] = [near, far].map(|id| self.ports[&id].route.ports().len());
            if a.abs_diff(b) > 1 {
                self.find_routes();
            }
        }
    }

    /// Forgets the cable in `id`, and all that only it led to. Returns the ports that are gone.
    pub fn cut(&mut self, id: PortId) -> Vec<Port> {
        let Some(peer) = self.ports.get(&id).and_then(|port| port.peer) else {
            return Vec::new();
        };
        for id in [id, peer] {
            if let Some(port) = self.mark(id) {
                (port.peer, port.configured, port.unread.info) = (None, false, true);
            }
        }
        let leaf = (([id, peer]).into_iter()).find(|&id| !self.forwards(id));
        let gone = match leaf {
            Some(leaf) => Vec::from([leaf]),
            None => self.find_routes(),
        };
        gone.into_iter().filter_map(|id| self.remove(id)).collect()
    }

    /// Whether directed routes go on through this port.
    pub fn forwards(&self, id: PortId) -> bool {
        id == self.sm_port || self.is_switch(id)
    }

    fn remove(&mut self, id: PortId) -> Option<Port> {
        let port = self.ports.remove(&id)?;
        self.discovering_sms.remove(&id);
        if self.ports_of(id.node).next().is_none() {
            self.nodes.remove(&id.node);
            self.switches.remove(&id.node);
        }
        // A route that is too long ends at a node that is still there.
        if let Some(peer) = port.peer.and_then(|peer| self.ports.get_mut(&peer)) {
            (peer.peer, peer.configured) = (None, false);
        }
        Some(port)
    }

    /// Gives every port its shortest route from the SM. Returns those that have none.
    fn find_routes(&mut self) -> Vec<PortId> {
        self.changed = true;
        let mut routes: BTreeMap<PortId, DirectedRoute> = BTreeMap::new();
        let mut frontier = VecDeque::from([(self.sm_port, DirectedRoute::LOCAL)]);
        while let Some((reached, route)) = frontier.pop_front() {
            if routes.contains_key(&reached) {
                continue;
            }
            let whole_node = self.is_switch(reached);
            for (id, port) in self.ports_of(reached.node) {
                if whole_node || id == reached {
                    routes.insert(id, route);
                    frontier.extend(port.peer.zip(route.then(id.port)));
                }
            }
        }
        let mut unreachable = Vec::new();
        for (id, port) in &mut self.ports {
            match routes.get(id) {
                Some(&route) => port.route = route,
                None => unreachable.push(*id),
            }
        }
        unreachable
    }

    /// The port by which `route` leaves each node on its way.
    pub fn exits(&self, route: &DirectedRoute) -> Vec<PortId> {
        let mut node = Some(self.sm_port.node);
        let exit = |&port| {
            let id = PortId { node: node?, port };
            node = self.ports.get(&id)?.peer.map(|peer| peer.node);
            Some(id)
        };
        route.ports().iter().map_while(exit).collect()
    }
}
