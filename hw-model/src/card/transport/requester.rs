//! The requester: from send requests to bursts, and their completions.

use std::ops::Range;
use std::time::Duration;

use uhca_fw_cmds::context::{QpState, Service};
use uhca_fw_cmds::cqe::{Cqe, Outcome, Syndrome};
use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::wqe::{MAX_UNITS, SendOpcode, UNIT_BYTES};
use uhca_ib_wire::Psn;

use super::Qp;
use crate::card::resources::{ChargedQueue, Resources};
use crate::card::seeded::Loader;
use crate::card::send_queue::{LocalOperation, Request};
use crate::host::{Carry, Payload};
use crate::link::{Batch, BatchBuffer, Burst, Operation, RemoteRange};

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
    /// The local ACK time-out, which ends then.
    Ack(Duration),
    /// The echo of a probe, as an ACK is overdue. Another probe goes then.
    Echo(Duration),
    /// The timer that an RNR NAK started. Nothing is sent until it ends.
    Rnr(Duration),
}

#[derive(Default)]
pub struct Requester {
    /// The requests that are fetched and not completed, oldest first.
    pub pending: ChargedQueue<Pending>,
    /// How many of those are wholly sent.
    pub sent: usize,
    /// How many of the sent ones are reads and atomics, which `most_ahead` limits.
    pub rd_atomics: u32,
    /// The oldest packet that is not acknowledged.
    pub oldest: u64,
    /// The packet to send next.
    pub next: u64,
    /// The first packet never sent.
    pub unsent: u64,
    pub wait: Wait,
    /// When it began to wait for an echo.
    pub overdue_since: Duration,
    pub retries_used: u8,
    pub rnr_retries_used: u8,
    /// Whether it has gone back since it last made progress.
    pub rewound: bool,
    /// Whether anything has happened that may let it send.
    pub may_send: bool,
    /// Whether it last stopped at the end of its ring, so that only a doorbell can give it more.
    ring_was_empty: bool,
    pub is_queued: bool,
    /// The last bytes of a read response so far, which are yet to be stored.
    pub carry: Carry,
}

impl Requester {
    pub fn start_at(&mut self, psn: u32) {
        (self.oldest, self.next, self.unsent) = (psn.into(), psn.into(), psn.into());
    }

    /// The first request that is not wholly sent, which must have been fetched.
    pub fn current(&self) -> &Pending {
        &self.pending[self.sent]
    }

    pub fn next_psn(&self) -> Psn {
        Psn::new(self.unsent as u32)
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.wait {
            Wait::Nothing => None,
            Wait::Ack(deadline) | Wait::Echo(deadline) | Wait::Rnr(deadline) => Some(deadline),
        }
    }
}

impl Qp {
    /// Builds the QP's next batch, and returns how many bursts that has.
    pub fn request(&mut self, res: &mut Resources, buffer: &mut BatchBuffer) -> usize {
        let reliable = self.context.service == Service::RC;
        if !reliable {
            // What was sent last has been delivered, so its memory is no longer borrowed.
            self.acknowledge(res, self.requester.next);
        }
        self.requester.ring_was_empty = false;
        let (mut bursts, mut attempts) = (0, 0..=self.send.entries());
        while self.has_request_to_send(res) && attempts.next().is_some() {
            let Pending { request, .. } = self.requester.current();
            let is_short = request.bytes <= Batch::MAX_MESSAGE_BYTES;
            if request.local.is_some() {
                self.execute_local(res);
            } else if bursts > 0 && !is_short {
                break;
            } else if self.send_next(res, &mut buffer[bursts]) {
                bursts += 1;
                if !(reliable && is_short && bursts < Batch::MAX_BURSTS) {
                    break;
                }
            } else if self.requester.current().request.error.is_none() {
                // It has paused.
                break;
            }
        }
        self.requester.may_send = bursts > 0 && !self.requester.ring_was_empty;
        bursts
    }

    /// Executes the oldest request, a bind or a local invalidate.
    fn execute_local(&mut self, res: &mut Resources) {
        let outcome = match self.requester.pending[0].request.local.as_ref() {
            Some(LocalOperation::Bind(bind)) => res.memory.bind(&self.context, bind),
            Some(&LocalOperation::Invalidate(key)) => {
                res.memory.invalidate(&self.context, key, false)
            }
            None => Ok(()),
        };
        match outcome {
            Ok(()) => {
                self.advance(res, self.requester.oldest);
                self.restart_ack_timer(res);
            }
            Err(syndrome) => self.fail_oldest(res, syndrome),
        }
    }

