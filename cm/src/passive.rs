//! The passive side: it takes the REQ, sends the REP, and waits for the RTU.

use uhca_ib_wire::cm::{MessageCode, RejectReason, Rep, Req, Rtu, TransportCode};
use uhca_ib_wire::{Gid, GlobalRoute, Lid, Mtu, Path, Qpn};

use crate::active::mra;
use crate::cm_id::{Key, Retry};
use crate::error::Result;
use crate::params::{padded, timer_duration};
use crate::teardown::rej;
use crate::{
    CmId, CmMad, ConnectionManager, Event, Failure, LocalId, PeerParams, QpInfo, QpParams, QpType,
    State, Terms,
};

impl ConnectionManager {
    pub(crate) fn on_req(&mut self, mad: &CmMad, req: &Req, own_gid: Gid) {
        let remote_id = req.local_id;
        let key = Key::Req(req.guid, remote_id);
        let remote_qp = Key::RemoteQp(req.guid, req.qpn);
        let rej = |reason| rej(0, remote_id, MessageCode::REQUEST, reason);
        if let Some(&id) = self.index.get(&key) {
            return match self.cm_ids[&id].state {
                State::ReqReceived => self.respond(mad, mra(id, remote_id, MessageCode::REQUEST)),
                State::RepSent => self.resend(id),
                State::TimeWait if self.has_sent_rej(id) => self.resend(id),
                State::TimeWait => self.respond(mad, rej(RejectReason::STALE)),
                _ => {}
            };
        }
        let listener = self.listener_for(req.service, &req.private_data);
        match listener.and_then(|it| Ok((it, self.check_req(mad, req, own_gid)?))) {
            Err(reason) => self.respond(mad, rej(reason)),
            Ok(_) if self.end_stale(remote_qp) => self.respond(mad, rej(RejectReason::STALE)),
            Ok((listener, params)) => {
                let cm_id = CmId {
                    state: State::ReqReceived,
                    params,
                    service: req.service,
                    peer: mad.peer,
                    remote_id,
                    transaction: mad.transaction,
                    retry: Retry {
                        timeout: timer_duration(req.local_response_time),
                        retries: req.message_retries,
                    },
                    ..Default::default()
                };
                self.enqueue(listener, cm_id, &[key, remote_qp]);
            }
        }
    }

    /// Returns the most that we could agree to, or why no listener could use the REQ.
    fn check_req(&mut self, mad: &CmMad, req: &Req, gid: Gid) -> Result<QpParams, RejectReason> {
        let require = |holds: bool, reason| holds.then_some(()).ok_or(reason);
        let kind = match (req.transport, req.extended_transport) {
            (TransportCode::RC, 0) => QpType::Rc,
            (TransportCode::UC, 0) => QpType::Uc,
            _ => return Err(RejectReason::INVALID_TRANSPORT),
        };
        require(req.remote_gid == gid, RejectReason::INVALID_GID)?;
        let path = reverse_path(req, &mad.peer.path);
        require(path.dlid.is_unicast(), RejectReason::INVALID_LID)?;
        let mtu = Mtu::from_code(req.mtu).filter(|&mtu| mtu <= self.local.max_mtu);
        require(mtu.is_some(), RejectReason::INVALID_MTU)?;

        let qp = QpInfo::default().kind(kind);
        let most = self.initial_params(&mad.peer);
        Ok(QpParams {
            qp,
            peer: PeerParams {
                qp: qp.qpn(req.qpn).uses_srq(req.srq),
                guid: req.guid,
                gid: req.local_gid,
                path,
                responder_resources: req.responder_resources,
                initiator_depth: req.initiator_depth,
                retries: req.retries,
                rnr_retries: req.rnr_retries,
                flow_control: req.flow_control,
                private_data: req.private_data.into(),
            },
            mtu,
            sq_psn: req.psn,
            responder_resources: most.responder_resources.min(req.initiator_depth),
            initiator_depth: most.initiator_depth.min(req.responder_resources),
            ack_timeout: req.ack_timeout,
            ..most
        })
    }

