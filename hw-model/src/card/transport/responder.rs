//! The RC and UC responder: checking and executing a peer's requests.

use std::collections::VecDeque;

use uhca_fw_cmds::context::{QpState, Service};
use uhca_fw_cmds::cqe::{Arrival, Syndrome};
use uhca_fw_cmds::eqe::EventKind;
use uhca_ib_wire::Psn;
use uhca_ib_wire::transport::{ATOMIC_BYTES, AethSyndrome};

use super::Qp;
use super::replies::{MAX_REPLIES, QueuedReply, Reply};
use crate::card::receive_queue::Receive;
use crate::card::resources::{ChargedQueue, MessagePart, Resources};
use crate::host::Carry;
use crate::link::{Burst, Header, Operation, RemoteRange};

/// The message that is arriving.
#[derive(Clone, Copy)]
enum Message {
    Send { stored: u32 },
    Write { target: RemoteRange, stored: u32 },
}

/// Why a request was not executed.
#[derive(Clone, Copy)]
pub enum Rejection {
    /// No receive is posted, which on RC draws an RNR NAK.
    Rnr,
    Invalid,
    Access,
    /// The receive that it took has failed with this.
    Receive(Syndrome),
    /// The QP has failed.
    Fatal,
}

#[derive(Default)]
pub struct Responder {
    pub expected_psn: Psn,
    message: Option<Message>,
    /// The message's last bytes so far, which are yet to be stored.
    pub(super) carry: Carry,
    /// The receive that the arriving message uses. If UC loses that message, the next one has it.
    pub(super) receive: Option<Receive>,
    /// Whether a NAK has gone out, and the expected PSN has not come since.
    nak_sent: bool,
    established: bool,
    /// The message sequence number: how many requests it has executed whole.
    pub(super) msn: u32,
    pub(super) replies: ChargedQueue<QueuedReply>,
    /// The results of the last atomics: a duplicate gets the same one, and does not run again.
    atomics: VecDeque<(Psn, u64)>,
    pub is_queued: bool,
}

impl Responder {
    /// The receive that is in use, and how many bytes earlier bursts have put in it.
    pub(super) fn receiving(&self) -> Option<(&Receive, u32)> {
        let stored = match self.message {
            Some(Message::Send { stored }) => stored,
            _ => 0,
        };
        Some((self.receive.as_ref()?, stored))
    }

    /// The burst as the part at `offset` of the arriving message.
    #[inline(always)]
    fn part<'a>(&'a mut self, burst: &'a Burst, offset: u32) -> MessagePart<'a> {
        MessagePart {
            payload: &burst.payload,
            offset,
            last: burst.header.last,
            carry: &mut self.carry,
        }
    }
}

impl Qp {
    #[inline(always)]
    pub(super) fn receive_rc(&mut self, res: &mut Resources, burst: &Burst) {
        let (psn, responder) = (burst.header.psn, &mut self.responder);
        // A request that the card cannot afford to answer is as good as lost.
        if responder.replies.len() < MAX_REPLIES && !responder.replies.make_room(&res.budget.work) {
            return;
        }
        let ahead = psn.ahead_of(responder.expected_psn);
        let straddles = ahead < 0 && ahead + burst.packets() as i32 > 0;
        if ahead > 0 || straddles {
            if !std::mem::replace(&mut responder.nak_sent, true) {
                responder.queue_ack(responder.expected_psn, AethSyndrome::PsnSequenceError);
            }
            return;
        }
        if ahead < 0 {
            return self.answer_duplicate(res, burst);
        }
        self.note_established(res);
        // The MSN advances first, as the reply carries it.
        let before = self.responder.msn;
        self.responder.msn = before.wrapping_add(burst.header.last.into());
        let outcome = self.execute(res, burst).inspect_err(|&rejection| {
            self.responder.msn = before;
            self.explain_rejection(res, burst, rejection);
        });
        self.responder.nak_sent = outcome.is_err();
        let (aeth, event) = match outcome {
            Ok(packets) => return self.responder.expected_psn = psn.after(packets),
            Err(Rejection::Rnr) => {
                return self
                    .responder
                    .queue_ack(psn, AethSyndrome::RnrNak(self.context.rnr_delay));
            }
            Err(Rejection::Invalid) => (
                AethSyndrome::InvalidRequest,
                Some(EventKind::QP_INVALID_REQUEST),
            ),
            Err(Rejection::Access) => (AethSyndrome::AccessError, Some(EventKind::QP_ACCESS_ERROR)),
            Err(Rejection::Receive(syndrome)) => {
                self.fail_receive(res, syndrome);
                let aeth = match syndrome {
                    Syndrome::LOCAL_LENGTH => AethSyndrome::InvalidRequest,
                    Syndrome::LOCAL_ACCESS => AethSyndrome::AccessError,
                    _ => AethSyndrome::OperationError,
                };
                (aeth, None)
            }
            Err(Rejection::Fatal) => (AethSyndrome::OperationError, None),
        };
        self.responder.queue_ack(psn, aeth);
        if let Some(event) = event {
            res.raise_async_event(event, self.context.number);
        }
        self.fail(res);
    }

