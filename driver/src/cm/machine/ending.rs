//! The ways in which an exchange ends, and what is remembered of it.

use uhca_ib_wire::cm::{Drep, Dreq, Message, Rej, Subject};

use super::lookups::status_for;
use super::{Id, Key, Letter, MOST_REMEMBERED, Machine, Phase, check_length, padded};
use crate::cm::terms::time_of;
use crate::cm::{Event, Failure, RejectReason};
use crate::{Guid, Qpn, Result};

const GUID_BYTES: usize = size_of::<Guid>();

pub(super) fn refusal(local_id: Id, remote_id: u32, subject: Subject, reason: RejectReason) -> Rej {
    Rej {
        local_id,
        remote_id,
        subject,
        reason,
        ..Default::default()
    }
}

impl Machine {
    /// Refuses a request or a lookup.
    pub fn turn_down(&mut self, id: Id, reason: RejectReason, data: &[u8]) -> Result<()> {
        if self.exchange(id).phase == Phase::LookupReceived {
            return self.answer_lookup(id, status_for(reason), Qpn::default(), 0, data);
        }
        self.expect(id, Phase::RequestReceived)?;
        self.refuse(id, reason, padded(data)?);
        Ok(())
    }

    /// Tells the peer that a connection in the making is not to be.
    pub(super) fn refuse(&mut self, id: Id, reason: RejectReason, private_data: [u8; 148]) {
        let (guid, exchange) = (self.card.guid, self.exchange(id));
        let subject = match exchange.phase {
            Phase::RequestReceived => Subject::REQUEST,
            Phase::ReplyReceived => Subject::REPLY,
            _ => Subject::OTHER,
        };
        let mut reject = Rej {
            private_data,
            ..refusal(id, exchange.peer_id, subject, reason)
        };
        // We may not know the peer's name for the connection, so it must find that by ours.
        if reason == RejectReason::TIMEOUT {
            reject.detail[..GUID_BYTES].copy_from_slice(&guid.0.to_be_bytes());
            reject.detail_bytes = GUID_BYTES as u8;
        }
        self.say(id, reject);
        self.end(id);
    }

    pub(super) fn was_refused(&self, id: Id) -> bool {
        matches!(self.exchanges[&id].last, Some(Message::Rej(_)))
    }

    pub(super) fn on_reject(&mut self, reject: &Rej) {
        let by_our_name = self.phase_of(reject.remote_id, reject.local_id);
        let by_its_name = || {
            let guid = Guid(u64::from_be_bytes(*reject.detail.first_chunk()?));
            let id = self.index.get(&Key::Request(guid, reject.local_id));
            id.copied()
                .filter(|_| reject.reason == RejectReason::TIMEOUT)
        };
        let Some(id) = by_our_name.map(|_| reject.remote_id).or_else(by_its_name) else {
            return;
        };
        let exchange = self.exchange(id);
        if let Phase::RequestSent
        | Phase::RequestReceived
        | Phase::ReplySent
        | Phase::ReplyReceived
        | Phase::Established
        | Phase::DisconnectSent = exchange.phase
        {
            let failure = Failure::Rejected {
                service: exchange.service,
                reason: reject.reason,
                private_data: reject.private_data.into(),
            };
            self.end(id);
            self.fail(id, failure);
        }
    }

    /// Fails if [`Machine::hang_up`] would, for the length of `data`.
    pub fn check_farewell(&mut self, id: Id, data: &[u8]) -> Result<()> {
        let room = match self.exchange(id).phase {
            Phase::Established => Dreq::default().private_data.len(),
            Phase::DisconnectReceived => Drep::default().private_data.len(),
            Phase::DisconnectSent | Phase::TimeWait | Phase::Closed => return Ok(()),
            _ => Rej::default().private_data.len(),
        };
        check_length(data, room)
    }

    /// Ends a connection from whatever phase it is in.
    pub fn hang_up(&mut self, id: Id, data: &[u8]) -> Result<()> {
        let exchange = self.exchange(id);
        let (local_id, remote_id) = (id, exchange.peer_id);
        match exchange.phase {
            Phase::RequestSent => self.refuse(id, RejectReason::TIMEOUT, padded(data)?),
            Phase::ReplySent | Phase::ReplyReceived => {
                self.refuse(id, RejectReason::BY_PROGRAM, padded(data)?)
            }
            Phase::RequestReceived | Phase::LookupReceived => {
                self.turn_down(id, RejectReason::BY_PROGRAM, data)?
            }
            Phase::Established => {
                let disconnect = Dreq {
                    local_id,
                    remote_id,
                    remote_qpn: exchange.agreement.peer.qp.qpn,
                    private_data: padded(data)?,
                };
                self.exchange(id).transaction = self.random.u64(..);
                self.free_qps(id);
                self.insist(id, Phase::DisconnectSent, disconnect);
            }
            Phase::DisconnectReceived => {
                let disconnected = Drep {
                    local_id,
                    remote_id,
                    private_data: padded(data)?,
                };
                self.say(id, disconnected);
                self.end(id);
            }
            Phase::LookupSent => self.end(id),
            Phase::DisconnectSent | Phase::TimeWait | Phase::Closed => {}
        }
        Ok(())
    }

