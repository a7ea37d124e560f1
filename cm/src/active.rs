//! The active side: it sends the REQ, takes the REP, and confirms with an RTU.

use uhca_ib_wire::cm::{MessageCode, Mra, RejectReason, Rep, Req, Rtu, ServiceId, TransportCode};
use uhca_ib_wire::{Lid, MadAddress, Psn, Qpn};

use crate::cm_id::{Key, MRA_TIMEOUT, Retry};
use crate::error::Result;
use crate::params::{local_ack_timeout, padded, timer_duration};
use crate::teardown::rej;
use crate::{
    CmId, CmMad, ConnectionManager, Event, Failure, LocalId, PeerParams, PrimaryPath, QpInfo,
    QpParams, QpType, State, Terms,
};

impl ConnectionManager {
    /// Sends a REQ along `record`, to connect `qp` to `service`.
    #[doc(alias = "ib_send_cm_req")]
    pub fn connect(
        &mut self,
        record: &PrimaryPath,
        service: ServiceId,
        qp: QpInfo,
        data: &[u8],
        terms: &Terms,
    ) -> Result<LocalId> {
        terms.check()?;
        let private_data = padded(data)?;
        let transport = match qp.kind {
            QpType::Rc => TransportCode::RC,
            QpType::Uc => TransportCode::UC,
            given @ QpType::Ud => Err(Failure::WrongKind {
                needed: QpType::Rc,
                given,
            })?,
        };
        self.check_unconnected(qp.qpn)?;

        let (local, path, peer) = (self.local, record.peer.path, record.peer);
        let params = QpParams {
            qp,
            peer: PeerParams {
                gid: record.route.dgid,
                path,
                retries: terms.retries,
                ..Default::default()
            },
            mtu: Some(record.mtu),
            ack_timeout: local_ack_timeout(record.packet_life, local.ack_delay),
            ..self.initial_params(&peer)
        }
        .with_terms(terms);
        // Beyond a router a LID means nothing.
        let [local_lid, remote_lid] = match path.global {
            None => [record.slid, path.dlid],
            Some(_) => [Lid::PERMISSIVE; 2],
        };
        let req = Req {
            service,
            guid: local.guid,
            qpn: qp.qpn,
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            remote_response_time: terms.response_time,
            transport,
            flow_control: terms.gives_credits(qp),
            psn: params.rq_psn,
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
            ack_timeout: params.ack_timeout,
            private_data,
            ..Default::default()
        };
        let transaction = self.random.u64(..);
        let local_id = self.insert(CmId {
            params,
            service,
            peer,
            transaction,
            packet_life: record.packet_life,
            retry: Retry::of(terms),
            ..Default::default()
        });
        self.add_key(local_id, Key::LocalQp(qp.qpn));
        self.send_with_retry(local_id, State::ReqSent, Req { local_id, ..req }.into());
        Ok(local_id)
    }

    /// Our QP's parameters towards `peer`, before either end has asked for less.
    pub(crate) fn initial_params(&mut self, peer: &MadAddress) -> QpParams {
        QpParams {
            port: self.local.port,
            pkey_index: peer.pkey_index,
            rq_psn: Psn::new(self.random.u32(..)),
            responder_resources: self.local.responder_resources,
            initiator_depth: self.local.initiator_depth,
            ..Default::default()
        }
    }

    pub(crate) fn check_unconnected(&self, qpn: Qpn) -> Result<(), Failure> {
        if self.index.contains_key(&Key::LocalQp(qpn)) {
            return Err(Failure::QpTaken { qpn });
        }
        Ok(())
    }

    pub(crate) fn on_mra(&mut self, mra: &Mra) {
        let id = mra.remote_id;
        let awaited = match self.state_of(id, mra.local_id) {
            Some(State::ReqSent) => MessageCode::REQUEST,
            Some(State::RepSent) => MessageCode::REPLY,
            _ => return,
        };
        let cm_id = self.cm_id(id);
        // Only the first counts, or a peer could keep us waiting for ever.
        if mra.subject == awaited && cm_id.mra_wait.is_none() {
            let wait = timer_duration(mra.service_time) + cm_id.retry.timeout;
            cm_id.mra_wait = Some(wait);
            self.set_timer(id, Some(wait));
        }
    }

    pub(crate) fn on_rep(&mut self, mad: &CmMad, rep: &Rep) {
        let (id, remote_id) = (rep.remote_id, rep.local_id);
        match self.state_of(id, remote_id) {
            Some(State::ReqSent) => self.on_first_rep(id, rep),
            Some(State::RepReceived) => self.respond(mad, mra(id, remote_id, MessageCode::REPLY)),
            Some(State::Established) => self.resend(id),
            Some(State::TimeWait) if self.has_sent_rej(id) => self.resend(id),
            Some(State::TimeWait | State::Closed) | None => {
                let reason = RejectReason::INVALID_ID;
                self.respond(mad, rej(id, remote_id, MessageCode::REPLY, reason));
            }
            Some(_) => {}
        }
    }

    fn on_first_rep(&mut self, id: LocalId, rep: &Rep) {
        self.enter(id, State::RepReceived, None);
        self.cm_id(id).remote_id = rep.local_id;
        let remote_qp = Key::RemoteQp(rep.guid, rep.qpn);
        if self.end_stale(remote_qp) {
            self.send_rej(id, RejectReason::STALE, [0; _]);
            return self.fail(id, Failure::Stale { qpn: rep.qpn });
        }
        self.add_key(id, remote_qp);

        let cm_id = self.cm_id(id);
        let params = &mut cm_id.params;
        params.peer = PeerParams {
            qp: params.qp.qpn(rep.qpn).uses_srq(rep.srq),
            guid: rep.guid,
            responder_resources: rep.responder_resources,
            initiator_depth: rep.initiator_depth,
            rnr_retries: rep.rnr_retries,
            flow_control: rep.flow_control,
            private_data: rep.private_data.into(),
            ..params.peer
        };
        params.sq_psn = rep.psn;
        params.negotiate_depths();
        params.ack_timeout = local_ack_timeout(cm_id.packet_life, rep.ack_delay);
        cm_id.ready_data = Some(rep.private_data.into());
        let offer = params.peer.clone();
        self.report(id, Event::Replied(offer));
    }

    /// Sends the RTU. On the passive side it sends nothing, and says that a packet has come.
    #[doc(alias = "ib_send_cm_rtu")]
    pub fn confirm(&mut self, id: LocalId, data: &[u8]) -> Result<()> {
        let private_data = padded(data)?;
        let cm_id = self.cm_id(id);
        match cm_id.state {
            State::RepSent => self.establish(id, &[]),
            State::Established | State::DreqReceived => {}
            _ => {
                cm_id.require(State::RepReceived)?;
                let rtu = Rtu {
                    local_id: id,
                    remote_id: cm_id.remote_id,
                    private_data,
                };
                self.enter(id, State::Established, None);
                self.send(id, rtu);
            }
        }
        Ok(())
    }
}

/// The MRA for a repeated REQ or REP that our program has yet to answer.
pub fn mra(local_id: LocalId, remote_id: u32, subject: MessageCode) -> Mra {
    Mra {
        local_id,
        remote_id,
        subject,
        service_time: MRA_TIMEOUT,
    }
}
