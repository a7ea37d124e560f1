//! Service ID resolution (SIDR), which finds the UD QP of a service, from either side.

use uhca_ib_wire::Qpn;
use uhca_ib_wire::cm::{Message, RejectReason, ServiceId, SidrRep, SidrReq, SidrStatus};

use crate::cm_id::{Key, Retry};
use crate::error::Result;
use crate::params::padded;
use crate::{
    CmId, CmMad, ConnectionManager, Failure, LocalId, PeerParams, PrimaryPath, QpInfo, QpParams,
    QpType, SidrReply, State, Terms,
};

/// The status of a SIDR REP that stands for a REJ's `reason`.
pub fn status_for(reason: RejectReason) -> SidrStatus {
    match reason {
        RejectReason::INVALID_SERVICE => SidrStatus::INVALID_SERVICE,
        _ => SidrStatus::BY_CONSUMER,
    }
}

impl ConnectionManager {
    /// Asks the port at the end of `record` which UD QP offers `service`.
    pub fn send_sidr_req(
        &mut self,
        record: &PrimaryPath,
        service: ServiceId,
        data: &[u8],
        terms: &Terms,
    ) -> Result<LocalId> {
        terms.check()?;
        let private_data = padded(data)?;
        let transaction = self.random.u64(..);
        let id = self.insert(CmId {
            service,
            peer: record.peer,
            transaction,
            retry: Retry::of(terms),
            ..Default::default()
        });
        let req = SidrReq {
            id,
            pkey: record.pkey,
            service,
            private_data,
        };
        self.send_with_retry(id, State::SidrReqSent, req.into());
        Ok(id)
    }

    pub(crate) fn on_sidr_req(&mut self, mad: &CmMad, req: &SidrReq) {
        let key = Key::SidrReq(mad.peer.path.dlid, req.id);
        if let Some(&id) = self.index.get(&key) {
            if let Some(Message::SidrRep(sent)) = self.cm_id(id).last_sent {
                self.respond(mad, sent);
            }
            return;
        }
        let listener = match self.listener_for(req.service, &req.private_data) {
            Ok(listener) => listener,
            Err(reason) => {
                let rep = SidrRep {
                    id: req.id,
                    status: status_for(reason),
                    service: req.service,
                    ..Default::default()
                };
                return self.respond(mad, rep);
            }
        };
        let qp = QpInfo::default().kind(QpType::Ud);
        let peer = PeerParams {
            qp,
            path: mad.peer.path,
            private_data: req.private_data.into(),
            ..Default::default()
        };
        let cm_id = CmId {
            state: State::SidrReqReceived,
            params: QpParams {
                qp,
                peer,
                ..self.initial_params(&mad.peer)
            },
            service: req.service,
            peer: mad.peer,
            remote_id: req.id,
            transaction: mad.transaction,
            // A SIDR REQ does not say how long its sender waits.
            retry: Retry::of(&Terms::default()),
            ..Default::default()
        };
        self.enqueue(listener, cm_id, &[key]);
    }

    /// Answers a SIDR REQ.
    pub fn send_sidr_rep(
        &mut self,
        id: LocalId,
        status: SidrStatus,
        qpn: Qpn,
        qkey: u32,
        data: &[u8],
    ) -> Result<()> {
        self.require_transport(id, QpType::Ud)?;
        let cm_id = self.cm_id(id);
        cm_id.require(State::SidrReqReceived)?;
        let rep = SidrRep {
            id: cm_id.remote_id,
            status,
            qpn,
            service: cm_id.service,
            qkey,
            private_data: padded(data)?,
        };
        self.send(id, rep);
        self.enter_time_wait(id);
        Ok(())
    }

    pub(crate) fn on_sidr_rep(&mut self, rep: &SidrRep) {
        let id = rep.id;
        if self.state_of(id, 0) != Some(State::SidrReqSent) {
            return;
        }
        self.enter_time_wait(id);
        let (cm_id, private_data) = (self.cm_id(id), rep.private_data.into());
        if rep.status != SidrStatus::FOUND {
            let failure = Failure::NotFound {
                service: cm_id.service,
                status: rep.status,
                private_data,
            };
            return self.fail(id, failure);
        }
        cm_id.found = Some(SidrReply {
            path: cm_id.peer.path,
            qpn: rep.qpn,
            qkey: rep.qkey,
            private_data,
        });
        self.wake(id);
    }
}
