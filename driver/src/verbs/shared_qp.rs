//! What a QP is made of: its QPN, rings and doorbell records, and its place in its CQs.

use std::sync::{Arc, Mutex};

use uhca_fw_cmds::PAGE_BYTES;
use uhca_fw_cmds::command::QueryQp;
use uhca_fw_cmds::context::{QpContext, Service};
use uhca_fw_cmds::trace::Kind;
use uhca_ib_wire::Qpn;

use super::attributes::{Attributes, QpOptions};
use super::capacity;
use super::context::Context;
use super::cq::{Cq, CqQp, Receives, SharedCq, WqeIndex};
use super::modify_qp::{Change, Transition};
use super::pd::Pd;
use super::srq::SharedSrq;
use crate::error::{Error, Result};
use crate::hca::{Hca, NewQp, Undo, Writer};
use crate::pci::DoorbellRecord;
use crate::qp_state::QpState;
use crate::queue::{
    ReceiveRing, ScatterLists, SendFormat, SendRing, SendShape, Tap, WqeRing, slots,
};
use crate::sync::lock;

/// What the two halves of a QP keep alive.
pub(crate) struct SharedQp {
    /// The parts of its context that never change.
    pub qpc: QpContext,
    /// The QP's port, unless it is in reset.
    port: Mutex<Option<u8>>,
    rings: Rings,
    send_cq: Arc<SharedCq>,
    receive_cq: Arc<SharedCq>,
    srq: Option<Arc<SharedSrq>>,
    notify_on_reset: bool,
    pub blocks_loopback: bool,
    /// Keeps the posted buffers for as long as the card may use them, whatever else is dropped.
    posted: Mutex<Vec<Arc<dyn Send + Sync>>>,
    _undo: Undo,
}

/// All that it takes to start both queues afresh.
struct Rings {
    send: WqeRing,
    shape: SendShape,
    format: SendFormat,
    wqe_index: WqeIndex,
    receive: ScatterLists,
    receive_depth: u32,
    receive_record: DoorbellRecord,
}

impl SharedQp {
    /// Allocates a QPN, buffer and doorbell records. The card hears of them at the first change.
    ///
    /// QP0 and QP1 bring their `special` numbers.
    pub fn new(
        pd: &Pd,
        service: Service,
        special: Option<u32>,
        cqs: [&Cq; 2],
        srq: Option<Arc<SharedSrq>>,
        options: &QpOptions,
    ) -> Result<Self> {
        let hca = pd.hca();
        let (firmware, provider, family) = (&hca.firmware, &hca.provider, hca.family());
        cqs.iter()
            .try_for_each(|cq| pd.context().require_own(&cq.shared.context, "CQ"))?;
        capacity::check(hca, service, options, srq.is_some())?;

        let shape = capacity::send_shape(hca, service, options);
        let (receive_depth, max_recv_sge) = if srq.is_some() {
            (0, 0)
        } else {
            (options.receive_depth, options.max_recv_sge)
        };
        let send = shape.geometry();
        let receive = ReceiveRing::geometry(family, receive_depth, max_recv_sge);
        let (send_offset, receive_offset) = provider.queue_offsets(send, receive);
        let bytes = (send_offset + send.bytes()).max(receive_offset + receive.bytes());
        let buffer = firmware.pci.memory.allocate(bytes, PAGE_BYTES)?;

        let mut undo = pd.undo();
        // Linux lets the card write the rings of QP0 and QP1, and those of no user's QP.
        let writer = special.map_or(Writer::Host, |_| Writer::Card);
        let address = hca.map_ring(undo.keep_dma(&buffer), pd.number(), writer, &mut undo)?;
        let (memory, finish) = provider.prepare_qp(address, send_offset, &mut undo)?;
        let [send_cq, receive_cq] = cqs.map(|cq| cq.shared.clone());
        let new = NewQp {
            memory,
            service,
            special,
            pd: pd.number(),
            send_cq: send_cq.number,
            receive_cq: receive_cq.number,
            srq: srq.as_ref().map(|srq| srq.number),
            send,
            receive,
            send_offset,
        };
        let qpc = hca.create_qp(new, &mut undo)?;
        let (number, (format, receive_record)) = (qpc.number, finish(qpc.number));

        let id = pd.context().id;
        let mut lists =
            ReceiveRing::prepare(family, &buffer, receive_offset, receive, max_recv_sge, id);
        if srq.is_none() {
            let wqes = || receive.cells(&buffer, receive_offset, 0);
            lists = lists.traced(&firmware.pci.tracer, Kind::Receive, number, wqes);
        }
        let rings = Rings {
            send: send.cells(&buffer, send_offset, 0),
            shape,
            format,
            wqe_index: WqeIndex::new(send_offset, send.entries, send.stride),
            receive: lists,
            receive_depth,
            receive_record: DoorbellRecord::new(&receive_record),
        };
        Ok(Self {
            qpc,
            rings,
            send_cq,
            receive_cq,
            srq,
            notify_on_reset: options.notify_on_reset,
            blocks_loopback: options.block_loopback,
            port: Mutex::default(),
            posted: Mutex::default(),
            _undo: undo,
        })
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.send_cq.context
    }

