//! The RC, UC and UD transports: one implementation for both families.

mod ack;
mod ipc;
mod mlx;
mod requester;
mod responder;
mod ud;

use std::time::Duration;

use uhca_fw_cmds::Family;
use uhca_fw_cmds::context::{QpContext, QpState, Route, Service};
use uhca_fw_cmds::eqe::EventKind;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::{Gid, Lid, Mtu, Psn, Qpn};

use super::memory::Denied;
use super::receive_queue::ReceiveQueue;
use super::resources::Chip;
use super::send_queue::SendQueue;
use crate::link::{Burst, Header, Jam, MAX_BURST_BYTES, Operation};
use crate::port::tally;
use requester::Requester;
pub use requester::Wait;
use responder::Responder;

/// A failed QP looks for receives to flush after this long, then after twice as long, and so on.
const FIRST_FLUSH_PAUSE: Duration = Duration::from_millis(1);
/// After this pause it leaves that to the card's sweep.
const LAST_FLUSH_PAUSE: Duration = Duration::from_millis(32);

/// A QP that is not in reset.
pub struct Qp {
    pub context: QpContext,
    pub send: SendQueue,
    pub receive: ReceiveQueue,
    pub requester: Requester,
    pub responder: Responder,
    /// What every burst to its peer starts from.
    path: Header,
    /// Its port's index.
    pub port: usize,
    /// Its number, but 0 for a QP0 and 1 for a QP1.
    wire_number: Qpn,
    /// Its entry among the card's timers, which may be earlier than it needs.
    pub timer: Option<Duration>,
    /// When it next looks for receives to flush, and the pause before that.
    next_flush: Option<(Duration, Duration)>,
    announce_drained: bool,
}

impl Qp {
    pub fn new(
        wire_number: Qpn,
        context: QpContext,
        send: SendQueue,
        receive: ReceiveQueue,
    ) -> Self {
        Self {
            context,
            send,
            receive,
            requester: Requester::default(),
            responder: Responder::default(),
            path: Header::default(),
            port: 0,
            wire_number,
            timer: None,
            next_flush: None,
            announce_drained: false,
        }
    }

    /// Its context as it stands.
    pub fn snapshot(&self) -> QpContext {
        let (sq_psn, rq_psn) = (
            self.requester.next_psn().get(),
            self.responder.expected.get(),
        );
        QpContext {
            send_psn: sq_psn,
            receive_psn: rq_psn,
            ..self.context
        }
    }

    /// Takes the checked context of a transition from the state `from`.
    pub fn enter(
        &mut self,
        chip: &mut Chip,
        context: QpContext,
        from: QpState,
        announce_drained: bool,
    ) {
        self.context = context;
        match (from, context.state) {
            (_, QpState::INIT) => return,
            (_, QpState::RTR) => self.responder.expected = Psn::new(context.receive_psn),
            (QpState::RTR, _) => self.requester.start_at(context.send_psn),
            (QpState::RTS, QpState::DRAINING) => self.announce_drained = announce_drained,
            _ => {}
        }
        self.port = chip.port_index(&context);
        self.readdress(chip);
        self.requester.may_proceed = true;
    }

    /// Takes up the LID, GID and P_Key that its port has now.
    pub fn readdress(&mut self, chip: &Chip) {
        let context = &self.context;
        let sl = if chip.family == Family::Mlx4 {
            context.schedule.level
        } else {
            context.route.level
        };
        self.path = Header {
            destination: Qpn::new(context.peer),
            sl,
            ..self.header_for(chip, &context.route)
        };
    }

    fn header_for(&self, chip: &Chip, route: &Route) -> Header {
        let port = &chip.ports[self.port];
        let Route {
            traffic_class,
            flow_label,
            hop_limit,
            ..
        } = *route;
        Header {
            slid: port.source_lid(route.path_bits.into()),
            dlid: Lid(route.dlid),
            sl: route.level,
            grh: route.global.then(|| {
                Grh::new(
                    port.gid(route.gid_index),
                    Gid(route.dgid),
                    traffic_class,
                    flow_label,
                    hop_limit,
                )
            }),
            pkey: port.tables.pkey(self.context.pkey_index),
            service: self.context.service,
            mtu: Mtu::from_code(self.context.mtu).unwrap_or(Mtu::B256),
            ..Header::default()
        }
    }

