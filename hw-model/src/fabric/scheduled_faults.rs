//! Each [`FaultSpec`], from its injection until it is due.

use std::time::Duration;

use uhca_ib_wire::mad::PortState;

use super::Fabric;
use super::network::{Network, Node};
use super::timers::Alarm;
use crate::fault::{Action, FaultSpec};
use crate::port::Port;

pub struct ScheduledFault {
    spec: FaultSpec,
    /// When it is due. That is unknown until its card is there and, if need be, has an active port.
    due: Option<Duration>,
}

impl Fabric {
    /// Makes something go wrong: at once, or when its card has been added and its time has come.
    pub fn inject(&self, spec: FaultSpec) {
        self.change(|network| network.faults.push(ScheduledFault { spec, due: None }));
    }
}

impl Network {
    /// Applies the faults that are due, and sets an alarm for the next.
    #[cold]
    pub(super) fn run_scheduled_faults(&mut self) {
        let mut faults = std::mem::take(&mut self.faults);
        faults.retain_mut(|ScheduledFault { spec, due }| {
            let is_active = |port: &Port| port.state() == PortState::Active;
            let is_ready =
                |node: &Node| !spec.awaits_a_link() || node.card.res.ports.iter().any(is_active);
            if due.is_none()
                && spec
                    .card()
                    .is_none_or(|card| self.nodes.get(card).is_some_and(is_ready))
            {
                *due = Some(self.now.saturating_add(spec.at.unwrap_or_default()));
            }
            if due.is_none_or(|due| self.now < due) {
                return true;
            }
            match &mut spec.action {
                Action::Card(fault) => self.with_card(spec.card, |card| card.inject(*fault)),
                Action::Links(faults) => self.links.set(*faults),
                Action::Unplug { port } => {
                    self.unplug(self.end(spec.card, *port), None);
                }
                Action::Flap { port, down, times } => {
                    self.unplug(self.end(spec.card, *port), Some(*down));
                    *due = Some(self.now.saturating_add(*down * 2));
                    *times -= 1;
                    return *times > 0;
                }
            }
            false
        });
        self.timers.set(
            Alarm::Fault,
            faults.iter().filter_map(|fault| fault.due).min(),
        );
        self.faults = faults;
    }
}
