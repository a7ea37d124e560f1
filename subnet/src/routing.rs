//! Routing: min-hop paths for the LFTs, and spanning trees for the MFTs.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use uhca_ib_wire::{Guid, Lid};

use crate::topology::{PortId, Topology};

/// A cable from one switch to another.
#[derive(Clone, Copy)]
struct Link {
    port: u8,
    to: usize,
    far_port: u8,
}

/// The switches, numbered in the topology's order, and the cables between them.
#[derive(Default)]
pub struct Graph {
    switches: Vec<Guid>,
    links: Vec<Vec<Link>>,
    distances: Vec<Vec<u16>>,
    /// The switches that are nearest to all others, at which trees are rooted.
    centres: Vec<usize>,
}

impl Graph {
    pub fn of(topo: &Topology) -> Self {
        let switches: Vec<Guid> = topo.switches.keys().copied().collect();
        let links_of = |&node: &Guid| {
            let links = topo.ports_of(node).filter_map(|(id, port)| {
                let peer = port.peer?;
                Some(Link {
                    port: id.port,
                    to: switches.binary_search(&peer.node).ok()?,
                    far_port: peer.port,
                })
            });
            links.collect()
        };
        let links: Vec<Vec<Link>> = switches.iter().map(links_of).collect();
        let all = 0..switches.len();
        let distances: Vec<Vec<u16>> = all.clone().map(|to| distances(&links, to)).collect();
        let total_distance = |at: usize| distances[at].iter().map(|&d| u32::from(d)).sum::<u32>();
        let least = all.clone().map(total_distance).min();
        Self {
            centres: all
                .filter(|&at| Some(total_distance(at)) == least)
                .collect(),
            switches,
            links,
            distances,
        }
    }

    /// The switch that delivers to `id`, and by which port.
    fn last_hop(&self, topo: &Topology, id: PortId) -> Option<(usize, u8)> {
        let exit = match topo.is_switch(id) {
            true => id,
            false => topo.ports.get(&id)?.peer?,
        };
        Some((self.switches.binary_search(&exit.node).ok()?, exit.port))
    }

    /// The cables out of the switch `at` that lead nearer to the switch `goal`.
    fn towards(&self, goal: usize, at: usize) -> impl Iterator<Item = Link> {
        let distances = &self.distances[goal];
        (self.links[at].iter().copied()).filter(move |link| distances[link.to] < distances[at])
    }

    /// Gives `lid` a min-hop port in every LFT: of several, the one that the fewest LIDs take.
    pub fn route(&self, topo: &mut Topology, lid: Lid, id: PortId) {
        let Some((goal, last_port)) = self.last_hop(topo, id) else {
            return;
        };
        for (at, switch) in topo.switches.values_mut().enumerate() {
            let ways = self.towards(goal, at).map(|link| link.port);
            let way = ways.min_by_key(|&port| switch.load[usize::from(port)]);
            let way = way.or((at == goal).then_some(last_port));
            switch.set_lft_port(lid, way);
            // Little is sent to a switch itself.
            if let Some(port) = way.filter(|_| last_port != 0) {
                switch.load[usize::from(port)] += 1;
            }
        }
    }

    /// Joins `members` by a tree. Each is a port, and whether it receives.
    pub fn route_multicast(&self, topo: &mut Topology, mlid: Lid, members: &[(PortId, bool)]) {
        // Groups take turns at the roots and the cables.
        let turn = usize::from(mlid.0);
        let Some(&root) = self.centres.get(turn % self.centres.len().max(1)) else {
            return;
        };
        let mut branches: Vec<Vec<u8>> = vec![Vec::new(); self.switches.len()];
        let mut members_below: Vec<usize> = vec![0; self.switches.len()];
        for &(id, receives) in members {
            if let Some((at, port)) = self.last_hop(topo, id) {
                members_below[at] += 1;
                branches[at].extend(receives.then_some(port));
            }
        }
        let total: usize = members_below.iter().sum();
        let mut inwards: Vec<usize> = (0..self.switches.len()).collect();
        inwards.sort_by_key(|&at| core::cmp::Reverse(self.distances[root][at]));
        for at in inwards {
            let ways: Vec<Link> = self.towards(root, at).collect();
            let Some(up) = ways.get(turn % ways.len().max(1)) else {
                continue;
            };
            members_below[up.to] += members_below[at];
            // A cable belongs to the tree if there are members on both sides of it.
            if (1..total).contains(&members_below[at]) {
                branches[at].push(up.port);
                branches[up.to].push(up.far_port);
            }
        }
        for (switch, ports) in topo.switches.values_mut().zip(branches) {
            switch.set_mft_ports(mlid, &ports);
        }
    }
}

/// Takes `lid` out of every LFT.
pub fn unroute(topo: &mut Topology, lid: Lid) {
    for switch in topo.switches.values_mut() {
        if let Some(port) = switch.lft_port(lid) {
            let load = &mut switch.load[usize::from(port)];
            *load = load.saturating_sub(1);
            switch.set_lft_port(lid, None);
        }
    }
}

/// How many cables lie between `start` and each switch.
fn distances(links: &[Vec<Link>], start: usize) -> Vec<u16> {
    let mut distances = vec![u16::MAX; links.len()];
    distances[start] = 0;
    let mut frontier = VecDeque::from([start]);
    while let Some(at) = frontier.pop_front() {
        for link in &links[at] {
            if distances[link.to] == u16::MAX {
                distances[link.to] = distances[at] + 1;
                frontier.push_back(link.to);
            }
        }
    }
    distances
}
