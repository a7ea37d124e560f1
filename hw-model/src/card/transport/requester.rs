//! The sending side of a QP: from requests to bursts.

use std::ops::Range;
use std::time::Duration;

use uhca_fw_cmds::context::{QpState, Service};
use uhca_fw_cmds::cqe::{Cqe, Outcome, Syndrome};
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::wqe::{MAX_UNITS, SendOpcode, UNIT_BYTES};
use uhca_ib_wire::Psn;
use uhca_ib_wire::transport::ack_timeout;

use super::Qp;
use crate::card::resources::{Chip, Queue};
use crate::card::send_queue::{Local, Request};
use crate::host::{Held, Payload};
use crate::link::{Burst, Operation, Siding, Target, Train};

/// Packets that may be unacknowledged: well inside what a PSN can tell apart.
const MAX_IN_FLIGHT: u64 = Psn::WINDOW as u64 / 2;

/// A request and its packets. Packets are counted without wrapping; a PSN is the count's low bits.
pub struct Pending {
    pub request: Box<Request>,
    pub first: u64,
    pub end: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Wait {
    #[default]
    Nothing,
    /// For an acknowledgement, until then.
    Ack(Duration),
    /// For the echo of a probe, as that is overdue. Another probe goes then.
    Echo(Duration),
    /// For the peer to post a receive: nothing is sent until then.
    NotReady(Duration),
}

#[derive(Default)]
pub struct Requester {
    /// Fetched and not ended, oldest first.
    pub pending: Queue<Pending>,
    /// How many of those are wholly sent.
    pub sent: usize,
    /// How many of the sent ones are reads and atomics.
    pub awaited: u32,
    /// The oldest packet that is not acknowledged.
    pub oldest: u64,
    /// The packet to send next.
    pub next: u64,
    /// The first packet never sent.
    pub newest: u64,
    pub wait: Wait,
    /// When it began to wait for an echo.
    pub overdue_since: Duration,
    pub retries_used: u8,
    pub rnr_retries_used: u8,
    /// Whether it has gone back since it last made progress.
    pub rewound: bool,
    /// Whether anything has happened that may let it send.
    pub may_proceed: bool,
    /// Whether it last stopped at the end of its ring, so that only a doorbell can give it more.
    ran_dry: bool,
    pub in_line: bool,
    /// The last bytes of the response so far, which are yet to be stored.
    pub held: Held,
}

impl Requester {
    pub fn start_at(&mut self, psn: u32) {
        (self.oldest, self.next, self.newest) = (psn.into(), psn.into(), psn.into());
    }

    /// The first request that is not wholly sent, which must have been fetched.
    pub fn in_turn(&self) -> &Pending {
        &self.pending[self.sent]
    }

    pub fn next_psn(&self) -> Psn {
        Psn::new(self.newest as u32)
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.wait {
            Wait::Nothing => None,
            Wait::Ack(deadline) | Wait::Echo(deadline) | Wait::NotReady(deadline) => Some(deadline),
        }
    }
}

impl Qp {
    /// Builds its next train, and returns how many bursts that has.
    pub fn request(&mut self, chip: &mut Chip, siding: &mut Siding) -> usize {
        let reliable = self.context.service == Service::RC;
        if !reliable {
            // What was sent last has been delivered, so its memory is no longer borrowed.
            self.acknowledge(chip, self.requester.next);
        }
        self.requester.ran_dry = false;
        let (mut bursts, mut turns) = (0, 0..=self.send.entries());
        while self.has_request_to_send(chip) && turns.next().is_some() {
            let Pending { request, .. } = self.requester.in_turn();
            let (is_local, is_short) = (request.local.is_some(), request.bytes <= Train::SHORT);
            if is_local {
                self.carry_out_locally(chip);
            } else if bursts > 0 && !is_short {
                break;
            } else if self.send_next(chip, &mut siding[bursts]) {
                bursts += 1;
                if !(reliable && is_short && bursts < Train::LONGEST) {
                    break;
                }
            }
        }
        self.requester.may_proceed = bursts > 0 && !self.requester.ran_dry;
        bursts
    }

    /// Carries out the oldest request, which sends nothing.
    fn carry_out_locally(&mut self, chip: &mut Chip) {
        let outcome = match self.requester.pending[0].request.local.as_ref() {
            Some(Local::Bind(bind)) => chip.memory.bind(&self.context, bind),
            Some(&Local::Invalidate(key)) => chip.memory.invalidate(&self.context, key, false),
            None => Ok(()),
        };
        match outcome {
            Ok(()) => {
                self.advance(chip, self.requester.oldest);
                self.restart_timer(chip);
            }
            Err(syndrome) => self.fail_oldest(chip, syndrome),
        }
    }

