//! Everything on a card that a QP works with.

mod budget;
mod cq;
mod doorbell_record;
mod entry_ring;
mod eq;
mod icm_guard;
mod ipc;
mod mpt;
mod mtt;
mod nonsense;
mod objects;
mod port_events;
mod ports;
mod qp_context;
mod scatter_gather;
mod srq;
mod trace;
mod traffic_counters;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::context::{PageTable, QpContext};
use uhca_fw_cmds::cqe::{RawEntry, Syndrome};
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::icm::{InitHca, Object};
use uhca_fw_cmds::{Family, LOG_PAGE_BYTES, Layout};
use uhca_ib_wire::mad::{NodeDescription, Speed, capability};

use super::flush_poll::Sweep;
use super::memory::{Memory, Ring, Space};
use super::seeded::{Lateness, Watch};
use super::send_queue::Spares;
use crate::catalog::{CardSpec, PORT_CAPABILITIES};
use crate::fault::Faults;
use crate::link::Probe;
use crate::port::{Identity, Port};
use crate::rules::{Named, Rule, RuleLog};
use budget::Budget;
pub use budget::{Account, Charge, Queue};
use cq::Cq;
pub use doorbell_record::Record;
use eq::Eq;
use icm_guard::Custody;
pub use ipc::{Receipt, Withholding};
pub use port_events::Change;
pub use scatter_gather::Part;
use srq::Srq;
use traffic_counters::TrafficCounters;

/// What a card has done since it was made. A reset does not clear these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
}

/// What a deadline is for, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Qp(u32),
    Cq(u32),
    /// The failed QPs are to be looked into.
    Sweep,
}

pub type Timers = BTreeSet<(Duration, Timer)>;

pub struct Chip {
    pub spec: Arc<CardSpec>,
    pub family: Family,
    /// Its place among its fabric's cards, by which the trace names it.
    pub number: usize,
    pub identity: Identity,
    pub now: Duration,
    /// Whether its links take time or have faults, so that its QPs take turns packet by packet.
    pub sends_by_packet: bool,
    /// Whether a QP's peer may be in another process, so that a probe must confirm a time-out.
    pub has_far_peers: bool,
    /// The probes that its QPs have to send, with the index of each one's port.
    pub probes: Vec<(usize, Probe)>,
    pub rules: RuleLog,
    pub faults: Faults,
    pub counters: Counters,
    /// Failed completions, by whether they were sends and by cause.
    pub(super) failures: FxHashMap<(bool, Syndrome), u32>,
    pub(super) traffic: TrafficCounters,
    pub budget: Budget,
    pub memory: Memory,
    pub(super) custody: Custody,
    /// `None` on an eager card.
    pub(super) lateness: Option<Lateness>,
    pub(super) watch: Watch,
    /// What INIT_HCA set.
    pub tables: InitHca,
    /// For each kind of object, the bits of a number that are its index.
    pub(super) index_masks: [u32; Object::ALL.len()],
    pub ports: Vec<Port>,
    pub description: NodeDescription,
    pub(super) eqs: FxHashMap<u32, Eq>,
    /// The EQ that takes each kind of event.
    pub(super) routes: [Option<u32>; 64],
    pub(super) cqs: FxHashMap<u32, Cq>,
    pub(super) srqs: FxHashMap<u32, Box<Srq>>,
    pub(super) sweep: Sweep,
    pub timers: Timers,
    /// MSI-X vectors raised and not yet delivered.
    pub interrupts: Vec<u16>,
    /// Set when a completion was lost, which is fatal to the QP at work.
    pub lost_completion: bool,
    /// What a fault is to add to these CQs, once the QP at work is done.
    pub(super) nonsense_cqes: Vec<(u32, RawEntry)>,
    pub(super) withholding: Withholding,
    pub spares: Spares,
}

