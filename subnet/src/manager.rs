//! The manager as its host sees it, and the order of its steps.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use core::mem;
use core::time::Duration;

use uhca_ib_wire::mad::{Attribute, Mad, Notice, Route, SmInfo, class, method, status};
use uhca_ib_wire::{Guid, Lid, Qpn};

use crate::admin::{Administrator, Subnet};
use crate::lids::Lids;
use crate::map::{End, Map};
use crate::requests::{Request, Requests, Urgency};
use crate::routing::Graph;
use crate::{Event, Options, Role};

/// Past this many unsent answers new ones are dropped, and past this many untold events old ones.
pub const BACKLOG: usize = 4096;
/// A card raises no event when its link comes up, so a manager on one has to look.
const LINK_CHECK: Duration = Duration::from_millis(100);

/// Where a MAD comes from, or goes. A directed SMP has its way in itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Its port.
    pub lid: Lid,
    /// Its queue pair.
    pub qpn: Qpn,
    /// The service level.
    pub sl: u8,
    /// The entry of the host's P_Key table.
    pub pkey_index: u8,
}

impl Peer {
    const DIRECTED: Self = Self::new(Lid::PERMISSIVE, Qpn::SUBNET_MANAGEMENT);

    /// The queue pair `qpn` at `lid`, on service level 0 and with the first P_Key.
    pub const fn new(lid: Lid, qpn: Qpn) -> Self {
        Self {
            lid,
            qpn,
            sl: 0,
            pkey_index: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Find out where the manager is, and discover the subnet from there.
    Start,
    /// Stop waiting for cards that do not answer.
    Claim,
    Sweep,
    CheckLink,
    /// Ask whether the manager that this one stands back for is still there.
    Watch,
    /// Look through a port again, after a failure.
    Probe(End),
    /// Ask the manager on a port what it has decided.
    AskManager(End),
}

/// A subnet manager and administrator on one port.
///
/// Time is whatever has passed since a moment of the host's choice. After any other call, and at
/// [`Self::next_deadline`], the host calls [`Self::poll`] until that has nothing.
pub struct Manager {
    pub(crate) options: Options,
    pub(crate) role: Role,
    /// Its own port's GUID.
    pub(crate) guid: Guid,
    /// The way to the manager that it stands back for.
    pub(crate) other_manager: Route,
    /// Whether part of the subnet is past the limits, and so may hide a manager.
    pub(crate) overwhelmed: bool,
    pub(crate) map: Map,
    pub(crate) lids: Lids,
    /// How often each card's link has been reset since its port was last active. It is by LID, which
    /// a port gets back, because a reset may take the port out of the map.
    pub(crate) resets: BTreeMap<Lid, u8>,
    pub(crate) graph: Graph,
    pub(crate) admin: Administrator,
    pub(crate) requests: Requests,
    pub(crate) now: Duration,
    timers: BTreeSet<(Duration, Timer)>,
    /// Whether anything has happened since the last step.
    stirred: bool,
    answers: VecDeque<(Mad, Peer)>,
    events: VecDeque<Event>,
}

impl Manager {
    /// A manager that starts at its first poll.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            role: Role::Discovering,
            guid: Guid::default(),
            other_manager: Route::LOCAL,
            overwhelmed: false,
            map: Map::default(),
            lids: Lids::default(),
            resets: BTreeMap::new(),
            graph: Graph::default(),
            admin: Administrator::new(options),
            requests: Requests::new(options),
            now: Duration::ZERO,
            timers: BTreeSet::from([(Duration::ZERO, Timer::Start)]),
            stirred: false,
            answers: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// Takes a response, a trap, a request for SMInfo or a request to the administrator.
    pub fn receive(&mut self, now: Duration, mad: &Mad, from: Peer) {
        self.now = now;
        self.stirred = true;
        if mad.is_smp() && mad.is_response() {
            if let Some(request) = self.requests.answered_by(mad) {
                self.ended(&request, Some(mad));
            }
        } else if mad.is_smp() {
            let answer = self.answer_smp(mad, from);
            if self.answers.len() < BACKLOG {
                self.answers.extend(answer.map(|answer| (answer, from)));
            }
        } else if mad.class == class::SA && self.role == Role::Master {
            let subnet = Subnet {
                map: &self.map,
                lids: &self.lids,
                manager: self.info(),
            };
            self.admin.receive(now, &subnet, mad, from);
        }
    }

    /// The next MAD to send.
    ///
    /// A directed SMP has not yet been through [`Mad::depart`]. If it has no hops it is for the
    /// host's own agent, and the answer goes to [`Self::receive`] like any other.
    pub fn poll(&mut self, now: Duration) -> Option<(Mad, Peer)> {
        self.now = now;
        while let Some(request) = self.requests.expired(now) {
            self.stirred = true;
            self.ended(&request, None);
        }
        while let Some(&(_, timer)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            self.stirred = true;
            self.ring(timer);
        }
        while mem::take(&mut self.stirred) {
            self.step();
        }
        (self.answers.pop_front())
            .or_else(|| self.admin.poll(now))
            .or_else(|| Some((self.requests.next(now)?, Peer::DIRECTED)))
    }

    /// When to poll, unless a MAD comes first.
    ///
    /// A master on a switch has none when all is well, unless it is to sweep periodically.
    pub fn next_deadline(&self) -> Option<Duration> {
        let timer = self.timers.first().map(|&(at, _)| at);
        let deadlines = [
            timer,
            self.requests.next_deadline(),
            self.admin.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Whether all that it has left to do is to ask nodes that have been silent for minutes. It
    /// asks each of them again within a second, or within [`Options::timeout`] if that is longer.
    pub fn only_tries_again(&self) -> bool {
        self.timers.is_empty()
            && self.admin.next_deadline().is_none()
            && self.requests.all().all(|request| self.is_overdue(request))
    }

    /// Asks every switch whether a link has come or gone, and tries at once what was left out.
    pub fn sweep_now(&mut self) {
        self.stirred = true;
        self.sweep();
    }

    /// Its part in the subnet.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The oldest event that has not been told. The latest 4096 are kept.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Sends what can be sent now. Reads never wait; each later stage waits for the switches' answers.
    fn step(&mut self) {
        self.read();
        if self.requests.is_blocked() || !self.claim() {
            return;
        }
        self.plan();
        self.write(false);
        if !self.requests.is_blocked() {
            self.write(true);
            self.admin.confirm_joins();
        }
    }

    fn ring(&mut self, timer: Timer) {
        match timer {
            Timer::Start => self.identify(),
            Timer::Claim => {}
            Timer::Sweep => {
                self.sweep_thoroughly();
                self.set_sweep_timer();
            }
            Timer::CheckLink => {
                if let Some(home) = self.map.touch(self.map.home) {
                    home.unread.info |= !home.asking;
                }
            }
            Timer::Watch => self.watch(),
            Timer::Probe(end) => _ = self.map.touch(end),
            Timer::AskManager(end) => {
                if let Some(port) = self.map.touch(end) {
                    port.unread.manager = true;
                }
            }
        }
    }

    fn answer_smp(&mut self, request: &Mad, from: Peer) -> Option<Mad> {
        Some(match (request.method, request.attribute.get()) {
            (method::TRAP, Notice::ID) if request.has_known_version() => {
                self.heed(&request.value(), from.lid);
                request.refused(0)
            }
            (method::TRAP | method::SEND, _) => return None,
            _ if !request.has_known_version() => request.refused(status::BAD_VERSION),
            (method::GET, SmInfo::ID) => request.answered(&self.info()),
            (method::SET, SmInfo::ID) => self.decline(request),
            (method::GET | method::SET, _) => request.refused(status::UNSUPPORTED),
            _ => request.refused(status::UNSUPPORTED_METHOD),
        })
    }

    pub(crate) fn set_timer(&mut self, after: Duration, timer: Timer) {
        self.timers.insert((self.now.saturating_add(after), timer));
    }

    pub(crate) fn cancel_timer(&mut self, timer: Timer) {
        self.timers.retain(|&(_, other)| other != timer);
    }

    pub(crate) fn set_sweep_timer(&mut self) {
        if let Some(period) = self.options.sweep_every {
            self.set_timer(period.max(LINK_CHECK), Timer::Sweep);
        }
    }

    /// Counts from the card's last answer, so that a slow card is not kept busy with checks.
    pub(crate) fn set_link_timer(&mut self) {
        if !self.map.is_switch(self.map.home) {
            self.cancel_timer(Timer::CheckLink);
            self.set_timer(LINK_CHECK, Timer::CheckLink);
        }
    }

    /// Has another step follow this one.
    pub(crate) fn stir(&mut self) {
        self.stirred = true;
    }

    /// Forgets all but who had which LID, and takes up `role`.
    pub(crate) fn start_over(&mut self, role: Role) {
        (self.map, self.graph) = Default::default();
        self.overwhelmed = false;
        self.lids.release_all();
        self.admin = Administrator::new(self.options);
        self.requests.redirect(|_| None);
        self.timers.clear();
        self.take_role(role);
    }

    pub(crate) fn take_role(&mut self, role: Role) {
        if mem::replace(&mut self.role, role) != role {
            self.tell(Event::Became(role));
        }
    }

    pub(crate) fn tell(&mut self, event: Event) {
        if self.events.len() == BACKLOG {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// Sends `mad` to the node that has the port `about`.
    pub(crate) fn ask(&mut self, about: End, mad: Mad, urgency: Urgency) {
        if let Some(port) = self.map.ports.get_mut(&about) {
            port.asking = true;
            self.requests.push(Request {
                about,
                route: port.route,
                mad,
                urgency,
            });
        }
    }
}
