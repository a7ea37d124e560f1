//! What a QP is made of: its number, rings and records, and its place in its CQs.

use std::sync::{Arc, Mutex};

use uhca_fw_cmds::PAGE_BYTES;
use uhca_fw_cmds::command::QueryQp;
use uhca_fw_cmds::context::{QpContext, Service};
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::trace::Kind;

use super::capacity;
use super::cq::SharedCq;
use super::device::Hca;
use super::roster::{Member, Naming, Receives};
use super::srq::SharedSrq;
use super::transition::{Change, Transition};
use crate::family::{QpParts, Writer};
use crate::firmware::{Firmware, Undo};
use crate::pci::Counter;
use crate::rings::{self, ReceiveRing, ScatterLists, SendFormat, SendRing, SendShape, WqeRing};
use crate::trace::Tap;
use crate::{Attributes, Cq, Error, Pd, QpOptions, QpState, Qpn, Result, lock};

/// On mlx4 the top bit of a QP's number marks another kind of QP.
const NUMBER_MASK: u32 = (1 << 23) - 1;

/// What the two halves of a QP keep alive.
pub(super) struct SharedQp {
    /// The parts of its context that never change.
    pub context: QpContext,
    /// Its port, unless it is in reset.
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
    naming: Naming,
    receive: ScatterLists,
    receive_depth: u32,
    receive_record: Counter,
}

impl SharedQp {
    /// Allocates a QP's number, buffer and records. The card hears of it at its first change of state.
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
        let (firmware, dialect, family) = (&hca.firmware, &hca.dialect, hca.firmware.family);
        cqs.iter()
            .try_for_each(|cq| hca.require_own(&cq.shared.hca, "CQ"))?;
        capacity::check(hca, service, options, srq.is_some())?;

        let shape = capacity::send_shape(hca, service, options);
        let (receive_depth, max_recv_sge) = if srq.is_some() {
            (0, 0)
        } else {
            (options.receive_depth, options.max_recv_sge)
        };
        let (send, receive) = (
            shape.geometry(),
            ReceiveRing::geometry(family, receive_depth, max_recv_sge),
        );
        let (send_offset, receive_offset) = dialect.queue_offsets(send, receive);
        let buffer = firmware.pci.memory.allocate(
            (send_offset + send.bytes()).max(receive_offset + receive.bytes()),
            PAGE_BYTES,
        )?;

        let mut undo = pd.undo();
        // Linux lets the card write the rings of QP0 and QP1, and those of no user's QP.
        let writer = special.map_or(Writer::Host, |_| Writer::Card);
        let address = dialect.expose(firmware, &buffer, pd.number(), writer, &mut undo)?;
        let number = special.map_or_else(|| take_number(firmware, &mut undo), Ok)?;
        let QpParts {
            context,
            send: format,
            receive_record,
        } = dialect.prepare_qp(firmware, number, address, send_offset, &mut undo)?;

