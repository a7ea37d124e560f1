//! Events: what the program is told of each note on its channel.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use uhca::Error;
use uhca::cm::{self, Failure, Found, Offer, RejectReason};

use super::abi::*;
use super::channel::{Channel, News};
use super::field::PORT_NUM;
use super::id::{Id, Phase, Stage, State};
use crate::boundary::{Errno, HandleTable, Object, Result, Unacked};
use crate::ibverbs;
use crate::sync::PerProcess;

static EVENTS: PerProcess<HandleTable> = PerProcess::new();

pub type Event = Object<rdma_cm_event, Loan>;

/// What an event keeps until it is acknowledged.
pub struct Loan {
    _private_data: Vec<u8>,
    /// The id whose destruction waits for that. For a request it is the listener.
    unacked: Unacked,
}

/// An event in the making.
pub struct Draft {
    pub c: rdma_cm_event,
    private_data: Vec<u8>,
}

impl Draft {
    pub fn new(event: c_uint, status: c_int) -> Self {
        let c = rdma_cm_event {
            event,
            status,
            ..Default::default()
        };
        let private_data = Vec::new();
        Self { c, private_data }
    }

    fn saying(self, private_data: Vec<u8>) -> Self {
        Self {
            private_data,
            ..self
        }
    }

    /// The depths are as our end would give them.
    fn offering(mut self, offer: &Offer) -> Self {
        self.c.param.conn = rdma_conn_param {
            responder_resources: offer.initiator_depth,
            initiator_depth: offer.responder_resources,
            flow_control: offer.flow_control.into(),
            retry_count: offer.retries,
            rnr_retry_count: offer.rnr_retries,
            srq: offer.qp.uses_srq.into(),
            qp_num: offer.qp.qpn.get(),
            ..Default::default()
        };
        self
    }

    fn finish(mut self, id: &Id) -> Arc<Event> {
        if self.c.id.is_null() {
            self.c.id = id.c();
        }
        if !self.private_data.is_empty() {
            // Both kinds of parameters start with these.
            self.c.param.conn.private_data = self.private_data.as_ptr().cast();
            self.c.param.conn.private_data_len = self.private_data.len() as u8;
        }
        let loan = Loan {
            _private_data: self.private_data,
            unacked: id.unacked.clone(),
        };
        EVENTS.get().insert(self.c, loan)
    }
}

impl Event {
    /// The next event, which stays until it is acknowledged.
    pub fn take(channel: &Channel) -> Option<Arc<Self>> {
        std::iter::from_fn(|| channel.pop(|note| note)).find_map(|note| {
            let id = note.id.upgrade()?;
            let mut state = id.state();
            if !std::ptr::eq(&*id.channel(), channel) {
                // Another thread has just migrated it.
                id.report(note.news);
                return None;
            }
            let draft = id.describe(&mut state, note.news)?;
            id.unacked.add();
            Some(draft.finish(&id))
        })
    }

    pub fn acknowledge(c: *mut rdma_cm_event) -> Result {
        let event: Arc<Self> = EVENTS.get().remove(c)?;
        event.unacked.clone().ack(1);
        Ok(())
    }
}

