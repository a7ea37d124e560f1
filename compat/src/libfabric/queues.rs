//! An enabled endpoint's QP, and posting to it.

use std::sync::Arc;
use std::task::Waker;

use uhca::{Batch, Qp, QpOptions, RawSpans, Remote, Request, Transport};

use super::abi::*;
use super::cq::{Cq, CqBinding, Posted};
use super::domain::Domain;
use super::eq::EqBinding;
use super::errors::{NO_CQ, NO_EQ, TOO_LONG};
use super::info::{INJECT_BYTES, IOV_LIMIT, Info, TX_CAPS};
use super::name::Name;
use super::requests::{Report, RequestInfo};
use super::sg_list::SgList;
use crate::boundary::Result;

/// The attributes and bindings of either kind of endpoint.
pub struct Setup {
    pub info: Info,
    pub name: Name,
    pub transmit: Option<BoundCq>,
    pub receive: Option<BoundCq>,
    pub events: Option<EqBinding>,
    /// Queues the endpoint for the progress thread.
    pub waker: Waker,
    pub domain: Arc<Domain>,
}

pub struct BoundCq {
    pub cq: Arc<Cq>,
    /// Whether only successes with `FI_COMPLETION` are reported.
    pub is_selective: bool,
}

impl Setup {
    pub fn events(&self) -> Result<&EqBinding> {
        self.events.as_ref().ok_or(NO_EQ)
    }
}

#[derive(Clone, Copy)]
pub enum Verb {
    Receive,
    /// To this address, unless on a connection.
    Send(u64),
    Write(Remote),
    Read(Remote),
}

/// A transfer's flags, by the kind of call that asked for it.
#[derive(Clone, Copy)]
pub enum Flags {
    /// These, and the endpoint's defaults.
    Default(u64),
    Given(u64),
    /// These, on a call such as `fi_inject`, which has no completion.
    Injected(u64),
}

pub struct Transfer {
    pub verb: Verb,
    pub sg_list: SgList,
    pub flags: u64,
    /// The peer's CQ data, with `FI_REMOTE_CQ_DATA`.
    pub data: u64,
    pub request: RequestInfo,
}

impl Transfer {
    /// Whether the data goes inline in the WQE.
    pub fn is_inline(&self) -> Result<bool> {
        let fits = self.sg_list.bytes <= INJECT_BYTES;
        TOO_LONG.unless(fits || self.flags & FI_INJECT == 0)?;
        Ok(fits)
    }
}

pub struct Queues<T: Transport> {
    /// First, so that its requests have come back by the time that the bindings are dropped.
    pub qp: Qp<T>,
    transmit: CqBinding,
    receive: CqBinding,
}

impl<T: Transport> Queues<T> {
    pub fn new(setup: &Setup, options: QpOptions) -> Result<Self> {
        let info = &setup.info;
        let any = setup.transmit.as_ref().or(setup.receive.as_ref());
        let any = &any.ok_or(NO_CQ)?.cq;
        // A QP has both queues, even if the endpoint goes one way.
        let side = |bound: &Option<BoundCq>, directions: u64, depth: usize| match bound {
            Some(bound) => Ok((bound.cq.clone(), depth as u32)),
            None if info.caps & directions == 0 => Ok((any.clone(), 1)),
            None => Err(NO_CQ),
        };
        let (send_cq, send_depth) = side(&setup.transmit, TX_CAPS, info.tx.size)?;
        let (receive_cq, receive_depth) = side(&setup.receive, FI_RECV, info.rx.size)?;
        // A write with `FI_DELIVERY_COMPLETE` takes two WQEs.
        let send_depth = send_depth.max(if info.caps & FI_WRITE != 0 { 2 } else { 1 });
        let options = options
            .send_depth(send_depth)
            .receive_depth(receive_depth)
            .max_send_sge(IOV_LIMIT as u32)
            .inline_bytes(INJECT_BYTES as u32);
        let qp: Qp<T> = Cq::with_rings([&send_cq, &receive_cq], |send, receive| {
            setup.domain.pd.create_qp(send, receive, &options)
        })?;
        Ok(Self {
            transmit: CqBinding::new(&send_cq, send_depth, &setup.waker)?,
            receive: CqBinding::new(&receive_cq, receive_depth, &setup.waker)?,
            qp,
        })
    }

    pub fn receive(&mut self, sges: RawSpans, info: RequestInfo) -> Result {
        (self.receive).post(info, |id| self.qp.post_receive(sges, id))
    }

    /// Posts what `add` adds for a transfer, which is given its `wr_id` and its request.
    pub fn transmit(
        &mut self,
        transfer: &Transfer,
        add: impl Fn(&mut Batch<T>, u64, Request) -> Posted,
    ) -> Result {
        self.transmit.post(transfer.request, |id| {
            // An unsignalled request that had succeeded would still be cancelled with its connection.
            let mut request = Request::new(id).signalled(transfer.request.report != Report::Never);
            if transfer.flags & FI_REMOTE_CQ_DATA != 0 {
                request = request.immediate(transfer.data as u32);
            }
            let mut batch = self.qp.batch();
            add(&mut batch, id, request).map(|()| batch.submit())
        })
    }

    /// Resets the QP, which cancels its requests at once.
    pub fn reset(&mut self) -> Result {
        (self.qp).modify(uhca::QpState::Reset, &uhca::Attributes::default())?;
        self.transmit.catch_up();
        self.receive.catch_up();
        Ok(())
    }
}

impl<T: Transport> Drop for Queues<T> {
    fn drop(&mut self) {
        self.transmit.discard();
        self.receive.discard();
    }
}
