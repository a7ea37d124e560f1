//! The side that asks for a connection.

use uhca_ib_wire::cm::{Mra, Rep, Req, Rtu, Subject, TransportCode};

use super::accepting::SERVICE_TIME;
use super::ending::refusal;
use super::{Exchange, Id, Key, Letter, Machine, Pace, Phase, manager_at, padded};
use crate::cm::terms::{Agreement, round_trip, time_of};
use crate::cm::{Event, Failure, Kind, Offer, QpInfo, RejectReason, ServiceId, Terms};
use crate::{Lid, MadAddress, PathRecord, Psn, Result};

impl Machine {
    pub fn connect(
        &mut self,
        record: &PathRecord,
        service: ServiceId,
        qp: QpInfo,
        data: &[u8],
        terms: &Terms,
    ) -> Result<Id> {
        terms.check()?;
        let private_data = padded(data)?;
        let transport = match qp.kind {
            Kind::Rc => TransportCode::RC,
            Kind::Uc => TransportCode::UC,
            given @ Kind::Ud => Err(Failure::WrongKind {
                needed: Kind::Rc,
                given,
            })?,
        };
        self.check_free(qp)?;

        let (card, path, peer) = (self.card, record.path, manager_at(record));
        let agreement = Agreement {
            qp,
            peer: Offer {
                gid: record.route.dgid,
                path,
                retries: terms.retries,
                ..Default::default()
            },
            mtu: Some(record.mtu),
            round_trip: round_trip(record.packet_life, card.ack_delay),
            ..self.draft(&peer)
        }
        .under(terms);
        // Beyond a router a LID means nothing.
        let [local_lid, remote_lid] = match path.global {
            None => [record.slid, path.dlid],
            Some(_) => [Lid::PERMISSIVE; 2],
        };
        let request = Req {
            service,
            guid: card.guid,
            qpn: qp.qpn,
            responder_resources: agreement.responder_resources,
            initiator_depth: agreement.initiator_depth,
            remote_response_time: terms.response_time,
            transport,
            flow_control: terms.gives_credits(qp),
            psn: agreement.rq_psn,
            local_response_time: terms.response_time,
            retries: terms.retries,
            pkey: record.pkey,
            mtu: record.mtu.code(),
            rnr_retries: terms.rnr_retries,
            message_retries: terms.message_retries,
            srq: qp.uses_srq,
            local_lid,
            remote_lid,
            local_gid: record.sgid,
            remote_gid: record.route.dgid,
            flow_label: record.route.flow_label,
            rate: record.rate.map_or(0, |rate| rate.code()),
            traffic_class: record.route.traffic_class,
            hop_limit: record.route.hop_limit,
            sl: path.sl,
            subnet_local: path.global.is_none(),
            ack_timeout: agreement.round_trip,
            private_data,
            ..Default::default()
        };
        let transaction = self.random.u64(..);
        let local_id = self.open(Exchange {
            agreement,
            service,
            peer,
            transaction,
            lifetime: record.packet_life,
            pace: Pace::of(terms),
            ..Default::default()
        });
        self.file(local_id, Key::OwnQp(qp.qpn));
        let request = Req {
            local_id,
            ..request
        };
        self.insist(local_id, Phase::RequestSent, request);
        Ok(local_id)
    }

    /// Our side of an agreement with `peer`, before anyone has asked for less.
    pub(super) fn draft(&mut self, peer: &MadAddress) -> Agreement {
        Agreement {
            port: self.card.port,
            pkey_index: peer.pkey_index,
            rq_psn: Psn::new(self.random.u32(..)),
            responder_resources: self.card.responder_resources,
            initiator_depth: self.card.initiator_depth,
            ..Default::default()
        }
    }

    pub(super) fn check_free(&self, QpInfo { qpn, .. }: QpInfo) -> Result<(), Failure> {
        if self.index.contains_key(&Key::OwnQp(qpn)) {
            return Err(Failure::QpTaken { qpn });
        }
        Ok(())
    }

    pub(super) fn on_receipt(&mut self, receipt: &Mra) {
        let id = receipt.remote_id;
        let awaited = match self.phase_of(id, receipt.local_id) {
            Some(Phase::RequestSent) => Subject::REQUEST,
            Some(Phase::ReplySent) => Subject::REPLY,
            _ => return,
        };
        let exchange = self.exchange(id);
        // Only the first counts, or a peer could keep us waiting for ever.
        if receipt.subject == awaited && exchange.grace.is_none() {
            let grace = time_of(receipt.service_time) + exchange.pace.interval;
            exchange.grace = Some(grace);
            self.set_timer(id, Some(grace));
        }
    }

    pub(super) fn on_reply(&mut self, letter: &Letter, reply: &Rep) {
        let (id, peer_id) = (reply.remote_id, reply.local_id);
        match self.phase_of(id, peer_id) {
            Some(Phase::RequestSent) => self.take_reply(id, reply),
            Some(Phase::ReplyReceived) => {
                self.answer(letter, receipt(id, peer_id, Subject::REPLY));
            }
            Some(Phase::Established) => self.repeat(id),
            Some(Phase::TimeWait) if self.was_refused(id) => self.repeat(id),
            Some(Phase::TimeWait | Phase::Closed) | None => {
                let refusal = refusal(id, peer_id, Subject::REPLY, RejectReason::INVALID_ID);
                self.answer(letter, refusal);
            }
            Some(_) => {}
        }
    }

    fn take_reply(&mut self, id: Id, reply: &Rep) {
        self.enter(id, Phase::ReplyReceived, None);
        self.exchange(id).peer_id = reply.local_id;
        let peer_qp = Key::PeerQp(reply.guid, reply.qpn);
        if self.end_stale(peer_qp) {
            self.refuse(id, RejectReason::STALE, [0; _]);
            return self.fail(id, Failure::Stale { qpn: reply.qpn });
        }
        self.file(id, peer_qp);

        let exchange = self.exchange(id);
        let agreement = &mut exchange.agreement;
        agreement.peer = Offer {
            qp: agreement.qp.qpn(reply.qpn).uses_srq(reply.srq),
            guid: reply.guid,
            responder_resources: reply.responder_resources,
            initiator_depth: reply.initiator_depth,
            rnr_retries: reply.rnr_retries,
            flow_control: reply.flow_control,
            private_data: reply.private_data.into(),
            ..agreement.peer
        };
        agreement.sq_psn = reply.psn;
        agreement.settle_depths();
        agreement.round_trip = round_trip(exchange.lifetime, reply.ack_delay);
        exchange.go_ahead = Some(reply.private_data.into());
        let offer = agreement.peer.clone();
        self.report(id, Event::Replied(offer));
    }

    /// Our QP is ready, and so is the peer's: it has replied, or a packet of its has come.
    pub fn confirm(&mut self, id: Id, data: &[u8]) -> Result<()> {
        let private_data = padded(data)?;
        match self.exchange(id).phase {
            Phase::ReplySent => self.establish(id, &[]),
            Phase::Established | Phase::DisconnectReceived => {}
            _ => {
                self.expect(id, Phase::ReplyReceived)?;
                self.enter(id, Phase::Established, None);
                let ready = Rtu {
                    local_id: id,
                    remote_id: self.exchange(id).peer_id,
                    private_data,
                };
                self.say(id, ready);
            }
        }
        Ok(())
    }
}

/// What a repeated message gets while our program has yet to answer it.
pub(super) fn receipt(local_id: Id, remote_id: u32, subject: Subject) -> Mra {
    Mra {
        local_id,
        remote_id,
        subject,
        service_time: SERVICE_TIME,
    }
}
