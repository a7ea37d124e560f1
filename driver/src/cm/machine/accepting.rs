//! The side that takes requests, and accepts them.

use std::time::Duration;

use uhca_ib_wire::cm::{Rep, Req, Rtu, Subject, TransportCode};

use super::ending::refusal;
use super::requesting::receipt;
use super::{Exchange, Id, Key, Letter, Machine, Pace, Phase, padded};
use crate::cm::terms::{Agreement, time_of};
use crate::cm::{Event, Failure, Kind, Offer, QpInfo, RejectReason, Terms};
use crate::{Gid, GlobalRoute, Lid, Mtu, Path, Qpn, Result};

/// The timer code of the time that our receipts ask for: 69 s, as rdma_cm's do.
pub(super) const SERVICE_TIME: u8 = 24;

impl Pace {
    /// The longest that a peer goes on repeating a message, if it gets our receipt.
    pub(super) fn patience(self) -> Duration {
        (self.interval + time_of(SERVICE_TIME)) * (u32::from(self.repeats) + 1)
    }
}

impl Machine {
    pub(super) fn on_request(&mut self, letter: &Letter, request: &Req, own_gid: Gid) {
        let peer_id = request.local_id;
        let keys = [
            Key::Request(request.guid, peer_id),
            Key::PeerQp(request.guid, request.qpn),
        ];
        let refusal = |reason: RejectReason| refusal(0, peer_id, Subject::REQUEST, reason);
        if let Some(&id) = self.index.get(&keys[0]) {
            let phase = self.exchange(id).phase;
            return match phase {
                Phase::RequestReceived => {
                    self.answer(letter, receipt(id, peer_id, Subject::REQUEST))
                }
                Phase::ReplySent => self.repeat(id),
                Phase::TimeWait if self.was_refused(id) => self.repeat(id),
                Phase::TimeWait => self.answer(letter, refusal(RejectReason::STALE)),
                _ => {}
            };
        }
        let listener = self.listener_for(request.service, &request.private_data);
        match listener.and_then(|it| Ok((it, self.consider(letter, request, own_gid)?))) {
            Err(reason) => self.answer(letter, refusal(reason)),
            Ok(_) if self.end_stale(keys[1]) => self.answer(letter, refusal(RejectReason::STALE)),
            Ok((listener, agreement)) => {
                let exchange = Exchange {
                    phase: Phase::RequestReceived,
                    agreement,
                    service: request.service,
                    peer: letter.peer,
                    peer_id,
                    transaction: letter.transaction,
                    pace: Pace {
                        interval: time_of(request.local_response_time),
                        repeats: request.message_retries,
                    },
                    ..Default::default()
                };
                self.queue(listener, exchange, &keys);
            }
        }
    }

    /// The most that we could agree to, or why the request is of no use to any listener.
    fn consider(
        &mut self,
        letter: &Letter,
        request: &Req,
        own_gid: Gid,
    ) -> Result<Agreement, RejectReason> {
        let require = |holds: bool, reason: RejectReason| holds.then_some(()).ok_or(reason);
        let kind = match (request.transport, request.extended_transport) {
            (TransportCode::RC, 0) => Kind::Rc,
            (TransportCode::UC, 0) => Kind::Uc,
            _ => return Err(RejectReason::INVALID_TRANSPORT),
        };
        require(request.remote_gid == own_gid, RejectReason::INVALID_GID)?;
        let path = way_back(request, &letter.peer.path);
        let is_a_port = (Lid(1)..=Lid::LAST_UNICAST).contains(&path.dlid);
        require(is_a_port, RejectReason::INVALID_LID)?;
        let mtu = Mtu::from_code(request.mtu).filter(|&mtu| mtu <= self.card.max_mtu);
        require(mtu.is_some(), RejectReason::INVALID_MTU)?;

        let qp = QpInfo::default().kind(kind);
        let draft = self.draft(&letter.peer);
        Ok(Agreement {
            qp,
            peer: Offer {
                qp: qp.qpn(request.qpn).uses_srq(request.srq),
                guid: request.guid,
                gid: request.local_gid,
                path,
                responder_resources: request.responder_resources,
                initiator_depth: request.initiator_depth,
                retries: request.retries,
                rnr_retries: request.rnr_retries,
                flow_control: request.flow_control,
                private_data: request.private_data.into(),
            },
            mtu,
            sq_psn: request.psn,
            responder_resources: draft.responder_resources.min(request.initiator_depth),
            initiator_depth: draft.initiator_depth.min(request.responder_resources),
            round_trip: request.ack_timeout,
            ..draft
        })
    }

