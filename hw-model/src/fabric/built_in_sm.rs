//! The built-in SM and SA, at port 0 of the first switch.

use std::time::Duration;

use uhca_ib_wire::MadAddress;
use uhca_ib_wire::mad::{Attribute, Mad, SmInfo, capability, class, method};
use uhca_subnet::{Manager, SmOptions};

use super::cables::{Connector, NodeId, PortId};
use super::network::Network;
use super::timers::Alarm;

const SM_SWITCH: usize = 0;
/// The model's switches answer at once and drop no SMP, so a silent card need not hold up others.
const HOLD: Duration = Duration::from_millis(2);

pub struct BuiltInSm {
    manager: Box<Manager>,
    /// Whether it may have something to send.
    pub has_work: bool,
}

impl BuiltInSm {
    pub fn only_tries_again(&self) -> bool {
        self.manager.only_tries_again()
    }
}

impl Network {
    pub(super) fn start_sm(&mut self) {
        self.switches[SM_SWITCH].ports[0].info.capabilities |= capability::IS_SM;
        let mut options = SmOptions::default();
        options.hold = HOLD;
        self.sm = Some(BuiltInSm {
            manager: Box::new(Manager::new(options)),
            has_work: true,
        });
    }

    /// Gives the SM a MAD that has reached a switch, if the SM is there and the MAD is for it.
    pub(super) fn offer_to_sm(&mut self, switch: usize, mad: &Mad, from: MadAddress) -> bool {
        let wanted = if mad.is_smp() {
            mad.is_response() || mad.method == method::TRAP || mad.attribute == SmInfo::ID
        } else {
            mad.class == class::SA
        };
        let Some(sm) = self.sm.as_mut().filter(|_| wanted && switch == SM_SWITCH) else {
            return false;
        };
        sm.manager.receive(self.now, mad, from);
        sm.has_work = true;
        true
    }

    pub(super) fn wake_sm(&mut self) {
        self.sm.iter_mut().for_each(|sm| sm.has_work = true);
    }

    /// Sends the SM's next MAD. With none left, it sleeps until its deadline.
    pub(super) fn poll_sm(&mut self) {
        let Some(BuiltInSm { manager, has_work }) = &mut self.sm else {
            return;
        };
        if let Some((mad, to)) = manager.poll(self.now) {
            return self.send_switch_mad(SM_SWITCH, mad, to);
        }
        while let Some(event) = manager.next_event() {
            tracing::debug!(target: "uhca::model", "manager: {event}");
        }
        *has_work = false;
        self.timers.set(Alarm::Sm, manager.next_deadline());
    }

    /// Whether plugged cables lead from a port, through switches, to the built-in SM.
    pub fn is_managed(&mut self, port: PortId) -> bool {
        let (mut seen, mut ports) = (vec![false; self.switches.len()], vec![port]);
        while let Some(port) = ports.pop() {
            if let Some(Connector {
                peer: Some(PortId { node, .. }),
                pulled: false,
                ..
            }) = self.connector(port).copied()
                && let NodeId::Switch(switch) = node
                && !std::mem::replace(&mut seen[switch], true)
            {
                ports.extend((1..=self.switches[switch].size()).map(|port| node.port(port)));
            }
        }
        self.sm.is_some() && seen[SM_SWITCH] || self.ipc.managed.contains(&port)
    }
}
