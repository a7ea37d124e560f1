//! One end of a connection.

use std::fmt;
use std::task::Waker;
use std::time::Duration;

use super::agent::{Held, Line};
use super::machine::Phase;
use super::{Event, Failure, QpInfo, ServiceId, Terms};
use crate::verbs::TO_READY;
use crate::{Attributes, Connected, Device, Endpoint, PathRecord, Qp, QpState, Qpn, Result};

/// One end of a connection, from its request to its time-wait.
///
/// It does not own its QP. Dropping it [hangs up](Connection::hang_up).
pub struct Connection(pub(super) Held);

impl Device {
    /// Asks the port at the end of `path` to connect `qp` to `service`, with up to 92 bytes of
    /// private data. It returns at once; see [`Connection::establish`].
    pub fn connect(
        &self,
        path: &PathRecord,
        service: ServiceId,
        qp: impl Into<QpInfo>,
        private_data: &[u8],
        terms: &Terms,
    ) -> Result<Connection> {
        let (line, qp) = (Line::along(self, path)?, qp.into());
        let id = line.act(|machine| machine.connect(path, service, qp, private_data, terms))?;
        Ok(Connection(Held { line, id }))
    }
}

impl Connection {
    /// Waits until the peer is ready, makes `qp` ready to send, and returns the peer's private
    /// data. It takes the [`Event::Replied`] or [`Event::Established`] that it waits for.
    ///
    /// After [`Error::TimedOut`](crate::Error::TimedOut) it can be called again.
    pub fn establish<T: Connected>(&self, qp: &mut Qp<T>, timeout: Duration) -> Result<Vec<u8>> {
        self.check_qp(qp)?;
        let outcome = self.0.wait(timeout, |exchange| {
            let ready = exchange.go_ahead.clone().map(Ok);
            let ended = matches!(exchange.phase, Phase::TimeWait | Phase::Closed);
            let failure = (exchange.failure.clone()).or(ended.then_some(Failure::Ended));
            failure.map(Err).or(ready)
        })?;
        let private_data = outcome?;
        let (phase, agreement) = self.0.look(|exchange| {
            let awaited =
                |event: &Event| matches!(event, Event::Replied(_) | Event::Established(_));
            exchange.events.retain(|event| !awaited(event));
            (exchange.phase, exchange.agreement.clone())
        });
        match qp.query()?.0 {
            QpState::ReadyToSend if phase != Phase::ReplyReceived => {}
            QpState::ReadyToReceive if phase != Phase::ReplyReceived => {
                let to = QpState::ReadyToSend;
                qp.modify(to, &agreement.attributes(&[to]))?;
            }
            _ => qp.connect_with(&Endpoint::default(), &agreement.attributes(&TO_READY))?,
        }
        self.confirm(&[])?;
        Ok(private_data)
    }

    /// The attributes with which a caller moves the QP to the state `to`: `Init` at any time, and
    /// `ReadyToReceive` and `ReadyToSend` once the peer has replied or been accepted.
    pub fn attributes(&self, to: QpState) -> Result<Attributes> {
        self.0.look(|exchange| match exchange.phase {
            Phase::RequestSent if to != QpState::Init => Err(Failure::NoReplyYet.into()),
            Phase::TimeWait | Phase::Closed => {
                Err(exchange.failure.clone().unwrap_or(Failure::Ended).into())
            }
            _ => Ok(exchange.agreement.attributes(&[to])),
        })
    }

    /// Tells a peer that has replied that our QP is ready, with up to 224 bytes of private data.
    ///
    /// At the end that accepted, it sends nothing, and says that a packet has come from the peer.
    /// The manager sees that for itself unless the QP is already ready to send.
    pub fn confirm(&self, private_data: &[u8]) -> Result<()> {
        self.0.act(|machine, id| machine.confirm(id, private_data))
    }

    /// Moves `qp` to [`QpState::Error`], which flushes its requests, and
    /// [hangs up](Connection::hang_up).
    pub fn disconnect<T: Connected>(&self, qp: &mut Qp<T>, private_data: &[u8]) -> Result<()> {
        self.check_qp(qp)?;
        self.0
            .act(|machine, id| machine.check_farewell(id, private_data))?;
        qp.modify(QpState::Error, &Attributes::default())?;
        self.hang_up(private_data)
    }

    /// Ends the connection, with up to 220 bytes of private data, and returns at once. The peer's
    /// agreement comes as [`Event::Disconnected`]. After that event, this is our agreement.
    ///
    /// A connection that is not yet established is rejected, with up to 148 bytes.
    pub fn hang_up(&self, private_data: &[u8]) -> Result<()> {
        self.0.act(|machine, id| machine.hang_up(id, private_data))
    }

    /// Whether both ends have been ready, and ours has not hung up. Its events may not say so yet.
    pub fn is_established(&self) -> bool {
        let phase = self.0.look(|exchange| exchange.phase);
        matches!(phase, Phase::Established | Phase::DisconnectReceived)
    }

    /// Takes the oldest event, without waiting.
    pub fn take(&self) -> Option<Event> {
        self.0.take(|exchange| exchange.events.pop_front())
    }

    /// Waits for an event, or fails with [`Error::TimedOut`](crate::Error::TimedOut).
    pub fn wait(&self, timeout: Duration) -> Result<Event> {
        self.0.wait(timeout, |exchange| exchange.events.pop_front())
    }

    /// Has `waker` woken once for each event, those that wait already included. It must not wait
    /// for the device.
    pub fn set_waker(&self, waker: Waker) {
        self.0.set_waker(waker, |exchange| exchange.events.len());
    }

    fn check_qp<T: Connected>(&self, qp: &Qp<T>) -> Result<()> {
        self.0.line.device.0.require_own(qp.hca(), "QP")?;
        let (own, given) = (self.qpn(), qp.qpn());
        if own != given {
            return Err(Failure::WrongQp { own, given }.into());
        }
        Ok(())
    }

    fn qpn(&self) -> Qpn {
        self.0.look(|exchange| exchange.agreement.qp.qpn)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("qpn", &self.qpn())
            .field("phase", &self.0.look(|exchange| exchange.phase))
            .finish()
    }
}
