//! One end of a connection.

use std::task::Waker;
use std::time::Duration;

use uhca_cm::{Event, Failure, State};

use super::agent::IdHandle;
use super::convert::attributes;
use crate::error::Result;
use crate::qp_state::QpState;
use crate::verbs::{Attributes, Connected, Endpoint, Qp, TO_READY};

/// One end of a connection, from its REQ to its time-wait.
///
/// It does not own its QP. Dropping it [hangs up](Connection::hang_up).
#[doc(alias = "rdma_cm_id")]
pub struct Connection(pub(crate) IdHandle);

impl Connection {
    /// Waits until the peer is ready, makes `qp` ready to send, and returns the peer's private
    /// data. It takes the [`Event::Replied`] or [`Event::Established`] that it waits for.
    ///
    /// After [`Error::TimedOut`](crate::Error::TimedOut) it can be called again.
    pub fn establish<T: Connected>(&self, qp: &mut Qp<T>, timeout: Duration) -> Result<Vec<u8>> {
        self.check_qp(qp)?;
        let outcome = self.0.wait(timeout, |cm_id| {
            let ready = cm_id.ready_data.clone().map(Ok);
            let ended = matches!(cm_id.state, State::TimeWait | State::Closed);
            let failure = (cm_id.failure.clone()).or(ended.then_some(Failure::Ended));
            failure.map(Err).or(ready)
        })?;
        let private_data = outcome?;
        let (state, params) = self.0.with(|cm_id| {
            let awaited =
                |event: &Event| matches!(event, Event::Replied(_) | Event::Established(_));
            cm_id.events.retain(|event| !awaited(event));
            (cm_id.state, cm_id.params.clone())
        });
        match qp.query()?.0 {
            QpState::ReadyToSend if state != State::RepReceived => {}
            QpState::ReadyToReceive if state != State::RepReceived => {
                let to = QpState::ReadyToSend;
                qp.modify(to, &attributes(&params, &[to]))?;
            }
            _ => qp.connect_with(&Endpoint::default(), &attributes(&params, &TO_READY))?,
        }
        self.confirm(&[])?;
        Ok(private_data)
    }

    /// The attributes with which a caller moves the QP to the state `to`: `Init` at any time, and
    /// `ReadyToReceive` and `ReadyToSend` once the peer has replied or been accepted.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn attributes(&self, to: QpState) -> Result<Attributes> {
        self.0.with(|cm_id| match cm_id.state {
            State::ReqSent if to != QpState::Init => Err(Failure::NoReplyYet.into()),
            State::TimeWait | State::Closed => {
                Err(cm_id.failure.clone().unwrap_or(Failure::Ended).into())
            }
            _ => Ok(attributes(&cm_id.params, &[to])),
        })
    }

    /// Sends the RTU, which says that our QP is ready, with up to 224 bytes of private data.
    ///
    /// At the end that accepted, it sends nothing, and says that a packet has come from the peer.
    /// The CM sees that packet for itself unless the QP is already ready to send.
    #[doc(alias("rdma_establish", "rdma_notify"))]
    pub fn confirm(&self, private_data: &[u8]) -> Result<()> {
        Ok(self.0.drive(|cm, id| cm.confirm(id, private_data))?)
    }

    /// Moves `qp` to [`QpState::Error`], which flushes its requests, and calls [`Self::hang_up`].
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect<T: Connected>(&self, qp: &mut Qp<T>, private_data: &[u8]) -> Result<()> {
        self.check_qp(qp)?;
        self.0.drive(|cm, id| cm.check_hang_up(id, private_data))?;
        qp.modify(QpState::Error, &Attributes::default())?;
        self.hang_up(private_data)
    }

    /// Sends a DREQ, with up to 220 bytes of private data, and returns at once. The peer's DREP
    /// comes as [`Event::Disconnected`]. If the peer's DREQ came first, this sends the DREP.
    ///
    /// A connection that is not yet established is rejected, with up to 148 bytes.
    #[doc(alias = "rdma_disconnect")]
    pub fn hang_up(&self, private_data: &[u8]) -> Result<()> {
        Ok(self.0.drive(|cm, id| cm.hang_up(id, private_data))?)
    }

    /// Whether both ends have been ready, and ours has not hung up. Its events may not say so yet.
    pub fn is_established(&self) -> bool {
        let state = self.0.with(|cm_id| cm_id.state);
        matches!(state, State::Established | State::DreqReceived)
    }

    /// Takes the oldest event, without waiting.
    pub fn take(&self) -> Option<Event> {
        self.0.take(|cm_id| cm_id.events.pop_front())
    }

    /// Waits for an event, or fails with [`Error::TimedOut`](crate::Error::TimedOut).
    #[doc(alias = "rdma_get_cm_event")]
    pub fn wait(&self, timeout: Duration) -> Result<Event> {
        self.0.wait(timeout, |cm_id| cm_id.events.pop_front())
    }

    /// Has `waker` woken once for each event, queued or new. It must not wait for the device.
    pub fn set_waker(&self, waker: Waker) {
        self.0.set_waker(waker, |cm_id| cm_id.events.len());
    }

    fn check_qp<T: Connected>(&self, qp: &Qp<T>) -> Result<()> {
        self.0.agent.context.require_own(qp.context(), "QP")?;
        Ok(self.0.with(|cm_id| cm_id.check_qp(qp.qpn()))?)
    }
}

impl_debug!(Connection, |connection| {
    qpn: connection.0.with(|cm_id| cm_id.params.qp.qpn),
    state: connection.0.with(|cm_id| cm_id.state)
});
