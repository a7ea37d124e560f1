//! The unit on a link: consecutive packets of one message.

use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::cqe::Arrival;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::mad::{Mad, QP1_QKEY};
use uhca_ib_wire::packet::VL15;
use uhca_ib_wire::transport::AethSyndrome;
use uhca_ib_wire::{Lid, Mtu, Pkey, Psn, Qpn};
use zerocopy::IntoBytes;

use crate::host::Payload;

/// The most payload in one burst: a multiple of every MTU.
pub const MAX_BURST_BYTES: u32 = 256 << 10;

/// A range of the responder's memory, as a RETH or an AtomicETH names it.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteRange {
    pub address: u64,
    pub rkey: u32,
    pub bytes: u32,
}

impl RemoteRange {
    /// The `bytes` that come after the first `skipped`.
    pub fn part(self, skipped: u32, bytes: u32) -> Self {
        Self {
            address: self.address.wrapping_add(skipped.into()),
            bytes,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Send,
    /// The target counts only in a message's first packet.
    Write(RemoteRange),
    Datagram {
        qkey: u32,
        source: Qpn,
    },
    Read(RemoteRange),
    /// Without `expected` it is a fetch-and-add.
    Atomic {
        target: RemoteRange,
        operand: u64,
        expected: Option<u64>,
    },
    ReadResponse,
    AtomicResponse(u64),
    Acknowledge(AethSyndrome),
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// [`VL15`], or 0 for all data.
    pub vl: u8,
    /// Whether a link has broken its CRC.
    pub damaged: bool,
    pub slid: Lid,
    pub dlid: Lid,
    pub sl: u8,
    pub grh: Option<Grh>,
    pub pkey: Pkey,
    pub service: Service,
    pub dest_qpn: Qpn,
    /// The first packet's.
    pub psn: Psn,
    /// The size of every packet but a message's last.
    pub mtu: Mtu,
    pub operation: Operation,
    /// In a reply, the message sequence number: how many messages the responder has completed.
    pub msn: u32,
    /// Whether the burst starts its message.
    pub first: bool,
    /// Whether it ends it. Only then do the fields below count.
    pub last: bool,
    pub solicited: bool,
    pub immediate: Option<u32>,
    /// The R_Key of a send with invalidate.
    pub invalidate: Option<u32>,
}

impl Header {
    #[inline]
    pub fn is_management(&self) -> bool {
        self.vl == VL15
    }

    /// Whether it is of a request that the responder's program is not told of.
    #[inline]
    pub fn is_one_sided(&self) -> bool {
        match self.operation {
            Operation::Write(_) => self.immediate.is_none(),
            operation => matches!(operation, Operation::Read(_) | Operation::Atomic { .. }),
        }
    }

    #[inline]
    pub fn takes_a_receive(&self) -> bool {
        match self.operation {
            Operation::Write(_) => self.immediate.is_some(),
            operation => matches!(operation, Operation::Send | Operation::Datagram { .. }),
        }
    }

    /// The kind of receive completion that a send with this header causes.
    pub fn arrival(&self) -> Arrival {
        match (self.immediate, self.invalidate) {
            (Some(_), _) => Arrival::SendImmediate,
            (_, Some(_)) => Arrival::SendInvalidate,
            _ => Arrival::Send,
        }
    }
}

impl Default for Header {
    fn default() -> Self {
        Self {
            vl: 0,
            damaged: false,
            slid: Lid(0),
            dlid: Lid(0),
            sl: 0,
            grh: None,
            pkey: Pkey::DEFAULT,
            service: Service::RC,
            dest_qpn: Qpn::default(),
            psn: Psn::default(),
            mtu: Mtu::B4096,
            operation: Operation::Send,
            msn: 0,
            first: true,
            last: true,
            solicited: false,
            immediate: None,
            invalidate: None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Burst {
    pub header: Header,
    pub payload: Payload,
}

impl Burst {
    /// A MAD between two QP0s or two QP1s, as its class has it.
    pub fn of_mad(mad: &Mad, slid: Lid, dlid: Lid) -> Self {
        let (vl, qpn, qkey) = if mad.is_smp() {
            (VL15, Qpn::QP0, 0)
        } else {
            (0, Qpn::QP1, QP1_QKEY)
        };
        let header = Header {
            vl,
            slid,
            dlid,
            service: Service::UD,
            dest_qpn: qpn,
            operation: Operation::Datagram { qkey, source: qpn },
            ..Header::default()
        };
        let mut payload = Payload::default();
        payload.set_owned(mad.as_bytes());
        Self { header, payload }
    }

    pub fn packets(&self) -> u32 {
        self.header.mtu.packets(self.payload.len())
    }

    pub fn is_mad(&self) -> bool {
        self.header.is_management() || self.header.dest_qpn <= Qpn::QP1
    }

    /// Whether it must wait for room on a link, which keeps some for acknowledgements and MADs.
    pub fn needs_credit(&self) -> bool {
        !self.is_mad() && !matches!(self.header.operation, Operation::Acknowledge(_))
    }

    /// Whether its packets have the sizes that a path with this MTU demands.
    pub fn suits(&self, mtu: Mtu) -> bool {
        self.header.mtu == mtu
            || self.header.last && self.packets() == 1 && self.payload.len() <= mtu.bytes()
    }

    /// A copy that borrows nothing from its sender.
    pub fn detached(&self) -> Self {
        let (header, payload) = (self.header, self.payload.detached());
        Self { header, payload }
    }
}