    pub(super) fn on_disconnect(&mut self, letter: &Letter, disconnect: &Dreq) {
        let id = disconnect.remote_id;
        let agreed = Drep {
            local_id: id,
            remote_id: disconnect.local_id,
            ..Default::default()
        };
        let Some(phase) = self.phase_of(id, disconnect.local_id) else {
            return self.answer(letter, agreed);
        };
        let exchange = self.exchange(id);
        if exchange.agreement.qp.qpn != disconnect.remote_qpn {
            return;
        }
        let event = Event::Disconnected(disconnect.private_data.into());
        match phase {
            Phase::ReplySent | Phase::ReplyReceived | Phase::Established => {
                exchange.transaction = letter.transaction;
                if phase == Phase::ReplySent {
                    self.establish(id, &[]);
                }
                self.free_qps(id);
                self.enter(id, Phase::DisconnectReceived, None);
                self.report(id, event);
            }
            // The two have crossed, and each is as good as the other's answer.
            Phase::DisconnectSent => {
                self.answer(letter, agreed);
                self.end(id);
                self.report(id, event);
            }
            Phase::TimeWait | Phase::Closed => match exchange.last {
                Some(Message::Drep(said)) => self.answer(letter, said),
                _ => self.answer(letter, agreed),
            },
            _ => {}
        }
    }

    pub(super) fn on_disconnected(&mut self, disconnected: &Drep) {
        let id = disconnected.remote_id;
        if self.phase_of(id, disconnected.local_id) == Some(Phase::DisconnectSent) {
            self.end(id);
            self.report(id, Event::Disconnected(disconnected.private_data.into()));
        }
    }

    /// A peer that offers `peer_qp` anew has forgotten any exchange that we have with it. This
    /// ends such an exchange, and says whether a QP of ours may still be sending to that one.
    pub(super) fn end_stale(&mut self, peer_qp: Key) -> bool {
        let Some(&id) = self.index.get(&peer_qp) else {
            return false;
        };
        let phase = self.exchange(id).phase;
        if phase == Phase::Established {
            self.hang_up(id, &[]).ok();
        } else {
            self.refuse(id, RejectReason::STALE, [0; _]);
            self.fail(id, Failure::Expired);
        }
        phase != Phase::RequestReceived
    }

    pub(super) fn on_timeout(&mut self, id: Id) {
        let exchange = self.exchange(id);
        let unanswered = Failure::Unanswered {
            lid: exchange.peer.path.dlid,
            tries: exchange.pace.repeats + 1,
        };
        match exchange.phase {
            Phase::RequestSent | Phase::ReplySent => {
                self.refuse(id, RejectReason::TIMEOUT, [0; _]);
                self.fail(id, unanswered);
            }
            Phase::DisconnectSent | Phase::LookupSent => {
                self.end(id);
                self.fail(id, unanswered);
            }
            Phase::RequestReceived | Phase::LookupReceived => {
                self.end(id);
                self.fail(id, Failure::Expired);
            }
            _ => self.close(id),
        }
    }

    /// Says why an exchange has ended. If no listener has taken it yet, none will, unless one has
    /// been woken for it.
    pub(super) fn fail(&mut self, id: Id, failure: Failure) {
        let exchange = self.exchange(id);
        exchange.failure = Some(failure.clone());
        let listener = exchange.listener;
        self.report(id, Event::Failed(failure));
        if let Some(backlog) = listener.and_then(|it| self.backlogs.get_mut(&it))
            && backlog.waker.is_none()
            && let Some(place) = backlog.waiting.iter().position(|&other| other == id)
        {
            backlog.waiting.remove(place);
            self.release(id);
        }
    }

    /// Waits out the packets of a connection, or the repeats of a message that we have answered.
    pub(super) fn end(&mut self, id: Id) {
        self.free_qps(id);
        let exchange = self.exchange(id);
        let wait = match exchange.phase {
            Phase::RequestReceived | Phase::LookupReceived => exchange.pace.patience(),
            _ => time_of(exchange.agreement.round_trip),
        };
        self.enter(id, Phase::TimeWait, Some(wait));
    }

    fn free_qps(&mut self, id: Id) {
        self.unfile(id, |key| matches!(key, Key::OwnQp(_) | Key::PeerQp(..)));
    }

    fn close(&mut self, id: Id) {
        self.unfile(id, |_| true);
        self.enter(id, Phase::Closed, None);
        self.report(id, Event::TimeWaitOver);
        if self.exchange(id).released {
            self.exchanges.remove(&id);
            self.remembered -= 1;
        }
    }

    /// The exchange's handle is gone: it is ended, and in time forgotten.
    pub fn release(&mut self, id: Id) {
        // Only private data can make this fail.
        self.hang_up(id, &[]).ok();
        self.remembered += 1;
        let exchange = self.exchange(id);
        exchange.released = true;
        if exchange.phase == Phase::Closed || self.remembered > MOST_REMEMBERED {
            self.close(id);
        }
    }
}
