//! Cards and switches, and the loop that lets them work. It reads no clock, and visits only the
//! nodes that have something to do.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Manager;
use super::built_in_sm::Resident;
use super::cables::{End, NodeId, Occupant, Place};
use super::capture::Capture;
use super::ipc::Far;
use super::lossy_links::LossyLinks;
use super::scheduled_faults::Plan;
use super::slot::HostSpec;
use super::switch::Switch;
use super::switch_mads::Letter;
use super::timers::{Alarm, Timers};
use super::topology::Topology;
use crate::card::{Card, earlier};
use crate::catalog::CardSpec;
use crate::host::AddressSpace;
use crate::link::Siding;

/// Work is measured in payload bytes; a burst costs this much beside its payload.
const BURST_COST: u64 = 16 << 10;
/// What a card may send before the next has its turn.
const TURN: u64 = 1 << 20;
/// What one call of [`Network::run`] does before it leaves the rest for later.
pub(super) const BUDGET: u64 = 4 << 20;

pub struct Node {
    /// Whatever may give it work goes through [`Network::with_card`].
    pub card: Card,
    pub place: usize,
    pub host: HostSpec,
    pub claimed: bool,
    pub interrupt: Option<Box<dyn Fn(u16) + Send>>,
    /// While the card is held: the writes to its doorbell BAR, as offsets, bytes and lengths.
    pub held: Option<Vec<(u64, [u8; 8], usize)>>,
    in_line: bool,
    /// Its entry among the timers.
    deadline: Option<Duration>,
    /// Reused, so that sending allocates nothing.
    siding: Option<Box<Siding>>,
}

impl Node {
    /// The card's mappings, to be changed. Its last bursts still share them, and so go first.
    pub fn mappings_mut(&mut self) -> &mut AddressSpace {
        self.siding = None;
        Arc::make_mut(&mut self.card.chip.memory.host)
    }
}

#[derive(Default)]
pub struct Network {
    pub now: Duration,
    /// The cards, in the order of adding.
    pub nodes: Vec<Node>,
    pub places: Vec<Place>,
    pub switches: Vec<Switch>,
    pub links: LossyLinks,
    pub capture: Option<Capture>,
    pub far: Far,
    pub(super) timers: Timers,
    /// The places that have cables and no occupant.
    pub vacant: BTreeSet<usize>,
    /// Whether places and switches are added as they are needed.
    pub(super) grows: bool,
    pub(super) manager: Option<Resident>,
    pub(super) mail: VecDeque<Letter>,
    /// The cards that have something to send.
    ready: VecDeque<usize>,
    /// The ports that a multicast in progress has yet to reach.
    pub(super) branches: VecDeque<End>,
    pub seed: Option<u64>,
    /// The faults that wait for their card or their time.
    pub(super) plans: Vec<Plan>,
}

impl Network {
    pub fn new(topology: &Topology, manager: Manager) -> Self {
        let mut network = Self::default();
        network.build(topology);
        if manager == Manager::BuiltIn && !network.switches.is_empty() {
            network.start_manager();
        }
        network
    }

    /// Puts a card in the first free place or, if there is none, in one without cables.
    pub fn add(&mut self, spec: CardSpec) -> usize {
        let place = self.take_place().unwrap_or_else(|| self.spare_place());
        let mut card = Card::new(spec, self.places[place].identity);
        card.chip.number = self.nodes.len();
        if let Some(seed) = self.seed {
            card.seed(seed);
        }
        self.places[place].occupant = Some(Occupant::Card(self.nodes.len()));
        self.nodes.push(Node {
            card,
            place,
            host: HostSpec::default(),
            claimed: false,
            interrupt: None,
            held: None,
            in_line: false,
            deadline: None,
            siding: None,
        });
        self.nodes.len() - 1
    }

    /// A card's port.
    pub fn end(&self, card: usize, port: u8) -> End {
        NodeId::Place(self.nodes[card].place).port(port)
    }

    /// Does something to a card, and sees to what follows from that.
    #[inline]
    pub fn with_card<T>(&mut self, index: usize, work: impl FnOnce(&mut Card) -> T) -> T {
        let card = &mut self.nodes[index].card;
        card.chip.now = self.now;
        let result = work(card);
        self.settle(index);
        result
    }

    fn settle(&mut self, index: usize) {
        if self.nodes[index].card.ports_changed() {
            for port in 1..=self.nodes[index].card.chip.ports.len() {
                self.retrain(self.end(index, port as u8));
            }
        }
        self.attend(index);
    }

