//! The sending half of RMPP, by which a table goes out in segments.

use alloc::vec::Vec;
use core::time::Duration;

use uhca_ib_wire::MadAddress;
use uhca_ib_wire::mad::sa::{self, Rmpp};
use uhca_ib_wire::mad::{Attribute, Mad};

use super::SaResult;

const MAX_TRANSFERS: usize = 16;
const ACK_TIMEOUT: Duration = Duration::from_secs(1);
const RETRIES: u8 = 3;

struct Transfer {
    /// What every segment starts from.
    response: Mad,
    to: MadAddress,
    table: Vec<u8>,
    /// The last segment acknowledged, the last sent, and the last that may be.
    acknowledged: u32,
    sent: u32,
    window: u32,
    deadline: Duration,
    retries: u8,
}

impl Transfer {
    fn segments(&self) -> u32 {
        self.table.len().div_ceil(sa::DATA_BYTES).max(1) as u32
    }

    fn segment(&self, number: u32) -> Mad {
        let mut chunks = self.table.chunks(sa::DATA_BYTES);
        let data = chunks.nth(number as usize - 1).unwrap_or_default();
        let mut mad = self.response.carrying(data);
        let rmpp = &mut mad.sa_mut().rmpp;
        (rmpp.version, rmpp.kind) = (Rmpp::VERSION, Rmpp::DATA);
        rmpp.set_response_time(Rmpp::NO_RESPONSE_TIME);
        rmpp.set_active(true);
        rmpp.set_first(number == 1);
        rmpp.set_last(number == self.segments());
        rmpp.segment.set(number);
        let length = if rmpp.is_first() {
            self.table.len() + self.segments() as usize * sa::HEADER_BYTES
        } else if rmpp.is_last() {
            data.len() + sa::HEADER_BYTES
        } else {
            0
        };
        rmpp.length_or_window.set(length as u32);
        mad
    }

    /// Handles an ACK, STOP or ABORT. Returns whether the transfer goes on.
    fn on_ack(&mut self, now: Duration, rmpp: &Rmpp) -> bool {
        let (segment, window) = (rmpp.segment.get(), rmpp.length_or_window.get());
        if rmpp.kind != Rmpp::ACK || segment > window || segment > self.window {
            return false;
        }
        if segment > self.acknowledged {
            (self.acknowledged, self.sent) = (segment, self.sent.max(segment));
            (self.deadline, self.retries) = (now + ACK_TIMEOUT, 0);
        }
        self.window = self.window.max(window.min(self.segments()));
        self.acknowledged < self.segments()
    }
}

#[derive(Default)]
pub struct RmppSender(Vec<Transfer>);

impl RmppSender {
    pub fn start<A: Attribute>(
        &mut self,
        mut response: Mad,
        to: MadAddress,
        records: &[A],
    ) -> SaResult<()> {
        if self.0.len() == MAX_TRANSFERS {
            return Err(sa::status::NO_RESOURCES);
        }
        let stride = response.sa_mut().set_record_bytes(size_of::<A>());
        let mut table = Vec::with_capacity(records.len() * stride);
        for record in records {
            table.extend(record.as_bytes());
            table.resize(table.len().next_multiple_of(stride), 0);
        }
        self.0.push(Transfer {
            response,
            to,
            table,
            acknowledged: 0,
            sent: 0,
            window: 1,
            deadline: Duration::MAX,
            retries: 0,
        });
        Ok(())
    }

    /// Takes a MAD that is about a transfer, rather than a new request. Returns whether it was.
    pub fn on_control(&mut self, now: Duration, mad: &Mad, from: MadAddress) -> bool {
        let rmpp = &mad.sa().rmpp;
        let is_control = rmpp.is_active() && rmpp.kind != Rmpp::DATA;
        let about = self.0.iter().position(|transfer| {
            (transfer.to.path.dlid, transfer.response.transaction)
                == (from.path.dlid, mad.transaction)
        });
        if let Some(index) = about.filter(|_| is_control)
            && !self.0[index].on_ack(now, rmpp)
        {
            self.0.remove(index);
        }
        // A request that is repeated while it is being answered needs no second answer.
        is_control || about.is_some()
    }

    pub fn poll(&mut self, now: Duration) -> Option<(Mad, MadAddress)> {
        self.0.retain_mut(|transfer| {
            if transfer.deadline <= now {
                (transfer.sent, transfer.deadline) = (transfer.acknowledged, now + ACK_TIMEOUT);
                transfer.retries += 1;
            }
            transfer.retries <= RETRIES
        });
        let transfer = (self.0.iter_mut()).find(|transfer| transfer.sent < transfer.window)?;
        transfer.sent += 1;
        transfer.deadline = now + ACK_TIMEOUT;
        Some((transfer.segment(transfer.sent), transfer.to))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.0.iter().map(|transfer| transfer.deadline).min()
    }
}