    /// Fills `burst` with the next packets of the request in turn, or else gives that a flaw.
    #[inline(always)]
    fn send_next(&mut self, chip: &mut Chip, burst: &mut Burst) -> bool {
        burst.payload.clear();
        let built = match self.context.service {
            Service::RC | Service::UC => self.build(chip, burst),
            _ => self.build_datagram(chip, burst),
        };
        let requester = &mut self.requester;
        let pending = &mut requester.pending[requester.sent];
        match built {
            Ok(packets) => requester.next += u64::from(packets),
            Err(flaw) => {
                pending.request.flaw = Some(flaw);
                return false;
            }
        }
        if requester.next == pending.end {
            requester.sent += 1;
            requester.awaited += u32::from(pending.request.awaits_response());
        }
        requester.newest = requester.newest.max(requester.next);
        if requester.wait == Wait::Nothing {
            self.restart_timer(chip);
        }
        true
    }

    /// Fetches a request if need be, and says whether the one in turn may go out.
    #[inline(always)]
    fn has_request_to_send(&mut self, chip: &mut Chip) -> bool {
        let all_sent = self.requester.sent == self.requester.pending.len();
        let state = self.context.state;
        match state {
            QpState::RTS if !all_sent || self.fetch(chip) => {}
            QpState::DRAINING if !all_sent => {}
            QpState::DRAINING if self.requester.pending.is_empty() => {
                self.context.state = QpState::SQD;
                if self.announce_drained {
                    chip.announce(EventKind::DRAINED, self.context.number);
                }
                return false;
            }
            QpState::SQE | QpState::ERROR => {
                self.flush_sends(chip);
                return false;
            }
            _ => return false,
        }
        let requester = &self.requester;
        let request = &requester.in_turn().request;
        if let Some(flaw) = request.flaw {
            if requester.sent == 0 {
                self.fail_oldest(chip, flaw);
            }
            return false;
        }
        if request.local.is_some() {
            return requester.sent == 0;
        }
        let most_awaited = match (request.fence, request.awaits_response()) {
            (true, _) => 0,
            (false, true) => (1 << self.context.log_requester_depth) - 1,
            (false, false) => u32::MAX,
        };
        // A WQE that is part inline has all its data copied. A ringful of those would cost us many
        // times the ring's size, so each is acknowledged before the next request goes.
        let follows_a_copy = requester.sent.checked_sub(1).is_some_and(|last| {
            requester.pending[last].request.inline.len() > MAX_UNITS * UNIT_BYTES
        });
        !follows_a_copy
            && requester.awaited <= most_awaited
            && requester.next - requester.oldest < MAX_IN_FLIGHT
            && !matches!(requester.wait, Wait::NotReady(_))
    }

    #[inline(always)]
    fn fetch(&mut self, chip: &mut Chip) -> bool {
        let requester = &mut self.requester;
        let most = if chip.budget.work.is_tight() {
            1
        } else {
            self.send.entries()
        };
        if requester.pending.len() >= most {
            return false;
        }
        match self
            .send
            .fetch(chip, &self.context, requester.pending.len())
        {
            Ok(Some(mut request)) => {
                let work = &chip.budget.work;
                if !requester.pending.make_room(work) || work.is_spent() {
                    request.flaw = Some(Syndrome::LOCAL_QP_OPERATION);
                }
                let packets = match (&request.local, self.context.service) {
                    (Some(_), _) => 0,
                    (None, Service::RC | Service::UC) => self.path.mtu.packets(request.bytes),
                    (None, _) => 1,
                };
                requester.pending.push_back(Pending {
                    request,
                    first: requester.next,
                    end: requester.next + u64::from(packets),
                });
                return true;
            }
            // Silicon may look again whenever it likes, and so a seeded card does.
            Ok(None) => requester.ran_dry = !chip.is_seeded(),
            Err(denied) => self.lose_ring(chip, denied),
        }
        false
    }

    /// Builds the next burst of a connection's request, and returns the PSNs that it uses.
    #[inline(always)]
    fn build(&self, chip: &mut Chip, burst: &mut Burst) -> Result<u32, Syndrome> {
        let (next, mtu) = (self.requester.next, self.path.mtu);
        let Pending { request, first, .. } = self.requester.in_turn();
        let done = (next - first) as u32 * mtu.bytes();
        let whole = Target {
            address: request.remote.address,
            rkey: request.remote.rkey,
            bytes: request.bytes,
        };
        let rest = whole.part(done, request.bytes - done);
        let header = &mut burst.header;
        *header = self.path;
        header.psn = Psn::new(next as u32);

        if request.is_atomic() {
            let expected =
                (request.opcode == SendOpcode::COMPARE_SWAP).then_some(request.atomic.expected);
            header.operation = Operation::Atomic {
                target: whole,
                operand: request.atomic.operand,
                expected,
            };
            return Ok(1);
        }
        if request.opcode == SendOpcode::READ {
            header.operation = Operation::Read(rest);
            return Ok(mtu.packets(rest.bytes));
        }
        let bytes = rest.bytes.min(self.burst_bytes(chip));
        header.operation = if request.is_write() {
            Operation::Write(whole)
        } else {
            Operation::Send
        };
        (header.first, header.last) = (done == 0, bytes == rest.bytes);
        (header.solicited, header.immediate, header.invalidate) =
            (request.solicited, request.immediate, request.invalidate);
        if bytes == request.bytes || !request.inline.is_empty() {
            self.load(chip, request, done..done + bytes, &mut burst.payload)?;
        } else {
            self.load_part(chip, done..done + bytes, &mut burst.payload)?;
        }
        Ok(mtu.packets(bytes))
    }

