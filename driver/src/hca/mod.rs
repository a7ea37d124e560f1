//! The card, below verbs: commands, ICM, the MTT and MPT, EQs, the MCG and the event loop.
//!
//! What the families do differently is in `mthca` and `mlx4`.

mod address_vector;
mod boot;
mod completion_eqs;
mod cq_events;
mod eq;
mod error_buffer;
mod event;
mod event_loop;
mod family;
mod firmware;
mod hcr;
mod icm;
mod limits;
mod mcg;
mod mlx4;
mod mpt;
mod mthca;
mod mtt;
mod objects;
mod profile;
mod provider;
mod undo;

use std::sync::Arc;

pub(crate) use address_vector::{AddressVector, path_of};
use completion_eqs::CompletionEqs;
pub(crate) use cq_events::{CqEvents, Notify};
use eq::{Eq, EqSet};
pub(crate) use event::PortEvent;
use event::routed_events;
pub use event::{CqId, Event, SrqId};
pub(crate) use event_loop::{EventLoop, PortTask, Subscriber};
use family::FamilyOps;
pub(crate) use family::{Quirks, Writer};
use firmware::Firmware;
pub(crate) use hcr::Commands;
pub use limits::Limits;
pub(crate) use limits::longest_send_wqe;
pub(crate) use mpt::{MptEntry, MptParams, RingMapping};
pub(crate) use objects::NewQp;
use provider::Provider;
use uhca_fw_cmds::Family;
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::port::PortLimits;
pub(crate) use undo::Undo;

use crate::error::{Error, Result};
use crate::options::Options;
use crate::pci::{COMMAND_VECTOR, EVENT_VECTOR, Pci};
use crate::trace::Stage;

/// A running card. Dropping it shuts the card down, in the reverse of its bring-up.
pub(crate) struct Hca {
    pub firmware: Arc<Firmware>,
    pub ops: Arc<dyn FamilyOps>,
    pub provider: Box<dyn Provider>,
    pub event_loop: Arc<EventLoop>,
    /// The limits, with the driver's own objects still counted.
    pub limits: Limits,
    /// The PD of the rings of EQs and CQs.
    pub own_pd: u32,
    /// See [`Options`].
    pub strict: bool,
    /// Declared before `_undo`, so that the second EQ is destroyed while the card runs.
    eqs: CompletionEqs,
    _undo: Undo,
}

impl Hca {
    /// Takes a card from reset to where its commands and events come by interrupt.
    pub fn bring_up(pci: Arc<Pci>, options: &Options) -> Result<Self> {
        pci.memory.configure(options);
        let card = match pci.card.family {
            Family::Mthca => mthca::bring_up(pci, options),
            Family::Mlx4 => mlx4::bring_up(pci, options),
        }?;
        let (firmware, commands, ops) = (&card.firmware, &card.firmware.commands, &card.ops);
        let mut undo = firmware.undo();
        undo.keep(firmware.clone());
        let own_pd = undo.keep_index(firmware.pds.take()?);

        let eqs = CompletionEqs::new(firmware);
        let mut new_eq = |pending, vector, kinds: &[EventKind]| {
            Eq::new(firmware, ops, own_pd, pending, vector, kinds, &mut undo)
        };
        let events = new_eq(eqs.first_events(), EVENT_VECTOR, &routed_events(firmware))?;
        let command_events = new_eq(1, COMMAND_VECTOR, &[EventKind::COMMAND])?;
        commands.set_eqs(Some(EqSet::of(command_events)));
        undo.push(|commands| {
            commands.set_eqs(None);
            Ok(())
        });
        commands.test_interrupt()?;
        firmware.pci.tracer.enter(Stage::Ports);
        let event_loop = EventLoop::start(firmware, events, options, &mut undo)?;

        Ok(Self {
            limits: Limits::of(firmware),
            firmware: card.firmware,
            ops: card.ops,
            provider: card.provider,
            event_loop,
            own_pd,
            strict: options.strict,
            eqs,
            _undo: undo,
        })
    }

    pub fn family(&self) -> Family {
        self.firmware.family
    }

    pub fn pci(&self) -> &Arc<Pci> {
        &self.firmware.pci
    }

    pub fn commands(&self) -> &Commands {
        &self.firmware.commands
    }

    pub fn quirks(&self) -> &'static Quirks {
        self.firmware.commands.quirks
    }

    pub fn port_limits(&self, port: u8) -> Result<&PortLimits> {
        let limits = self.firmware.ports.get(usize::from(port).wrapping_sub(1));
        let limits = limits.ok_or(Error::NoSuchPort {
            port,
            ports: self.firmware.limits.ports,
        })?;
        if limits.runs_infiniband() {
            Ok(limits)
        } else {
            Err(Error::EthernetPort { port })
        }
    }

    /// Fails unless the card has `offered` the `feature`.
    pub fn require(&self, offered: bool, feature: &'static str) -> Result<()> {
        if offered {
            return Ok(());
        }
        let firmware = self.firmware.fw_info.version.to_string();
        Err(Error::NotOffered { feature, firmware })
    }
}
