//! Shared receive queues.

use std::sync::Arc;

use uhca_fw_cmds::trace::Kind;
use uhca_fw_cmds::wqe::{CONTROL_BYTES, PostedRecord, SrqLink};
use uhca_fw_cmds::{Family, Layout, PAGE_BYTES};

use super::context::Context;
use super::cq::WqeIndex;
use super::pd::Pd;
use crate::error::Result;
use crate::hca::SrqId;
use crate::pci::{DmaRing, DoorbellRecord};
use crate::queue::{Reason, Refused, ScatterLists, SharedProducer, SharedSlots, Sink};
use crate::uverbs::{Handle, Kept, srq_geometry};

/// A queue of receives for any number of QPs. Each completes in the CQ of the QP that takes it.
#[doc(alias = "ibv_srq")]
pub struct Srq {
    family: Family,
    ring: DmaRing<CONTROL_BYTES>,
    slots: SharedProducer,
    posted: u32,
    record: DoorbellRecord,
    lists: ScatterLists,
    pub(super) shared: Arc<SharedSrq>,
}

/// What an SRQ's QPs keep alive.
pub(crate) struct SharedSrq {
    /// First, so that the card lets go of the queue before its buffers are freed.
    _kept: Kept,
    pub handle: Handle,
    pub slots: Arc<SharedSlots>,
    pub wqe_index: WqeIndex,
    pub number: u32,
    pub context: Arc<Context>,
}

impl Pd {
    /// Makes a shared receive queue for at least `depth` receives, of up to `max_sge` each.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&self, depth: u32, max_sge: u32) -> Result<Srq> {
        let (ucontext, family) = (self.ucontext(), self.ucontext().family());
        let geometry = srq_geometry(&ucontext.facts, depth, max_sge)?;
        let buffer = ucontext.pci.memory.allocate(geometry.bytes(), PAGE_BYTES)?;
        // The card may read unposted WQEs, so all are linked and terminated before it has them.
        let ring = geometry.cells(&buffer, 0, 0);
        (0..geometry.entries)
            .for_each(|index| link(family, &ring, index, (index + 1) % geometry.entries));
        let cells = geometry.cells(&buffer, 0, CONTROL_BYTES);
        let lists = ScatterLists::new(cells, max_sge, self.context().id);
        lists.terminate();

        let (control, mut kept) = (&ucontext.control, Kept::of(self.clone()));
        let (queue, finish) = ucontext
            .provider
            .prepare_srq(self.handle(), &buffer, &mut kept)?;
        let (handle, abi) = control.create_srq(self.handle(), queue, depth, max_sge)?;
        let (handle, number) = (kept.keep_handle(control, handle), abi.srqn);
        let record = finish(number);

        let slots = SharedProducer::new(lists.ring());
        let wqe_index = WqeIndex::new(0, geometry.entries, geometry.stride);
        let shared = Arc::new(SharedSrq {
            _kept: kept,
            handle,
            slots: slots.slots().clone(),
            wqe_index,
            number,
            context: self.context().clone(),
        });
        Ok(Srq {
            family,
            ring,
            slots,
            posted: 0,
            record: DoorbellRecord::new(&record),
            lists: lists.traced(&ucontext.pci.tracer, Kind::SharedReceive, number, || {
                geometry.cells(&buffer, 0, 0)
            }),
            shared,
        })
    }
}

impl Srq {
    /// The SRQ's name in events.
    pub fn id(&self) -> SrqId {
        SrqId(self.shared.number)
    }

    /// How many receives can be posted and not completed.
    pub fn depth(&self) -> u32 {
        self.ring.count() - 1
    }

    /// Posts one receive, whose completion carries `wr_id`.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post(&mut self, sink: impl Sink, wr_id: u64) -> Result<(), Refused> {
        SrqBatch(self).receive(sink, wr_id)
    }

    /// Posts what `add` adds, and tells the card of it all at once. No receive can be taken back.
    #[inline(always)]
    pub fn post_several<R>(&mut self, add: impl FnOnce(&mut SrqBatch<'_>) -> R) -> R {
        add(&mut SrqBatch(self))
    }

    /// Asks for one [`Event::SrqLimit`](crate::Event::SrqLimit), when a message leaves fewer than
    /// `limit` receives. With 0, asks for none.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&mut self, limit: u32) -> Result<()> {
        self.shared
            .context
            .control()
            .arm_srq(self.shared.handle, limit)
    }

    /// Asks the card for the limit, which is 0 once its event has come.
    #[doc(alias = "ibv_query_srq")]
    pub fn limit(&self) -> Result<u32> {
        self.shared.context.control().query_srq(self.shared.handle)
    }
}

/// The receives of one [`Srq::post_several`].
pub struct SrqBatch<'a>(&'a mut Srq);

impl SrqBatch<'_> {
    /// Adds a receive, whose completion carries `wr_id`.
    #[inline(always)]
    pub fn receive<S: Sink>(&mut self, sink: S, wr_id: u64) -> Result<(), Refused> {
        let srq = &mut *self.0;
        let relink = |from, to| link(srq.family, &srq.ring, from, to);
        let Some(free_slot) = srq.slots.free_slot((!S::IS_QUICK).then_some(relink)) else {
            return Err(Refused::new(Reason::QueueFull, sink));
        };
        let slot = srq.lists.write(free_slot.list, sink, wr_id)?;
        free_slot.post(slot);
        srq.posted = srq.posted.wrapping_add(1);
        Ok(())
    }
}

/// Tells the card, even in a panic: the receives have their slots already.
impl Drop for SrqBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let posted = PostedRecord {
            count: self.0.posted as u16,
            ..Default::default()
        };
        self.0.record.release(posted.encode());
    }
}

fn link(family: Family, ring: &DmaRing<CONTROL_BYTES>, index: u32, next: u32) {
    let link = SrqLink::to(family, next, ring.stride() as u32);
    ring.at(index).store(0, link.encode_for(family));
}

impl_debug!(Srq, |srq| { id: srq.id(), depth: srq.depth() });
