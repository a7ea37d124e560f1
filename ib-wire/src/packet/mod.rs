//! Whole packets, from the LRH through both CRCs.

mod extension;
mod opcode;

use alloc::vec::Vec;

use crc::{Algorithm, CRC_32_ISO_HDLC, Crc};
pub use extension::Extension;
pub use opcode::{Action, Transport};
use zerocopy::{FromBytes, IntoBytes};

use crate::header::{Bth, Grh, ICRC_BYTES, Lrh};
use crate::{Lid, Mtu, Pkey, Psn, Qpn};

/// The bytes of the variant CRC, which follows the invariant one.
pub const VCRC_BYTES: usize = 2;

/// The bytes that every packet has before its VCRC: an LRH, a BTH and an ICRC.
pub const LEAST_BYTES: usize = size_of::<Lrh>() + size_of::<Bth>() + ICRC_BYTES;
/// VL15, which carries subnet management and nothing else.
pub const VL15: u8 = 15;

const ICRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);
const VCRC: Crc<u16> = Crc::<u16>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0,
});

/// What a packet's LRH, GRH and BTH say, other than lengths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("LRH", "BTH"))]
pub struct Envelope {
    /// The virtual lane.
    pub vl: u8,
    /// The service level.
    pub sl: u8,
    /// The port addressed.
    pub dlid: Lid,
    /// The sending port.
    pub slid: Lid,
    /// The global route, if there is one.
    pub grh: Option<Grh>,
    /// See [`Transport::opcode`].
    pub opcode: u8,
    /// Whether the receiver is asked for an event.
    pub solicited: bool,
    /// MigReq: whether the QP is in the migrated state, as one without an alternate path is.
    pub migrated: bool,
    /// The partition.
    pub pkey: Pkey,
    /// The QP addressed.
    pub destination: Qpn,
    /// Whether an acknowledgement is asked for.
    pub ack_request: bool,
    /// The sequence number.
    pub psn: Psn,
}

impl Envelope {
    /// The packet with these `extensions` and `payload`, which is at most an MTU.
    pub fn seal(&self, extensions: impl IntoIterator<Item = Extension>, payload: &[u8]) -> Vec<u8> {
        let padding = payload.len().next_multiple_of(4) - payload.len();
        let mut transport = Bth::new(self, padding as u8).as_bytes().to_vec();
        extensions
            .into_iter()
            .for_each(|extension| extension.append_to(&mut transport));
        transport.extend(payload);
        transport.resize(transport.len() + padding, 0);

        let after_grh = transport.len() + ICRC_BYTES;
        let grh = self.grh.map(|grh| grh.with_payload_length(after_grh));
        let grh = grh.as_slice().as_bytes();
        let lrh = Lrh::new(self, size_of::<Lrh>() + grh.len() + after_grh);
        let mut packet = [lrh.as_bytes(), grh, &transport].concat();
        // The headers are all there, so there is an ICRC.
        packet.extend(icrc(&packet).unwrap_or_default());
        packet.extend(vcrc(&packet));
        packet
    }
}

