//! The RC responder's replies: ACKs, NAKs, read responses and the results of atomics.

use std::time::Duration;

use uhca_fw_cmds::eqe::EventKind;
use uhca_ib_wire::transport::AethSyndrome;
use uhca_ib_wire::{Mtu, Psn};

use super::Qp;
use super::responder::Responder;
use crate::card::resources::Resources;
use crate::link::{Burst, Operation, RemoteRange};

/// Replies that may wait for the link. Only duplicates can fill it, and they are then dropped.
pub const MAX_REPLIES: usize = 1024;

pub enum Reply {
    /// An ACK or a NAK.
    Aeth(AethSyndrome),
    /// What is left to send of a read. Its memory is read as it goes out.
    Read(RemoteRange),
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
pub struct QueuedReply {
    psn: Psn,
    reply: Reply,
    msn: u32,
    /// Whether it holds one of the `max_dest_rd_atomic` responder resources.
    pub holds_resource: bool,
    begun: bool,
    /// On a seeded card: when the stores that came before it will have landed.
    due: Option<Duration>,
}

impl Responder {
    pub fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Whether its next reply, if it has one, is a bare header.
    pub fn owes_no_data(&self) -> bool {
        (self.replies.front()).is_none_or(|next| !matches!(next.reply, Reply::Read(_)))
    }

    /// Has the newest reply wait until `due`, unless it waits already.
    pub(super) fn hold_last_reply(&mut self, due: Duration) {
        if let Some(last) = self.replies.back_mut() {
            last.due.get_or_insert(due);
        }
    }

    /// The newest reply's PSN and range, if it is to a read, and waits only for earlier replies.
    pub(super) fn last_read_of_several(&self) -> Option<(Psn, RemoteRange)> {
        let last = self.replies.back().filter(|_| self.replies.len() > 1)?;
        match last.reply {
            Reply::Read(target) => Some((last.psn, target)),
            _ => None,
        }
    }

    #[inline(always)]
    fn queued(&self, psn: Psn, reply: Reply, holds_resource: bool) -> QueuedReply {
        QueuedReply {
            psn,
            reply,
            msn: self.msn,
            holds_resource,
            begun: false,
            due: None,
        }
    }

    #[inline(always)]
    pub(super) fn reply(&mut self, psn: Psn, reply: Reply, holds_resource: bool) {
        let queued = self.queued(psn, reply, holds_resource);
        // Any reply acknowledges all that an ACK before it would, unless it repeats an old one. An
        // ACK that waits for stores stays while there is room, or a stream would put it off for ever.
        let is_crowded = self.replies.len() >= MAX_REPLIES / 2;
        if let Some(last) = self.replies.back_mut()
            && (last.due.is_none() || is_crowded)
            && matches!(last.reply, Reply::Aeth(AethSyndrome::Ack))
            && psn.ahead_of(last.psn) >= 0
        {
            *last = queued;
        } else if self.replies.len() < MAX_REPLIES {
            self.replies.push_back(queued);
        }
    }

    /// Queues the reply to a duplicate read or atomic, in the order of PSNs. A requester that goes
    /// back asks again for all that it awaits, so what is left of an earlier reply gives way to it.
    pub(super) fn reply_again(&mut self, psn: Psn, reply: Reply, mtu: Mtu) {
        let end = reply.end(psn, mtu);
        let end_of = |other: &QueuedReply| other.reply.end(other.psn, mtu);
        // A NAK for this very request may still be ahead of its reply.
        let is_same = |other: &&mut QueuedReply| {
            !matches!(other.reply, Reply::Aeth(_)) && end_of(other) == end
        };
        if let Some(same) = self.replies.iter_mut().find(is_same) {
            (same.psn, same.reply, same.begun) = (psn, reply, false);
        } else if self.replies.len() < MAX_REPLIES {
            let is_earlier = |other: &&QueuedReply| end.ahead_of(end_of(other)) > 0;
            let place = self.replies.iter().take_while(is_earlier).count();
            let queued = self.queued(psn, reply, false);
            self.replies.insert(place, queued);
        }
    }

    #[inline(always)]
    pub(super) fn queue_ack(&mut self, psn: Psn, aeth: AethSyndrome) {
        self.reply(psn, Reply::Aeth(aeth), false);
    }
}

impl Qp {
    /// Fills `burst` with the next reply. Returns whether there was one that can go.
    pub fn respond(&mut self, res: &mut Resources, burst: &mut Burst) -> bool {
        if let Some(loaders) = &mut self.loaders
            && let Some(next) = self.responder.replies.front()
            && !res.await_stores(&mut loaders.responder, next.due)
        {
            return false;
        }
        let Some(queued) = self.responder.replies.pop_front() else {
            return false;
        };
        burst.payload.clear();
        let QueuedReply { psn, msn, .. } = queued;
        burst.header = self.path;
        (burst.header.psn, burst.header.msn) = (psn, msn);
        burst.header.operation = match queued.reply {
            Reply::Aeth(aeth) => Operation::Acknowledge(aeth),
            Reply::Atomic(original) => Operation::AtomicResponse(original),
            Reply::Read(target) => {
                let bytes = target.bytes.min(self.burst_bytes(res));
                let (context, payload) = (&self.context, &mut burst.payload);
                let borrowed =
                    res.borrow_part(0..bytes, target.bytes, payload, |res, range, payload| {
                        let part = target.part(range.start, range.end - range.start);
                        res.borrow(part.access(context, |rights| rights.remote_read), payload)
                    });
                if borrowed.is_ok() {
                    if let Some(loaders) = &mut self.loaders {
                        if !res.load(&mut loaders.responder, burst) {
                            self.responder.replies.push_front(queued);
                            return false;
                        }
                        if !self.responder.has_replies() {
                            loaders.responder.rest();
                        }
                    }
                    res.counters.bus.read(bytes);
                    (burst.header.first, burst.header.last) =
                        (!queued.begun, bytes == target.bytes);
                    if bytes < target.bytes {
                        self.responder.replies.push_front(QueuedReply {
                            psn: psn.after(burst.packets()),
                            reply: Reply::Read(target.part(bytes, target.bytes - bytes)),
                            begun: true,
                            ..queued
                        });
                    }
                    Operation::ReadResponse
                } else {
                    // The region went away while the read waited.
                    self.explain_late_read(res, target);
                    burst.payload.clear();
                    self.responder.replies.clear();
                    res.raise_async_event(EventKind::QP_ACCESS_ERROR, self.context.number);
                    self.fail(res);
                    Operation::Acknowledge(AethSyndrome::AccessError)
                }
            }
        };
        self.responder.replies.trim();
        true
    }
}
