//! Packet headers, as they lie on the wire.

use bitfield::{Bit, BitRange};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::packet::{Envelope, PacketError};
use crate::{Gid, Lid, Pkey, Psn, Qpn};

/// The bytes of the invariant CRC that ends every packet.
pub const ICRC_BYTES: usize = 4;
const DETH_BYTES: usize = 8;

/// The global route header (GRH). A UD receive buffer starts with room for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grh {
    version_class_flow: U32,
    payload_bytes: U16,
    next_header: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

impl Grh {
    /// Its size.
    pub const BYTES: usize = size_of::<Self>();
    const IP_VERSION: u32 = 6;
    const NEXT_IS_BTH: u8 = 0x1b;

    /// A header from `source` to `destination`.
    pub fn new(source: Gid, destination: Gid, class: u8, flow: u32, hop_limit: u8) -> Self {
        let first = Self::IP_VERSION << 28 | u32::from(class) << 20 | flow & 0xf_ffff;
        Self {
            version_class_flow: first.into(),
            payload_bytes: U16::ZERO,
            next_header: Self::NEXT_IS_BTH,
            hop_limit,
            source: source.0,
            destination: destination.0,
        }
    }

    /// The same header before a UD packet with `payload` bytes, and an immediate or none.
    pub fn before_datagram(self, payload: u16, immediate: bool) -> Self {
        let headers = size_of::<Bth>() + DETH_BYTES + if immediate { 4 } else { 0 };
        self.with_payload_length(headers + usize::from(payload).next_multiple_of(4) + ICRC_BYTES)
    }

    pub(crate) fn with_payload_length(self, bytes: usize) -> Self {
        Self {
            payload_bytes: (bytes as u16).into(),
            ..self
        }
    }

    /// Checks the version, the next header, and that the payload length is `bytes`.
    pub(crate) fn check(self, bytes: usize) -> Result<(), PacketError> {
        if self.version_class_flow.get() >> 28 != Self::IP_VERSION {
            return Err(PacketError::Version);
        }
        if self.next_header != Self::NEXT_IS_BTH {
            return Err(PacketError::NotTransport);
        }
        PacketError::check_length(self.payload_bytes.get().into(), bytes)
    }

    /// For the ICRC: with ones for the traffic class, flow label and hop limit.
    pub(crate) fn invariant(self) -> Self {
        Self {
            version_class_flow: self.version_class_flow | 0x0fff_ffff,
            hop_limit: u8::MAX,
            ..self
        }
    }

    /// The traffic class.
    pub fn traffic_class(&self) -> u8 {
        self.version_class_flow.get().bit_range(27, 20)
    }

    /// The flow label.
    pub fn flow_label(&self) -> u32 {
        self.version_class_flow.get().bit_range(19, 0)
    }

    /// The sending port.
    pub fn source(&self) -> Gid {
        Gid(self.source)
    }

    /// The port or group addressed.
    pub fn destination(&self) -> Gid {
        Gid(self.destination)
    }
}

/// The local route header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Lrh {
    vl_sl_next: U16,
    destination: U16,
    packet_words: U16,
    source: U16,
}

impl Lrh {
    const NEXT_IS_BTH: u16 = 2;
    const NEXT_IS_GRH: u16 = 3;

    /// The LRH of a packet with this many `bytes` before its VCRC.
    pub fn new(packet: &Envelope, bytes: usize) -> Self {
        let next = if packet.grh.is_some() {
            Self::NEXT_IS_GRH
        } else {
            Self::NEXT_IS_BTH
        };
        let (vl, sl) = (u16::from(packet.vl & 0xf), u16::from(packet.sl & 0xf));
        Self {
            vl_sl_next: (vl << 12 | sl << 4 | next).into(),
            destination: packet.dlid.0.into(),
            packet_words: ((bytes / 4) as u16).into(),
            source: packet.slid.0.into(),
        }
    }

    /// The reverse of [`Self::new`].
    pub(crate) fn read_into(self, packet: &mut Envelope, bytes: usize) -> Result<(), PacketError> {
        let first = self.vl_sl_next.get();
        if BitRange::<u8>::bit_range(&first, 11, 8) != 0 {
            return Err(PacketError::Version);
        }
        if self.next() < Self::NEXT_IS_BTH {
            return Err(PacketError::NotTransport);
        }
        (packet.vl, packet.sl) = (first.bit_range(15, 12), first.bit_range(7, 4));
        (packet.dlid, packet.slid) = (Lid(self.destination.get()), Lid(self.source.get()));
        let words: u16 = self.packet_words.get().bit_range(10, 0);
        PacketError::check_length(usize::from(words) * 4, bytes)
    }

    fn next(self) -> u16 {
        self.vl_sl_next.get().bit_range(1, 0)
    }

    pub fn is_global(self) -> bool {
        self.next() == Self::NEXT_IS_GRH
    }

    /// For the ICRC: with ones for the VL; or for all of it, if a router may replace it.
    pub fn invariant(self) -> Self {
        if self.is_global() {
            return zerocopy::transmute!([u8::MAX; size_of::<Lrh>()]);
        }
        Self {
            vl_sl_next: self.vl_sl_next | 0xf000,
            ..self
        }
    }
}

/// The base transport header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Bth {
    opcode_flags_pkey: U32,
    destination: U32,
    psn: U32,
}

impl Bth {
    pub fn new(packet: &Envelope, padding: u8) -> Self {
        let flags = u8::from(packet.solicited) << 7 | u8::from(packet.migrated) << 6 | padding << 4;
        let [high, low] = packet.pkey.0.to_be_bytes();
        Self {
            opcode_flags_pkey: U32::from_bytes([packet.opcode, flags, high, low]),
            destination: packet.destination.get().into(),
            psn: (u32::from(packet.ack_request) << 31 | packet.psn.get()).into(),
        }
    }

    /// The reverse of [`Self::new`]: returns the padding.
    pub(crate) fn read_into(self, packet: &mut Envelope) -> Result<u8, PacketError> {
        let first = self.opcode_flags_pkey.get();
        if BitRange::<u8>::bit_range(&first, 19, 16) != 0 {
            return Err(PacketError::Version);
        }
        (packet.opcode, packet.pkey) = (first.bit_range(31, 24), Pkey(first.bit_range(15, 0)));
        (packet.solicited, packet.migrated) = (first.bit(23), first.bit(22));
        packet.destination = Qpn::new(self.destination.get());
        (packet.ack_request, packet.psn) = (self.psn.get().bit(31), Psn::new(self.psn.get()));
        Ok(first.bit_range(21, 20))
    }

    /// For the ICRC: with ones for the reserved byte, which congestion control marks.
    pub fn invariant(self) -> Self {
        Self {
            destination: self.destination | 0xff00_0000,
            ..self
        }
    }
}
