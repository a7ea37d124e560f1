//! What a card's QPs share: CQs, EQs, SRQs, memory and ports. [`super`] says what belongs here.

mod budget;
mod cq;
mod denials;
mod doorbell_record;
mod entry_ring;
mod eq;
mod icm_guard;
mod ipc;
mod mpt_commands;
mod mtt_commands;
mod nonsense;
mod objects;
mod port_events;
mod ports;
mod qp_context;
mod scatter_gather;
mod seeded;
mod srq;
mod trace;
mod traffic_counters;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::context::{PageTable, QpContext};
use uhca_fw_cmds::cqe::{RawEntry, Syndrome};
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::{Family, LOG_PAGE_BYTES};
use uhca_ib_wire::mad::NodeDescription;

use super::bus::BusCounts;
use super::flush_poll::FlushPoll;
use super::memory::{Memory, Ring, RingSpace};
use super::quirks::Quirks;
use super::seeded::{DelayQueue, StoreWatch};
use super::send_queue::RequestPool;
use super::table::Table;
use crate::catalog::{CardSpec, port_capabilities};
use crate::deadlines::Deadlines;
use crate::fault::Faults;
use crate::link::Probe;
use crate::port::{Identity, Port};
use crate::rules::{Named, Rule, RuleLog};
use budget::Budget;
pub use budget::{Account, Charge, ChargedQueue};
use cq::Cq;
pub use denials::Denial;
pub use doorbell_record::DoorbellRecord;
use eq::Eq;
use icm_guard::IcmGuard;
pub use ipc::{DeferredCqe, ReceiveCqe};
pub use port_events::Change;
pub use qp_context::receive_entries;
pub use scatter_gather::MessagePart;
use srq::Srq;
use traffic_counters::TrafficCounters;

/// What a card has done since it was made. A reset does not clear these.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    zerocopy::FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
)]
#[repr(C)]
#[non_exhaustive]
pub struct Counters {
    /// Firmware commands started.
    pub commands: u64,
    /// Send doorbells rung.
    pub doorbells: u64,
    /// Reads of a BAR.
    pub register_reads: u64,
    /// Writes to a BAR, doorbells included.
    pub register_writes: u64,
    /// Send requests pushed through a BlueFlame register.
    pub blueflame: u64,
    /// Packets sent, acknowledgements included.
    pub packets_sent: u64,
    /// Packets that reached one of its ports.
    pub packets_received: u64,
    /// Times that a QP went back to send packets again.
    pub retransmissions: u64,
    /// Times that it looked into a failed QP for receives to flush, which nothing announces.
    pub flush_polls: u64,
    /// Interrupts raised.
    pub interrupts: u64,
    /// Resets through the reset register.
    pub resets: u64,
    /// What it would have put on PCIe.
    pub bus: BusCounts,
}

/// What a deadline is for, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Qp(u32),
    Cq(u32),
    /// The failed QPs are to be looked into.
    FlushPoll,
}

pub type TimerSet = Deadlines<Timer>;

pub struct Resources {
    pub spec: Arc<CardSpec>,
    pub family: Family,
    pub quirks: Quirks,
    /// The card's index on its fabric, by which the trace names it.
    pub number: usize,
    pub identity: Identity,
    pub now: Duration,
    /// Whether its links take time or have faults, so that its QPs take turns packet by packet.
    pub sends_by_packet: bool,
    /// Whether a QP's peer may be in another process, so that a probe must confirm a time-out.
    pub has_ipc_peers: bool,
    /// The probes that its QPs have to send, with the index of each one's port.
    pub probes: Vec<(usize, Probe)>,
    pub rules: RuleLog,
    pub denials: VecDeque<Denial>,
    pub faults: Faults,
    pub counters: Counters,
    /// Failed completions, by whether they were sends and by cause.
    pub(super) failures: FxHashMap<(bool, Syndrome), u32>,
    pub(super) traffic: TrafficCounters,
    pub budget: Budget,
    pub memory: Memory,
    pub(super) icm_guard: IcmGuard,
    /// What a seeded card has yet to do. `None` on an eager card.
    pub(super) delays: Option<DelayQueue>,
    pub(super) store_watch: StoreWatch,
    /// What INIT_HCA set.
    pub tables: InitHca,
    /// For each kind of object, the bits of a number that are its index.
    pub(super) index_masks: [u32; Object::ALL.len()],
    pub ports: Vec<Port>,
    pub description: NodeDescription,
    pub(super) eqs: FxHashMap<u32, Eq>,
    /// The EQ that takes each kind of event.
    pub(super) eq_of_event: [Option<u32>; 64],
    pub(super) cqs: Table<Cq>,
    pub(super) srqs: FxHashMap<u32, Box<Srq>>,
    pub(super) flush_poll: FlushPoll,
    pub timers: TimerSet,
    /// MSI-X vectors raised and not yet delivered.
    pub interrupts: Vec<u16>,
    /// Set when a completion was lost, which is fatal to the QP at work.
    pub lost_completion: bool,
    /// The CQEs that a fault is to add, with their CQNs, once the QP at work is done.
    pub(super) nonsense_cqes: Vec<(u32, RawEntry)>,
    pub(super) deferred_cqe: DeferredCqe,
    pub request_pool: RequestPool,
}

