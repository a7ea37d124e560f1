//! The receiving side of a connection: carrying out a peer's requests, and replying.

use std::collections::VecDeque;

use uhca_fw_cmds::context::{QpState, Service};
use uhca_fw_cmds::cqe::{Arrival, Cqe, Outcome, Syndrome};
use uhca_fw_cmds::eqe::EventKind;
use uhca_ib_wire::transport::{ATOMIC_BYTES, Verdict};
use uhca_ib_wire::{Mtu, Psn, Qpn};

use super::Qp;
use crate::card::receive_queue::Receive;
use crate::card::resources::{Chip, Part, Queue, Receipt};
use crate::host::{Held, Payload};
use crate::link::{Burst, Header, Operation, Target};

/// Replies that may wait for the link. Only duplicates can fill it, and they are then dropped.
const MAX_REPLIES: usize = 1024;

enum Reply {
    Verdict(Verdict),
    /// What is left to send of a read. Its memory is read as it goes out.
    Read(Target),
    Atomic(u64),
}

impl Reply {
    /// The PSN after its last, if `psn` is its first.
    fn end(&self, psn: Psn, mtu: Mtu) -> Psn {
        match self {
            Self::Read(target) => psn.after(mtu.packets(target.bytes)),
            _ => psn.after(1),
        }
    }
}

/// A reply that waits for the link.
struct Waiting {
    psn: Psn,
    reply: Reply,
    messages: u32,
    /// Whether it holds one of the entries for reads and atomics.
    holds_entry: bool,
    begun: bool,
}

/// The message that is arriving.
#[derive(Clone, Copy)]
enum Message {
    Send { stored: u32 },
    Write { target: Target, stored: u32 },
}

/// Why a request was not carried out.
pub enum Rejection {
    NotReady,
    Invalid,
    Access,
    /// The receive that it took has failed with this.
    Receive(Syndrome),
    /// The QP has failed.
    Fatal,
}

#[derive(Default)]
pub struct Responder {
    pub expected: Psn,
    message: Option<Message>,
    /// Its last bytes so far, which are yet to be stored.
    held: Held,
    /// The receive that the arriving message uses. If UC loses that message, the next one has it.
    receive: Option<Receive>,
    /// Whether the peer has been told to go back, and has not yet.
    turned_back: bool,
    established: bool,
    /// How many requests it has carried out whole.
    messages: u32,
    replies: Queue<Waiting>,
    /// The results of the last atomics: a duplicate gets the same one, and does not run again.
    atomics: VecDeque<(Psn, u64)>,
    pub in_line: bool,
}

impl Responder {
    pub fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Whether its next reply, if it has one, is a bare header.
    pub fn owes_no_data(&self) -> bool {
        (self.replies.front()).is_none_or(|next| !matches!(next.reply, Reply::Read(_)))
    }

    /// The burst as the part at `offset` of the arriving message.
    #[inline(always)]
    fn part<'a>(&'a mut self, burst: &'a Burst, offset: u32) -> Part<'a> {
        Part {
            payload: &burst.payload,
            offset,
            last: burst.header.last,
            held: &mut self.held,
        }
    }

    #[inline(always)]
    fn waiting(&self, psn: Psn, reply: Reply, holds_entry: bool) -> Waiting {
        Waiting {
            psn,
            reply,
            messages: self.messages,
            holds_entry,
            begun: false,
        }
    }

    #[inline(always)]
    fn reply(&mut self, psn: Psn, reply: Reply, holds_entry: bool) {
        let waiting = self.waiting(psn, reply, holds_entry);
        // Any reply acknowledges all that an ACK before it would, unless it repeats an old one.
        if let Some(last) = self.replies.back_mut()
            && matches!(last.reply, Reply::Verdict(Verdict::Ack))
            && psn.ahead_of(last.psn) >= 0
        {
            *last = waiting;
        } else if self.replies.len() < MAX_REPLIES {
            self.replies.push_back(waiting);
        }
    }

