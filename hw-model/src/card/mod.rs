//! One card: register accesses, bursts and time go in; DMA, interrupts and bursts come out.
//!
//! Nothing here does I/O or reads a clock.

mod bring_up;
mod command_rate;
mod commands;
mod config_space;
mod egress;
mod flush_poll;
mod hcr;
mod ingress;
mod ipc;
mod memory;
mod mlx4;
mod mthca;
mod multicast;
mod port_commands;
mod qp_commands;
mod receive_queue;
mod refusal;
mod registers;
mod resources;
mod schedule;
mod seeded;
mod send_queue;
mod smp_firewall;
mod stall_report;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use uhca_fw_cmds::eqe::{EventKind, WarningEqe};
use uhca_fw_cmds::pci::{RESET_TIME, config};
use uhca_fw_cmds::{Family, Layout};

use crate::catalog::CardSpec;
use crate::fault::Fault;
use crate::port::Identity;
use bring_up::Progress;
use command_rate::Pace;
pub(crate) use config_space::ConfigSpace;
use egress::Turns;
pub use hcr::CommandRecord;
use hcr::{CommandRegister, History};
use mlx4::Registers;
use multicast::Groups;
use resources::Chip;
pub use resources::Counters;
pub(crate) use schedule::earlier;
use smp_firewall::SmpFirewall;
use transport::Qp;

pub(crate) struct Card {
    pub config: ConfigSpace,

    pub chip: Chip,
    /// When the reset in progress ends.
    pub ready_at: Duration,
    /// What is left of the usual wait after a reset.
    skippable: Duration,
    /// Whether a reset takes the time that it takes on silicon. A guest's clock is not ours.
    pub timed: bool,
    pub history: History,
    volatile: Volatile,
}

/// What a reset loses, apart from configuration space and the chip.
#[derive(Default)]
struct Volatile {
    hcr: CommandRegister,
    firmware: Progress,
    mlx4: Registers,
    /// The first word of a two-word doorbell, and where it was written.
    half_doorbell: Option<(usize, uhca_fw_cmds::Word)>,
    /// The QPs that are not in reset, by index.
    qps: FxHashMap<u32, Box<Qp>>,
    /// The numbers of port 1's QP0 and QP1.
    special_qps: [Option<u32>; 2],
    /// Whether the host has last heard that each port is active.
    announced_active: [bool; 2],
    groups: Groups,
    smp_firewall: SmpFirewall,
    turns: Turns,
    pace: Pace,
}

impl Card {
    /// A card as the host's firmware leaves it: its BARs answer.
    pub fn new(spec: CardSpec, identity: Identity) -> Self {
        let mut config = ConfigSpace::after_reset(&spec);
        config.write(config::COMMAND, &config::MEMORY_SPACE.to_le_bytes());
        Self {
            config,

            chip: Chip::new(Arc::new(spec), identity),
            ready_at: Duration::ZERO,
            skippable: Duration::ZERO,
            timed: true,
            history: History::default(),
            volatile: Volatile::default(),
        }
    }

    pub fn reset(&mut self) {
        self.config = ConfigSpace::after_reset(&self.chip.spec);
        self.volatile = Volatile::default();
        self.chip.reset();
        self.chip.faults.clear(Fault::FirmwareDies);
    }

    /// Has a fault strike now, or wait for its moment.
    pub fn inject(&mut self, fault: Fault) {
        let Fault::Overheats { celsius } = fault else {
            return self.chip.faults.add(fault);
        };
        let warning = WarningEqe {
            kind: EventKind::FATAL_WARNING,
            cause: WarningEqe::OVERHEATED,
            celsius,
            threshold: celsius,
            ..Default::default()
        };
        if self.is_bus_master() && self.chip.family == Family::Mlx4 {
            self.chip.raise(warning.kind, warning.encode());
        }
    }

    /// Whether configuration space answers.
    pub fn is_present(&self) -> bool {
        self.chip.now >= self.ready_at
            && !self.chip.faults.has(Fault::LeavesTheBus)
            && !self.chip.faults.has(Fault::ConfigUnreadable)
    }

    /// Whether a read overtakes a reset that has been asked for.
    pub fn is_yet_to_reset(&self) -> bool {
        self.chip.faults.has(Fault::LateReset)
            && self.ready_at.saturating_sub(self.chip.now) > RESET_TIME / 2
    }

    /// Whether the card can do DMA, and so any work at all.
    #[inline]
    fn is_bus_master(&self) -> bool {
        self.config.allows(config::BUS_MASTER)
            && !self.chip.faults.has(Fault::FirmwareDies)
            && !self.chip.faults.has(Fault::LeavesTheBus)
    }
}
