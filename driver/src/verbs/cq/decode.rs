//! From a request's slot and its CQE to its completion.

use uhca_fw_cmds::cqe::{Arrival, Cqe, RawEntry};
use uhca_fw_cmds::{Family, Layout};
use uhca_ib_wire::{Lid, Qpn};

use crate::queue::{Operation, Signaling, WrSlot};
use crate::verbs::completion::{Completion, Sender, Status};

/// The CQEs of like receives that have succeeded.
#[derive(Clone, Copy)]
pub(super) struct Arrivals {
    pub family: Family,
    pub arrival: Arrival,
    pub are_datagrams: bool,
}

/// What the CQE of a receive has beyond its length.
#[derive(Clone, Copy)]
pub(super) struct Details {
    /// Or the invalidated key, or neither, as the [`Arrival`] says.
    immediate: u32,
    sender: Sender,
}

impl Details {
    pub const NONE: Self = Self {
        immediate: 0,
        sender: Sender {
            qpn: Qpn::new(0),
            lid: Lid(0),
            sl: 0,
            has_grh: false,
            path_bits: 0,
            pkey_index: 0,
        },
    };

    #[inline(always)]
    pub fn of_message(immediate: u32) -> Self {
        Self {
            immediate,
            ..Self::NONE
        }
    }
}

#[inline(always)]
fn has_immediate(arrival: Arrival) -> bool {
    matches!(arrival, Arrival::SendImmediate | Arrival::WriteImmediate)
}

impl Arrivals {
    /// Whether they have no [`Details`].
    #[inline(always)]
    pub fn are_plain(self) -> bool {
        self.arrival == Arrival::Send && !self.are_datagrams
    }

    /// Cuts a slot's room to what it has received. No card puts more in a buffer than it holds, so
    /// if this is false the card is faulty. To do it again changes nothing.
    #[inline(always)]
    pub fn fill(self, slot: &mut WrSlot, entry: &RawEntry) -> bool {
        let bytes = Cqe::decode_for(self.family, entry).bytes;
        if bytes > slot.bytes {
            std::hint::cold_path();
            if self.arrival != Arrival::WriteImmediate {
                return false;
            }
        }
        slot.bytes = bytes;
        true
    }

    #[inline(always)]
    pub fn details(self, entry: &RawEntry) -> Details {
        match self.are_datagrams {
            true => self.datagram_details(entry),
            false => Details::of_message(self.immediate(entry)),
        }
    }

    #[inline(always)]
    pub fn immediate(self, entry: &RawEntry) -> u32 {
        Cqe::decode_for(self.family, entry).immediate
    }

    #[inline(always)]
    pub fn datagram_details(self, entry: &RawEntry) -> Details {
        let cqe = Cqe::decode_for(self.family, entry);
        let sender = Sender {
            qpn: Qpn::new(cqe.source_qpn),
            lid: Lid(cqe.slid),
            sl: cqe.level,
            has_grh: cqe.global,
            path_bits: cqe.path_bits,
            pkey_index: match has_immediate(self.arrival) {
                true => 0,
                false => cqe.pkey_index(self.family),
            },
        };
        Details {
            immediate: cqe.immediate,
            sender,
        }
    }
}

impl Completion {
    /// The success of a send or a plain receive, or the start of any other completion.
    #[inline(always)]
    pub(super) fn of(qpn: u32, slot: WrSlot) -> Self {
        Self {
            id: slot.wr_id,
            status: Status::Success,
            operation: slot.operation,
            qpn: Qpn::new(qpn),
            buffer: slot.buffer,
            signalled: slot.signaling == Signaling::Signalled,
            bytes: slot.bytes,
            immediate: None,
            invalidated: None,
            sender: Sender::default(),
            vendor_error: 0,
            explanation: None,
        }
    }

    #[inline(always)]
    pub(super) fn received(qpn: u32, slot: WrSlot, arrival: Arrival, details: &Details) -> Self {
        Self {
            operation: match arrival {
                Arrival::WriteImmediate => Operation::ReceiveRdmaWithImm,
                _ => Operation::Receive,
            },
            immediate: has_immediate(arrival).then_some(details.immediate),
            invalidated: (arrival == Arrival::SendInvalidate).then_some(details.immediate),
            sender: details.sender,
            signalled: true,
            ..Self::of(qpn, slot)
        }
    }

    pub(super) fn failed(self, status: Status, vendor_error: u8) -> Self {
        Self {
            status,
            vendor_error,
            bytes: 0,
            ..self
        }
    }
}