impl Chip {
    pub fn new(spec: Arc<CardSpec>, identity: Identity) -> Self {
        let mut capabilities = PORT_CAPABILITIES;
        if spec.speeds >= Speed::Fdr as u8 {
            capabilities |= capability::EXTENDED_SPEEDS;
        }
        let ports = (0..spec.limits.ports.into())
            .zip(identity.ports)
            .map(|(index, guid)| Port::new(guid, spec.port(index), spec.speeds, capabilities));
        let description = (identity.description)
            .unwrap_or_else(|| NodeDescription::new(&format!("uhca model of {}", spec.name)));
        Self {
            family: spec.family,
            number: 0,
            identity,
            now: Duration::ZERO,
            sends_by_packet: false,
            has_far_peers: false,
            probes: Vec::new(),
            rules: RuleLog::default(),
            faults: Faults::default(),
            counters: Counters::default(),
            failures: FxHashMap::default(),
            traffic: TrafficCounters::default(),
            budget: Budget::new(spec.memory_budget),
            memory: Memory::default(),
            custody: Custody::default(),
            lateness: None,
            watch: Watch::default(),
            tables: InitHca::default(),
            index_masks: Default::default(),
            ports: ports.collect(),
            description,
            eqs: FxHashMap::default(),
            routes: [None; 64],
            cqs: FxHashMap::default(),
            srqs: FxHashMap::default(),
            sweep: Sweep::default(),
            timers: BTreeSet::new(),
            interrupts: Vec::new(),
            lost_completion: false,
            nonsense_cqes: Vec::new(),
            withholding: Withholding::Off,
            spares: Spares::default(),
            spec,
        }
    }

    /// Forgets everything but what belongs to the host and the observer.
    pub fn reset(&mut self) {
        let old = std::mem::replace(self, Self::new(self.spec.clone(), self.identity));
        (self.ports.iter_mut().zip(old.ports)).for_each(|(port, old)| port.succeed(old));
        (self.now, self.rules, self.counters) = (old.now, old.rules, old.counters);
        (self.number, self.memory.host) = (old.number, old.memory.host);
        (self.faults, self.memory.caches) = (old.faults, old.memory.caches);
        self.lateness = old.lateness.map(Lateness::emptied);
    }

    /// The table index of an object's number. Drivers vary the bits above it.
    #[inline]
    pub fn index(&self, object: Object, number: u32) -> u32 {
        number & self.index_masks[object as usize]
    }

    /// The buffer that a context describes: at an address in a space on mthca, and at an offset in
    /// its pages on mlx4.
    pub(super) fn ring(&self, mthca: (Space, u64), mlx4: (PageTable, u64)) -> Ring {
        let (space, start) = match (self.family, mlx4) {
            (Family::Mthca, _) => mthca,
            (Family::Mlx4, (table, offset)) => {
                let pages = self.pages(table.translation, LOG_PAGE_BYTES + table.log_pages);
                (Space::Pages(pages), offset)
            }
        };
        Ring { space, start }
    }

    /// The buffer that holds both of a QP's queues.
    pub(super) fn qp_ring(&self, context: &QpContext) -> Ring {
        let QpContext { lkey, pd, .. } = *context;
        let offset = u64::from(context.page_offset) * PageTable::WQE_UNIT;
        self.ring(
            (
                Space::Region { lkey, pd },
                u64::from(context.start_high) << 32,
            ),
            (context.pages, offset),
        )
    }

    /// Whether a doorbell came through the UAR that its queue has. If not, that is a broken rule.
    pub(super) fn is_own_uar(&mut self, queue: Named, own: u32, rung: u32) -> bool {
        if own != rung {
            let detail = format_args!("it has UAR {own} and was rung on {rung}");
            self.rules.broke(Rule::WrongUar, queue, detail);
        }
        own == rung
    }

    /// Raises an event about a QP, CQ or SRQ.
    pub fn announce(&mut self, kind: EventKind, object: u32) {
        self.raise(
            kind,
            uhca_fw_cmds::eqe::Eqe {
                kind,
                object,
                ..Default::default()
            }
            .encode(),
        );
    }

    pub fn cancel(&mut self, deadline: Option<Duration>, timer: Timer) {
        if let Some(deadline) = deadline {
            self.timers.remove(&(deadline, timer));
        }
    }

    /// Whether it fetches as early, and completes as late, as silicon may.
    #[inline]
    pub fn is_seeded(&self) -> bool {
        self.lateness.is_some()
    }

    /// Settles something that silicon may or may not do: never on an eager card, else by turns.
    pub(super) fn by_chance(&mut self) -> bool {
        self.lateness
            .as_mut()
            .is_some_and(|late| late.random.bool())
    }
}