    /// Queues the reply to a duplicate read or atomic, in the order of PSNs. A requester that goes
    /// back asks again for all that it awaits, so what is left of an earlier reply gives way to it.
    fn reply_again(&mut self, psn: Psn, reply: Reply, mtu: Mtu) {
        let end = reply.end(psn, mtu);
        let is_earlier = |other: &Waiting| end.ahead_of(other.reply.end(other.psn, mtu)) > 0;
        let place = self
            .replies
            .iter()
            .take_while(|other| is_earlier(other))
            .count();
        if let Some(same) = self.replies.get_mut(place)
            && !matches!(same.reply, Reply::Verdict(_))
            && same.reply.end(same.psn, mtu) == end
        {
            (same.psn, same.reply, same.begun) = (psn, reply, false);
        } else if self.replies.len() < MAX_REPLIES {
            let waiting = self.waiting(psn, reply, false);
            self.replies.insert(place, waiting);
        }
    }

    #[inline(always)]
    fn judge(&mut self, psn: Psn, verdict: Verdict) {
        self.reply(psn, Reply::Verdict(verdict), false);
    }
}

impl Qp {
    #[inline(always)]
    pub(super) fn receive_reliably(&mut self, chip: &mut Chip, burst: &Burst) {
        let (psn, responder) = (burst.header.psn, &mut self.responder);
        // A request that the card cannot afford to answer is as good as lost.
        if responder.replies.len() < MAX_REPLIES && !responder.replies.make_room(&chip.budget.work)
        {
            return;
        }
        let ahead = psn.ahead_of(responder.expected);
        let straddles = ahead < 0 && ahead + burst.packets() as i32 > 0;
        if ahead > 0 || straddles {
            if !std::mem::replace(&mut responder.turned_back, true) {
                responder.judge(responder.expected, Verdict::OutOfSequence);
            }
            return;
        }
        if ahead < 0 {
            return self.repeat(chip, burst);
        }
        self.note_established(chip);
        // Counted first, for the reply to say.
        let before = self.responder.messages;
        self.responder.messages = before.wrapping_add(burst.header.last.into());
        let outcome = self
            .carry_out(chip, burst)
            .inspect_err(|_| self.responder.messages = before);
        self.responder.turned_back = outcome.is_err();
        let (verdict, event) = match outcome {
            Ok(packets) => return self.responder.expected = psn.after(packets),
            Err(Rejection::NotReady) => {
                return self
                    .responder
                    .judge(psn, Verdict::NotReady(self.context.rnr_delay));
            }
            Err(Rejection::Invalid) => {
                (Verdict::InvalidRequest, Some(EventKind::QP_INVALID_REQUEST))
            }
            Err(Rejection::Access) => (Verdict::AccessError, Some(EventKind::QP_ACCESS_ERROR)),
            Err(Rejection::Receive(syndrome)) => {
                self.fail_receive(chip, syndrome);
                let verdict = match syndrome {
                    Syndrome::LOCAL_LENGTH => Verdict::InvalidRequest,
                    Syndrome::LOCAL_ACCESS => Verdict::AccessError,
                    _ => Verdict::OperationError,
                };
                (verdict, None)
            }
            Err(Rejection::Fatal) => (Verdict::OperationError, None),
        };
        self.responder.judge(psn, verdict);
        if let Some(event) = event {
            chip.announce(event, self.context.number);
        }
        self.fail(chip);
    }

    /// Answers a request that was carried out before.
    fn repeat(&mut self, chip: &Chip, burst: &Burst) {
        let (psn, responder) = (burst.header.psn, &mut self.responder);
        match burst.header.operation {
            Operation::Read(target) => {
                if self.context.serves.read
                    && chip
                        .permit(target.access(&self.context, |rights| rights.remote_read))
                        .is_ok()
                {
                    responder.reply_again(psn, Reply::Read(target), self.path.mtu);
                }
            }
            Operation::Atomic { .. } => {
                if let Some(&(_, original)) =
                    responder.atomics.iter().rfind(|(done, _)| *done == psn)
                {
                    responder.reply_again(psn, Reply::Atomic(original), self.path.mtu);
                }
            }
            _ => responder.judge(responder.expected.previous(), Verdict::Ack),
        }
    }