    /// Fills `burst` with the next packets of the current request, or else pauses or sets its error.
    #[inline(always)]
    fn send_next(&mut self, res: &mut Resources, burst: &mut Burst) -> bool {
        burst.payload.clear();
        let built = match self.context.service {
            Service::RC | Service::UC => self.build(res, burst),
            _ => self.build_ud(res, burst),
        };
        // A retry goes at once, so that one which goes on for ever is seen to be no more than that.
        if let Some(loaders) = &mut self.loaders
            && built.is_ok()
            && self.requester.next == self.requester.unsent
            && !res.load(&mut loaders.requester, burst)
        {
            return false;
        }
        let requester = &mut self.requester;
        let pending = &mut requester.pending[requester.sent];
        let packets = match built {
            Ok(packets) => packets,
            Err(error) => {
                pending.request.error = Some(error);
                return false;
            }
        };
        if !pending.request.awaits_response() {
            let done = (requester.next - pending.first) as u32 * self.path.mtu.bytes();
            res.count_gather(&pending.request.sges, done, burst.payload.len());
        }
        requester.next += u64::from(packets);
        if requester.next == pending.end {
            requester.sent += 1;
            requester.rd_atomics += u32::from(pending.request.awaits_response());
        }
        requester.unsent = requester.unsent.max(requester.next);
        if requester.wait == Wait::Nothing {
            self.restart_ack_timer(res);
        }
        true
    }

