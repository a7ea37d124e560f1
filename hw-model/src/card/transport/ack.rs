//! What a reliable requester does with responses, and with their absence.

use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::wqe::SendOpcode;
use uhca_ib_wire::Psn;
use uhca_ib_wire::transport::{RNR_RETRY_FOREVER, Verdict, rnr_timer};

use super::Qp;
use super::requester::{Pending, Wait};
use crate::card::resources::{Chip, Part};
use crate::host::Payload;
use crate::link::{Burst, Operation};

impl Qp {
    #[inline(never)]
    pub(super) fn receive_response(&mut self, chip: &mut Chip, burst: &Burst) {
        let requester = &self.requester;
        let ahead = burst.header.psn.ahead_of(Psn::new(requester.oldest as u32));
        let packet = requester.oldest.wrapping_add_signed(ahead.into());
        if ahead < 0 || packet >= requester.newest {
            return;
        }
        // Any response acknowledges the packets before its own.
        let is_ack = matches!(burst.header.operation, Operation::Acknowledge(Verdict::Ack));
        if !self.acknowledge(chip, packet + u64::from(is_ack)) {
            return self.recover(chip);
        }
        let failure = match burst.header.operation {
            Operation::ReadResponse => self
                .take_data(chip, true, &burst.payload, burst.packets())
                .err(),
            Operation::AtomicResponse(original) => {
                let mut payload = Payload::default();
                payload.set_owned(&original.to_ne_bytes());
                self.take_data(chip, false, &payload, 1).err()
            }
            Operation::Acknowledge(Verdict::OutOfSequence) => return self.recover(chip),
            Operation::Acknowledge(Verdict::NotReady(delay)) => return self.hold_back(chip, delay),
            Operation::Acknowledge(Verdict::InvalidRequest) => {
                Some(Syndrome::REMOTE_INVALID_REQUEST)
            }
            Operation::Acknowledge(Verdict::AccessError) => Some(Syndrome::REMOTE_ACCESS),
            Operation::Acknowledge(Verdict::OperationError) => Some(Syndrome::REMOTE_OPERATION),
            _ => None,
        };
        if let Some(syndrome) = failure {
            self.fail_oldest(chip, syndrome);
        }
    }

    /// Ends the requests before `packet`. Returns false if one of them still lacks its response.
    pub(super) fn acknowledge(&mut self, chip: &mut Chip, packet: u64) -> bool {
        let before = self.requester.oldest;
        while self.requester.oldest < packet
            && let Some(oldest) = self.requester.pending.front()
            && !oldest.request.awaits_response()
        {
            self.advance(chip, packet.min(oldest.end));
        }
        if self.requester.oldest != before {
            self.restart_timer(chip);
        }
        self.requester.oldest >= packet || self.requester.pending.is_empty()
    }

    /// Stores the next `packets` of the response to the oldest request: a read, or else an atomic.
    fn take_data(
        &mut self,
        chip: &mut Chip,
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
        let part = Part {
            payload,
            offset: done,
            last: after == *end,
            held: &mut self.requester.held,
        };
        chip.scatter(&request.segments, self.context.pd, part)
            .map_err(|_| Syndrome::LOCAL_PROTECTION)?;
        self.advance(chip, after);
        self.restart_timer(chip);
        Ok(())
    }

    /// Goes back for a packet known to be lost, unless it just has: one loss gives many signs.
    fn recover(&mut self, chip: &mut Chip) {
        if !self.requester.rewound {
            self.retry(chip);
        }
    }

    pub(super) fn time_out(&mut self, chip: &mut Chip) {
        if let Wait::NotReady(_) = self.requester.wait {
            (self.requester.wait, self.requester.may_proceed) = (Wait::Nothing, true);
        } else if chip.has_far_peers {
            self.probe(chip);
        } else {
            self.retry(chip);
        }
    }

    pub(super) fn retry(&mut self, chip: &mut Chip) {
        if self.requester.retries_used >= self.context.retries {
            return self.fail_oldest(chip, Syndrome::RETRIES_EXCEEDED);
        }
        self.requester.retries_used += 1;
        self.rewind(chip);
        self.restart_timer(chip);
    }

    fn hold_back(&mut self, chip: &mut Chip, delay: u8) {
        let requester = &mut self.requester;
        if let Wait::NotReady(_) = requester.wait {
            return;
        }
        if self.context.rnr_retries != RNR_RETRY_FOREVER {
            if requester.rnr_retries_used >= self.context.rnr_retries {
                return self.fail_oldest(chip, Syndrome::RNR_RETRIES_EXCEEDED);
            }
            requester.rnr_retries_used += 1;
        }
        // The peer is alive, so losses start to count afresh.
        (requester.wait, requester.retries_used) = (Wait::NotReady(chip.now + rnr_timer(delay)), 0);
        self.rewind(chip);
    }

    pub(super) fn rewind(&mut self, chip: &mut Chip) {
        let requester = &mut self.requester;
        (requester.next, requester.sent, requester.awaited) = (requester.oldest, 0, 0);
        (requester.rewound, requester.may_proceed) = (true, true);
        chip.counters.retransmissions += 1;
    }
}