/// An RC, UC or UD packet, taken apart. Reserved bits are ignored, as a receiver must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Its LRH, GRH and BTH.
    pub envelope: Envelope,
    /// Its DETH, RETH, AtomicETH or AETH; then its ImmDt, IETH or AtomicAckETH.
    pub extensions: [Option<Extension>; 2],
    /// Without the padding.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses the bytes from the LRH through the VCRC, and checks both CRCs.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, PacketError> {
        let (variant, sent_vcrc) = bytes.split_last_chunk().ok_or(PacketError::Truncated)?;
        let (invariant, sent_icrc) = variant.split_last_chunk().ok_or(PacketError::Truncated)?;
        if vcrc(variant) != *sent_vcrc {
            return Err(PacketError::Vcrc);
        }
        let packet = Self::parse_unsealed(variant)?;
        if icrc(invariant) != Some(*sent_icrc) {
            return Err(PacketError::Icrc);
        }
        Ok(packet)
    }

    /// Parses a packet as a host builds it for its card: with room for the ICRC, and no VCRC.
    pub fn parse_unsealed(bytes: &'a [u8]) -> Result<Self, PacketError> {
        let (rest, _) = bytes
            .split_last_chunk::<ICRC_BYTES>()
            .ok_or(PacketError::Truncated)?;
        let (mut envelope, mut rest) = (Envelope::default(), Reader(rest));
        let lrh: Lrh = rest.take()?;
        lrh.read_into(&mut envelope, bytes.len())?;
        if lrh.is_global() {
            envelope
                .grh
                .insert(rest.take()?)
                .check(rest.0.len() + ICRC_BYTES)?;
        }
        let padding = rest.take::<Bth>()?.read_into(&mut envelope)?;
        let opcode = envelope.opcode;
        let (transport, action) = Transport::split(opcode).ok_or(PacketError::Opcode(opcode))?;
        let extensions = Extension::take(transport, action, &mut rest)?;

        let len = rest.0.len().checked_sub(padding.into());
        let payload = &rest.0[..len.ok_or(PacketError::Truncated)?];
        let most = if action.has_payload() {
            Mtu::B4096.bytes()
        } else {
            0
        };
        if payload.len() > most as usize {
            return Err(PacketError::Payload(payload.len()));
        }
        Ok(Self {
            envelope,
            extensions,
            payload,
        })
    }

    /// The reverse of [`Self::parse`].
    pub fn seal(&self) -> Vec<u8> {
        self.envelope
            .seal(self.extensions.into_iter().flatten(), self.payload)
    }
}

/// Why bytes are not a [`Packet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PacketError {
    /// The bytes end too soon.
    #[error("the packet is too short for its headers, padding and CRCs")]
    Truncated,
    /// The variant CRC is wrong.
    #[error("the VCRC is wrong: the packet was damaged on its last link")]
    Vcrc,
    /// The invariant CRC is wrong.
    #[error("the ICRC is wrong: the packet was damaged before its last link")]
    Icrc,
    /// The LRH or GRH gives another length.
    #[error("a route header counts {stated} bytes, and there are {actual}")]
    Length {
        /// What the header says.
        stated: usize,
        /// What it should.
        actual: usize,
    },
    /// The LRH, GRH or BTH is of an unknown version.
    #[error("the LRH and BTH must be of version 0, and the GRH of version 6")]
    Version,
    /// It is a raw packet.
    #[error("no BTH follows the route headers")]
    NotTransport,
    /// The opcode is reserved, or belongs to another transport.
    #[error("{0:#04x} is no opcode of RC, UC or UD")]
    Opcode(u8),
    /// The AETH's syndrome is reserved, or belongs to another transport.
    #[error("{0:#04x} is no AETH syndrome of RC")]
    Syndrome(u8),
    /// The payload is above the largest MTU, or the opcode takes none.
    #[error("a payload of {0} bytes is more than its opcode can carry")]
    Payload(usize),
}

impl PacketError {
    pub(crate) fn check_length(stated: usize, actual: usize) -> Result<(), Self> {
        if stated != actual {
            return Err(Self::Length { stated, actual });
        }
        Ok(())
    }
}

/// The part of a packet that is yet to be read.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<T: FromBytes>(&mut self) -> Result<T, PacketError> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| PacketError::Truncated)?;
        self.0 = rest;
        Ok(value)
    }

    fn word(&mut self) -> Result<u32, PacketError> {
        self.take().map(u32::from_be_bytes)
    }

    fn wide(&mut self) -> Result<u64, PacketError> {
        self.take().map(u64::from_be_bytes)
    }
}

/// The invariant CRC of the bytes before it, as it is sent. `None` if they end before the BTH does.
///
/// The fields that a switch or router may change count as ones.
pub fn icrc(packet: &[u8]) -> Option<[u8; ICRC_BYTES]> {
    let (mut digest, mut rest) = (ICRC.digest(), Reader(packet));
    let lrh: Lrh = rest.take().ok()?;
    digest.update(lrh.invariant().as_bytes());
    if lrh.is_global() {
        digest.update(rest.take::<Grh>().ok()?.invariant().as_bytes());
    }
    digest.update(rest.take::<Bth>().ok()?.invariant().as_bytes());
    digest.update(rest.0);
    Some(digest.finalize().to_le_bytes())
}

/// The variant CRC of the bytes before it, as it is sent.
pub fn vcrc(packet: &[u8]) -> [u8; VCRC_BYTES] {
    VCRC.checksum(packet).to_le_bytes()
}
