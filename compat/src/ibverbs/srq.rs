//! Shared receive queues.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use super::abi::*;
use super::context::Context;
use super::domain::Pd;
use super::notices::Name;
use crate::boundary::{Errno, Object, Result, Unacked};
use crate::sync::lock;

pub type Srq = Object<ibv_srq, SharedQueue>;

pub struct SharedQueue {
    pub queue: Mutex<uhca::Srq>,
    pub events: Unacked,
    name: Name,
    pub segments: u32,
    _pd: Arc<Pd>,
}

impl Srq {
    /// Makes one, and leaves in `wanted` what it can hold.
    pub fn open(
        context: &Context,
        pd: *mut ibv_pd,
        wanted: &mut ibv_srq_init_attr,
    ) -> Result<*mut ibv_srq> {
        let domain: Arc<Pd> = context.objects.find(pd)?;
        let segments = wanted.attr.max_sge.max(1);
        let queue = domain.create_srq(wanted.attr.max_wr, segments)?;
        (wanted.attr.max_wr, wanted.attr.max_sge) = (queue.depth(), segments);
        let c = ibv_srq {
            context: context.handle(),
            srq_context: wanted.srq_context,
            pd,
            ..Default::default()
        };
        let state = SharedQueue {
            name: Name::Srq(queue.id()),
            queue: Mutex::new(queue),
            events: Unacked::default(),
            segments,
            _pd: domain,
        };
        let srq = context.objects.insert(c, state);
        context.notices.watch(srq.name, srq.c(), &srq.events);
        Ok(srq.c())
    }

    pub fn close(context: &Context, c: *mut ibv_srq) -> Result {
        let srq: Arc<Self> = context.objects.remove_unused(c)?;
        context.notices.forget(srq.name);
        srq.events.wait();
        Ok(())
    }
}

impl SharedQueue {
    pub fn modify(&self, attributes: &ibv_srq_attr, mask: c_int) -> Result {
        // No card can resize one.
        Errno::INVAL.unless(mask & !IBV_SRQ_LIMIT == 0)?;
        if mask != 0 {
            lock(&self.queue).set_limit(attributes.srq_limit)?;
        }
        Ok(())
    }

    pub fn query(&self) -> Result<ibv_srq_attr> {
        let queue = lock(&self.queue);
        Ok(ibv_srq_attr {
            max_wr: queue.depth(),
            max_sge: self.segments,
            srq_limit: queue.limit()?,
        })
    }
}