    /// Takes the bursts of a train that came in through the port with this index.
    #[inline]
    pub fn receive(&mut self, chip: &mut Chip, port: usize, bursts: &[Burst]) {
        let (burst, header) = (&bursts[0], &bursts[0].header);
        let (state, service) = (self.context.state, self.context.service);
        let service = if service == Service::MLX {
            Service::UD
        } else {
            service
        };
        if matches!(state, QpState::INIT | QpState::ERROR)
            || port != self.port
            || header.service != service
        {
            return;
        }
        let admitted = match self.wire_number {
            Qpn::SUBNET_MANAGEMENT => true,
            Qpn::GENERAL_SERVICES => chip.ports[port].tables.pkey_index(header.pkey).is_some(),
            _ => header.pkey.admits(self.path.pkey),
        };
        if !admitted {
            let violations = &mut chip.ports[port].info.pkey_violations;
            return bursts.iter().for_each(|_| tally(violations));
        }
        match header.operation {
            Operation::Datagram { qkey, source } => {
                self.receive_datagram(chip, burst, qkey, source)
            }
            // A connection hears only its peer's port.
            _ if header.slid != self.path.dlid => {}
            Operation::ReadResponse | Operation::AtomicResponse(_) | Operation::Acknowledge(_) => {
                self.receive_response(chip, burst)
            }
            _ if service == Service::RC => {
                for burst in bursts {
                    self.receive_reliably(chip, burst);
                    if self.context.state == QpState::ERROR || chip.lost_completion {
                        break;
                    }
                }
            }
            _ => self.receive_unreliably(chip, burst),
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

    /// Whether that link is a full one to another process.
    pub fn is_stopped_by(&self, jam: &Jam, replying: bool) -> bool {
        let dlid = (self.context.service != Service::UD).then_some(self.path.dlid);
        self.needs_credit(replying) && jam.stops(dlid)
    }

    /// The most payload in its next burst.
    #[inline(always)]
    fn burst_bytes(&self, chip: &Chip) -> u32 {
        match chip.sends_by_packet {
            true => self.path.mtu.bytes(),
            false => MAX_BURST_BYTES,
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        (self.next_flush.map(|(due, _)| due)).or(self.requester.deadline())
    }

    /// Its timer has fired, perhaps early.
    pub fn wake(&mut self, chip: &mut Chip) {
        self.timer = None;
        if self.deadline().is_none_or(|deadline| chip.now < deadline) {
            return;
        }
        match self.next_flush {
            None => self.time_out(chip),
            Some((_, pause)) => {
                chip.counters.flush_polls += 1;
                self.flush(chip, 2 * pause);
            }
        }
    }

    /// Goes to the error state, and flushes both queues.
    pub fn fail(&mut self, chip: &mut Chip) {
        let was = std::mem::replace(&mut self.context.state, QpState::ERROR);
        self.flush(chip, FIRST_FLUSH_PAUSE);
        if was != QpState::ERROR && self.context.uses_srq {
            chip.announce(EventKind::LAST_RECEIVE, self.context.number);
        }
    }

    /// Fails in a way that no completion can report.
    pub fn fail_fatally(&mut self, chip: &mut Chip) {
        if self.context.state != QpState::ERROR {
            chip.announce(EventKind::QP_FATAL, self.context.number);
            self.fail(chip);
        }
    }

    /// Fails because its own ring cannot be read.
    fn lose_ring(&mut self, chip: &mut Chip, denied: Denied) {
        denied.blame(
            &mut chip.rules,
            format_args!("a ring of QP {:#x}", self.context.number),
        );
        self.fail_fatally(chip);
    }

    /// Flushes both queues, and looks again: soon if it found a receive, else after `pause`.
    fn flush(&mut self, chip: &mut Chip, pause: Duration) {
        self.flush_sends(chip);
        let pause = if self.flush_receives(chip) {
            FIRST_FLUSH_PAUSE
        } else {
            pause
        };
        self.next_flush = (!self.context.uses_srq).then(|| (chip.now + pause, pause));
        if pause > LAST_FLUSH_PAUSE {
            self.next_flush = None;
            chip.sweep
                .add(self.context.number, chip.now, &mut chip.timers);
        }
    }
}
