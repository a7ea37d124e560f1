//! The SMPs that await an answer: their pace, their retries and their end.

use alloc::collections::{BTreeMap, VecDeque};
use core::time::Duration;

use uhca_ib_wire::mad::{Attribute, Mad, NodeInfo, Route, method};

use crate::Options;
use crate::map::End;

/// SMPs have no flow control, so only this many are on their way at once, as in opensm.
const WINDOW: usize = 4;
/// The shortest wait for anything.
pub const PROMPT: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub fn doubled(first: Duration, times: u8) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times.into()))
}

/// `first`, doubled `times` times, up to a second.
pub fn backed_off(first: Duration, times: u8) -> Duration {
    doubled(first, times).min(LONGEST_WAIT.max(first))
}

/// What waits for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Everything: the manager takes no further step until it has ended.
    Blocking,
    /// Only the port that it is about.
    Background,
    /// The same, and it is asked again as soon as it leaves the window: a link comes up before its
    /// driver listens.
    Eager,
}

pub struct Request {
    /// The port that it reads, writes or looks out of. Port 0 stands for a whole switch.
    pub about: End,
    pub route: Route,
    pub mad: Mad,
    pub urgency: Urgency,
}

impl Request {
    /// Whether it asks who is at the far end of a cable.
    pub fn is_probe(&self) -> bool {
        self.mad.attribute == NodeInfo::ID
    }

    pub fn is_write(&self) -> bool {
        self.mad.method == method::SET
    }

    fn first_wait(&self, options: &Options) -> Duration {
        match self.urgency {
            Urgency::Eager => options.hold.max(PROMPT).min(options.timeout),
            _ => options.timeout,
        }
    }

    /// How long it may keep its place in the window. Nodes that have failed must not fill that.
    fn hold(&self, options: &Options) -> Duration {
        match self.urgency {
            Urgency::Background if self.is_probe() => options.hold.min(PROMPT),
            _ => options.hold,
        }
    }
}

struct Sent {
    request: Request,
    tries: u8,
    in_window_until: Duration,
    deadline: Duration,
}

pub struct Requests {
    options: Options,
    waiting: VecDeque<Request>,
    sent: BTreeMap<u64, Sent>,
    blocking: usize,
    transactions: u32,
}

impl Requests {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            waiting: VecDeque::new(),
            sent: BTreeMap::new(),
            blocking: 0,
            transactions: 0,
        }
    }

    pub fn push(&mut self, mut request: Request) {
        self.transactions = self.transactions.wrapping_add(1);
        request.mad.transaction.set(self.transactions.into());
        self.blocking += usize::from(request.urgency == Urgency::Blocking);
        self.waiting.push_back(request);
    }

    pub fn is_blocked(&self) -> bool {
        self.blocking > 0
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.sent.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = &Request> {
        (self.waiting.iter()).chain(self.sent.values().map(|sent| &sent.request))
    }

    /// A count that rises while the manager works.
    pub fn activity(&self) -> u32 {
        self.transactions
    }

    /// Gives each request the route that it now needs, and forgets those that have none.
    pub fn redirect(&mut self, route_of: impl Fn(&Request) -> Option<Route>) {
        self.blocking = 0;
        let mut keep = |request: &mut Request| {
            let Some(route) = route_of(request) else {
                return false;
            };
            request.route = route;
            self.blocking += usize::from(request.urgency == Urgency::Blocking);
            true
        };
        self.waiting.retain_mut(&mut keep);
        self.sent.retain(|_, sent| {
            let before = sent.request.route;
            let kept = keep(&mut sent.request);
            if sent.request.route != before {
                (sent.tries, sent.deadline) = (0, Duration::ZERO);
            }
            kept
        });
    }

    /// The request that `response` answers, which has thereby ended.
    pub fn answered_by(&mut self, response: &Mad) -> Option<Request> {
        let transaction = response.transaction.get();
        let Request { mad, route, .. } = &self.sent.get(&transaction)?.request;
        let hops = usize::from(response.hop_count);
        let fits = response.is_directed()
            && response.method == method::GET_RESPONSE
            && response.attribute == mad.attribute
            && response.smp().initial_path.get(1..=hops) == Some(route.ports());
        fits.then(|| self.end(transaction))?
    }

    /// A request whose last try has run out, and which has thereby ended.
    pub fn expired(&mut self, now: Duration) -> Option<Request> {
        let (&transaction, _) = (self.sent.iter())
            .find(|(_, sent)| sent.deadline <= now && sent.tries > self.retries(&sent.request))?;
        self.end(transaction)
    }

    fn end(&mut self, transaction: u64) -> Option<Request> {
        let request = self.sent.remove(&transaction)?.request;
        self.blocking -= usize::from(request.urgency == Urgency::Blocking);
        Some(request)
    }

    /// Eager requests get the tries that they need to back off to the usual time-out.
    fn retries(&self, request: &Request) -> u8 {
        let (options, first) = (&self.options, request.first_wait(&self.options));
        let early = (0..32).take_while(|&times| doubled(first, times) < options.timeout);
        (options.retries.saturating_add(early.count() as u8)).min(u8::MAX - 1)
    }

    /// When the window has room, or had.
    fn window_opens(&self) -> Duration {
        let mut latest = [Duration::ZERO; WINDOW];
        for sent in self.sent.values() {
            latest[0] = latest[0].max(sent.in_window_until);
            latest.sort_unstable();
        }
        latest[0]
    }

    /// The next SMP to send, for the first time or again. Call [`Self::expired`] first.
    pub fn next(&mut self, now: Duration) -> Option<Mad> {
        if self.sent.len() >= WINDOW && self.window_opens() > now {
            return None;
        }
        let sent = match self.waiting.pop_front() {
            Some(request) => self
                .sent
                .entry(request.mad.transaction.get())
                .or_insert(Sent {
                    request,
                    tries: 0,
                    in_window_until: now,
                    deadline: now,
                }),
            None => self.sent.values_mut().find(|sent| sent.deadline <= now)?,
        };
        let wait = backed_off(sent.request.first_wait(&self.options), sent.tries);
        sent.deadline = now.saturating_add(wait);
        sent.in_window_until = now.saturating_add(wait.min(sent.request.hold(&self.options)));
        sent.tries += 1;
        Some(sent.request.mad.along(&sent.request.route))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let retry = self.sent.values().map(|sent| sent.deadline).min();
        let due = self.waiting.front().map(|_| Duration::ZERO).or(retry)?;
        Some(due.max(self.window_opens()))
    }
}
