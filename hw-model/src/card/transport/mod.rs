//! The RC, UC and UD transports: one implementation for both families.

mod ack;
mod denial;
mod ipc;
mod mlx;
mod receives;
mod replies;
mod requester;
mod responder;
mod seeded;
mod ud;

use std::time::Duration;

use uhca_fw_cmds::Family;
use uhca_fw_cmds::context::{AddressPath, QpContext, QpState, Service};
use uhca_fw_cmds::eqe::EventKind;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::transport::ack_timeout;
use uhca_ib_wire::{Gid, Lid, Mtu, Psn, Qpn};

use super::memory::Denied;
use super::receive_queue::ReceiveQueue;
use super::resources::{Resources, Timer};
use super::schedule::earlier;
use super::send_queue::SendQueue;
use crate::link::{Burst, FullLinks, Header, MAX_BURST_BYTES, Operation};
use crate::port::increment;
use requester::Requester;
pub use requester::Wait;
use responder::Responder;
use seeded::Loaders;

/// A failed QP polls for receives to flush after this long, then after twice as long, and so on.
const FIRST_FLUSH_PAUSE: Duration = Duration::from_millis(1);
/// After this pause it leaves that to the card's [`FlushPoll`](super::flush_poll::FlushPoll).
const LAST_FLUSH_PAUSE: Duration = Duration::from_millis(32);

/// A QP that is not in reset.
pub struct Qp {
    pub context: QpContext,
    pub send: SendQueue,
    pub receive: ReceiveQueue,
    pub requester: Requester,
    pub responder: Responder,
    /// On a seeded card, once it can send. QP0 and QP1 have none.
    loaders: Option<Box<Loaders>>,
    /// The header that every burst to its peer starts from.
    path: Header,
    /// The local ACK time-out. `None` if it has none, or is not RC.
    ack_timeout: Option<Duration>,
    /// Its port's index.
    pub port: usize,
    /// The QPN in its packets: its own, but 0 for a QP0 and 1 for a QP1.
    wire_qpn: Qpn,
    /// Its entry among the card's timers, which may be earlier than it needs.
    pub timer: Option<Duration>,
    /// When it next polls for receives to flush, and the pause before that.
    next_flush: Option<(Duration, Duration)>,
    notify_drained: bool,
}

fn grh(sgid: Gid, route: &AddressPath) -> Grh {
    let (dgid, class) = (Gid(route.dgid), route.traffic_class);
    Grh::new(sgid, dgid, class, route.flow_label, route.hop_limit)
}

impl Qp {
    pub fn new(wire_qpn: Qpn, context: QpContext, send: SendQueue, receive: ReceiveQueue) -> Self {
        Self {
            context: QpContext {
                state: QpState::INIT,
                ..context
            },
            send,
            receive,
            requester: Requester::default(),
            responder: Responder::default(),
            loaders: None,
            path: Header::default(),
            ack_timeout: None,
            port: 0,
            wire_qpn,
            timer: None,
            next_flush: None,
            notify_drained: false,
        }
    }

    /// The context for QUERY_QP, with the current `sq_psn` and `rq_psn`.
    pub fn snapshot(&self) -> QpContext {
        QpContext {
            send_psn: self.requester.next_psn().get(),
            receive_psn: self.responder.expected_psn.get(),
            ..self.context
        }
    }

    /// Takes the checked context of a transition from the state `from`.
    pub fn enter(
        &mut self,
        res: &mut Resources,
        context: QpContext,
        from: QpState,
        notify_drained: bool,
    ) {
        self.context = context;
        self.ack_timeout = ack_timeout(context.timeout).filter(|_| context.service == Service::RC);
        match (from, context.state) {
            (_, QpState::INIT) => return,
            (_, QpState::RTR) => self.responder.expected_psn = Psn::new(context.receive_psn),
            (QpState::RTR, _) => self.requester.start_at(context.send_psn),
            (QpState::RTS, QpState::DRAINING) => self.notify_drained = notify_drained,
            _ => {}
        }
        if res.is_seeded() && context.service != Service::MLX {
            self.loaders.get_or_insert_default();
        }
        self.port = res.port_index(&context);
        self.refresh_path(res);
        self.requester.may_send = true;
    }

    /// Copies the LID, GID and P_Key that its port has now into its header.
    pub fn refresh_path(&mut self, res: &Resources) {
        let context = &self.context;
        let sl = match res.family {
            Family::Mthca => context.route.level,
            Family::Mlx4 => context.schedule.level,
        };
        self.path = Header {
            dest_qpn: Qpn::new(context.peer),
            sl,
            ..self.header_for(res, &context.route)
        };
    }

    fn header_for(&self, res: &Resources, route: &AddressPath) -> Header {
        let port = &res.ports[self.port];

        Header {
            slid: port.source_lid(route.path_bits.into()),
            dlid: Lid(route.dlid),
            sl: route.level,
            grh: route.global.then(|| grh(port.gid(route.gid_index), route)),
            pkey: port.tables.pkey(self.context.pkey_index),
            service: self.context.service,
            mtu: Mtu::from_code(self.context.mtu).unwrap_or(Mtu::B256),
            ..Header::default()
        }
    }

