//! What the manager knows of its subnet: nodes, ports, cables, and the way to each.

use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::time::Duration;

use uhca_ib_wire::mad::{
    NodeDescription, NodeInfo, PkeyTable, PortInfo, PortState, Route, capability,
};
use uhca_ib_wire::{Guid, Lid};

use crate::switch::Switch;

/// A port of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub node: Guid,
    pub port: u8,
}

impl End {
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

/// What is still to be asked of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unread {
    pub info: bool,
    pub manager: bool,
    pub description: bool,
    pub pkeys: bool,
}

/// How it has gone with whatever is at the far end of a port's cable.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record {
    pub failures: u8,
    pub not_before: Duration,
    /// A refused write has been put down to a change of state, which no read has shown yet.
    pub excused: bool,
}

pub struct Port {
    /// Only a card's ports and a switch's port 0 have a GUID, and get a LID.
    pub guid: Option<Guid>,
    pub lid: Option<Lid>,
    pub route: Route,
    pub info: Option<PortInfo>,
    pub peer: Option<End>,
    pub unread: Unread,
    /// Whether a request about the port is under way, and whether a probe through it is.
    pub asking: bool,
    pub probing: bool,
    /// Whether it has the manager's settings for the cable that is in it now.
    pub configured: bool,
    pub pkeys_to_write: Option<PkeyTable>,
    /// How often a manager on it has said that it is still discovering.
    pub undecided: u8,
    pub record: Record,
}

impl Port {
    fn new(guid: Option<Guid>, route: Route) -> Self {
        Self {
            guid,
            lid: None,
            route,
            info: None,
            peer: None,
            unread: Unread {
                info: true,
                manager: false,
                description: guid.is_some(),
                pkeys: guid.is_some(),
            },
            asking: false,
            probing: false,
            configured: false,
            pkeys_to_write: None,
            undecided: 0,
            record: Record::default(),
        }
    }

    pub fn state(&self) -> PortState {
        self.info.map_or(PortState::Down, |info| info.port_state())
    }
}

#[derive(Default)]
pub struct Map {
    /// The manager's own port.
    pub home: End,
    pub nodes: BTreeMap<Guid, Node>,
    pub switches: BTreeMap<Guid, Switch>,
    /// All of a switch's ports, and those of a card that a cable leads to.
    pub ports: BTreeMap<End, Port>,
    /// The ports that may need a read, and those that may need a write. No step visits the others.
    pub to_read: BTreeSet<End>,
    pub to_write: BTreeSet<End>,
    /// The ports of other managers that are still discovering.
    pub contenders: BTreeSet<End>,
    /// When the first discovery stops waiting for cards.
    pub listening_until: Option<Duration>,
    /// Whether a switch, or a cable between two, has come or gone since the tables were planned.
    pub rewired: bool,
}

impl Map {
    /// Adds the node that answered along `route`, as far as it is new. Returns the port reached.
    pub fn add(&mut self, info: NodeInfo, route: Route) -> End {
        let node = Guid(info.node_guid.get());
        let guid = Guid(info.port_guid.get());
        let description = NodeDescription::new("");
        self.nodes.entry(node).or_insert(Node { info, description });
        let reached = End {
            node,
            port: info.local_port,
        };
        if info.node_type != NodeInfo::SWITCH {
            (self.ports.entry(reached)).or_insert(Port::new(Some(guid), route));
            self.touch(reached);
        } else if let Entry::Vacant(entry) = self.switches.entry(node) {
            entry.insert(Switch::new(info.ports));
            self.rewired = true;
            for port in 0..=info.ports {
                let end = End { node, port };
                (self.ports).insert(end, Port::new((port == 0).then_some(guid), route));
                self.touch(end);
            }
        }
        reached
    }

    pub fn is_switch(&self, end: End) -> bool {
        self.switches.contains_key(&end.node)
    }

    pub fn peer(&self, end: End) -> Option<&Port> {
        self.ports.get(&self.ports.get(&end)?.peer?)
    }

    /// A port's capability mask, once that is known. Of a switch's ports only port 0 shows one.
    pub fn capabilities(&self, end: End) -> Option<u32> {
        let addressed = match self.is_switch(end) {
            true => End::of_switch(end.node),
            false => end,
        };
        Some(self.ports.get(&addressed)?.info?.capabilities.get())
    }