impl Resources {
    pub fn new(spec: Arc<CardSpec>, identity: Identity) -> Self {
        let capabilities = port_capabilities(spec.speeds);
        let ports = (0..spec.limits.ports.into())
            .zip(identity.ports)
            .map(|(index, guid)| Port::new(guid, spec.port(index), spec.speeds, capabilities));
        let description = (identity.description)
            .unwrap_or_else(|| NodeDescription::new(&format!("uhca model of {}", spec.name)));
        Self {
            family: spec.family,
            quirks: Quirks::of(spec.family),
            number: 0,
            identity,
            now: Duration::ZERO,
            sends_by_packet: false,
            has_ipc_peers: false,
            probes: Vec::new(),
            rules: RuleLog::default(),
            denials: VecDeque::new(),
            faults: Faults::default(),
            counters: Counters::default(),
            failures: FxHashMap::default(),
            traffic: TrafficCounters::default(),
            budget: Budget::new(spec.memory_budget),
            memory: Memory::default(),
            icm_guard: IcmGuard::default(),
            delays: None,
            store_watch: StoreWatch::default(),
            tables: InitHca::default(),
            index_masks: Default::default(),
            ports: ports.collect(),
            description,
            eqs: FxHashMap::default(),
            eq_of_event: [None; 64],
            cqs: Table::default(),
            srqs: FxHashMap::default(),
            flush_poll: FlushPoll::default(),
            timers: TimerSet::default(),
            interrupts: Vec::new(),
            lost_completion: false,
            nonsense_cqes: Vec::new(),
            deferred_cqe: DeferredCqe::Off,
            request_pool: RequestPool::default(),
            spec,
        }
    }

    /// Resets everything but the host's mappings, the seed, faults, and the record of its past.
    pub fn reset(&mut self) {
        let mut old = std::mem::replace(self, Self::new(self.spec.clone(), self.identity));
        (self.memory.former_keys, self.denials) =
            (old.memory.former_keys_after_reset(), old.denials);
        (self.ports.iter_mut().zip(old.ports)).for_each(|(port, old)| port.inherit_counters(old));
        (self.now, self.rules, self.counters) = (old.now, old.rules, old.counters);
        (self.number, self.memory.host) = (old.number, old.memory.host);
        self.faults = old.faults;
        if old.delays.is_some() {
            self.memory.use_mtt_cache();
        }
        self.delays = old.delays.map(|delays| DelayQueue::new(delays.chance));
    }

    /// The table index of an object's number. Drivers vary the bits above it.
    #[inline]
    pub fn index(&self, object: Object, number: u32) -> u32 {
        number & self.index_masks[object as usize]
    }

    /// The buffer that a context describes: at an address in a space on mthca, and at an offset in
    /// its pages on mlx4.
    pub(super) fn ring(&self, mthca: (RingSpace, u64), mlx4: (PageTable, u64)) -> Ring {
        let (space, start) = match (self.family, mlx4) {
            (Family::Mthca, _) => mthca,
            (Family::Mlx4, (table, offset)) => {
                let pages = self.mtt_list(table.translation, LOG_PAGE_BYTES + table.log_pages);
                (RingSpace::MttList(pages), offset)
            }
        };
        Ring { space, start }
    }

    /// The buffer that holds both of a QP's queues.
    pub(super) fn qp_ring(&self, context: &QpContext) -> Ring {
        let QpContext { lkey, pd, .. } = *context;
        let offset = u64::from(context.page_offset) * PageTable::WQE_UNIT;
        let (space, start) = (RingSpace::Region { lkey, pd }, context.start_high);
        self.ring((space, u64::from(start) << 32), (context.pages, offset))
    }

    /// Whether a doorbell came through the UAR that its queue has. If not, that is a broken rule.
    pub(super) fn is_own_uar(&mut self, queue: Named, own: u32, rung: u32) -> bool {
        if own != rung {
            let detail = format_args!("it has UAR {own} and was rung on {rung}");
            self.rules.broke(Rule::WrongUar, queue, detail);
        }
        own == rung
    }

    pub fn cancel(&mut self, deadline: Option<Duration>, timer: Timer) {
        if let Some(deadline) = deadline {
            self.timers.remove(deadline, timer);
        }
    }

    /// Whether it fetches as early, and completes as late, as silicon may.
    #[inline]
    pub fn is_seeded(&self) -> bool {
        self.delays.is_some()
    }

    /// Decides something that silicon may or may not do: never on an eager card, else at random.
    pub(super) fn random_choice(&mut self) -> bool {
        self.delays
            .as_mut()
            .is_some_and(|delays| delays.chance.random.bool())
    }
}
