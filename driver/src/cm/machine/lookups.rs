//! Service-ID resolution: one question and one answer, from either side.

use uhca_ib_wire::cm::{Message, SidrRep, SidrReq};

use super::{Exchange, Id, Key, Letter, Machine, Pace, Phase, manager_at, padded};
use crate::cm::terms::Agreement;
use crate::cm::{Failure, Found, Kind, Offer, QpInfo, RejectReason, ServiceId, SidrStatus, Terms};
use crate::{PathRecord, Qpn, Result};

/// How a lookup is refused for what would be a request's `reason`.
pub(super) fn status_for(reason: RejectReason) -> SidrStatus {
    match reason {
        RejectReason::INVALID_SERVICE => SidrStatus::INVALID_SERVICE,
        _ => SidrStatus::BY_PROGRAM,
    }
}

impl Machine {
    pub fn look_up(
        &mut self,
        record: &PathRecord,
        service: ServiceId,
        data: &[u8],
        terms: &Terms,
    ) -> Result<Id> {
        terms.check()?;
        let private_data = padded(data)?;
        let transaction = self.random.u64(..);
        let id = self.open(Exchange {
            service,
            peer: manager_at(record),
            transaction,
            pace: Pace::of(terms),
            ..Default::default()
        });
        let lookup = SidrReq {
            id,
            pkey: record.pkey,
            service,
            private_data,
        };
        self.insist(id, Phase::LookupSent, lookup);
        Ok(id)
    }

    pub(super) fn on_lookup(&mut self, letter: &Letter, lookup: &SidrReq) {
        let key = Key::Lookup(letter.peer.path.dlid, lookup.id);
        if let Some(&id) = self.index.get(&key) {
            if let Some(Message::SidrRep(said)) = self.exchange(id).last {
                self.answer(letter, said);
            }
            return;
        }
        let listener = match self.listener_for(lookup.service, &lookup.private_data) {
            Ok(listener) => listener,
            Err(reason) => {
                let unknown = SidrRep {
                    id: lookup.id,
                    status: status_for(reason),
                    service: lookup.service,
                    ..Default::default()
                };
                return self.answer(letter, unknown);
            }
        };
        let qp = QpInfo::default().kind(Kind::Ud);
        let peer = Offer {
            qp,
            path: letter.peer.path,
            private_data: lookup.private_data.into(),
            ..Default::default()
        };
        let exchange = Exchange {
            phase: Phase::LookupReceived,
            agreement: Agreement {
                qp,
                peer,
                ..self.draft(&letter.peer)
            },
            service: lookup.service,
            peer: letter.peer,
            peer_id: lookup.id,
            transaction: letter.transaction,
            // A lookup does not say how long its sender waits.
            pace: Pace::of(&Terms::default()),
            ..Default::default()
        };
        self.queue(listener, exchange, &[key]);
    }

    pub fn answer_lookup(
        &mut self,
        id: Id,
        status: SidrStatus,
        qpn: Qpn,
        qkey: u32,
        data: &[u8],
    ) -> Result<()> {
        self.require_kind(id, Kind::Ud)?;
        self.expect(id, Phase::LookupReceived)?;
        let exchange = self.exchange(id);
        let reply = SidrRep {
            id: exchange.peer_id,
            status,
            qpn,
            service: exchange.service,
            qkey,
            private_data: padded(data)?,
        };
        self.say(id, reply);
        self.end(id);
        Ok(())
    }

    pub(super) fn on_lookup_reply(&mut self, reply: &SidrRep) {
        let id = reply.id;
        if self.phase_of(id, 0) != Some(Phase::LookupSent) {
            return;
        }
        self.end(id);
        let (exchange, private_data) = (self.exchange(id), reply.private_data.into());
        if reply.status != SidrStatus::FOUND {
            let failure = Failure::NotFound {
                service: exchange.service,
                status: reply.status,
                private_data,
            };
            return self.fail(id, failure);
        }
        exchange.found = Some(Found {
            path: exchange.peer.path,
            qpn: reply.qpn,
            qkey: reply.qkey,
            private_data,
        });
        self.wake(id);
    }
}
