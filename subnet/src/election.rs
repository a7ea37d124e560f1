//! The choice of a master SM, by SMInfo. This SM leaves the subnet to any other that wants it.

use core::cmp::Reverse;
use core::time::Duration;

use uhca_ib_wire::Guid;
use uhca_ib_wire::mad::{DirectedRoute, Mad, SmInfo, status};
use zerocopy::FromZeros;

use crate::manager::Timer;
use crate::smp_queue::{Priority, Smp, backed_off};
use crate::topology::PortId;
use crate::{Manager, SmState};

/// How often a standby SM polls the master's SMInfo.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// How often an SM that is still discovering is asked again: for about a minute.
const MAX_SM_QUERIES: u8 = 60;

impl Manager {
    /// Its SMInfo, with the lowest priority.
    pub(crate) fn sm_info(&self) -> SmInfo {
        let mut info = SmInfo::new_zeroed();
        info.guid.set(self.guid.0);
        info.activity.set(self.smps.activity());
        info.set_state(match self.role {
            SmState::Discovering => SmInfo::DISCOVERING,
            SmState::Master => SmInfo::MASTER,
            // A master would hand its subnet to a standby that has a lower GUID.
            SmState::StandingBack(_) => SmInfo::NOT_ACTIVE,
        });
        info
    }

    /// Becomes master if it may. Call it only when no pending Get could reveal another SM.
    pub(crate) fn try_become_master(&mut self) -> bool {
        let sm_port = self.topo.sm_port;
        let has_link = self.topo.is_switch(sm_port) || self.topo.peer(sm_port).is_some();
        let is_only_sm = self.topo.discovering_sms.is_empty() && !self.over_limits;
        if self.role == SmState::Discovering && has_link && is_only_sm && self.has_all_responses() {
            self.set_role(SmState::Master);
        }
        self.role == SmState::Master
    }

    /// Whether every card has answered, or has had one time-out to. A card whose port is in INIT
    /// has no subnet yet, but may have an SM that is starting too.
    fn has_all_responses(&mut self) -> bool {
        if self.topo.discovery_deadline.is_none() {
            self.topo.discovery_deadline = Some(self.now.saturating_add(self.options.timeout));
            self.set_timer(self.options.timeout, Timer::BecomeMaster);
        }
        let done = self.smps.is_idle() || self.topo.discovery_deadline <= Some(self.now);
        if done {
            self.cancel_timer(Timer::BecomeMaster);
        }
        done
    }

    /// Handles another SM's SMInfo, or its failure to give one.
    pub(crate) fn on_sm_info(&mut self, smp: &Smp, other: Option<SmInfo>) {
        self.topo.discovering_sms.remove(&smp.about);
        let other = other.filter(|other| other.state() != SmInfo::NOT_ACTIVE);
        let rank = |info: &SmInfo| (info.priority(), Reverse(info.guid.get()));
        match (self.role, other) {
            (SmState::StandingBack(_), None) if !smp.is_write() => self.rediscover(Duration::ZERO),
            (SmState::StandingBack(_), _) => self.set_timer(POLL_INTERVAL, Timer::PollSm),
            (_, None) => {}
            (role, Some(other)) if other.state() == SmInfo::DISCOVERING => {
                if role == SmState::Discovering && rank(&other) > rank(&self.sm_info()) {
                    self.stand_back(smp.route, &other);
                } else {
                    self.ask_again_later(smp.about);
                }
            }
            (_, Some(other)) => self.stand_back(smp.route, &other),
        }
    }

    fn ask_again_later(&mut self, id: PortId) {
        if let Some(port) = self.topo.ports.get_mut(&id)
            && port.sm_queries < MAX_SM_QUERIES
        {
            let pause = backed_off(self.options.timeout, port.sm_queries);
            port.sm_queries += 1;
            self.topo.discovering_sms.insert(id);
            self.set_timer(pause, Timer::QuerySm(id));
        }
    }

    fn stand_back(&mut self, route: DirectedRoute, other: &SmInfo) {
        // A standby would otherwise wait until it had missed this master for long enough.
        let is_standby = self.role == SmState::Master && other.state() == SmInfo::STANDBY;
        let handover = Mad::set(SmInfo::HANDOVER, &self.sm_info());
        self.restart(SmState::StandingBack(Guid(other.guid.get())));
        self.other_sm = route;
        if is_standby {
            self.send_to_other_sm(handover);
        } else {
            // Two masters may stand back for each other. They must not return in step.
            let stagger = if self.guid.0 > other.guid.get() {
                POLL_INTERVAL
            } else {
                Duration::ZERO
            };
            self.set_timer(POLL_INTERVAL + stagger, Timer::PollSm);
        }
    }

    pub(crate) fn poll_sm(&mut self) {
        self.send_to_other_sm(Mad::get::<SmInfo>(0));
    }

    fn send_to_other_sm(&mut self, mad: Mad) {
        self.smps.push(Smp {
            about: PortId::default(),
            route: self.other_sm,
            mad,
            priority: Priority::Background,
        });
    }

    /// Answers a Set of SMInfo. All but ACKNOWLEDGE are refused, and start a sweep to find the
    /// sender.
    pub(crate) fn on_set_sm_info(&mut self, smp: &Mad) -> Mad {
        let answer = smp.answered(&self.sm_info());
        if smp.modifier == SmInfo::ACKNOWLEDGE {
            return answer;
        }
        self.heavy_sweep();
        answer.refused(status::INVALID_FIELD)
    }
}