        let [send_cq, receive_cq] = cqs.map(|cq| cq.shared.clone());
        let ((log_send_entries, log_send_stride), (log_receive_entries, log_receive_stride)) =
            (send.logs(), receive.logs());
        let context = QpContext {
            service,
            migration: QpContext::MIGRATED,
            number,
            pd: pd.number(),
            send_cq: send_cq.number,
            receive_cq: receive_cq.number,
            log_send_entries,
            log_send_stride,
            log_receive_entries,
            log_receive_stride,
            uses_srq: srq.is_some(),
            no_credits: srq.is_some(),
            srq: srq.as_ref().map_or(0, |srq| srq.number),
            ..context
        };
        let mut lists = ReceiveRing::prepare(
            family,
            &buffer,
            receive_offset,
            receive,
            max_recv_sge,
            hca.id,
        );
        if srq.is_none() {
            let wqes = || receive.cells(&buffer, receive_offset, 0);
            lists = lists.traced(&firmware.pci.tracer, Kind::Receive, number, wqes);
        }
        let rings = Rings {
            send: send.cells(&buffer, send_offset, 0),
            shape,
            format,
            naming: Naming::new(send_offset, send.entries, send.stride),
            receive: lists,
            receive_depth,
            receive_record: Counter::new(&receive_record),
        };
        Ok(Self {
            context,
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

    pub fn hca(&self) -> &Arc<Hca> {
        &self.send_cq.hca
    }

    fn cqs(&self) -> impl Iterator<Item = &Arc<SharedCq>> {
        [&self.send_cq, &self.receive_cq].into_iter().take(
            if Arc::ptr_eq(&self.send_cq, &self.receive_cq) {
                1
            } else {
                2
            },
        )
    }

    /// Empties both queues, and tells the CQs of them. The QP must be in reset.
    pub fn start(&self) -> (SendRing, ReceiveRing) {
        let (rings, qpn, device) = (&self.rings, self.context.number, self.hca().id);
        let (send_slots, sends) = rings::slots(rings.shape.depth);
        let (receive_slots, receives) = rings::slots(rings.receive_depth);
        *lock(&self.posted) = vec![send_slots.keeper(), receive_slots.keeper()];
        let takes_datagrams = matches!(self.context.service, Service::UD | Service::MLX);
        let receives = match &self.srq {
            Some(srq) => Receives::Shared(srq.slots.clone(), srq.naming),
            None if takes_datagrams => Receives::Datagrams(receives),
            None => Receives::Messages(receives),
        };
        let sends = Some((sends, rings.naming));
        let member = |sends, receives| Member {
            qpn,
            sends,
            receives,
            takes_datagrams,
        };
        if self.cqs().count() == 1 {
            self.send_cq.noticeboard.join(member(sends, receives));
        } else {
            self.send_cq
                .noticeboard
                .join(member(sends, Receives::Elsewhere));
            self.receive_cq.noticeboard.join(member(None, receives));
        }

        let record = rings.receive_record.clone();
        let mut receive = ReceiveRing::new(rings.receive.clone(), record, receive_slots);
        if !self.hca().strict {
            receive.open();
        }
        (
            SendRing::new(
                rings.send.clone(),
                rings.shape,
                Tap::fit(
                    &self.hca().firmware.pci.tracer,
                    rings.format.clone(),
                    &rings.send,
                    self.context.service,
                ),
                send_slots,
                device,
            ),
            receive,
        )
    }

    /// Makes a change of state. One to reset takes effect at [`Self::stop`].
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
                self.give_up_shared_receive(port)?;
                hca.dialect
                    .reset_qp(&hca.firmware.commands, self.context.number)
            })
            .inspect_err(|error| hca.firmware.pci.fail(error));
        for cq in self.cqs() {
            if cq.noticeboard.leave(self.context.number) && self.notify_on_reset {
                cq.signal.notify(cq.number);
            }
        }
        hca.service.rouse();
        stopped
    }

    /// A reset would lose an SRQ's receive that the QP is part-way through. Failing flushes it.
    fn give_up_shared_receive(&self, port: u8) -> Result<()> {
        if self.srq.is_none() {
            return Ok(());
        }
        let (hca, from) = (self.hca(), self.query()?.0);
        if matches!(from, QpState::Init | QpState::Error) {
            return Ok(());
        }
        let none = Attributes::default();
        let fail = Transition::find(from, QpState::Error)?.plan(
            hca,
            &self.context,
            &none,
            &none.port(port),
        )?;
        hca.service
            .flush(Qpn::new(self.context.number), || fail.run(hca))
    }

    /// Asks the card about a QP that is not in reset.
    pub fn query(&self) -> Result<(QpState, QpContext)> {
        let commands = &self.hca().firmware.commands;
        let context = commands.run::<QueryQp>(self.context.number, &())?.context;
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

fn take_number(firmware: &Firmware, undo: &mut Undo) -> Result<u32> {
    let index = firmware.allocate(Object::Qp)?;
    let number = (index.index | index.generation << firmware.tables.log_qps) & NUMBER_MASK;
    undo.keep(index);
    Ok(number)
}
