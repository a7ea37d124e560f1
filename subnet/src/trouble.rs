//! Links that go, and nodes that fail. Either way the cable is forgotten, and found again later.

use core::mem;
use core::time::Duration;

use uhca_ib_wire::mad::{Attribute, PortInfo, PortState, Route};

use crate::manager::Timer;
use crate::map::{End, Record};
use crate::requests::{PROMPT, Request, backed_off};
use crate::{Cause, Event, Manager, routing};

/// A node that has never answered may be booting: it is given about two minutes.
const UNANSWERED_PROBES: u8 = 30;
/// One that answers and then fails gets fewer chances, as others may have to wait for it.
const OTHER_FAILURES: u8 = 5;
/// How long to leave the manager's own node alone when it fails.
const PAUSE: Duration = Duration::from_secs(1);

impl Manager {
    pub(crate) fn failed(&mut self, request: &Request, cause: Cause) {
        let end = request.about;
        if request.is_probe() && request.route != Route::LOCAL {
            let limit = match cause {
                Cause::Silent => UNANSWERED_PROBES,
                _ => OTHER_FAILURES,
            };
            return self.count_failure(end, cause, limit);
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
        self.count_failure(near, cause, OTHER_FAILURES);
        let Some(port) = self.map.ports.get(&near) else {
            return;
        };
        if let (Some(far), record) = (port.peer, port.record) {
            self.rest(far, record);
        }
        self.cut(near);
    }

    fn count_failure(&mut self, end: End, cause: Cause, limit: u8) {
        self.overwhelmed |= cause == Cause::TooLarge;
        let Some(port) = self.map.ports.get(&end) else {
            return;
        };
        let mut record = port.record;
        if record.failures == 0 {
            let route = port.route.then(end.port).unwrap_or(port.route);
            self.tell(Event::LeftOut(route, cause));
        }
        record.not_before = self.now + backed_off(PROMPT, record.failures);
        record.failures = record.failures.saturating_add(1);
        record.given_up = record.failures >= limit;
        self.rest(end, record);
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
                self.count_failure(peer, Cause::Inconsistent, OTHER_FAILURES);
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
