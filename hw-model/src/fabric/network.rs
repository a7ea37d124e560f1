//! Cards and switches, and the loop that lets them work. It reads no clock, and visits only the
//! nodes that have something to do.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Manager;
use super::built_in_sm::BuiltInSm;
use super::cables::{NodeId, PortId};
use super::capture::Capture;
use super::ipc::IpcState;
use super::lossy_links::LossyLinks;
use super::places::{IdleMad, Occupant, Place};
use super::scheduled_faults::ScheduledFault;
use super::slot::HostSpec;
use super::switch::Switch;
use super::switch_mads::SwitchMad;
use super::timers::{Alarm, Timers};
use super::topology::Topology;
use crate::card::{Card, earlier};
use crate::catalog::CardSpec;
use crate::host::AddressSpace;
use crate::link::{Batch, BatchBuffer};

/// Work is measured in payload bytes; a burst costs this much beside its payload.
const BURST_COST: u64 = 16 << 10;
/// What a card may send before the next has its turn.
const TURN: u64 = 1 << 20;
/// What one call of [`Network::run`] does before it leaves the rest for later.
pub(super) const BUDGET: u64 = 4 << 20;

pub struct Node {
    /// Whatever may give it work goes through [`Network::with_card`] or [`Network::give`].
    pub card: Card,
    pub place: usize,
    pub host: HostSpec,
    pub claimed: bool,
    pub interrupt: Option<Box<dyn Fn(u16) + Send>>,
    /// While the card is held: the writes to its doorbell BAR, as offsets, bytes and lengths.
    pub held: Option<Vec<(u64, [u8; 8], usize)>>,
    is_queued: bool,
    /// Its entry among the timers.
    deadline: Option<Duration>,
    /// Where the card builds its batches. It is reused, so that sending allocates nothing.
    buffer: Option<Box<BatchBuffer>>,
}

impl Node {
    /// The card's mappings, to be changed. Its last bursts still share them, and so are dropped
    /// first.
    pub fn mappings_mut(&mut self) -> &mut AddressSpace {
        self.buffer = None;
        Arc::make_mut(&mut self.card.res.memory.host)
    }

    #[inline(never)]
    fn deliver_interrupts(&mut self) {
        let res = &mut self.card.res;
        for vector in res.interrupts.drain(..) {
            res.counters.interrupts += 1;
            if let Some(handler) = &self.interrupt
                && !res.faults.on_interrupt()
            {
                handler(vector);
            }
        }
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
    pub ipc: IpcState,
    pub(super) timers: Timers,
    /// The places that have cables, and no occupant or an idle node.
    pub vacant: BTreeSet<usize>,
    /// Whether places and switches are added as they are needed.
    pub(super) grows: bool,
    pub(super) has_idle_nodes: bool,
    pub(super) idle_mads: VecDeque<IdleMad>,
    pub(super) sm: Option<BuiltInSm>,
    pub(super) switch_mads: VecDeque<SwitchMad>,
    /// The cards that have something to send.
    ready: VecDeque<usize>,
    /// The ports that a multicast in progress has yet to reach.
    pub(super) multicast_pending: VecDeque<PortId>,
    pub seed: Option<u64>,
    /// The faults that wait for their card or their time.
    pub(super) faults: Vec<ScheduledFault>,
}

impl Network {
    pub fn new(topology: &Topology, manager: Manager) -> Self {
        let mut network = Self::default();
        network.build(topology);
        if manager == Manager::BuiltIn && !network.switches.is_empty() {
            network.start_sm();
        }
        // Idle nodes stand for a subnet that was up before any program came.
        while topology.has_idle_nodes && network.run() {}
        network
    }

    pub fn set_seed(&mut self, seed: Option<u64>) {
        self.seed = seed;
        self.links.reseed(seed, 0);
    }

    /// Puts a card in the first free place or, if there is none, in one without cables.
    pub fn add(&mut self, spec: CardSpec) -> usize {
        let place = self
            .take_place(spec.limits.ports, &[])
            .unwrap_or_else(|_| self.spare_place());
        let mut card = Card::new(spec, self.places[place].spec.identity);
        card.res.number = self.nodes.len();
        if let Some(seed) = self.seed {
            card.seed(seed);
        }
        self.places[place].occupant = Some(Occupant::Card(self.nodes.len()));
        self.places[place].card = Some(self.nodes.len());
        self.nodes.push(Node {
            card,
            place,
            host: HostSpec::default(),
            claimed: false,
            interrupt: None,
            held: None,
            is_queued: false,
            deadline: None,
            buffer: None,
        });
        self.nodes.len() - 1
    }

    /// A card's port.
    pub fn end(&self, card: usize, port: u8) -> PortId {
        NodeId::Place(self.nodes[card].place).port(port)
    }

    /// Runs `work` on a card, then retrains its links and reschedules it.
    #[inline(always)]
    pub fn with_card<T>(&mut self, index: usize, work: impl FnOnce(&mut Card) -> T) -> T {
        let card = &mut self.nodes[index].card;
        card.res.now = self.now;
        let result = work(card);
        self.after_change(index);
        result
    }

