//! How a cm_id ends: by REJ, by DREQ and DREP, or by timeout; and its time-wait.

use uhca_ib_wire::cm::{Drep, Dreq, Message, MessageCode, Rej, RejectReason};
use uhca_ib_wire::{Guid, Qpn};

use crate::cm_id::Key;
use crate::error::Result;
use crate::params::{check_length, padded, timer_duration};
use crate::sidr::status_for;
use crate::{CmMad, ConnectionManager, Event, Failure, LocalId, State};

/// The most released cm_ids that are kept, so that a repeated message gets the same answer.
pub const MAX_RELEASED: usize = 4096;
const GUID_BYTES: usize = size_of::<Guid>();

pub fn rej(local_id: LocalId, remote_id: u32, subject: MessageCode, reason: RejectReason) -> Rej {
    Rej {
        local_id,
        remote_id,
        subject,
        reason,
        ..Default::default()
    }
}

impl ConnectionManager {
    /// Rejects a REQ or a SIDR REQ.
    #[doc(alias = "ib_send_cm_rej")]
    pub fn reject(&mut self, id: LocalId, reason: RejectReason, data: &[u8]) -> Result<()> {
        if self.cm_id(id).state == State::SidrReqReceived {
            return self.send_sidr_rep(id, status_for(reason), Qpn::default(), 0, data);
        }
        self.cm_id(id).require(State::ReqReceived)?;
        self.send_rej(id, reason, padded(data)?);
        Ok(())
    }

    /// Ends a connection that is not yet established.
    pub(crate) fn send_rej(&mut self, id: LocalId, reason: RejectReason, data: [u8; 148]) {
        let (guid, cm_id) = (self.local.guid, self.cm_id(id));
        let subject = match cm_id.state {
            State::ReqReceived => MessageCode::REQUEST,
            State::RepReceived => MessageCode::REPLY,
            _ => MessageCode::OTHER,
        };
        let mut rej = rej(id, cm_id.remote_id, subject, reason);
        rej.private_data = data;
        // We may not know the peer's communication ID, so it must go by our GUID and ID.
        if reason == RejectReason::TIMEOUT {
            rej.detail[..GUID_BYTES].copy_from_slice(&guid.0.to_be_bytes());
            rej.detail_bytes = GUID_BYTES as u8;
        }
        self.send(id, rej);
        self.enter_time_wait(id);
    }

    pub(crate) fn has_sent_rej(&self, id: LocalId) -> bool {
        matches!(self.cm_ids[&id].last_sent, Some(Message::Rej(_)))
    }

    pub(crate) fn on_rej(&mut self, rej: &Rej) {
        let by_our_id = self.state_of(rej.remote_id, rej.local_id);
        let by_its_id = || {
            let guid = Guid(u64::from_be_bytes(*rej.detail.first_chunk()?));
            let id = self.index.get(&Key::Req(guid, rej.local_id));
            id.copied().filter(|_| rej.reason == RejectReason::TIMEOUT)
        };
        let Some(id) = by_our_id.map(|_| rej.remote_id).or_else(by_its_id) else {
            return;
        };
        let cm_id = self.cm_id(id);
        if let State::ReqSent
        | State::ReqReceived
        | State::RepSent
        | State::RepReceived
        | State::Established
        | State::DreqSent = cm_id.state
        {
            let failure = Failure::Rejected {
                service: cm_id.service,
                reason: rej.reason,
                private_data: rej.private_data.into(),
            };
            self.enter_time_wait(id);
            self.fail(id, failure);
        }
    }

    /// Fails if `data` is too long for the message that [`Self::hang_up`] would send.
    pub fn check_hang_up(&mut self, id: LocalId, data: &[u8]) -> Result<()> {
        let room = match self.cm_id(id).state {
            State::Established => Dreq::default().private_data.len(),
            State::DreqReceived => Drep::default().private_data.len(),
            State::DreqSent | State::TimeWait | State::Closed => return Ok(()),
            _ => Rej::default().private_data.len(),
        };
        check_length(data, room)
    }

    /// Ends a cm_id with the REJ, DREQ or DREP that its state calls for.
    #[doc(alias("ib_send_cm_dreq", "ib_send_cm_drep"))]
    pub fn hang_up(&mut self, id: LocalId, data: &[u8]) -> Result<()> {
        let cm_id = self.cm_id(id);
        let (local_id, remote_id) = (id, cm_id.remote_id);
        match cm_id.state {
            State::ReqSent => self.send_rej(id, RejectReason::TIMEOUT, padded(data)?),
            State::RepSent | State::RepReceived => {
                self.send_rej(id, RejectReason::BY_CONSUMER, padded(data)?)
            }
            State::ReqReceived | State::SidrReqReceived => {
                self.reject(id, RejectReason::BY_CONSUMER, data)?
            }
            State::Established => {
                let dreq = Dreq {
                    local_id,
                    remote_id,
                    remote_qpn: cm_id.params.peer.qp.qpn,
                    private_data: padded(data)?,
                };
                self.cm_id(id).transaction = self.random.u64(..);
                self.free_qps(id);
                self.send_with_retry(id, State::DreqSent, dreq.into());
            }
            State::DreqReceived => {
                let drep = Drep {
                    local_id,
                    remote_id,
                    private_data: padded(data)?,
                };
                self.send(id, drep);
                self.enter_time_wait(id);
            }
            State::SidrReqSent => self.enter_time_wait(id),
            State::DreqSent | State::TimeWait | State::Closed => {}
        }
        Ok(())
    }