    /// The modifier of a Get or Set of a port's PortInfo.
    pub fn modifier(&self, end: End) -> u32 {
        match self.capabilities(end).unwrap_or(0) & capability::EXTENDED_SPEEDS {
            0 => end.port.into(),
            _ => PortInfo::KNOWS_EXTENDED_SPEEDS | u32::from(end.port),
        }
    }

    pub fn ports_of(&self, node: Guid) -> impl Iterator<Item = (End, &Port)> {
        (self.ports.range(End::all_of(node))).map(|(&end, port)| (end, port))
    }

    /// Has the next step look at a port, and at the other end of its cable.
    pub fn touch(&mut self, end: End) -> Option<&mut Port> {
        let port = self.ports.get_mut(&end)?;
        for end in [Some(end), port.peer].into_iter().flatten() {
            self.to_read.insert(end);
            self.to_write.insert(end);
        }
        Some(port)
    }

    pub fn read_again(&mut self, end: End) {
        if let Some(port) = self.touch(end) {
            port.unread.info = true;
        }
    }

    pub fn read_all_again(&mut self, node: Guid) {
        for (&end, port) in self.ports.range_mut(End::all_of(node)) {
            port.unread.info = true;
            self.to_read.insert(end);
        }
    }

    pub fn connect(&mut self, near: End, far: End) {
        for (end, peer) in [(near, far), (far, near)] {
            if let Some(port) = self.touch(end) {
                (port.peer, port.probing) = (Some(peer), false);
            }
        }
        if self.is_switch(near) && self.is_switch(far) {
            self.rewired = true;
            // With shortest routes, one end of any cable that fails can still be asked about it.
            let [a, b] = [near, far].map(|end| self.ports[&end].route.ports().len());
            if a.abs_diff(b) > 1 {
                self.find_routes();
            }
        }
    }

    /// Forgets the cable in `end`, and all that only it led to. Returns the ports that are gone.
    pub fn cut(&mut self, end: End) -> Vec<Port> {
        let Some(peer) = self.ports.get(&end).and_then(|port| port.peer) else {
            return Vec::new();
        };
        for end in [end, peer] {
            if let Some(port) = self.touch(end) {
                (port.peer, port.configured, port.unread.info) = (None, false, true);
            }
        }
        let leaf = (([end, peer]).into_iter()).find(|&end| !self.forwards(end));
        let gone = match leaf {
            Some(leaf) => Vec::from([leaf]),
            None => self.find_routes(),
        };
        gone.into_iter()
            .filter_map(|end| self.remove(end))
            .collect()
    }

    /// Whether directed routes go on through this port.
    pub fn forwards(&self, end: End) -> bool {
        end == self.home || self.is_switch(end)
    }

    fn remove(&mut self, end: End) -> Option<Port> {
        let port = self.ports.remove(&end)?;
        self.contenders.remove(&end);
        if self.ports_of(end.node).next().is_none() {
            self.nodes.remove(&end.node);
            self.switches.remove(&end.node);
        }
        // A route that is too long ends at a node that is still there.
        if let Some(peer) = port.peer.and_then(|peer| self.ports.get_mut(&peer)) {
            (peer.peer, peer.configured) = (None, false);
        }
        Some(port)
    }

    /// Gives every port its shortest route from home. Returns those that have none.
    fn find_routes(&mut self) -> Vec<End> {
        self.rewired = true;
        let mut routes: BTreeMap<End, Route> = BTreeMap::new();
        let mut frontier = VecDeque::from([(self.home, Route::LOCAL)]);
        while let Some((reached, route)) = frontier.pop_front() {
            if routes.contains_key(&reached) {
                continue;
            }
            let whole_node = self.is_switch(reached);
            for (end, port) in self.ports_of(reached.node) {
                if whole_node || end == reached {
                    routes.insert(end, route);
                    frontier.extend(port.peer.zip(route.then(end.port)));
                }
            }
        }
        let mut unreachable = Vec::new();
        for (end, port) in &mut self.ports {
            match routes.get(end) {
                Some(&route) => port.route = route,
                None => unreachable.push(*end),
            }
        }
        unreachable
    }

    /// The port by which `route` leaves each node on its way.
    pub fn exits(&self, route: &Route) -> Vec<End> {
        let mut node = Some(self.home.node);
        let exit = |&port| {
            let end = End { node: node?, port };
            node = self.ports.get(&end)?.peer.map(|peer| peer.node);
            Some(end)
        };
        route.ports().iter().map_while(exit).collect()
    }
}
