//! Nodes, cables and a clock. SMPs travel hop by hop; other MADs go straight to a manager.

use std::collections::BTreeMap;
use std::time::Duration;

use uhca_ib_wire::mad::*;
use uhca_ib_wire::{Gid, Guid, Lid, MadAddress, Qpn};
use uhca_subnet::{Manager, SmEvent, SmOptions, SmState};

use crate::node::Node;

pub type End = (usize, u8);

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

pub fn sweeping() -> SmOptions {
    let mut options = SmOptions::default();
    options.sweep_every = Some(10 * SECOND);
    options
}

#[derive(Default)]
pub struct Fabric {
    pub nodes: Vec<Node>,
    pub now: Duration,
    /// SMPs about to leave a node, by time and order.
    leaving: BTreeMap<(Duration, u64), (End, Mad)>,
    pub smps: u64,
    /// What managers have sent by LID.
    pub sent: Vec<(Mad, MadAddress)>,
    pub without_traps: bool,
}

impl Fabric {
    /// A switch with a manager, and `cards` one-port cards, all up.
    pub fn star(cards: u8) -> Self {
        Self::star_with(cards, SmOptions::default())
    }

    pub fn star_with(cards: u8, options: SmOptions) -> Self {
        let mut fabric = Self::default();
        let switch = fabric.switch(36);
        for port in 1..=cards {
            fabric.card_on((switch, port));
        }
        fabric.start_with(switch, options);
        fabric.run(Duration::ZERO);
        fabric
    }

    /// Spines first, then leaves, whose highest ports go to the spines.
    pub fn fat_tree(spines: u8, leaves: u8) -> Self {
        let mut fabric = Self::default();
        (0..spines + leaves).for_each(|_| _ = fabric.switch(36));
        for spine in 0..spines {
            for leaf in 0..leaves {
                fabric.plug(
                    (spine.into(), leaf + 1),
                    ((spines + leaf).into(), 36 - spine),
                );
            }
        }
        fabric
    }

    fn add(&mut self, node_type: u8, ports: u8) -> usize {
        let guid = 0x100 * (self.nodes.len() as u64 + 1);
        self.nodes.push(Node::new(guid, node_type, ports));
        self.nodes.len() - 1
    }

    pub fn switch(&mut self, ports: u8) -> usize {
        self.add(NodeInfo::SWITCH, ports)
    }

    pub fn card(&mut self, ports: u8) -> usize {
        self.add(NodeInfo::CHANNEL_ADAPTER, ports)
    }

    pub fn card_on(&mut self, end: End) -> usize {
        let card = self.card(1);
        self.plug((card, 1), end);
        card
    }

    pub fn info(&mut self, (node, port): End) -> &mut PortInfo {
        &mut self.nodes[node].ports[usize::from(port)].info
    }

    fn peer(&self, (node, port): End) -> Option<End> {
        self.nodes[node].ports.get(usize::from(port))?.peer
    }

    pub fn state(&self, (node, port): End) -> PortState {
        self.nodes[node].ports[usize::from(port)].info.port_state()
    }

    pub fn lid(&self, (node, port): End) -> Lid {
        let node = &self.nodes[node];
        Lid(node.ports[usize::from(node.addressed(port))].info.lid.get())
    }

    pub fn guid(&self, (node, port): End) -> Guid {
        Guid(self.nodes[node].port_guid(port))
    }

    pub fn gid(&self, end: End) -> Gid {
        Gid::new(0xfe80 << 48, self.guid(end))
    }

    pub fn plug(&mut self, a: End, b: End) {
        self.set_link(a, Some(b));
        self.set_link(b, Some(a));
    }

    pub fn unplug(&mut self, a: End) {
        self.set_link(self.peer(a).unwrap(), None);
        self.set_link(a, None);
    }

    fn set_link(&mut self, (node, port): End, peer: Option<End>) {
        self.nodes[node].ports[usize::from(port)].peer = peer;
        let state = peer.map_or(PortState::Down, |_| PortState::Init);
        self.info((node, port)).set_state(state as u8);
        if let Some(switch) = &mut self.nodes[node].switch {
            switch.set_ports_changed(true);
            self.trap((node, 0), Notice::link_changed(self.lid((node, 0))));
        }
    }

