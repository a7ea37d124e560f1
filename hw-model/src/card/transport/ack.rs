//! An RC requester's handling of ACKs, NAKs, RNR NAKs, read responses and time-outs.

use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::wqe::SendOpcode;
use uhca_ib_wire::Psn;
use uhca_ib_wire::transport::{AethSyndrome, RNR_RETRY_FOREVER, rnr_timer};

use super::Qp;
use super::requester::{Pending, Wait};
use crate::card::resources::{MessagePart, Resources};
use crate::host::Payload;
use crate::link::{Burst, Operation};

impl Qp {
    #[inline(never)]
    pub(super) fn receive_response(&mut self, res: &mut Resources, burst: &Burst) {
        let requester = &self.requester;
        let ahead = burst.header.psn.ahead_of(Psn::new(requester.oldest as u32));
        let packet = requester.oldest.wrapping_add_signed(ahead.into());
        if ahead < 0 || packet >= requester.unsent {
            return;
        }
        // Any response acknowledges the packets before its own.
        let is_ack = matches!(
            burst.header.operation,
            Operation::Acknowledge(AethSyndrome::Ack)
        );
        if !self.acknowledge(res, packet + u64::from(is_ack)) {
            return self.retry_once(res);
        }
        let failure = match burst.header.operation {
            Operation::ReadResponse => self
                .take_data(res, true, &burst.payload, burst.packets())
                .err(),
            Operation::AtomicResponse(original) => {
                let mut payload = Payload::default();
                payload.set_owned(&original.to_ne_bytes());
                self.take_data(res, false, &payload, 1).err()
            }
            Operation::Acknowledge(AethSyndrome::PsnSequenceError) => return self.retry_once(res),
            Operation::Acknowledge(AethSyndrome::RnrNak(timer_code)) => {
                return self.start_rnr_timer(res, timer_code);
            }
            Operation::Acknowledge(AethSyndrome::InvalidRequest) => {
                Some(Syndrome::REMOTE_INVALID_REQUEST)
            }
            Operation::Acknowledge(AethSyndrome::AccessError) => Some(Syndrome::REMOTE_ACCESS),
            Operation::Acknowledge(AethSyndrome::OperationError) => {
                Some(Syndrome::REMOTE_OPERATION)
            }
            _ => None,
        };
        if let Some(syndrome) = failure {
            self.fail_oldest(res, syndrome);
        }
    }

    /// Completes the requests before `packet`. Returns false if one still lacks its response.
    pub(super) fn acknowledge(&mut self, res: &mut Resources, packet: u64) -> bool {
        let before = self.requester.oldest;
        while self.requester.oldest < packet
            && let Some(oldest) = self.requester.pending.front()
            && !oldest.request.awaits_response()
        {
            self.advance(res, packet.min(oldest.end));
        }
        if self.requester.oldest != before {
            self.restart_ack_timer(res);
        }
        self.requester.oldest >= packet || self.requester.pending.is_empty()
    }

    /// Stores the next `packets` of the response to the oldest request: a read, or else an atomic.
    fn take_data(
        &mut self,
        res: &mut Resources,
        is_read: bool,
        payload: &Payload,
        packets: u32,
    ) -> Result<(), Syndrome> {
        let Some(Pending {
            request,
            first,
            end,
        }) = self.requester.pending.front()
        else {
            return Ok(());
        };
        let (oldest, mtu) = (self.requester.oldest, self.path.mtu.bytes());
        let done = (oldest - first) as u32 * mtu;
        let after = oldest + u64::from(packets);
        let fits = after <= *end && payload.len() == (request.bytes - done).min(packets * mtu);
        let expected = if is_read {
            request.opcode == SendOpcode::READ
        } else {
            request.is_atomic()
        };
        if !(fits && expected) {
            return Err(Syndrome::BAD_RESPONSE);
        }
        let part = MessagePart {
            payload,
            offset: done,
            last: after == *end,
            carry: &mut self.requester.carry,
        };
        res.scatter(&request.sges, self.context.pd, part)
            .map_err(|_| Syndrome::LOCAL_PROTECTION)?;
        self.advance(res, after);
        self.restart_ack_timer(res);
        Ok(())
    }

    /// Retries a packet known to be lost, unless it just has: one loss gives many signs.
    fn retry_once(&mut self, res: &mut Resources) {
        if !self.requester.rewound {
            self.retry(res);
        }
    }

    pub(super) fn time_out(&mut self, res: &mut Resources) {
        if let Wait::Rnr(_) = self.requester.wait {
            (self.requester.wait, self.requester.may_send) = (Wait::Nothing, true);
        } else if res.has_ipc_peers {
            self.probe(res);
        } else {
            self.retry(res);
        }
    }

    /// Sends again from the oldest unacknowledged packet, or fails if `retry_cnt` is used up.
    pub(super) fn retry(&mut self, res: &mut Resources) {
        if self.requester.retries_used >= self.context.retries {
            return self.fail_oldest(res, Syndrome::RETRIES_EXCEEDED);
        }
        self.requester.retries_used += 1;
        self.rewind(res);
        self.restart_ack_timer(res);
    }

    /// Takes an RNR NAK: waits for the `min_rnr_timer` that it carries, and then sends again. It
    /// fails if `rnr_retry` is used up.
    fn start_rnr_timer(&mut self, res: &mut Resources, timer_code: u8) {
        let requester = &mut self.requester;
        if let Wait::Rnr(_) = requester.wait {
            return;
        }
        if self.context.rnr_retries != RNR_RETRY_FOREVER {
            if requester.rnr_retries_used >= self.context.rnr_retries {
                return self.fail_oldest(res, Syndrome::RNR_RETRIES_EXCEEDED);
            }
            requester.rnr_retries_used += 1;
        }
        // The peer is alive, so losses start to count afresh.
        requester.retries_used = 0;
        self.wait_for(res, Wait::Rnr(res.now + rnr_timer(timer_code)));
        self.rewind(res);
    }

    pub(super) fn rewind(&mut self, res: &mut Resources) {
        let requester = &mut self.requester;
        (requester.next, requester.sent, requester.rd_atomics) = (requester.oldest, 0, 0);
        (requester.rewound, requester.may_send) = (true, true);
        res.counters.retransmissions += 1;
    }
}
