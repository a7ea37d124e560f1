//! A burst as the packets that a card would send.

use uhca_fw_cmds::context::Service;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::packet::{Action, Envelope, Extension, LEAST_BYTES, Transport};
use uhca_ib_wire::transport::AethSyndrome;

use super::burst::{Burst, Header, Operation, RemoteRange};

/// QP 0 and QP 1 have no path to migrate from. A real card sets MigReq for all others.
const LAST_MANAGEMENT_QP: u32 = 1;

/// The size of a burst on the wire.
#[derive(Clone, Copy, Default)]
pub struct WireSize {
    pub packets: u64,
    /// From each LRH through its ICRC.
    pub words: u64,
    /// The payload of its largest packet.
    pub largest: u32,
}

impl Burst {
    #[inline(always)]
    pub fn size(&self) -> WireSize {
        let (header, packets, payload) = (&self.header, self.packets(), self.payload.len());
        let each = LEAST_BYTES + header.grh.map_or(0, |_| Grh::BYTES);
        let [leading, trailing] = header.extensions();
        let mut extensions =
            leading.map_or(0, Extension::bytes) + trailing.map_or(0, Extension::bytes);
        if matches!(header.operation, Operation::ReadResponse) && header.first && header.last {
            // Both ends of a response have the header.
            extensions *= packets.min(2) as usize;
        }
        let bytes = packets as usize * each + extensions + payload as usize;
        WireSize {
            packets: packets.into(),
            words: bytes.div_ceil(4) as u64,
            largest: payload.min(header.mtu.bytes()),
        }
    }

    /// The bytes of each of its packets, from the LRH through the VCRC.
    pub fn on_the_wire(&self) -> impl Iterator<Item = Vec<u8>> {
        let (bytes, packets, whole) = (self.payload.to_vec(), self.packets(), self.header);
        (0..packets).map(move |index| {
            let header = Header {
                psn: whole.psn.after(index),
                first: whole.first && index == 0,
                last: whole.last && index + 1 == packets,
                ..whole
            };
            let payload = bytes.chunks(whole.mtu.bytes() as usize).nth(index as usize);
            let extensions = header.extensions().into_iter().flatten();
            (header.envelope()).seal(extensions, payload.unwrap_or_default())
        })
    }
}

impl Header {
    fn envelope(&self) -> Envelope {
        let transport = match self.service {
            Service::RC => Transport::Rc,
            Service::UC => Transport::Uc,
            _ => Transport::Ud,
        };
        let is_request = matches!(
            self.operation,
            Operation::Send | Operation::Write(_) | Operation::Read(_) | Operation::Atomic { .. }
        );
        let mut packet = Envelope::default();
        (packet.sl, packet.slid, packet.dlid) = (self.sl, self.slid, self.dlid);
        (packet.grh, packet.pkey) = (self.grh, self.pkey);
        (packet.destination, packet.psn) = (self.dest_qpn, self.psn);
        packet.vl = self.vl;
        packet.opcode = transport.opcode(self.action());
        packet.solicited = self.solicited && self.last;
        packet.ack_request = transport == Transport::Rc && is_request && self.last;
        packet.migrated = self.dest_qpn.get() > LAST_MANAGEMENT_QP;
        packet
    }

    fn action(&self) -> Action {
        use Action::*;
        let by_place = |[first, middle, last, only]: [Action; 4]| match (self.first, self.last) {
            (true, false) => first,
            (false, false) => middle,
            (false, true) => last,
            (true, true) => only,
        };
        let (immediate, invalidate) = (self.immediate.is_some(), self.invalidate.is_some());
        match self.operation {
            Operation::Send | Operation::Datagram { .. } if immediate => {
                by_place([SendFirst, SendMiddle, SendLastImmediate, SendOnlyImmediate])
            }
            Operation::Send if invalidate => by_place([
                SendFirst,
                SendMiddle,
                SendLastInvalidate,
                SendOnlyInvalidate,
            ]),
            Operation::Send | Operation::Datagram { .. } => {
                by_place([SendFirst, SendMiddle, SendLast, SendOnly])
            }
            Operation::Write(_) if immediate => by_place([
                WriteFirst,
                WriteMiddle,
                WriteLastImmediate,
                WriteOnlyImmediate,
            ]),
            Operation::Write(_) => by_place([WriteFirst, WriteMiddle, WriteLast, WriteOnly]),
            Operation::Read(_) => ReadRequest,
            Operation::ReadResponse => by_place([
                ReadResponseFirst,
                ReadResponseMiddle,
                ReadResponseLast,
                ReadResponseOnly,
            ]),
            Operation::Atomic { expected: None, .. } => FetchAdd,
            Operation::Atomic { .. } => CompareSwap,
            Operation::AtomicResponse(_) => AtomicAcknowledge,
            Operation::Acknowledge(_) => Acknowledge,
        }
    }

    #[inline(always)]
    fn extensions(&self) -> [Option<Extension>; 2] {
        let rdma = |RemoteRange {
                        address,
                        rkey,
                        bytes,
                    }| Extension::Reth {
            address,
            rkey,
            bytes,
        };
        let answer = |syndrome| Extension::Aeth {
            syndrome,
            credits: None,
            messages: self.msn,
        };
        let leading = match self.operation {
            Operation::Send => None,
            Operation::Datagram { qkey, source } => Some(Extension::Deth { qkey, source }),
            Operation::Write(target) => self.first.then(|| rdma(target)),
            Operation::Read(target) => Some(rdma(target)),
            Operation::Atomic {
                target,
                operand,
                expected,
            } => Some(Extension::AtomicEth {
                address: target.address,
                rkey: target.rkey,
                operand,
                expected: expected.unwrap_or(0),
            }),
            Operation::ReadResponse => (self.first || self.last).then(|| answer(AethSyndrome::Ack)),
            Operation::AtomicResponse(_) => Some(answer(AethSyndrome::Ack)),
            Operation::Acknowledge(aeth) => Some(answer(aeth)),
        };
        let trailing = match self.operation {
            Operation::AtomicResponse(original) => Some(Extension::AtomicAckEth(original)),
            _ => self
                .immediate
                .or(self.invalidate)
                .filter(|_| self.last)
                .map(Extension::ImmDtOrIeth),
        };
        [leading, trailing]
    }
}