    /// Takes the bursts of a batch that came in through the port with this index.
    #[inline]
    pub fn receive(&mut self, res: &mut Resources, port: usize, bursts: &[Burst]) {
        let (burst, header) = (&bursts[0], &bursts[0].header);
        let service = match self.context.service {
            Service::MLX => Service::UD,
            service => service,
        };
        if matches!(self.context.state, QpState::INIT | QpState::ERROR)
            || port != self.port
            || header.service != service
        {
            return;
        }
        let admitted = match self.wire_qpn {
            Qpn::QP0 => true,
            Qpn::QP1 => res.ports[port].tables.pkey_index(header.pkey).is_some(),
            _ => header.pkey.admits(self.path.pkey),
        };
        if !admitted {
            let violations = &mut res.ports[port].info.pkey_violations;
            return bursts.iter().for_each(|_| increment(violations));
        }
        match header.operation {
            Operation::Datagram { qkey, source } => self.receive_ud(res, burst, qkey, source),
            // A connected QP takes packets only from its peer's LID.
            _ if header.slid != self.path.dlid => {}
            Operation::ReadResponse | Operation::AtomicResponse(_) | Operation::Acknowledge(_) => {
                self.receive_response(res, burst)
            }
            _ if service == Service::RC => {
                for burst in bursts {
                    self.receive_rc(res, burst);
                    if self.loaders.is_some() {
                        self.schedule_reply(res);
                    }
                    if self.context.state == QpState::ERROR || res.lost_completion {
                        break;
                    }
                }
            }
            _ => self.receive_uc(res, burst),
        }
    }

    /// Whether its next reply, or else its next request, must wait for room on its link. Links keep
    /// room for acknowledgements and MADs, and a flush needs none.
    pub fn needs_credit(&self, replying: bool) -> bool {
        match (self.context.service, self.context.state) {
            (Service::MLX, _) => false,
            _ if replying => !self.responder.owes_no_data(),
            (_, state) => !matches!(state, QpState::SQE | QpState::ERROR),
        }
    }

    /// Whether it must wait for a full link to another process.
    pub fn is_blocked_by(&self, full: &FullLinks, replying: bool) -> bool {
        let dlid = (self.context.service != Service::UD).then_some(self.path.dlid);
        self.needs_credit(replying) && full.blocks(dlid)
    }

    /// The most payload in its next burst.
    #[inline(always)]
    fn burst_bytes(&self, res: &Resources) -> u32 {
        match res.sends_by_packet {
            true => self.path.mtu.bytes(),
            false => MAX_BURST_BYTES,
        }
    }

    #[inline(always)]
    fn timeout(&self) -> Option<Duration> {
        (self.next_flush.map(|(due, _)| due)).or(self.requester.deadline())
    }

    /// Has its timer fire no later than its next deadline. Whatever sets a deadline calls this.
    #[inline(always)]
    pub fn set_timer(&mut self, res: &mut Resources) {
        let pause = self.loaders.as_ref().and_then(|loaders| loaders.deadline());
        // A timer that is early is left to fire, so that most messages do not touch the set.
        if let Some(deadline) = earlier(self.timeout(), pause)
            && self.timer.is_none_or(|set| deadline < set)
        {
            std::hint::cold_path();
            let timer = Timer::Qp(self.context.number);
            res.cancel(self.timer.replace(deadline), timer);
            res.timers.insert(deadline, timer);
        }
    }

    #[inline(always)]
    fn wait_for(&mut self, res: &mut Resources, wait: Wait) {
        self.requester.wait = wait;
        self.set_timer(res);
    }

    /// Handles its timer, which may have fired early.
    pub fn wake(&mut self, res: &mut Resources) {
        self.timer = None;
        self.resume(res.now);
        match self.next_flush {
            _ if self.timeout().is_none_or(|timeout| res.now < timeout) => {}
            None => self.time_out(res),
            Some((_, pause)) => {
                res.counters.flush_polls += 1;
                self.flush(res, 2 * pause);
            }
        }
        self.set_timer(res);
    }

    /// Goes to the error state, and flushes both queues.
    pub fn fail(&mut self, res: &mut Resources) {
        let was = std::mem::replace(&mut self.context.state, QpState::ERROR);
        self.flush(res, FIRST_FLUSH_PAUSE);
        if was != QpState::ERROR && self.context.uses_srq {
            res.raise_async_event(EventKind::LAST_RECEIVE, self.context.number);
        }
    }

    /// Fails in a way that no completion can report.
    pub fn fail_fatally(&mut self, res: &mut Resources) {
        if self.context.state != QpState::ERROR {
            res.raise_async_event(EventKind::QP_FATAL, self.context.number);
            self.fail(res);
        }
    }

    /// Fails because its own ring cannot be read.
    fn fail_on_ring_error(&mut self, res: &mut Resources, denied: Denied) {
        denied.report(
            &mut res.rules,
            format_args!("a ring of QP {:#x}", self.context.number),
        );
        self.fail_fatally(res);
    }

    /// Flushes both queues, and polls again: soon if it found a receive, else after `pause`.
    fn flush(&mut self, res: &mut Resources, pause: Duration) {
        self.flush_sends(res);
        let pause = if self.flush_receives(res) {
            FIRST_FLUSH_PAUSE
        } else {
            pause
        };
        self.next_flush = (!self.context.uses_srq).then(|| (res.now + pause, pause));
        if pause > LAST_FLUSH_PAUSE {
            self.next_flush = None;
            res.flush_poll
                .add(self.context.number, res.now, &mut res.timers);
        }
        self.set_timer(res);
    }
}