    pub(crate) fn on_dreq(&mut self, mad: &CmMad, dreq: &Dreq) {
        let id = dreq.remote_id;
        let drep = Drep {
            local_id: id,
            remote_id: dreq.local_id,
            ..Default::default()
        };
        let Some(state) = self.state_of(id, dreq.local_id) else {
            return self.respond(mad, drep);
        };
        let cm_id = self.cm_id(id);
        if cm_id.params.qp.qpn != dreq.remote_qpn {
            return;
        }
        let event = Event::Disconnected(dreq.private_data.into());
        match state {
            State::RepSent | State::RepReceived | State::Established => {
                cm_id.transaction = mad.transaction;
                if state == State::RepSent {
                    self.establish(id, &[]);
                }
                self.free_qps(id);
                self.enter(id, State::DreqReceived, None);
                self.report(id, event);
            }
            // Two DREQs have crossed, and each is as good as the other's DREP.
            State::DreqSent => {
                self.respond(mad, drep);
                self.enter_time_wait(id);
                self.report(id, event);
            }
            State::TimeWait | State::Closed => match cm_id.last_sent {
                Some(Message::Drep(sent)) => self.respond(mad, sent),
                _ => self.respond(mad, drep),
            },
            _ => {}
        }
    }

    pub(crate) fn on_drep(&mut self, drep: &Drep) {
        let id = drep.remote_id;
        if self.state_of(id, drep.local_id) == Some(State::DreqSent) {
            self.enter_time_wait(id);
            self.report(id, Event::Disconnected(drep.private_data.into()));
        }
    }

    /// Ends any cm_id that has `remote_qp`, which a peer that offers that QP anew has forgotten.
    /// Returns whether a QP of ours may still be sending to it.
    pub(crate) fn end_stale(&mut self, remote_qp: Key) -> bool {
        let Some(&id) = self.index.get(&remote_qp) else {
            return false;
        };
        let state = self.cm_id(id).state;
        if state == State::Established {
            self.hang_up(id, &[]).ok();
        } else {
            self.send_rej(id, RejectReason::STALE, [0; _]);
            self.fail(id, Failure::Expired);
        }
        state != State::ReqReceived
    }

    pub(crate) fn on_timeout(&mut self, id: LocalId) {
        let cm_id = self.cm_id(id);
        let unanswered = Failure::Unanswered {
            lid: cm_id.peer.path.dlid,
            tries: cm_id.retry.retries + 1,
        };
        match cm_id.state {
            State::ReqSent | State::RepSent => {
                self.send_rej(id, RejectReason::TIMEOUT, [0; _]);
                self.fail(id, unanswered);
            }
            State::DreqSent | State::SidrReqSent => {
                self.enter_time_wait(id);
                self.fail(id, unanswered);
            }
            State::ReqReceived | State::SidrReqReceived => {
                self.enter_time_wait(id);
                self.fail(id, Failure::Expired);
            }
            _ => self.close(id),
        }
    }

    /// Reports why a cm_id has ended. One that is still in a backlog leaves it, unless the listener
    /// has been woken for it.
    pub(crate) fn fail(&mut self, id: LocalId, failure: Failure) {
        let cm_id = self.cm_id(id);
        cm_id.failure = Some(failure.clone());
        let listener = cm_id.listener;
        self.report(id, Event::Failed(failure));
        if let Some(backlog) = listener.and_then(|it| self.backlogs.get_mut(&it))
            && backlog.waker.is_none()
            && let Some(place) = backlog.waiting.iter().position(|&other| other == id)
        {
            backlog.waiting.remove(place);
            self.release(id);
        }
    }

    /// Waits out a connection's packets, or the retries of a request that we have answered.
    pub(crate) fn enter_time_wait(&mut self, id: LocalId) {
        self.free_qps(id);
        let cm_id = self.cm_id(id);
        let wait = match cm_id.state {
            State::ReqReceived | State::SidrReqReceived => cm_id.retry.total_time(),
            _ => timer_duration(cm_id.params.ack_timeout),
        };
        self.enter(id, State::TimeWait, Some(wait));
    }

    fn free_qps(&mut self, id: LocalId) {
        self.remove_keys(id, |key| matches!(key, Key::LocalQp(_) | Key::RemoteQp(..)));
    }

    fn close(&mut self, id: LocalId) {
        self.remove_keys(id, |_| true);
        self.enter(id, State::Closed, None);
        self.report(id, Event::TimeWaitOver);
        if self.cm_id(id).released {
            self.cm_ids.remove(&id);
            self.released -= 1;
        }
    }

    /// Gives up a cm_id, which is hung up and, after its time-wait, removed.
    #[doc(alias = "ib_destroy_cm_id")]
    pub fn release(&mut self, id: LocalId) {
        // Only private data can make this fail.
        self.hang_up(id, &[]).ok();
        self.released += 1;
        let cm_id = self.cm_id(id);
        cm_id.released = true;
        if cm_id.state == State::Closed || self.released > MAX_RELEASED {
            self.close(id);
        }
    }
}
