//! One card: register accesses, bursts and time go in; DMA, interrupts and bursts come out.
//!
//! A [`Card`] owns the QPs, and lends its [`Resources`] to the one at work. So a method is:
//!
//! - `Card`'s, if it needs the registers, the firmware's state or the table of QPs;
//! - [`Qp`]'s, in [`transport`], if it is one QP's requester or responder;
//! - `Resources`', in [`resources`], if it needs only what QPs share: CQs, EQs, SRQs, the MPT, the
//!   MTT and ports.
//!
//! `Card` has no method in those two folders, and the other two have none outside them. Nothing
//! here does I/O or reads a clock.

mod bring_up;
mod bus;
mod command_rate;
mod commands;
mod config_space;
mod egress;
mod flush_poll;
mod hcr;
mod idle;
mod ingress;
mod ipc;
mod memory;
mod mlx4;
mod mthca;
mod multicast;
mod port_commands;
mod qp_commands;
mod quirks;
mod receive_queue;
mod refusal;
mod registers;
mod resources;
mod schedule;
mod seeded;
mod send_queue;
mod smp_firewall;
mod stall_report;
mod table;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::eqe::{EventKind, WarningEqe};
use uhca_fw_cmds::pci::{RESET_TIME, config};

use crate::catalog::CardSpec;
use crate::fault::Fault;
use crate::port::Identity;
use bring_up::BringUp;
pub use bus::BusCounts;
use command_rate::CommandRate;
pub(crate) use config_space::ConfigSpace;
use egress::Turns;
pub use hcr::CommandRecord;
use hcr::{CommandHistory, HcrState};
pub(crate) use idle::IdleNode;
use mlx4::Mlx4Registers;
use multicast::McgTable;
pub use resources::Counters;
use resources::Resources;
pub(crate) use schedule::earlier;
pub(crate) use seeded::LONGEST_DELAY;
use smp_firewall::SmpFirewall;
use table::Table;
use transport::Qp;

pub(crate) struct Card {
    pub config: ConfigSpace,
    pub res: Resources,
    /// When the reset in progress ends.
    pub ready_at: Duration,
    /// What is left of the usual wait after a reset.
    skippable: Duration,
    /// Whether a virtual machine drives it. A guest's clock is not ours, so a reset takes no time.
    pub has_guest: bool,
    pub history: CommandHistory,
    volatile: Volatile,
}

/// What a reset clears, besides configuration space and the resources.
#[derive(Default)]
struct Volatile {
    hcr: HcrState,
    firmware: BringUp,
    mlx4: Mlx4Registers,
    /// The first word of a two-word doorbell, and where it was written.
    half_doorbell: Option<(usize, uhca_fw_cmds::Word)>,
    /// The QPs that are not in reset.
    qps: Table<Qp>,
    /// The numbers of port 1's QP0 and QP1.
    special_qps: [Option<u32>; 2],
    /// For each port, whether its last event said that it is active.
    reported_active: [bool; 2],
    groups: McgTable,
    smp_firewall: SmpFirewall,
    turns: Turns,
    command_rate: CommandRate,
}

impl Card {
    /// A card as the host's firmware leaves it: its BARs answer.
    pub fn new(spec: CardSpec, identity: Identity) -> Self {
        let mut config = ConfigSpace::after_reset(&spec);
        config.write(config::COMMAND, &config::MEMORY_SPACE.to_le_bytes());
        Self {
            config,

            res: Resources::new(Arc::new(spec), identity),
            ready_at: Duration::ZERO,
            skippable: Duration::ZERO,
            has_guest: false,
            history: CommandHistory::default(),
            volatile: Volatile::default(),
        }
    }

    pub fn reset(&mut self) {
        self.config = ConfigSpace::after_reset(&self.res.spec);
        self.volatile = Volatile::default();
        self.res.reset();
        self.res.faults.clear(Fault::FirmwareDies);
    }

    /// Applies a fault now, or keeps it until it is due.
    pub fn inject(&mut self, fault: Fault) {
        let Fault::Overheats { celsius } = fault else {
            return self.res.faults.add(fault);
        };
        let warning = WarningEqe {
            kind: EventKind::FATAL_WARNING,
            cause: WarningEqe::OVERHEATED,
            celsius,
            threshold: celsius,
            ..Default::default()
        };
        if self.is_bus_master() && self.res.quirks.warns_of_overheating {
            self.res.raise(warning.kind, warning.encode());
        }
    }

    /// Whether configuration space answers.
    pub fn is_present(&self) -> bool {
        self.res.now >= self.ready_at
            && !self.res.faults.has(Fault::LeavesTheBus)
            && !self.res.faults.has(Fault::ConfigUnreadable)
    }

    /// Whether configuration space still answers after a reset, under [`Fault::LateReset`].
    pub fn is_yet_to_reset(&self) -> bool {
        self.res.faults.has(Fault::LateReset)
            && self.ready_at.saturating_sub(self.res.now) > RESET_TIME / 2
    }

    /// Whether the card can do DMA, and so any work at all.
    #[inline]
    fn is_bus_master(&self) -> bool {
        self.config.allows(config::BUS_MASTER)
            && !self.res.faults.has(Fault::FirmwareDies)
            && !self.res.faults.has(Fault::LeavesTheBus)
    }
}