    /// UC drops what it cannot take, and starts again with the next message.
    pub(super) fn receive_unreliably(&mut self, chip: &mut Chip, burst: &Burst) {
        let header = &burst.header;
        if header.first || header.psn != self.responder.expected {
            self.responder.message = None;
        }
        self.responder.expected = header.psn.after(burst.packets());
        self.note_established(chip);
        if let Err(rejection) = self.take_message(chip, burst) {
            self.responder.message = None;
            if let Rejection::Receive(syndrome) = rejection {
                self.fail_receive(chip, syndrome);
            }
        }
    }

    fn note_established(&mut self, chip: &mut Chip) {
        if self.context.state == QpState::RTR
            && !std::mem::replace(&mut self.responder.established, true)
        {
            chip.announce(EventKind::ESTABLISHED, self.context.number);
        }
    }

    /// Carries out the request that was expected, queues its reply, and returns the PSNs it uses.
    #[inline(always)]
    fn carry_out(&mut self, chip: &mut Chip, burst: &Burst) -> Result<u32, Rejection> {
        let (psn, serves) = (burst.header.psn, self.context.serves);
        let depth: usize = 1 << self.context.log_responder_depth;
        let responder = &self.responder;
        let has_entry = || {
            responder.message.is_none()
                && responder
                    .replies
                    .iter()
                    .filter(|waiting| waiting.holds_entry)
                    .count()
                    < depth
        };
        match burst.header.operation {
            Operation::Read(target) if serves.read && has_entry() => {
                chip.permit(target.access(&self.context, |rights| rights.remote_read))
                    .map_err(|_| Rejection::Access)?;
                self.responder.reply(psn, Reply::Read(target), true);
                Ok(self.path.mtu.packets(target.bytes))
            }
            Operation::Atomic {
                target,
                operand,
                expected,
            } if serves.atomic
                && has_entry()
                && target.address.is_multiple_of(ATOMIC_BYTES.into()) =>
            {
                let change = |old: u64| match expected {
                    Some(expected) => (old == expected).then_some(operand),
                    None => Some(old.wrapping_add(operand)),
                };
                let original = chip
                    .update(target.access(&self.context, |rights| rights.atomic), change)
                    .map_err(|_| Rejection::Access)?;
                let atomics = &mut self.responder.atomics;
                atomics.drain(..atomics.len().saturating_sub(depth - 1));
                atomics.push_back((psn, original));
                self.responder.reply(psn, Reply::Atomic(original), true);
                Ok(1)
            }
            _ => {
                self.take_message(chip, burst)?;
                self.responder
                    .judge(psn.after(burst.packets()).previous(), Verdict::Ack);
                Ok(burst.packets())
            }
        }
    }