    pub fn hca(&self) -> &Hca {
        &self.context().hca
    }

    fn cqs(&self) -> impl Iterator<Item = &Arc<SharedCq>> {
        let is_one = Arc::ptr_eq(&self.send_cq, &self.receive_cq);
        let both = [&self.send_cq, &self.receive_cq];
        both.into_iter().take(if is_one { 1 } else { 2 })
    }

    /// Empties both queues, and tells the CQs of them. The QP must be in reset.
    pub fn start(&self) -> (SendRing, ReceiveRing) {
        let (rings, qpn, device) = (&self.rings, self.qpc.number, self.context().id);
        let (send_slots, sends) = slots(rings.shape.depth);
        let (receive_slots, receives) = slots(rings.receive_depth);
        *lock(&self.posted) = vec![send_slots.keep_alive(), receive_slots.keep_alive()];
        let takes_datagrams = matches!(self.qpc.service, Service::UD | Service::MLX);
        let receives = match &self.srq {
            Some(srq) => Receives::Shared(srq.slots.clone(), srq.wqe_index),
            None if takes_datagrams => Receives::Datagrams(receives),
            None => Receives::Messages(receives),
        };
        let sends = Some((sends, rings.wqe_index));
        let qp = |sends, receives| CqQp {
            qpn,
            sends,
            receives,
            takes_datagrams,
        };
        if self.cqs().count() == 1 {
            self.send_cq.updates.add_qp(qp(sends, receives));
        } else {
            self.send_cq.updates.add_qp(qp(sends, Receives::Elsewhere));
            self.receive_cq.updates.add_qp(qp(None, receives));
        }

        let record = rings.receive_record.clone();
        let mut receive = ReceiveRing::new(rings.receive.clone(), record, receive_slots);
        if !self.hca().strict {
            receive.open();
        }
        let tracer = &self.hca().pci().tracer;
        let format = Tap::install(tracer, rings.format.clone(), &rings.send, self.qpc.service);
        let send = SendRing::new(rings.send.clone(), rings.shape, format, send_slots, device);
        (send, receive)
    }

    /// Runs a transition. One to RESET takes effect at [`Self::stop`].
    pub fn change(&self, change: &Change) -> Result<()> {
        change.run(self.hca())?;
        if change.to != QpState::Reset {
            *lock(&self.port) = change.attributes.port;
        }
        Ok(())
    }

    /// Resets the QP, and has the CQs hand back what it still had.
    pub fn stop(&self) -> Result<()> {
        let (hca, port) = (self.hca(), lock(&self.port).take());
        // Firmware refuses to reset a QP that is in reset. Any other that cannot be stopped may go
        // on using its buffers, so then the whole card must be.
        let stopped = port
            .map_or(Ok(()), |port| {
                self.flush_srq_receive(port)?;
                hca.ops.reset_qp(hca.commands(), self.qpc.number)
            })
            .inspect_err(|error| hca.pci().fail(error));
        for cq in self.cqs() {
            if cq.updates.remove_qp(self.qpc.number) && self.notify_on_reset {
                cq.cq_events.notify(cq.number);
            }
        }
        hca.event_loop.notify_waiters();
        stopped
    }

    /// Flushes the SRQ receive that the QP is part-way through, which a reset would lose.
    fn flush_srq_receive(&self, port: u8) -> Result<()> {
        if self.srq.is_none() {
            return Ok(());
        }
        let (hca, from) = (self.hca(), self.query()?.0);
        if matches!(from, QpState::Init | QpState::Error) {
            return Ok(());
        }
        let none = Attributes::default();
        let to_error = Transition::find(from, QpState::Error)?;
        let fail = to_error.plan(hca, &self.qpc, &none, &none.port(port))?;
        hca.event_loop
            .flush(Qpn::new(self.qpc.number), || fail.run(hca))
    }

    /// Asks the card about a QP that is not in reset.
    pub fn query(&self) -> Result<(QpState, QpContext)> {
        let commands = self.hca().commands();
        let context = commands.run::<QueryQp>(self.qpc.number, &())?.context;
        let state = QpState::from_code(context.state)
            .ok_or_else(|| Error::bad_answer(format!("the QP state {:?}", context.state)))?;
        Ok((state, context))
    }
}

impl Drop for SharedQp {
    fn drop(&mut self) {
        // A failure has stopped the card, and every later call reports it.
        let _ = self.stop();
    }
}
