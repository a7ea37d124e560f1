//! The passive side: a listener, and the REQs and SIDR REQs that come for it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use uhca_cm::{ConnectionManager, Filter, LocalId, PeerParams, QpInfo, Terms};
use uhca_ib_wire::Qpn;
use uhca_ib_wire::cm::{RejectReason, SidrStatus};
use uhca_ib_wire::mad::capability;

use super::agent::{AgentHandle, IdHandle};
use super::connection::Connection;
use super::convert::attributes;
use crate::error::Result;
use crate::qp_state::QpState;
use crate::verbs::{Attributes, Connected, Context, Qp};

/// Takes the requests and lookups for one service on one port.
///
/// Dropping it refuses those that have not been taken, and leaves the others alone.
#[doc(alias = "rdma_cm_id")]
pub struct Listener {
    agent: AgentHandle,
    filter: Filter,
}

impl Listener {
    pub(crate) fn new(
        context: &Arc<Context>,
        port: u8,
        filter: Filter,
        backlog: u32,
    ) -> Result<Self> {
        let agent = AgentHandle::new(context, port)?;
        agent.with(|cm| cm.listen(filter, backlog))?;
        let listener = Listener { agent, filter };
        (listener.agent.port).set_capabilities(capability::IS_CM, true)?;
        Ok(listener)
    }

    /// Takes the oldest request or lookup, without waiting.
    pub fn take(&self) -> Option<Incoming> {
        let id = self.agent.take(|cm| self.next(cm))?;
        Some(self.incoming(id))
    }

    /// Waits for a request or lookup, or fails with [`Error::TimedOut`](crate::Error::TimedOut).
    #[doc(alias = "rdma_get_request")]
    pub fn wait(&self, timeout: Duration) -> Result<Incoming> {
        let id = self.agent.wait(timeout, |cm| self.next(cm))?;
        Ok(self.incoming(id))
    }

    /// Has `waker` woken once for each request, queued or new. It must not wait for the device.
    ///
    /// So that every waking finds a request, from now on one whose sender gives up is still taken,
    /// and an answer to it fails.
    pub fn set_waker(&self, waker: Waker) {
        let waiting = self.replace_waker(Some(waker.clone()));
        (0..waiting).for_each(|_| waker.wake_by_ref());
    }

    /// Returns the backlog's length. The old waker's drop may run anything, so it follows the lock.
    fn replace_waker(&self, waker: Option<Waker>) -> usize {
        let (waiting, _former) = self.agent.with(|cm| {
            let backlog = cm.backlog(self.filter);
            let former = std::mem::replace(&mut backlog.waker, waker);
            (backlog.waiting.len(), former)
        });
        waiting
    }

    fn next(&self, cm: &mut ConnectionManager) -> Option<LocalId> {
        cm.backlog(self.filter).waiting.pop_front()
    }

    fn incoming(&self, id: LocalId) -> Incoming {
        let agent = self.agent.clone();
        let handle = IdHandle { agent, id };
        let offer = handle.with(|cm_id| cm_id.params.peer.clone());
        Incoming { handle, offer }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.replace_waker(None);
        (self.agent).drive(|cm| cm.stop_listening(self.filter));
    }
}

/// A connect request (REQ) or, if its [`QpType`](super::QpType) is `Ud`, a lookup (SIDR REQ).
///
/// Dropping it refuses it, and so does an answer that fails.
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct Incoming {
    handle: IdHandle,
    offer: PeerParams,
}

impl Incoming {
    /// The peer's parameters and private data.
    pub fn offer(&self) -> &PeerParams {
        &self.offer
    }

    /// Makes a new or reset `qp` ready to receive from the peer, and [replies](Incoming::reply).
    /// Post its first receives before this. See [`Connection::establish`].
    #[doc(alias = "rdma_accept")]
    pub fn accept<T: Connected>(
        self,
        qp: &mut Qp<T>,
        private_data: &[u8],
        terms: &Terms,
    ) -> Result<Connection> {
        let context = &self.handle.agent.context;
        context.require_own(qp.context(), "QP")?;
        let info = QpInfo::from(&*qp);
        // A reply that cannot be sent must not cost the caller a QP.
        let prepare =
            |cm: &mut ConnectionManager, id| cm.prepare_rep(id, info, private_data, terms);
        let (_, params) = self.handle.drive(prepare)?;
        let states = [QpState::Init, QpState::ReadyToReceive];
        qp.modify_through(&states, &attributes(&params, &states))?;
        self.reply(info, private_data, terms)
    }

    /// The attributes with which a caller who will reply with `terms` moves its QP to the state
    /// `to`: `Init`, `ReadyToReceive` or `ReadyToSend`.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn attributes(&self, to: QpState, terms: &Terms) -> Attributes {
        let params = self.handle.with(|cm_id| cm_id.params.clone());
        attributes(&params.with_terms(terms), &[to])
    }

    /// Sends the REP for a QP that is ready to receive, with up to 196 bytes of private data.
    pub fn reply(
        self,
        qp: impl Into<QpInfo>,
        private_data: &[u8],
        terms: &Terms,
    ) -> Result<Connection> {
        let qp = qp.into();
        (self.handle).drive(|cm, id| cm.reply(id, qp, private_data, terms))?;
        Ok(Connection(self.handle))
    }

    /// Sends the SIDR REP for a lookup: a UD QP, its Q_Key, and up to 136 bytes of private data.
    pub fn answer(self, qpn: Qpn, qkey: u32, private_data: &[u8]) -> Result<()> {
        let found = SidrStatus::FOUND;
        Ok((self.handle).drive(|cm, id| cm.send_sidr_rep(id, found, qpn, qkey, private_data))?)
    }

    /// Refuses it, with up to 148 bytes of private data, or 136 for a lookup.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        Ok((self.handle).drive(|cm, id| cm.reject(id, RejectReason::BY_CONSUMER, private_data))?)
    }
}

impl_debug!(Listener, |listener| {
    port: listener.agent.port.number,
    service: listener.filter.service
});

impl_debug!(Incoming, |incoming| incoming.offer);