    fn trap(&mut self, from: End, notice: Notice) {
        let to = Lid(self.info(from).sm_lid.get());
        let peer = MadAddress::to(self.lid(from)).qpn(Qpn::QP0);
        if let Some(&(node, _)) = self.walk(from, to).as_ref().and_then(|way| way.last())
            && let Some(manager) = &mut self.nodes[node].manager
            && !self.without_traps
        {
            manager.receive(self.now, &notice.trap(), peer);
        }
    }

    fn home(&self, node: usize) -> End {
        (node, self.nodes[node].addressed(1))
    }

    pub fn set_is_sm(&mut self, node: usize, present: bool) {
        let home = self.home(node);
        let bits = capability::REREGISTER | if present { capability::IS_SM } else { 0 };
        self.info(home).capabilities.set(bits);
        self.trap(home, Notice::port_changed(1, self.lid(home), bits));
    }

    pub fn start(&mut self, node: usize) {
        self.start_with(node, SmOptions::default());
    }

    pub fn start_with(&mut self, node: usize, options: SmOptions) {
        self.set_is_sm(node, true);
        self.nodes[node].manager = Some(Manager::new(options));
    }

    pub fn stop(&mut self, node: usize) {
        self.nodes[node].manager = None;
        self.set_is_sm(node, false);
    }

    pub fn manager(&mut self, node: usize) -> &mut Manager {
        self.nodes[node].manager.as_mut().unwrap()
    }

    /// How many Sets the nodes have been sent.
    pub fn sets(&self) -> usize {
        self.nodes.iter().map(Node::sets).sum()
    }

    pub fn role(&mut self, node: usize) -> SmState {
        self.manager(node).role()
    }

    pub fn events(&mut self, node: usize) -> Vec<SmEvent> {
        std::iter::from_fn(|| self.manager(node).next_event()).collect()
    }

    pub fn run(&mut self, time: Duration) {
        let (end, mut turns) = (self.now + time, 0);
        loop {
            turns += 1;
            assert!(turns < 1_000_000, "the manager never rests");
            for node in 0..self.nodes.len() {
                let now = self.now;
                while let Some((mad, to)) =
                    self.nodes[node].manager.as_mut().and_then(|m| m.poll(now))
                {
                    match mad.is_directed() {
                        true => self.send(self.home(node), mad, Duration::ZERO),
                        false => self.sent.push((mad, to)),
                    }
                }
            }
            let managers = self.nodes.iter().filter_map(|node| node.manager.as_ref());
            let deadline = managers.filter_map(Manager::next_deadline).min();
            assert!(deadline.is_none_or(|deadline| deadline > self.now));
            let departure = self.leaving.keys().next().map(|&(at, _)| at);
            match deadline.into_iter().chain(departure).min() {
                Some(next) if next <= end => self.now = next,
                _ => break self.now = end,
            }
            while let Some(entry) = self.leaving.first_entry().filter(|e| e.key().0 <= self.now) {
                let (from, mad) = entry.remove();
                self.carry(from, mad);
            }
        }
    }

    fn send(&mut self, from: End, mad: Mad, delay: Duration) {
        self.smps += 1;
        self.leaving
            .insert((self.now + delay, self.smps), (from, mad));
    }

    fn carry(&mut self, (mut node, mut port): End, mut mad: Mad) {
        let mut hop = mad.depart(self.nodes[node].at(port));
        while let Hop::Out(exit) = hop {
            let Some(peer) = self.peer((node, exit)) else {
                return;
            };
            (node, port) = peer;
            hop = mad.arrive(self.nodes[node].at(port));
        }
        if hop != Hop::Local {
            return;
        }
        let here = &mut self.nodes[node];
        match &mut here.manager {
            Some(manager) if mad.is_response() || mad.attribute == SmInfo::ID => {
                manager.receive(
                    self.now,
                    &mad,
                    MadAddress::to(Lid::PERMISSIVE).qpn(Qpn::QP0),
                );
            }
            _ if mad.is_response() => {}
            _ => {
                let resets = |node: &Node| node.ports[usize::from(port)].resets.len();
                let (delay, before) = (here.delay, resets(here));
                let answer = here.answer(port, mad);
                if resets(here) > before
                    && let Some(peer) = self.peer((node, port))
                {
                    self.info(peer).set_state(PortState::Init as u8);
                }
                if let Some(answer) = answer {
                    self.send((node, port), answer, delay);
                }
            }
        }
    }

