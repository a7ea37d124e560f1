//! Listeners, and the requests and lookups that wait for them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::task::Waker;

use super::{Exchange, Id, Key, Machine};
use crate::Result;
use crate::cm::{Failure, IpHeader, RejectReason, ServiceId};
use crate::error::within;

const LONGEST_BACKLOG: u32 = 1 << 16;

/// Which requests a listener takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::cm) struct Filter {
    pub service: ServiceId,
    /// The destination in their [`IpHeader`], where a wildcard stands for its whole family.
    pub destination: Option<IpAddr>,
}

impl From<ServiceId> for Filter {
    fn from(service: ServiceId) -> Self {
        Self {
            service,
            destination: None,
        }
    }
}

impl Filter {
    fn takes(self, asked: Option<IpAddr>) -> bool {
        self.destination.is_none_or(|own| {
            asked.is_some_and(|asked| {
                asked == own || own.is_unspecified() && own.is_ipv4() == asked.is_ipv4()
            })
        })
    }
}

/// The requests and lookups that a listener has not taken yet.
pub(in crate::cm) struct Backlog {
    pub waiting: VecDeque<Id>,
    pub waker: Option<Waker>,
    room: usize,
}

impl Machine {
    fn listeners(&self, service: ServiceId) -> impl Iterator<Item = Filter> {
        let filters = self.backlogs.range(Filter::from(service)..);
        (filters.map(|(&filter, _)| filter)).take_while(move |filter| filter.service == service)
    }

    pub fn listen(&mut self, filter: impl Into<Filter>, room: u32) -> Result<()> {
        within("the backlog", room, 1, LONGEST_BACKLOG)?;
        let new @ Filter { service, .. } = filter.into();
        let overlaps = |old: Filter| old.takes(new.destination) || new.takes(old.destination);
        if self.listeners(service).any(overlaps) {
            return Err(Failure::ServiceTaken { service }.into());
        }
        let backlog = Backlog {
            waiting: VecDeque::new(),
            waker: None,
            room: room as usize,
        };
        self.backlogs.insert(new, backlog);
        Ok(())
    }

    /// The backlog of a listener that is held.
    pub fn backlog(&mut self, filter: impl Into<Filter>) -> &mut Backlog {
        let backlog = self.backlogs.get_mut(&filter.into());
        backlog.expect("a backlog lives as long as its listener")
    }

    pub fn stop_listening(&mut self, filter: impl Into<Filter>) {
        let backlog = self.backlogs.remove(&filter.into());
        for id in backlog.into_iter().flat_map(|backlog| backlog.waiting) {
            self.turn_down(id, RejectReason::BY_PROGRAM, &[]).ok();
            self.release(id);
        }
    }

    /// Who takes a request or a lookup, or the reason that Linux gives when nobody does.
    pub(super) fn listener_for(
        &self,
        service: ServiceId,
        private_data: &[u8],
    ) -> Result<Filter, RejectReason> {
        let asked = IpHeader::split(private_data).map(|(header, _)| header.destination);
        let mut listeners = self.listeners(service).peekable();
        listeners.peek().ok_or(RejectReason::INVALID_SERVICE)?;
        (listeners.find(|listener| listener.takes(asked))).ok_or(RejectReason::BY_PROGRAM)
    }

    /// Hands a new exchange to its listener. With no room there it is dropped, and the peer repeats it.
    pub(super) fn queue(&mut self, listener: Filter, exchange: Exchange, keys: &[Key]) {
        let (phase, patience) = (exchange.phase, exchange.pace.patience());
        let backlog = self.backlog(listener);
        if backlog.waiting.len() == backlog.room {
            return;
        }
        let id = self.open(Exchange {
            listener: Some(listener),
            ..exchange
        });
        self.enter(id, phase, Some(patience));
        keys.iter().for_each(|&key| self.file(id, key));
        let backlog = self.backlog(listener);
        backlog.waiting.push_back(id);
        let waker = backlog.waker.clone();
        self.woken.extend(waker);
    }
}