    /// Stores the next part of a send or a write.
    #[inline(always)]
    fn take_message(&mut self, chip: &mut Chip, burst: &Burst) -> Result<(), Rejection> {
        let (header, bytes) = (&burst.header, burst.payload.len());
        let message = match (header.operation, header.first, self.responder.message) {
            _ if !burst.suits(self.path.mtu) => return Err(Rejection::Invalid),
            (Operation::Send, true, None) => Message::Send { stored: 0 },
            (Operation::Write(target), true, None) if self.context.serves.write => {
                let access = target.access(&self.context, |rights| rights.remote_write);
                if header.last && bytes == target.bytes && header.immediate.is_none() {
                    // This is all of it, and it takes no receive. Storing checks the access.
                    let stored = chip.store(access, self.responder.part(burst, 0));
                    return stored.map_err(|_| Rejection::Access);
                }
                if chip.permit(access).is_err() {
                    return Err(self.refuse_write(chip, burst));
                }
                Message::Write { target, stored: 0 }
            }
            (Operation::Send, false, Some(message @ Message::Send { .. }))
            | (Operation::Write(_), false, Some(message @ Message::Write { .. })) => message,
            _ => return Err(Rejection::Invalid),
        };
        let (message, arrival, total) = match message {
            Message::Send { stored } => {
                self.store_in_receive(chip, stored, &burst.payload, header.last)?;
                if let Some(key) = header.invalidate.filter(|_| header.last) {
                    chip.memory
                        .invalidate(&self.context, key, true)
                        .map_err(|_| Rejection::Access)?;
                }
                let arrival = header.arrival();
                (
                    Message::Send {
                        stored: stored + bytes,
                    },
                    Some(arrival),
                    stored + bytes,
                )
            }
            Message::Write { target, stored } => {
                let left = target.bytes - stored;
                if bytes > left || header.last != (bytes == left) {
                    return Err(Rejection::Invalid);
                }
                let arrival = header.immediate.map(|_| Arrival::WriteImmediate);
                if header.last && arrival.is_some() {
                    self.hold_receive(chip)?;
                }
                let access = target.access(&self.context, |rights| rights.remote_write);
                chip.store(access, self.responder.part(burst, stored))
                    .map_err(|_| Rejection::Access)?;
                (
                    Message::Write {
                        target,
                        stored: stored + bytes,
                    },
                    arrival,
                    target.bytes,
                )
            }
        };
        self.responder.message = (!header.last).then_some(message);
        if let Some(arrival) = arrival.filter(|_| header.last) {
            self.complete_receive(chip, header, arrival, total, self.context.peer);
        }
        Ok(())
    }

    /// A reliable write whose only packet has an immediate takes a receive, to report its failure.
    fn refuse_write(&mut self, chip: &mut Chip, burst: &Burst) -> Rejection {
        let Header {
            last,
            immediate,
            service,
            ..
        } = burst.header;
        let reports = service == Service::RC && last && burst.packets() == 1 && immediate.is_some();
        if reports && self.hold_receive(chip).is_ok() {
            Rejection::Receive(Syndrome::LOCAL_ACCESS)
        } else {
            Rejection::Access
        }
    }

    /// The receive for the arriving message, taken from the queue if it has none yet.
    fn hold_receive(&mut self, chip: &mut Chip) -> Result<&Receive, Rejection> {
        if self.responder.receive.is_none()
            && let Err(denied) = self.receive.take(chip, &mut self.responder.receive)
        {
            self.lose_ring(chip, denied);
            return Err(Rejection::Fatal);
        }
        self.responder.receive.as_ref().ok_or(Rejection::NotReady)
    }

    /// Takes the next receive for no message, unless one is in use. Returns what a CQE calls it.
    pub fn give_up_receive(&mut self, chip: &mut Chip) -> Option<u32> {
        let mut next = None;
        if self.responder.receive.is_none() {
            self.receive.take(chip, &mut next).ok()?;
        }
        next.map(|receive| receive.id)
    }

    pub(super) fn store_in_receive(
        &mut self,
        chip: &mut Chip,
        offset: u32,
        payload: &Payload,
        last: bool,
    ) -> Result<(), Rejection> {
        let mut held = self.responder.held;
        let receive = self.hold_receive(chip)?;
        let room: u64 = receive
            .segments
            .iter()
            .map(|segment| u64::from(segment.bytes))
            .sum();
        if u64::from(offset) + u64::from(payload.len()) > room.min(u32::MAX.into()) {
            return Err(Rejection::Receive(Syndrome::LOCAL_LENGTH));
        }
        let part = Part {
            payload,
            offset,
            last,
            held: &mut held,
        };
        let stored = chip.scatter(&receive.segments, receive.pd, part);
        self.responder.held = held;
        stored.map_err(|_| Rejection::Receive(Syndrome::LOCAL_PROTECTION))
    }

