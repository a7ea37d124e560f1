//! Lost links and failed SMPs. Either way the cable leaves the topology, and is probed again later.
//!
//! No node is ever given up on: its link may stay up throughout, so no trap would tell of its
//! return.

use core::mem;
use core::time::Duration;

use uhca_ib_wire::mad::{
    Attribute, DirectedRoute, NodeDescription, PkeyTable, PortInfo, PortState,
};

use crate::manager::Timer;
use crate::smp_queue::{MIN_WAIT, Smp, doubled};
use crate::topology::{Backoff, PortId};
use crate::{Cause, Manager, SmEvent, routing};

/// The longest wait before a node is probed again: the time between opensm's sweeps.
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A node's failures no longer count once it has gone this long without another.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
/// This many unanswered probes take about two minutes, which neither loss nor a boot explains.
const LONG_SILENCE: u8 = 30;
/// How long to leave the SM's own node alone when it fails.
const PAUSE: Duration = Duration::from_secs(1);

impl Manager {
    pub(crate) fn on_smp_failed(&mut self, smp: &Smp, cause: Cause) {
        let id = smp.about;
        if smp.is_probe() && smp.route != DirectedRoute::LOCAL {
            // A probe that was not answered has waited long enough, and the next holds nobody up.
            let delay = match cause {
                Cause::Silent => Duration::ZERO,
                _ => MIN_WAIT,
            };
            return self.count_failure(id, cause, delay);
        }
        if smp.mad.attribute == PortInfo::ID && cause != Cause::Silent {
            // The port's state may have changed under the write.
            if let Some(port) = self.topo.ports.get_mut(&id)
                && smp.is_write()
                && !mem::replace(&mut port.backoff.write_retried, true)
            {
                return self.topo.read_again(id);
            }
            if id.port != 0 && self.topo.forwards(id) {
                return self.leave_out(id, cause);
            }
        }
        // A switch with a second cable stays in the topology, and so would not be asked anew.
        if let Some(port) = self.topo.mark(id).filter(|_| cause == Cause::Silent) {
            port.unread.description |= smp.mad.attribute == NodeDescription::ID;
            port.unread.pkeys |= smp.mad.attribute == PkeyTable::ID;
        }
        // Any cable on the way may be the one at fault.
        let exits = self.topo.exits(&smp.route);
        for exit in &exits {
            if let Some(switch) = self.topo.switches.get_mut(&exit.node) {
                switch.unread = true;
            }
        }
        if let Some(switch) = self.topo.switches.get_mut(&id.node) {
            switch.invalidate();
            self.topo.read_all_again(id.node);
        }
        match exits.last() {
            Some(&last) => self.leave_out(last, cause),
            None => {
                self.report(SmEvent::LeftOut(DirectedRoute::LOCAL, cause));
                self.rediscover(PAUSE);
            }
        }
    }

    /// Removes the cable in `near` from the topology, until a later probe succeeds.
    pub(crate) fn leave_out(&mut self, near: PortId, cause: Cause) {
        // Others may have to wait for a node that answers a probe and then falls silent.
        let delay = match cause {
            Cause::Silent => self.options.timeout,
            _ => MIN_WAIT,
        };
        self.count_failure(near, cause, delay);
        let Some(port) = self.topo.ports.get(&near) else {
            return;
        };
        if let (Some(far), backoff) = (port.peer, port.backoff) {
            self.back_off(far, backoff);
        }
        self.cut(near);
    }

    /// Puts off the next probe through `id` by `delay`, doubled for each earlier failure.
    fn count_failure(&mut self, id: PortId, cause: Cause, delay: Duration) {
        self.over_limits |= cause == Cause::TooLarge;
        let Some(port) = self.topo.ports.get(&id) else {
            return;
        };
        let mut backoff = port.backoff;
        if self.now.saturating_sub(backoff.not_before) > FORGOTTEN_AFTER {
            backoff.failures = 0;
        }
        if backoff.failures == 0 {
            let route = port.route.then(id.port).unwrap_or(port.route);
            self.report(SmEvent::LeftOut(route, cause));
        }
        backoff.not_before = self.now + doubled(delay, backoff.failures).min(MAX_BACKOFF);
        backoff.failures = backoff.failures.saturating_add(1);
        self.back_off(id, backoff);
    }

    /// Whether `smp` is a probe for a node that has long been silent.
    pub(crate) fn is_long_silent(&self, smp: &Smp) -> bool {
        let port = self.topo.ports.get(&smp.about);
        smp.is_probe() && port.is_some_and(|port| port.backoff.failures >= LONG_SILENCE)
    }

    fn back_off(&mut self, id: PortId, backoff: Backoff) {
        if let Some(port) = self.topo.ports.get_mut(&id) {
            port.backoff = backoff;
            self.set_timer(backoff.not_before - self.now, Timer::Probe(id));
        }
    }

    /// Handles a port that has no link or a new one, and was in the state `before`.
    pub(crate) fn on_link_lost(&mut self, id: PortId, before: PortState) {
        let Some(port) = self.topo.ports.get_mut(&id) else {
            return;
        };
        let was_probing = mem::take(&mut port.probing);
        if port.state() == PortState::Down {
            port.backoff = Backoff::default();
        }
        let peer = port.peer;
        match peer {
            // It has just been reached through that link, and might say the same for ever.
            Some(peer) if before != PortState::Active && self.topo.forwards(peer) => {
                self.count_failure(peer, Cause::Inconsistent, MIN_WAIT);
            }
            None if was_probing => self.reroute(),
            _ => {}
        }
        self.cut(id);
    }

    fn cut(&mut self, id: PortId) {
        if self.topo.peer(id).is_none() {
            return;
        }
        for port in self.topo.cut(id) {
            if let (Some(guid), Some(lid)) = (port.guid, port.lid) {
                self.lids.release(lid);
                routing::unroute(&mut self.topo, lid);
                self.sa.groups.remove_port(guid);
                self.report(SmEvent::Lost(guid, lid));
            }
        }
        self.reroute();
        self.mark_dirty();
    }

    /// Gives the pending SMPs the routes that the topology now has.
    pub(crate) fn reroute(&mut self) {
        self.smps.reroute(|smp| {
            let port = self.topo.ports.get(&smp.about)?;
            match smp.is_probe() {
                true => port.route.then(smp.about.port).filter(|_| port.probing),
                false => Some(port.route),
            }
        });
    }
}