    /// Fetches a request if need be, and says whether the current one may go out.
    #[inline(always)]
    fn has_request_to_send(&mut self, res: &mut Resources) -> bool {
        let all_sent = self.requester.sent == self.requester.pending.len();
        let state = self.context.state;
        match state {
            QpState::RTS if !all_sent || self.fetch(res) => {}
            QpState::DRAINING if !all_sent => {}
            QpState::DRAINING if self.requester.pending.is_empty() => {
                self.context.state = QpState::SQD;
                if self.notify_drained {
                    res.raise_async_event(EventKind::DRAINED, self.context.number);
                }
                return false;
            }
            QpState::SQE | QpState::ERROR => {
                self.flush_sends(res);
                return false;
            }
            _ => return false,
        }
        let requester = &self.requester;
        let request = &requester.current().request;
        if let Some(error) = request.error {
            if requester.sent == 0 {
                self.fail_oldest(res, error);
            }
            return false;
        }
        if request.fence {
            // What it waits for may be the data of this request, or a later one.
            res.land(Duration::MAX);
        }
        if request.local.is_some() {
            return requester.sent == 0;
        }
        let most_ahead = match (request.fence, request.awaits_response()) {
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
            && requester.rd_atomics <= most_ahead
            && requester.next - requester.oldest < MAX_IN_FLIGHT
            && !matches!(requester.wait, Wait::Rnr(_))
    }

    #[inline(always)]
    fn fetch(&mut self, res: &mut Resources) -> bool {
        let requester = &mut self.requester;
        let most = if res.budget.work.is_low() {
            1
        } else {
            self.send.entries()
        };
        if requester.pending.len() >= most {
            return false;
        }
        match self.send.fetch(res, &self.context, requester.pending.len()) {
            Ok(Some(mut request)) => {
                let work = &res.budget.work;
                if !requester.pending.make_room(work) || work.is_spent() {
                    request.error = Some(Syndrome::LOCAL_QP_OPERATION);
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
            Ok(None) => {
                requester.ring_was_empty = !res.is_seeded();
                if let Some(loaders) = &mut self.loaders {
                    loaders.requester.rest();
                }
            }
            Err(denied) => self.fail_on_ring_error(res, denied),
        }
        false
    }

    /// Builds the next burst of a connection's request, and returns the PSNs that it uses.
    #[inline(always)]
    fn build(&self, res: &mut Resources, burst: &mut Burst) -> Result<u32, Syndrome> {
        let (next, mtu) = (self.requester.next, self.path.mtu);
        let Pending { request, first, .. } = self.requester.current();
        let done = (next - first) as u32 * mtu.bytes();
        let whole = RemoteRange {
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
        let bytes = rest.bytes.min(self.burst_bytes(res));
        header.operation = if request.is_write() {
            Operation::Write(whole)
        } else {
            Operation::Send
        };
        (header.first, header.last) = (done == 0, bytes == rest.bytes);
        (header.solicited, header.immediate, header.invalidate) =
            (request.solicited, request.immediate, request.invalidate);
        if bytes == request.bytes || !request.inline.is_empty() {
            self.load(res, request, done..done + bytes, &mut burst.payload)?;
        } else {
            self.load_part(res, done..done + bytes, &mut burst.payload)?;
        }
        Ok(mtu.packets(bytes))
    }

    /// As [`Self::load`], for a gather list that takes several bursts.
    #[inline(never)]
    fn load_part(
        &self,
        res: &mut Resources,
        range: Range<u32>,
        payload: &mut Payload,
    ) -> Result<(), Syndrome> {
        let (request, pd) = (&self.requester.current().request, self.context.pd);
        let borrowed = res.borrow_part(range, request.bytes, payload, |res, range, payload| {
            res.gather(&request.sges, pd, range, payload)
        });
        borrowed.map_err(|_| Syndrome::LOCAL_PROTECTION)
    }

    /// Makes `range` of a request's data the payload. A retransmission reads the memory again.
    #[inline(always)]
    pub(super) fn load(
        &self,
        res: &mut Resources,
        request: &Request,
        range: Range<u32>,
        payload: &mut Payload,
    ) -> Result<(), Syndrome> {
        if request.inline.is_empty() {
            let gathered = res.gather(&request.sges, self.context.pd, range, payload);
            return gathered.map_err(|_| Syndrome::LOCAL_PROTECTION);
        }
        payload.set_owned(&request.inline[range.start as usize..range.end as usize]);
        Ok(())
    }

    /// Starts the local ACK time-out again, if an ACK is due.
    #[inline]
    pub(super) fn restart_ack_timer(&mut self, res: &mut Resources) {
        match self.ack_timeout {
            Some(timeout) if self.requester.oldest < self.requester.unsent => {
                self.wait_for(res, Wait::Ack(res.now + timeout));
            }
            _ => self.requester.wait = Wait::Nothing,
        }
    }

    /// Acknowledges the oldest request's packets before `packet`, and completes it at its last.
    #[inline(always)]
    pub(super) fn advance(&mut self, res: &mut Resources, packet: u64) {
        let requester = &mut self.requester;
        (requester.oldest, requester.next) = (packet, requester.next.max(packet));
        (requester.retries_used, requester.rnr_retries_used) = (0, 0);
        requester.rewound = false;
        requester.may_send |= !requester.ring_was_empty;
        let ended = (requester.pending).pop_front_if(|oldest| oldest.end == packet);
        let Some(Pending { request, .. }) = ended else {
            return;
        };
        requester.pending.trim();
        if requester.sent > 0 {
            requester.sent -= 1;
            requester.rd_atomics -= u32::from(request.awaits_response());
        }
        if request.signalled {
            let cqe = Cqe {
                qpn: self.context.number,
                wqe: request.id,
                bytes: request.bytes,
                ..Default::default()
            };
            res.complete(
                self.context.send_cq,
                cqe,
                Outcome::Sent(request.opcode),
                false,
            );
        }
        res.request_pool.put(request);
    }

    /// Completes the oldest request in error. An RC QP goes to ERROR, and any other to SQE.
    pub(super) fn fail_oldest(&mut self, res: &mut Resources, syndrome: Syndrome) {
        self.explain_failure(res, syndrome);
        if let Some(Pending { request, .. }) = self.requester.pending.pop_front() {
            res.complete_in_error(&self.context, request.id, true, syndrome);
        }
        if self.context.service == Service::RC {
            self.fail(res);
        } else {
            self.context.state = QpState::SQE;
            self.flush_sends(res);
        }
    }

    pub(super) fn flush_sends(&mut self, res: &mut Resources) {
        if let Some(loaders) = &mut self.loaders {
            loaders.requester = Loader::default();
        }
        let requester = &mut self.requester;
        (requester.sent, requester.rd_atomics, requester.wait) = (0, 0, Wait::Nothing);
        (requester.oldest, requester.next) = (requester.unsent, requester.unsent);

        for Pending { request, .. } in self.requester.pending.drain(..) {
            res.complete_in_error(&self.context, request.id, true, Syndrome::FLUSHED);
        }
        self.requester.pending.trim();
        for _ in 0..self.send.entries() {
            let Ok(Some(request)) = self.send.fetch(res, &self.context, 0) else {
                break;
            };
            res.complete_in_error(&self.context, request.id, true, Syndrome::FLUSHED);
        }
    }
}
