//! Other managers. This one leaves the subnet to any that wants it.

use core::cmp::Reverse;
use core::time::Duration;

use uhca_ib_wire::Guid;
use uhca_ib_wire::mad::{Mad, Route, SmInfo, status};
use zerocopy::FromZeros;

use crate::manager::Timer;
use crate::map::End;
use crate::requests::{Request, Urgency, backed_off};
use crate::{Manager, Role};

const WATCH_EVERY: Duration = Duration::from_secs(1);

/// How often a manager that is still discovering is asked again: for about a minute.
const UNDECIDED: u8 = 60;

impl Manager {
    /// Its SMInfo, with the lowest priority.
    pub(crate) fn info(&self) -> SmInfo {
        let mut info = SmInfo::new_zeroed();
        info.guid.set(self.guid.0);
        info.activity.set(self.requests.activity());
        info.set_state(match self.role {
            Role::Discovering => SmInfo::DISCOVERING,
            Role::Master => SmInfo::MASTER,
            // A master would hand its subnet to a standby that has a lower GUID.
            Role::StandingBack(_) => SmInfo::NOT_ACTIVE,
        });
        info
    }

    /// Becomes master if it may. Call it only when no manager can be hiding behind an open read.
    pub(crate) fn claim(&mut self) -> bool {
        let home = self.map.home;
        let has_company = self.map.is_switch(home) || self.map.peer(home).is_some();
        let is_alone = self.map.contenders.is_empty() && !self.overwhelmed;
        if self.role == Role::Discovering && has_company && is_alone && self.has_heard_all() {
            self.take_role(Role::Master);
        }
        self.role == Role::Master
    }

    /// Whether every card has answered, or has had one time-out to. A card whose port is in INIT
    /// has no subnet yet, but may have a manager that is starting too.
    fn has_heard_all(&mut self) -> bool {
        if self.map.listening_until.is_none() {
            self.map.listening_until = Some(self.now.saturating_add(self.options.timeout));
            self.set_timer(self.options.timeout, Timer::Claim);
        }
        let done = self.requests.is_idle() || self.map.listening_until <= Some(self.now);
        if done {
            self.cancel_timer(Timer::Claim);
        }
        done
    }

    /// Takes in what another manager said of itself, if anything.
    pub(crate) fn met(&mut self, request: &Request, other: Option<SmInfo>) {
        self.map.contenders.remove(&request.about);
        let other = other.filter(|other| other.state() != SmInfo::NOT_ACTIVE);
        let rank = |info: &SmInfo| (info.priority(), Reverse(info.guid.get()));
        match (self.role, other) {
            (Role::StandingBack(_), None) if !request.is_write() => self.rediscover(Duration::ZERO),
            (Role::StandingBack(_), _) => self.set_timer(WATCH_EVERY, Timer::Watch),
            (_, None) => {}
            (role, Some(other)) if other.state() == SmInfo::DISCOVERING => {
                if role == Role::Discovering && rank(&other) > rank(&self.info()) {
                    self.stand_back(request.route, &other);
                } else {
                    self.ask_again_later(request.about);
                }
            }
            (_, Some(other)) => self.stand_back(request.route, &other),
        }
    }

    fn ask_again_later(&mut self, end: End) {
        if let Some(port) = self.map.ports.get_mut(&end)
            && port.undecided < UNDECIDED
        {
            let pause = backed_off(self.options.timeout, port.undecided);
            port.undecided += 1;
            self.map.contenders.insert(end);
            self.set_timer(pause, Timer::AskManager(end));
        }
    }

    fn stand_back(&mut self, route: Route, other: &SmInfo) {
        // A standby would otherwise wait until it had missed this master for long enough.
        let hand_over = self.role == Role::Master && other.state() == SmInfo::STANDBY;
        let farewell = Mad::set(SmInfo::HANDOVER, &self.info());
        self.start_over(Role::StandingBack(Guid(other.guid.get())));
        self.other_manager = route;
        if hand_over {
            self.ask_other_manager(farewell);
        } else {
            // Two masters may stand back for each other. They must not return in step.
            let stagger = if self.guid.0 > other.guid.get() {
                WATCH_EVERY
            } else {
                Duration::ZERO
            };
            self.set_timer(WATCH_EVERY + stagger, Timer::Watch);
        }
    }

    pub(crate) fn watch(&mut self) {
        self.ask_other_manager(Mad::get::<SmInfo>(0));
    }

    fn ask_other_manager(&mut self, mad: Mad) {
        self.requests.push(Request {
            about: End::default(),
            route: self.other_manager,
            mad,
            urgency: Urgency::Background,
        });
    }

    /// Answers a Set of SMInfo. It takes no orders, but whoever gives them is a manager to look for.
    pub(crate) fn decline(&mut self, request: &Mad) -> Mad {
        let answer = request.answered(&self.info());
        if request.modifier == SmInfo::ACKNOWLEDGE {
            return answer;
        }
        self.sweep_thoroughly();
        answer.refused(status::INVALID_FIELD)
    }
}