    /// What the master says at once to `request`, sent by the port `from`.
    pub fn ask(&mut self, from: End, request: Mad) -> Vec<Mad> {
        let peer = MadAddress::to(self.lid(from));
        self.sent.clear();
        for manager in self
            .nodes
            .iter_mut()
            .filter_map(|node| node.manager.as_mut())
        {
            manager.receive(self.now, &request, peer);
        }
        self.run(Duration::ZERO);
        assert!(self.sent.iter().all(|&(_, to)| to == peer));
        self.sent.drain(..).map(|(mad, _)| mad).collect()
    }

    /// The one record that answers, or the status of the refusal.
    pub fn query<A: Attribute>(
        &mut self,
        from: End,
        method: u8,
        mask: u64,
        record: &A,
    ) -> Result<A, u16> {
        let [answer] = self.ask(from, Mad::query(method, mask, record))[..] else {
            panic!("not one answer");
        };
        match answer.outcome() {
            0 => Ok(answer.value()),
            status => Err(status),
        }
    }

    /// The ports at which a packet for `lid` arrives in turn, if it gets there.
    pub fn walk(&self, from: End, lid: Lid) -> Option<Vec<End>> {
        let mut way = vec![from];
        while way.len() < 64 && lid.0 != 0 {
            let (node, port) = *way.last()?;
            let exit = match self.nodes[node].switch {
                _ if self.lid((node, port)) == lid => return Some(way),
                Some(_) => self.nodes[node].lft_port(lid)?,
                None if way.len() == 1 => port,
                None => return None,
            };
            way.push(self.peer((node, exit))?);
        }
        None
    }

    /// The cards' ports that a packet for `mlid` reaches, as often as it does.
    pub fn flood(&self, from: End, mlid: Lid) -> Vec<End> {
        let (mut reached, mut arriving) = (Vec::new(), Vec::from_iter(self.peer(from)));
        while let Some((node, port)) = arriving.pop() {
            assert!(
                reached.len() + arriving.len() < 10_000,
                "the tree has a loop"
            );
            if self.nodes[node].switch.is_none() {
                reached.push((node, port));
            }
            let exits = self.nodes[node].mft_ports(mlid).into_iter();
            arriving.extend(
                exits
                    .filter(|&exit| exit != port)
                    .filter_map(|exit| self.peer((node, exit))),
            );
        }
        reached.sort();
        reached
    }

    /// Every cabled port of every card.
    pub fn card_ports(&self) -> Vec<End> {
        let cards = (0..self.nodes.len()).filter(|&node| self.nodes[node].switch.is_none());
        let ports =
            cards.flat_map(|node| (1..=self.nodes[node].info.ports).map(move |port| (node, port)));
        ports.filter(|&end| self.peer(end).is_some()).collect()
    }

    /// Each of `ends` has a LID of its own, and reaches each other through active ports.
    #[track_caller]
    pub fn assert_connected(&self, ends: &[End]) {
        for &from in ends {
            for &to in ends {
                let way = self.walk(from, self.lid(to));
                let way = way.unwrap_or_else(|| panic!("no way from {from:?} to {to:?}"));
                assert_eq!(way.last(), Some(&to));
                for end in way
                    .into_iter()
                    .flat_map(|end| [end, self.peer(end).unwrap()])
                {
                    assert_eq!(self.state(end), PortState::Active, "{end:?}");
                }
            }
        }
    }

    #[track_caller]
    pub fn assert_up(&self) {
        self.assert_connected(&self.card_ports());
    }
}