    pub(super) fn announce_ports(&mut self, index: usize) {
        let card = &mut self.nodes[index].card;
        card.chip.now = self.now;
        card.announce_ports();
        self.attend(index);
    }

    /// Gives a card the turn and the timer that it now needs, and its host the interrupts.
    #[inline]
    fn attend(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if !node.in_line && node.card.has_work() {
            node.in_line = true;
            self.ready.push_back(index);
        }
        let deadline = node.card.next_deadline();
        if std::mem::replace(&mut node.deadline, deadline) != deadline {
            self.timers.set(Alarm::Card(index), deadline);
        }
        let Node {
            card, interrupt, ..
        } = node;
        if card.chip.interrupts.is_empty() {
            return;
        }
        for vector in card.chip.interrupts.drain(..) {
            card.chip.counters.interrupts += 1;
            if let Some(handler) = interrupt
                && !card.chip.faults.on_interrupt()
            {
                handler(vector);
            }
        }
    }

    /// Does a bounded amount of what is due. Returns whether more is.
    pub fn run(&mut self) -> bool {
        if self.far.outside.is_none() {
            return self.work();
        }
        self.exchange();
        let busy = self.work();
        self.with_outside(|outside, network| outside.publish(network));
        busy | std::mem::take(&mut self.far.has_credit)
    }

    fn work(&mut self) -> bool {
        let mut spent: u64 = 0;
        while spent < BUDGET {
            if let Some(letter) = self.mail.pop_front() {
                self.open(letter);
                spent += BURST_COST;
            } else if self.manager.as_ref().is_some_and(|manager| manager.stirred) {
                self.poll_manager();
                spent += BURST_COST;
            } else if self.links.are_due(self.now) && self.deliver_arrival() {
                spent += BURST_COST;
            } else if let Some(index) = self.ready.pop_front() {
                spent += self.take_turn(index, false);
            } else if !self.fire_timers() {
                return false;
            }
        }
        // A program that has seen a receive complete may destroy its QP: the ACK goes first.
        for _ in 0..self.ready.len() {
            if let Some(index) = self.ready.pop_front() {
                self.take_turn(index, true);
            }
        }
        self.fire_timers();
        true
    }

    /// Timers fire after waiting replies have gone out, so that a slow host causes no time-out.
    fn fire_timers(&mut self) -> bool {
        let mut fired = false;
        while let Some(alarm) = self.timers.pop_due(self.now) {
            fired = true;
            match alarm {
                Alarm::Card(index) => {
                    self.nodes[index].deadline = None;
                    self.fire_card_timers(index);
                }
                Alarm::Manager => self.stir_manager(),
                Alarm::Trap(switch) => self.send_trap(switch),
                Alarm::Credit(end) => self.return_credit(end),
                Alarm::Fault => self.review_plans(),
                Alarm::Plug(end) => _ = self.plug(end),
                Alarm::Trained(end) => self.retrain(end),
            }
        }
        fired
    }

    pub(super) fn take_turn(&mut self, index: usize, replies_only: bool) -> u64 {
        let mut siding = self.nodes[index].siding.take().unwrap_or_default();
        let (mut spent, limit): (u64, u64) = (0, if replies_only { BUDGET } else { TURN });
        let mut stalled = false;
        self.nodes[index].card.chip.sends_by_packet = self.links.pacing().is_by_packet();
        while spent < limit {
            let jam = self.far.outside.as_ref().and_then(|outside| outside.jam());
            let card = &mut self.nodes[index].card;
            card.chip.now = self.now;
            let Some((port, train)) = card.transmit(&mut siding, replies_only, jam.as_ref()) else {
                stalled = jam.is_some() && !replies_only && card.has_work();
                break;
            };
            spent +=
                BURST_COST * train.bursts.len() as u64 + u64::from(train.bursts[0].payload.len());
            self.transmit(index, port, &train);
        }
        self.nodes[index].siding = Some(siding);
        // A card that waits for credits stays out of the line until something happens to it.
        self.nodes[index].in_line = stalled;
        self.settle(index);
        if stalled {
            self.nodes[index].in_line = false;
            self.far.stalled.insert(index);
        }
        spent
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let lifetime = (self.far.outside.as_ref()).and_then(|outside| outside.deadline());
        earlier(
            earlier(self.timers.next(), self.links.next_arrival()),
            lifetime,
        )
    }
}
