//! A service, and the requests and lookups that come for it.

use std::fmt;
use std::net::IpAddr;
use std::task::Waker;
use std::time::Duration;

use uhca_ib_wire::mad::capability;

use super::agent::{Held, Line};
use super::machine::{Filter, Id, Machine};
use super::{Connection, Offer, QpInfo, RejectReason, ServiceId, SidrStatus, Terms};
use crate::{Attributes, Connected, Device, Qp, QpState, Qpn, Result};

/// Takes the requests and lookups for one service on one port.
///
/// Dropping it refuses those that have not been taken, and leaves the others alone.
pub struct Listener {
    line: Line,
    filter: Filter,
}

impl Device {
    /// Listens for `service` on `port`. Up to `backlog` requests, at most 65,536, wait to be taken.
    /// More go unanswered, and their senders try again.
    pub fn listen(&self, port: u8, service: ServiceId, backlog: u32) -> Result<Listener> {
        self.listen_at(port, service, None, backlog)
    }

    /// As [`Device::listen`], for only those whose [`IpHeader`](super::IpHeader) has the
    /// `destination`, if one is given. A wildcard stands for its family. Listeners that take
    /// nothing in common can share a service.
    pub fn listen_at(
        &self,
        port: u8,
        service: ServiceId,
        destination: Option<IpAddr>,
        backlog: u32,
    ) -> Result<Listener> {
        let line = Line::new(self, port)?;
        let filter = Filter {
            service,
            destination,
        };
        line.look(|machine| machine.listen(filter, backlog))?;
        let listener = Listener { line, filter };
        (listener.line.port).offer(capability::IS_CM, true)?;
        Ok(listener)
    }
}

impl Listener {
    /// Takes the oldest request or lookup, without waiting.
    pub fn take(&self) -> Option<Incoming> {
        let id = self.line.take(|machine| self.next(machine))?;
        Some(self.hold(id))
    }

    /// Waits for one, or fails with [`Error::TimedOut`](crate::Error::TimedOut).
    pub fn wait(&self, timeout: Duration) -> Result<Incoming> {
        let id = self.line.wait(timeout, |machine| self.next(machine))?;
        Ok(self.hold(id))
    }

    /// Has `waker` woken once for each, those that wait already included. It must not wait for the
    /// device.
    ///
    /// No waking is in vain: from now on one whose sender gives up is still taken, and an answer to
    /// it fails.
    pub fn set_waker(&self, waker: Waker) {
        let waiting = self.replace_waker(Some(waker.clone()));
        (0..waiting).for_each(|_| waker.wake_by_ref());
    }

    /// Says how many wait. The former waker's drop may run anything, so that comes after the lock.
    fn replace_waker(&self, waker: Option<Waker>) -> usize {
        let (waiting, _former) = self.line.look(|machine| {
            let backlog = machine.backlog(self.filter);
            let former = std::mem::replace(&mut backlog.waker, waker);
            (backlog.waiting.len(), former)
        });
        waiting
    }

    fn next(&self, machine: &mut Machine) -> Option<Id> {
        machine.backlog(self.filter).waiting.pop_front()
    }

    fn hold(&self, id: Id) -> Incoming {
        let line = self.line.clone();
        let held = Held { line, id };
        let offer = held.look(|exchange| exchange.agreement.peer.clone());
        Incoming { held, offer }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.replace_waker(None);
        (self.line).act(|machine| machine.stop_listening(self.filter));
    }
}

/// A request for a connection or, if its [`Kind`](super::Kind) is `Ud`, a lookup.
///
/// Dropping it refuses it, and so does an answer that fails.
pub struct Incoming {
    held: Held,
    offer: Offer,
}

impl Incoming {
    /// Who asks, and what it says.
    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// Makes a new or reset `qp` ready to receive from the peer, and [replies](Incoming::reply).
    /// Post its first receives before this. See [`Connection::establish`].
    pub fn accept<T: Connected>(
        self,
        qp: &mut Qp<T>,
        private_data: &[u8],
        terms: &Terms,
    ) -> Result<Connection> {
        self.held.line.device.0.require_own(qp.hca(), "QP")?;
        let info = QpInfo::from(&*qp);
        // A reply that cannot be sent must not cost the caller a QP.
        let draft = |machine: &mut Machine, id| machine.draft_reply(id, info, private_data, terms);
        let (_, agreement) = self.held.act(draft)?;
        let states = [QpState::Init, QpState::ReadyToReceive];
        qp.go_through(&states, &agreement.attributes(&states))?;
        self.reply(info, private_data, terms)
    }

    /// The attributes with which a caller who will reply with `terms` moves its QP to the state
    /// `to`: `Init`, `ReadyToReceive` or `ReadyToSend`.
    pub fn attributes(&self, to: QpState, terms: &Terms) -> Attributes {
        let agreement = self.held.look(|exchange| exchange.agreement.clone());
        agreement.under(terms).attributes(&[to])
    }

    /// Accepts a request for a QP that is ready to receive, with up to 196 bytes of private data.
    pub fn reply(
        self,
        qp: impl Into<QpInfo>,
        private_data: &[u8],
        terms: &Terms,
    ) -> Result<Connection> {
        let qp = qp.into();
        (self.held).act(|machine, id| machine.reply(id, qp, private_data, terms))?;
        Ok(Connection(self.held))
    }

    /// Answers a lookup with a UD QP, its Q_Key, and up to 136 bytes of private data.
    pub fn answer(self, qpn: Qpn, qkey: u32, private_data: &[u8]) -> Result<()> {
        let found = SidrStatus::FOUND;
        (self.held).act(|machine, id| machine.answer_lookup(id, found, qpn, qkey, private_data))
    }

    /// Refuses it, with up to 148 bytes of private data, or 136 for a lookup.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        (self.held).act(|machine, id| machine.turn_down(id, RejectReason::BY_PROGRAM, private_data))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("port", &self.line.port.number)
            .field("service", &self.filter.service)
            .finish()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.offer).finish()
    }
}