impl Id {
    /// Acts on `news`. `None` if there is nothing to tell after all.
    fn describe(&self, state: &mut State, news: News) -> Option<Draft> {
        match (news, &state.stage) {
            (_, Stage::Destroyed) => None,
            (News::Resolved(route), _) => Some(self.resolved(state, &route)),
            (News::Routed(route), _) => {
                self.show_route(&route);
                Some(Draft::new(RDMA_CM_EVENT_ROUTE_RESOLVED, 0))
            }
            (News::Failed(event, Errno(code)), _) => Some(Draft::new(event, -code)),
            (News::Joined(serial, outcome), _) => self.joined(state, serial, outcome),
            (News::Woken, Stage::Listening(listeners)) => {
                let (port, request) = listeners.take()?;
                let mut draft = Draft::new(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
                if !self.is_datagram() {
                    draft = draft.offering(request.offer());
                }
                let (id, private_data) = self.adopt(state, port, request).ok()?;
                (draft.c.id, draft.c.listen_id) = (id.c(), self.c());
                Some(draft.saying(private_data))
            }
            (News::Woken, Stage::LookingUp(lookup)) => {
                let outcome = lookup.outcome()?;
                self.finish(state);
                Some(self.looked_up(outcome))
            }
            (News::Woken, Stage::Connected(link)) => {
                let event = link.connection.take()?;
                self.happened(state, event)
            }
            (News::Woken, _) => None,
        }
    }

    fn looked_up(&self, outcome: uhca::Result<Found>) -> Draft {
        match outcome {
            Ok(found) => {
                let mut draft = Draft::new(RDMA_CM_EVENT_ESTABLISHED, 0);
                draft.c.param.ud = rdma_ud_param {
                    ah_attr: ibverbs::address_of(&found.path, self.get(PORT_NUM)),
                    qp_num: found.qpn.get(),
                    qkey: found.qkey,
                    ..Default::default()
                };
                draft.saying(found.private_data)
            }
            Err(Error::Connection(Failure::NotFound {
                status,
                private_data,
                ..
            })) => Draft::new(RDMA_CM_EVENT_UNREACHABLE, status.0.into()).saying(private_data),
            Err(_) => Draft::new(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        }
    }

    fn happened(&self, state: &mut State, event: cm::Event) -> Option<Draft> {
        if let cm::Event::Replied(mut offer) = event {
            // A reply does not repeat them.
            offer.retries = 0;
            state.terms.responder_resources = offer.initiator_depth;
            let draft = self.replied(state).offering(&offer);
            return Some(draft.saying(offer.private_data));
        }
        let Stage::Connected(link) = &mut state.stage else {
            return None;
        };
        let draft = match event {
            cm::Event::Established(_) => Draft::new(RDMA_CM_EVENT_ESTABLISHED, 0),
            cm::Event::Disconnected(_) => Draft::new(RDMA_CM_EVENT_DISCONNECTED, 0),
            cm::Event::TimeWaitOver => Draft::new(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
            cm::Event::Failed(failure) => {
                tracing::warn!("{failure}");
                failed(failure, link.phase)
            }
            _ => return None,
        };
        match draft.c.event {
            RDMA_CM_EVENT_ESTABLISHED => link.phase = Phase::Established,
            RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_TIMEWAIT_EXIT => link.phase = Phase::Ended,
            _ => self.finish(state),
        }
        if draft.c.event == RDMA_CM_EVENT_REJECTED {
            self.fail_qp();
        }
        Some(draft)
    }

    /// Lets go of its connection or lookup, so that no other event follows.
    pub fn finish(&self, state: &mut State) {
        state.stage = Stage::Done;
        self.forget(|news| matches!(news, News::Woken));
    }

    fn replied(&self, state: &mut State) -> Draft {
        if self.qp().is_none() {
            return Draft::new(RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        }
        let Err(Errno(code)) = self.establish(state) else {
            return Draft::new(RDMA_CM_EVENT_ESTABLISHED, 0);
        };
        self.fail_qp();
        // This refuses the reply.
        self.finish(state);
        Draft::new(RDMA_CM_EVENT_CONNECT_ERROR, -code)
    }
}

fn failed(failure: Failure, phase: Phase) -> Draft {
    let rejected = |reason: RejectReason| Draft::new(RDMA_CM_EVENT_REJECTED, reason.0.into());
    match failure {
        Failure::Rejected {
            reason,
            private_data,
            ..
        } => rejected(reason).saying(private_data),
        Failure::Stale { .. } => rejected(RejectReason::STALE),
        _ if phase == Phase::Starting => Draft::new(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        _ => Draft::new(RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT),
    }
}