    /// Gives a card a batch. Data needs no rescheduling of a card whose turn is yet to end.
    #[inline(always)]
    pub(super) fn give(&mut self, index: usize, port: usize, batch: &Batch) {
        let node = &mut self.nodes[index];
        node.card.res.now = self.now;
        node.card.receive(port, batch);
        if !node.is_queued || batch.header.is_management() || !node.card.res.interrupts.is_empty() {
            self.after_change(index);
        }
    }

    #[inline(always)]
    fn after_change(&mut self, index: usize) {
        if self.nodes[index].card.ports_changed() {
            self.retrain_card(index);
        }
        self.reschedule(index);
    }

    #[cold]
    fn retrain_card(&mut self, index: usize) {
        for port in 1..=self.nodes[index].card.res.ports.len() {
            self.retrain(self.end(index, port as u8));
        }
    }

    pub(super) fn raise_port_events(&mut self, index: usize) {
        let card = &mut self.nodes[index].card;
        card.res.now = self.now;
        card.raise_port_events();
        self.reschedule(index);
    }

    /// Queues a card that has work, sets its timer, and delivers its interrupts.
    #[inline(always)]
    fn reschedule(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if !node.is_queued && node.card.has_work() {
            node.is_queued = true;
            self.ready.push_back(index);
        }
        let deadline = node.card.next_deadline();
        if node.deadline != deadline {
            node.deadline = deadline;
            self.timers.set(Alarm::Card(index), deadline);
        }
        if !node.card.res.interrupts.is_empty() {
            node.deliver_interrupts();
        }
    }

    /// Does a bounded amount of what is due. Returns whether more is.
    pub fn run(&mut self) -> bool {
        let Some(endpoint) = &self.ipc.endpoint else {
            return self.work();
        };
        if !(endpoint.is_quiet() && self.ipc.stalled.is_empty()) {
            self.exchange();
        }
        let busy = self.work();
        self.with_ipc(|endpoint, network| endpoint.publish(network));
        busy | std::mem::take(&mut self.ipc.has_credit)
    }

    fn work(&mut self) -> bool {
        let mut spent: u64 = 0;
        while spent < BUDGET {
            if let Some(queued) = self.switch_mads.pop_front() {
                self.handle_switch_mad(queued);
                spent += BURST_COST;
            } else if let Some(queued) = self.idle_mads.pop_front() {
                self.handle_idle_mad(queued);
                spent += BURST_COST;
            } else if self.sm.as_ref().is_some_and(|sm| sm.has_work) {
                self.poll_sm();
                spent += BURST_COST;
            } else if self.links.are_due(self.now) && self.deliver_arrival() {
                spent += BURST_COST;
            } else if let Some(index) = self.ready.pop_front() {
                spent += self.take_turn(index, false);
            } else if self.timers.is_due(self.now) {
                self.fire_timers();
            } else {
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

    /// Fires the due timers. They come after waiting replies, so that a slow host causes no time-out.
    #[inline(never)]
    fn fire_timers(&mut self) {
        while let Some(alarm) = self.timers.pop_due(self.now) {
            match alarm {
                Alarm::Card(index) => {
                    self.nodes[index].deadline = None;
                    self.fire_card_timers(index);
                    if self.nodes[index].card.res.is_seeded() {
                        self.take_turn(index, true);
                        if self.with_card(index, Card::run_due_delays) {
                            self.take_turn(index, false);
                            self.with_card(index, Card::end_command);
                        }
                    }
                }
                Alarm::Sm => self.wake_sm(),
                Alarm::Trap(switch) => self.send_trap(switch),
                Alarm::Credit(end) => self.return_credit(end),
                Alarm::Fault => self.run_scheduled_faults(),
                Alarm::Probe => self.deliver_delayed_probes(),
                Alarm::Plug(end) => _ = self.plug(end),
                Alarm::Trained(end) => self.retrain(end),
            }
        }
    }

    pub(super) fn take_turn(&mut self, index: usize, replies_only: bool) -> u64 {
        let mut buffer = self.nodes[index].buffer.take().unwrap_or_default();
        let (mut spent, limit): (u64, u64) = (0, if replies_only { BUDGET } else { TURN });
        let mut stalled = false;
        let res = &mut self.nodes[index].card.res;
        (res.now, res.sends_by_packet) = (self.now, self.links.pacing().is_by_packet());
        while spent < limit {
            let full = self.ipc.full_links();
            let card = &mut self.nodes[index].card;
            let Some((port, batch)) = card.transmit(&mut buffer, replies_only, full.as_ref())
            else {
                stalled = full.is_some() && !replies_only && card.has_work();
                break;
            };
            spent +=
                BURST_COST * batch.bursts.len() as u64 + u64::from(batch.bursts[0].payload.len());
            self.transmit(index, port, &batch);
        }
        self.nodes[index].buffer = Some(buffer);
        // A card that waits for credits stays out of the queue until something happens to it.
        self.nodes[index].is_queued = stalled;
        self.after_change(index);
        if stalled {
            self.nodes[index].is_queued = false;
            self.ipc.stalled.insert(index);
        }
        spent
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let lifetime = (self.ipc.endpoint.as_ref()).and_then(|endpoint| endpoint.deadline());
        earlier(
            earlier(self.timers.next(), self.links.next_arrival()),
            lifetime,
        )
    }
}