    /// Rejects a REQ or SIDR REQ that a QP of the transport `given` cannot serve.
    pub(crate) fn require_transport(&mut self, id: LocalId, given: QpType) -> Result<()> {
        let needed = self.cm_id(id).params.qp.kind;
        if needed == given {
            return Ok(());
        }
        self.reject(id, RejectReason::INVALID_TRANSPORT, &[])?;
        Err(Failure::WrongKind { needed, given }.into())
    }

    /// The REP that [`Self::reply`] would send, and the parameters that it would give `qp`.
    pub fn prepare_rep(
        &mut self,
        id: LocalId,
        qp: QpInfo,
        data: &[u8],
        terms: &Terms,
    ) -> Result<(Rep, QpParams)> {
        terms.check()?;
        let private_data = padded(data)?;
        self.require_transport(id, qp.kind)?;
        let cm_id = &self.cm_ids[&id];
        cm_id.require(State::ReqReceived)?;
        self.check_unconnected(qp.qpn)?;
        let params = cm_id.params.clone().with_terms(terms);
        let rep = Rep {
            local_id: id,
            remote_id: cm_id.remote_id,
            qpn: qp.qpn,
            psn: params.rq_psn,
            responder_resources: params.responder_resources,
            initiator_depth: params.initiator_depth,
            ack_delay: self.local.ack_delay,
            failover: Rep::NO_FAILOVER,
            flow_control: terms.gives_credits(qp),
            rnr_retries: terms.rnr_retries,
            srq: qp.uses_srq,
            guid: self.local.guid,
            private_data,
        };
        Ok((rep, QpParams { qp, ..params }))
    }

    /// Accepts a REQ for `qp`, which is ready to receive, with a REP.
    #[doc(alias = "ib_send_cm_rep")]
    pub fn reply(&mut self, id: LocalId, qp: QpInfo, data: &[u8], terms: &Terms) -> Result<()> {
        let (rep, params) = self.prepare_rep(id, qp, data, terms)?;
        self.cm_id(id).params = params;
        self.add_key(id, Key::LocalQp(qp.qpn));
        self.send_with_retry(id, State::RepSent, rep.into());
        Ok(())
    }

    pub(crate) fn on_rtu(&mut self, rtu: &Rtu) {
        if self.state_of(rtu.remote_id, rtu.local_id) == Some(State::RepSent) {
            self.establish(rtu.remote_id, &rtu.private_data);
        }
    }

    /// Handles COMM_EST: a QP in RTR has received a packet, so its peer must have had our REP.
    #[doc(alias = "ib_cm_notify")]
    pub fn on_comm_est(&mut self, qpn: Qpn) {
        if let Some(&id) = self.index.get(&Key::LocalQp(qpn))
            && self.cm_id(id).state == State::RepSent
        {
            self.establish(id, &[]);
        }
    }

    pub(crate) fn establish(&mut self, id: LocalId, data: &[u8]) {
        self.enter(id, State::Established, None);
        let cm_id = self.cm_id(id);
        (cm_id.last_sent, cm_id.ready_data) = (None, Some(data.into()));
        self.report(id, Event::Established(data.into()));
    }
}

/// The primary path of a REQ, seen from our end. `arrival` is the way back for its MAD.
fn reverse_path(req: &Req, arrival: &Path) -> Path {
    let global = (!req.subnet_local).then(|| {
        GlobalRoute::default()
            .dgid(req.local_gid)
            .hop_limit(req.hop_limit)
            .traffic_class(req.traffic_class)
            .flow_label(req.flow_label)
    });
    match req.local_lid {
        Lid::PERMISSIVE if global.is_some() => arrival.global(global),
        lid => arrival.dlid(lid).sl(req.sl).global(global),
    }
}
