//! Shared receive queues: their commands, and the SRQ limit event.

use uhca_fw_cmds::context::SrqContext;
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::icm::Object;

use super::Resources;
use crate::card::memory::Denied;
use crate::card::receive_queue::{Receive, ReceiveRing};
use crate::card::refusal::{Answer, check_field, check_unused, not_handed_over};
use crate::card::seeded::RecordOwner;

pub struct Srq {
    context: SrqContext,
    pub ring: ReceiveRing,
    pub users: u32,
}

impl Resources {
    pub fn sw2hw_srq(&mut self, number: u32, context: SrqContext) -> Answer<()> {
        let index = self.index(Object::Srq, number);
        self.check_available(Object::Srq, index, self.srqs.contains_key(&index))?;
        self.check_pd(context.pd)?;
        let limits = &self.spec.limits;
        let fits = limits.features.srq && context.log_entries <= limits.log_srq_depth;
        check_field(fits, "log_entries", &context)?;
        self.check_records(None, context.record)?;
        let ring = ReceiveRing::of_srq(self, number, &context);
        self.guard_queue(Object::Srq, ring.name);
        self.memory.count_queue(ring.buffer, 1);
        self.watch_record(ring.record, RecordOwner::SharedReceives(number));
        let srq = Srq {
            context,
            ring,
            users: 0,
        };
        self.srqs.insert(index, Box::new(srq));
        Ok(())
    }

    pub fn srq(&mut self, number: u32) -> Option<&mut Srq> {
        self.srqs
            .get_mut(&self.index(Object::Srq, number))
            .map(Box::as_mut)
    }

    pub fn query_srq(&mut self, number: u32) -> Answer<SrqContext> {
        Ok(self.srq(number).ok_or_else(not_handed_over)?.context)
    }

    pub fn arm_srq(&mut self, number: u32, limit: u64) -> Answer<()> {
        let srq = self.srq(number).ok_or_else(not_handed_over)?;
        check_field(limit < srq.ring.entries.into(), "limit", &limit)?;
        srq.context.limit = limit as u16;
        Ok(())
    }

    pub fn hw2sw_srq(&mut self, number: u32) -> Answer<SrqContext> {
        check_unused(self.srq(number).map_or(0, |srq| srq.users))?;
        let srq = self.srqs.remove(&self.index(Object::Srq, number));
        let srq = srq.ok_or_else(not_handed_over)?;
        self.unguard_queue(Object::Srq, number);
        self.memory.count_queue(srq.ring.buffer, -1);
        Ok(srq.context)
    }

    /// Lends an SRQ to `work`, beside the other resources.
    pub fn with_srq<T>(
        &mut self,
        number: u32,
        work: impl FnOnce(&mut Srq, &mut Self) -> T,
    ) -> Option<T> {
        let index = self.index(Object::Srq, number);
        let mut srqs = std::mem::take(&mut self.srqs);
        let result = srqs.get_mut(&index).map(|srq| work(srq, self));
        self.srqs = srqs;
        result
    }

    pub fn prefetch_shared(&mut self, number: u32) {
        self.with_srq(number, |srq, res| srq.ring.prefetch(res));
    }

    pub fn take_shared(&mut self, number: u32, into: &mut Option<Receive>) -> Result<(), Denied> {
        let taken = self.with_srq(number, |srq, res| {
            if (srq.ring.take(res, into)?).is_some_and(|left| left < srq.context.limit) {
                srq.context.limit = 0;
                res.raise_async_event(EventKind::SRQ_LIMIT, number);
            }
            Ok(())
        });
        taken.unwrap_or(Ok(()))
    }
}
