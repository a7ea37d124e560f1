//! Links that go, and nodes that fail. Either way the cable is forgotten, and found again later.
//!
//! No node is ever given up on: its link may stay up throughout, so no trap would tell of its return.

use core::mem;
use core::time::Duration;

use uhca_ib_wire::mad::{Attribute, NodeDescription, PkeyTable, PortInfo, PortState, Route};

use crate::manager::Timer;
use crate::map::{End, Record};
use crate::requests::{PROMPT, Request, doubled};
use crate::{Cause, Event, Manager, routing};

/// The longest that a node is left alone, which is the time between opensm's sweeps.
const LONGEST_REST: Duration = Duration::from_secs(10);
/// A node's failures no longer count once it has gone this long without another.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
/// This many unanswered probes take about two minutes, which neither loss nor a boot explains.
const LONG_SILENCE: u8 = 30;
/// How long to leave the manager's own node alone when it fails.
const PAUSE: Duration = Duration::from_secs(1);

impl Manager {
    pub(crate) fn failed(&mut self, request: &Request, cause: Cause) {
        let end = request.about;
        if request.is_probe() && request.route != Route::LOCAL {
            // A probe that was not answered has waited long enough, and the next holds nobody up.
            let rest = match cause {
                Cause::Silent => Duration::ZERO,
                _ => PROMPT,
            };
            return self.count_failure(end, cause, rest);
        }
        if request.mad.attribute == PortInfo::ID && cause != Cause::Silent {
            // The port's state may have changed under the write.
            if let Some(port) = self.map.ports.get_mut(&end)
                && request.is_write()
                && !mem::replace(&mut port.record.excused, true)
            {
                return self.map.read_again(end);
            }
            if end.port != 0 && self.map.forwards(end) {
                return self.leave_out(end, cause);
            }
        }
        // A switch with a second cable stays in the map, and so would not be asked anew.
        if let Some(port) = self.map.touch(end).filter(|_| cause == Cause::Silent) {
            port.unread.description |= request.mad.attribute == NodeDescription::ID;
            port.unread.pkeys |= request.mad.attribute == PkeyTable::ID;
        }
        // Any cable on the way may be the one at fault.
        let exits = self.map.exits(&request.route);
        for exit in &exits {
            if let Some(switch) = self.map.switches.get_mut(&exit.node) {
                switch.unread = true;
            }
        }
        if let Some(switch) = self.map.switches.get_mut(&end.node) {
            switch.distrust();
            self.map.read_all_again(end.node);
        }
        match exits.last() {
            Some(&last) => self.leave_out(last, cause),
            None => {
                self.tell(Event::LeftOut(Route::LOCAL, cause));
                self.rediscover(PAUSE);
            }
        }
    }

    /// Does without the cable in `near` for a while.
    pub(crate) fn leave_out(&mut self, near: End, cause: Cause) {
        // Others may have to wait for a node that answers a probe and then falls silent.
        let rest = match cause {
            Cause::Silent => self.options.timeout,
            _ => PROMPT,
        };
        self.count_failure(near, cause, rest);
        let Some(port) = self.map.ports.get(&near) else {
            return;
        };
        if let (Some(far), record) = (port.peer, port.record) {
            self.rest(far, record);
        }
        self.cut(near);
    }

    /// Leaves the cable in `end` alone for `rest`, doubled for each earlier failure.
    fn count_failure(&mut self, end: End, cause: Cause, rest: Duration) {
        self.overwhelmed |= cause == Cause::TooLarge;
        let Some(port) = self.map.ports.get(&end) else {
            return;
        };
        let mut record = port.record;
        if self.now.saturating_sub(record.not_before) > FORGOTTEN_AFTER {
            record.failures = 0;
        }
        if record.failures == 0 {
            let route = port.route.then(end.port).unwrap_or(port.route);
            self.tell(Event::LeftOut(route, cause));
        }
        record.not_before = self.now + doubled(rest, record.failures).min(LONGEST_REST);
        record.failures = record.failures.saturating_add(1);
        self.rest(end, record);
    }

    /// Whether `request` is a probe for a node that has long been silent.
    pub(crate) fn is_overdue(&self, request: &Request) -> bool {
        let port = self.map.ports.get(&request.about);
        request.is_probe() && port.is_some_and(|port| port.record.failures >= LONG_SILENCE)
    }

    fn rest(&mut self, end: End, record: Record) {
        if let Some(port) = self.map.ports.get_mut(&end) {
            port.record = record;
            self.set_timer(record.not_before - self.now, Timer::Probe(end));
        }
    }

    /// The port `end`, which was in the state `before`, has no link or a new one.
    pub(crate) fn link_lost(&mut self, end: End, before: PortState) {
        let Some(port) = self.map.ports.get_mut(&end) else {
            return;
        };
        let was_probing = mem::take(&mut port.probing);
        if port.state() == PortState::Down {
            port.record = Record::default();
        }
        let peer = port.peer;
        match peer {
            // It has just been reached through that link, and might say the same for ever.
            Some(peer) if before != PortState::Active && self.map.forwards(peer) => {
                self.count_failure(peer, Cause::Inconsistent, PROMPT);
            }
            None if was_probing => self.redirect(),
            _ => {}
        }
        self.cut(end);
    }

    fn cut(&mut self, end: End) {
        if self.map.peer(end).is_none() {
            return;
        }
        for port in self.map.cut(end) {
            if let (Some(guid), Some(lid)) = (port.guid, port.lid) {
                self.lids.release(lid);
                routing::unroute(&mut self.map, lid);
                self.admin.groups.forget(guid);
                self.tell(Event::Lost(guid, lid));
            }
        }
        self.redirect();
        self.stir();
    }

    /// Brings the requests under way into line with the map.
    pub(crate) fn redirect(&mut self) {
        self.requests.redirect(|request| {
            let port = self.map.ports.get(&request.about)?;
            match request.is_probe() {
                true => port.route.then(request.about.port).filter(|_| port.probing),
                false => Some(port.route),
            }
        });
    }
}