    /// Answers a duplicate of a request that was executed before.
    fn answer_duplicate(&mut self, res: &Resources, burst: &Burst) {
        let (psn, responder) = (burst.header.psn, &mut self.responder);
        match burst.header.operation {
            Operation::Read(target) => {
                if self.context.serves.read
                    && res
                        .check_mpt(target.access(&self.context, |rights| rights.remote_read))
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
            _ => responder.queue_ack(responder.expected_psn.previous(), AethSyndrome::Ack),
        }
    }

    /// Takes a UC burst. What cannot be taken is dropped, up to the next message.
    pub(super) fn receive_uc(&mut self, res: &mut Resources, burst: &Burst) {
        let header = &burst.header;
        if header.first || header.psn != self.responder.expected_psn {
            self.responder.message = None;
        }
        self.responder.expected_psn = header.psn.after(burst.packets());
        self.note_established(res);
        if let Err(rejection) = self.take_message(res, burst) {
            if header.first || self.responder.message.is_some() {
                self.explain_rejection(res, burst, rejection);
            }
            self.responder.message = None;
            if let Rejection::Receive(syndrome) = rejection {
                self.fail_receive(res, syndrome);
            }
        }
    }

    fn note_established(&mut self, res: &mut Resources) {
        if self.context.state == QpState::RTR
            && !std::mem::replace(&mut self.responder.established, true)
        {
            res.raise_async_event(EventKind::ESTABLISHED, self.context.number);
        }
    }

    /// Executes the request with the expected PSN, queues its reply, and returns the PSNs it uses.
    #[inline(always)]
    fn execute(&mut self, res: &mut Resources, burst: &Burst) -> Result<u32, Rejection> {
        let (psn, serves) = (burst.header.psn, self.context.serves);
        let depth: usize = 1 << self.context.log_responder_depth;
        let responder = &self.responder;
        let has_resource = || {
            responder.message.is_none()
                && responder
                    .replies
                    .iter()
                    .filter(|queued| queued.holds_resource)
                    .count()
                    < depth
        };
        match burst.header.operation {
            Operation::Read(target) if serves.read && has_resource() => {
                res.check_mpt(target.access(&self.context, |rights| rights.remote_read))
                    .map_err(|_| Rejection::Access)?;
                self.responder.reply(psn, Reply::Read(target), true);
                Ok(self.path.mtu.packets(target.bytes))
            }
            Operation::Atomic {
                target,
                operand,
                expected,
            } if serves.atomic
                && has_resource()
                && target.address.is_multiple_of(ATOMIC_BYTES.into()) =>
            {
                let change = |old: u64| match expected {
                    Some(expected) => (old == expected).then_some(operand),
                    None => Some(old.wrapping_add(operand)),
                };
                let original = res
                    .update(target.access(&self.context, |rights| rights.atomic), change)
                    .map_err(|_| Rejection::Access)?;
                let atomics = &mut self.responder.atomics;
                atomics.drain(..atomics.len().saturating_sub(depth - 1));
                atomics.push_back((psn, original));
                self.responder.reply(psn, Reply::Atomic(original), true);
                Ok(1)
            }
            _ => {
                self.take_message(res, burst)?;
                self.responder
                    .queue_ack(psn.after(burst.packets()).previous(), AethSyndrome::Ack);
                Ok(burst.packets())
            }
        }
    }

    /// Stores the next part of a send or a write.
    #[inline(always)]
    fn take_message(&mut self, res: &mut Resources, burst: &Burst) -> Result<(), Rejection> {
        let (header, bytes) = (&burst.header, burst.payload.len());
        let message = match (header.operation, header.first, self.responder.message) {
            _ if !burst.suits(self.path.mtu) => return Err(Rejection::Invalid),
            (Operation::Send, true, None) => Message::Send { stored: 0 },
            (Operation::Write(target), true, None) if self.context.serves.write => {
                let access = target.access(&self.context, |rights| rights.remote_write);
                if header.last && bytes == target.bytes && header.immediate.is_none() {
                    // This is all of it, and it takes no receive. Storing checks the access.
                    let stored = res.store(access, self.responder.part(burst, 0));
                    return stored.map_err(|_| Rejection::Access);
                }
                if res.check_mpt(access).is_err() {
                    return Err(self.refuse_write(res, burst));
                }
                Message::Write { target, stored: 0 }
            }
            (Operation::Send, false, Some(message @ Message::Send { .. }))
            | (Operation::Write(_), false, Some(message @ Message::Write { .. })) => message,
            _ => return Err(Rejection::Invalid),
        };
        let (message, arrival, total) = match message {
            Message::Send { stored } => {
                self.store_in_receive(res, stored, &burst.payload, header.last)?;
                if let Some(key) = header.invalidate.filter(|_| header.last) {
                    res.memory
                        .invalidate(&self.context, key, true)
                        .map_err(|_| Rejection::Access)?;
                }
                let (stored, arrival) = (stored + bytes, header.arrival());
                (Message::Send { stored }, Some(arrival), stored)
            }
            Message::Write { target, stored } => {
                let left = target.bytes - stored;
                if bytes > left || header.last != (bytes == left) {
                    return Err(Rejection::Invalid);
                }
                let arrival = header.immediate.map(|_| Arrival::WriteImmediate);
                if header.last && arrival.is_some() {
                    self.current_receive(res)?;
                }
                let access = target.access(&self.context, |rights| rights.remote_write);
                res.store(access, self.responder.part(burst, stored))
                    .map_err(|_| Rejection::Access)?;
                let stored = stored + bytes;
                (Message::Write { target, stored }, arrival, target.bytes)
            }
        };
        self.responder.message = (!header.last).then_some(message);
        if let Some(arrival) = arrival.filter(|_| header.last) {
            self.complete_receive(res, header, arrival, total, self.context.peer);
        }
        Ok(())
    }

    /// Refuses an RDMA write. On RC, one packet with an immediate takes a receive, to report that.
    fn refuse_write(&mut self, res: &mut Resources, burst: &Burst) -> Rejection {
        let Header {
            last,
            immediate,
            service,
            ..
        } = burst.header;
        let reports = service == Service::RC && last && burst.packets() == 1 && immediate.is_some();
        if reports && self.current_receive(res).is_ok() {
            Rejection::Receive(Syndrome::LOCAL_ACCESS)
        } else {
            Rejection::Access
        }
    }
}