    /// As [`Self::load`], for a gather list that takes several bursts.
    #[inline(never)]
    fn load_part(
        &self,
        chip: &mut Chip,
        range: Range<u32>,
        payload: &mut Payload,
    ) -> Result<(), Syndrome> {
        let (request, pd) = (&self.requester.in_turn().request, self.context.pd);
        let lent = chip.lend_part(range, request.bytes, payload, |chip, range, payload| {
            chip.gather(&request.segments, pd, range, payload)
        });
        lent.map_err(|_| Syndrome::LOCAL_PROTECTION)
    }

    /// Makes `range` of a request's data the payload. A retransmission reads the memory again.
    #[inline(always)]
    pub(super) fn load(
        &self,
        chip: &mut Chip,
        request: &Request,
        range: Range<u32>,
        payload: &mut Payload,
    ) -> Result<(), Syndrome> {
        if request.inline.is_empty() {
            let gathered = chip.gather(&request.segments, self.context.pd, range, payload);
            return gathered.map_err(|_| Syndrome::LOCAL_PROTECTION);
        }
        payload.set_owned(&request.inline[range.start as usize..range.end as usize]);
        Ok(())
    }

    /// Waits afresh for an acknowledgement, if one is due.
    pub(super) fn restart_timer(&mut self, chip: &Chip) {
        let due =
            self.context.service == Service::RC && self.requester.oldest < self.requester.newest;
        let timeout = ack_timeout(self.context.timeout).filter(|_| due);
        self.requester.wait =
            timeout.map_or(Wait::Nothing, |timeout| Wait::Ack(chip.now + timeout));
    }

    /// Takes every packet before `packet`, all of the oldest request, as having arrived.
    #[inline(always)]
    pub(super) fn advance(&mut self, chip: &mut Chip, packet: u64) {
        let requester = &mut self.requester;
        (requester.oldest, requester.next) = (packet, requester.next.max(packet));
        (
            requester.retries_used,
            requester.rnr_retries_used,
            requester.rewound,
        ) = (0, 0, false);
        requester.may_proceed |= !requester.ran_dry;
        let ended = (requester.pending).pop_front_if(|oldest| oldest.end == packet);
        let Some(Pending { request, .. }) = ended else {
            return;
        };
        requester.pending.trim();
        if requester.sent > 0 {
            requester.sent -= 1;
            requester.awaited -= u32::from(request.awaits_response());
        }
        if request.signalled {
            let cqe = Cqe {
                qpn: self.context.number,
                wqe: request.id,
                bytes: request.bytes,
                ..Default::default()
            };
            chip.complete(
                self.context.send_cq,
                cqe,
                Outcome::Sent(request.opcode),
                false,
            );
        }
        chip.spares.give(request);
    }

    /// Ends the oldest request in error. A reliable QP fails; another only stops sending.
    pub(super) fn fail_oldest(&mut self, chip: &mut Chip, syndrome: Syndrome) {
        if let Some(Pending { request, .. }) = self.requester.pending.pop_front() {
            chip.complete_in_error(
                self.context.send_cq,
                self.context.number,
                request.id,
                true,
                syndrome,
            );
        }
        if self.context.service == Service::RC {
            self.fail(chip);
        } else {
            self.context.state = QpState::SQE;
            self.flush_sends(chip);
        }
    }

    pub(super) fn flush_sends(&mut self, chip: &mut Chip) {
        let requester = &mut self.requester;
        (requester.sent, requester.awaited, requester.wait) = (0, 0, Wait::Nothing);
        (requester.oldest, requester.next) = (requester.newest, requester.newest);
        let (cq, qpn) = (self.context.send_cq, self.context.number);
        for Pending { request, .. } in self.requester.pending.drain(..) {
            chip.complete_in_error(cq, qpn, request.id, true, Syndrome::FLUSHED);
        }
        self.requester.pending.trim();
        for _ in 0..self.send.entries() {
            let Ok(Some(request)) = self.send.fetch(chip, &self.context, 0) else {
                break;
            };
            chip.complete_in_error(cq, qpn, request.id, true, Syndrome::FLUSHED);
        }
    }
}