    pub(super) fn complete_receive(
        &mut self,
        chip: &mut Chip,
        header: &Header,
        arrival: Arrival,
        bytes: u32,
        source_qpn: u32,
    ) {
        let Some(receive) = self.responder.receive.take() else {
            return;
        };
        let port = &chip.ports[self.port];
        // QP1 belongs to every partition of its port.
        let pkey_index = match self.wire_number {
            Qpn::GENERAL_SERVICES => port.tables.pkey_index(header.pkey).unwrap_or_default(),
            _ => self.context.pkey_index,
        };
        let cqe = Cqe {
            qpn: self.context.number,
            wqe: receive.id,
            bytes,
            path_bits: port.path_bits(header.dlid),
            immediate: header
                .immediate
                .or(header.invalidate)
                .unwrap_or(Cqe::pkey_in_immediate(chip.family, pkey_index)),
            source_qpn,
            slid: header.slid.0,
            level: header.sl,
            global: header.grh.is_some(),
            ..Default::default()
        };
        chip.issue(Receipt {
            cq: self.context.receive_cq,
            cqe,
            outcome: Outcome::Received(arrival),
            solicited: header.solicited,
        });
    }

    /// Ends the receive in use with an error, which fails the QP.
    pub(super) fn fail_receive(&mut self, chip: &mut Chip, syndrome: Syndrome) {
        if let Some(receive) = self.responder.receive.take() {
            chip.complete_in_error(
                self.context.receive_cq,
                self.context.number,
                receive.id,
                false,
                syndrome,
            );
        }
        self.fail(chip);
    }

    /// An SRQ's receives stay, for the other QPs. Returns whether it flushed any.
    pub(super) fn flush_receives(&mut self, chip: &mut Chip) -> bool {
        let mut takes = 0..if self.context.uses_srq {
            0
        } else {
            1u32 << self.context.log_receive_entries
        };
        let (held, mut flushed) = (&mut self.responder.receive, false);
        while (held.is_some() || takes.next().is_some() && self.receive.take(chip, held).is_ok())
            && let Some(receive) = held.take()
        {
            chip.complete_in_error(
                self.context.receive_cq,
                self.context.number,
                receive.id,
                false,
                Syndrome::FLUSHED,
            );
            flushed = true;
        }
        flushed
    }

    /// Fills `burst` with the next reply. Returns whether there was one.
    pub fn respond(&mut self, chip: &mut Chip, burst: &mut Burst) -> bool {
        let Some(waiting) = self.responder.replies.pop_front() else {
            return false;
        };
        burst.payload.clear();
        let Waiting { psn, messages, .. } = waiting;
        burst.header = self.path;
        (burst.header.psn, burst.header.messages) = (psn, messages);
        burst.header.operation = match waiting.reply {
            Reply::Verdict(verdict) => Operation::Acknowledge(verdict),
            Reply::Atomic(original) => Operation::AtomicResponse(original),
            Reply::Read(target) => {
                let bytes = target.bytes.min(self.burst_bytes(chip));
                let (context, payload) = (&self.context, &mut burst.payload);
                let lent =
                    chip.lend_part(0..bytes, target.bytes, payload, |chip, range, payload| {
                        let part = target.part(range.start, range.end - range.start);
                        chip.lend(part.access(context, |rights| rights.remote_read), payload)
                    });
                if lent.is_ok() {
                    (burst.header.first, burst.header.last) =
                        (!waiting.begun, bytes == target.bytes);
                    if bytes < target.bytes {
                        self.responder.replies.push_front(Waiting {
                            psn: psn.after(burst.packets()),
                            reply: Reply::Read(target.part(bytes, target.bytes - bytes)),
                            begun: true,
                            ..waiting
                        });
                    }
                    Operation::ReadResponse
                } else {
                    // The region went away while the read waited.
                    burst.payload.clear();
                    self.responder.replies.clear();
                    chip.announce(EventKind::QP_ACCESS_ERROR, self.context.number);
                    self.fail(chip);
                    Operation::Acknowledge(Verdict::AccessError)
                }
            }
        };
        self.responder.replies.trim();
        true
    }
}
