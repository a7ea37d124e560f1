//! The built-in subnet manager, which lives at port 0 of the first switch.

use std::time::Duration;

use uhca_ib_wire::mad::{Attribute, Mad, SmInfo, capability, class, method};
use uhca_subnet::{Manager, Options, Peer};

use super::cables::{End, NodeId, Socket};
use super::network::Network;
use super::timers::Alarm;

const HOME: usize = 0;
/// The model's switches answer at once and drop no SMP, so a silent card need not hold up others.
const HOLD: Duration = Duration::from_millis(2);

pub struct Resident {
    manager: Box<Manager>,
    /// Whether it may have something to send.
    pub stirred: bool,
}

impl Resident {
    pub fn only_tries_again(&self) -> bool {
        self.manager.only_tries_again()
    }
}

impl Network {
    pub(super) fn start_manager(&mut self) {
        self.switches[HOME].ports[0].info.capabilities |= capability::IS_SM;
        let mut options = Options::default();
        options.hold = HOLD;
        self.manager = Some(Resident {
            manager: Box::new(Manager::new(options)),
            stirred: true,
        });
    }

    /// Gives the manager a MAD that has reached a switch, if it is there and the MAD is its business.
    pub(super) fn offer_to_manager(&mut self, switch: usize, mad: &Mad, from: Peer) -> bool {
        let wanted = if mad.is_smp() {
            mad.is_response() || mad.method == method::TRAP || mad.attribute == SmInfo::ID
        } else {
            mad.class == class::SA
        };
        let Some(resident) = self.manager.as_mut().filter(|_| wanted && switch == HOME) else {
            return false;
        };
        resident.manager.receive(self.now, mad, from);
        resident.stirred = true;
        true
    }

    pub(super) fn stir_manager(&mut self) {
        self.manager
            .iter_mut()
            .for_each(|resident| resident.stirred = true);
    }

    /// Sends the manager's next MAD. With none left, it sleeps until its deadline.
    pub(super) fn poll_manager(&mut self) {
        let Some(Resident { manager, stirred }) = &mut self.manager else {
            return;
        };
        if let Some((mad, to)) = manager.poll(self.now) {
            return self.post(HOME, mad, to);
        }
        while let Some(event) = manager.next_event() {
            tracing::debug!(target: "uhca::model", "manager: {event}");
        }
        *stirred = false;
        self.timers.set(Alarm::Manager, manager.next_deadline());
    }

    /// Whether cables that are in lead from a port, through switches, to the built-in manager.
    pub fn is_managed(&mut self, port: End) -> bool {
        let (mut seen, mut ports) = (vec![false; self.switches.len()], vec![port]);
        while let Some(port) = ports.pop() {
            if let Some(Socket {
                peer: Some(End { node, .. }),
                pulled: false,
                ..
            }) = self.socket(port).copied()
                && let NodeId::Switch(switch) = node
                && !std::mem::replace(&mut seen[switch], true)
            {
                ports.extend((1..=self.switches[switch].size()).map(|port| node.port(port)));
            }
        }
        self.manager.is_some() && seen[HOME] || self.far.managed.contains(&port)
    }
}