    /// Refuses a request or lookup that a QP of the kind `given` cannot serve.
    pub(super) fn require_kind(&mut self, id: Id, given: Kind) -> Result<()> {
        let needed = self.exchange(id).agreement.qp.kind;
        if needed == given {
            return Ok(());
        }
        self.turn_down(id, RejectReason::INVALID_TRANSPORT, &[])?;
        Err(Failure::WrongKind { needed, given }.into())
    }

    /// The reply that would accept a request, and what that would agree to.
    pub fn draft_reply(
        &mut self,
        id: Id,
        qp: QpInfo,
        data: &[u8],
        terms: &Terms,
    ) -> Result<(Rep, Agreement)> {
        terms.check()?;
        let private_data = padded(data)?;
        self.require_kind(id, qp.kind)?;
        self.expect(id, Phase::RequestReceived)?;
        self.check_free(qp)?;
        let exchange = self.exchange(id);
        let (remote_id, agreement) = (exchange.peer_id, exchange.agreement.clone().under(terms));
        let reply = Rep {
            local_id: id,
            remote_id,
            qpn: qp.qpn,
            psn: agreement.rq_psn,
            responder_resources: agreement.responder_resources,
            initiator_depth: agreement.initiator_depth,
            ack_delay: self.card.ack_delay,
            failover: Rep::NO_FAILOVER,
            flow_control: terms.gives_credits(qp),
            rnr_retries: terms.rnr_retries,
            srq: qp.uses_srq,
            guid: self.card.guid,
            private_data,
        };
        Ok((reply, Agreement { qp, ..agreement }))
    }

    pub fn reply(&mut self, id: Id, qp: QpInfo, data: &[u8], terms: &Terms) -> Result<()> {
        let (reply, agreement) = self.draft_reply(id, qp, data, terms)?;
        self.exchange(id).agreement = agreement;
        self.file(id, Key::OwnQp(qp.qpn));
        self.insist(id, Phase::ReplySent, reply);
        Ok(())
    }

    pub(super) fn on_ready(&mut self, ready: &Rtu) {
        if self.phase_of(ready.remote_id, ready.local_id) == Some(Phase::ReplySent) {
            self.establish(ready.remote_id, &ready.private_data);
        }
    }

    /// A QP that is only ready to receive has got a packet, so its peer must have had our reply.
    pub fn on_first_packet(&mut self, qpn: Qpn) {
        if let Some(&id) = self.index.get(&Key::OwnQp(qpn))
            && self.exchange(id).phase == Phase::ReplySent
        {
            self.establish(id, &[]);
        }
    }

    pub(super) fn establish(&mut self, id: Id, data: &[u8]) {
        self.enter(id, Phase::Established, None);
        let exchange = self.exchange(id);
        (exchange.last, exchange.go_ahead) = (None, Some(data.into()));
        self.report(id, Event::Established(data.into()));
    }
}

/// The path of a request, seen from our end. `arrival` is the way back for its message.
fn way_back(request: &Req, arrival: &Path) -> Path {
    let global = (!request.subnet_local).then(|| {
        GlobalRoute::default()
            .dgid(request.local_gid)
            .hop_limit(request.hop_limit)
            .traffic_class(request.traffic_class)
            .flow_label(request.flow_label)
    });
    match request.local_lid {
        Lid::PERMISSIVE if global.is_some() => arrival.global(global),
        lid => arrival.dlid(lid).sl(request.sl).global(global),
    }
}
