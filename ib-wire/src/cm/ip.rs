//! The addresses with which rdma_cm begins a request's private data.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::big_endian::{U16, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Who asks whom. The destination's port is in the service ID.
///
/// rdma_cm puts one before the private data of a request, and expects one there, unless its
/// program uses `AF_IB` addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "cma_hdr")]
pub struct IpHeader {
    /// The requester's address and port.
    pub source: SocketAddr,
    /// The address that it asked for.
    pub destination: IpAddr,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    version: u8,
    /// In its high nibble.
    ip_version: u8,
    source_port: U16,
    /// An IPv4 address is in the low bits.
    addresses: [U128; 2],
}

impl IpHeader {
    /// Its size.
    pub const BYTES: usize = size_of::<Raw>();

    /// The private data that is this header and then `data`. Beside an IPv6 address, an IPv4 one
    /// is mapped.
    pub fn before(&self, data: &[u8]) -> Vec<u8> {
        let as_v6 = |address: IpAddr| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let (ip_version, addresses) = match [self.source.ip(), self.destination] {
            [IpAddr::V4(from), IpAddr::V4(to)] => (4, [from, to].map(|ip| ip.to_bits().into())),
            both => (6, both.map(as_v6)),
        };
        let raw = Raw {
            version: 0,
            ip_version: ip_version << 4,
            source_port: self.source.port().into(),
            addresses: addresses.map(U128::new),
        };
        [raw.as_bytes(), data].concat()
    }

    /// The header that `private_data` begins with, if it does, and the rest.
    pub fn split(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, rest) = Raw::read_from_prefix(private_data).ok()?;
        let addresses = raw.addresses.map(U128::get);
        let [source, destination]: [IpAddr; 2] = match (raw.version, raw.ip_version >> 4) {
            (0, 4) => addresses.map(|bits| Ipv4Addr::from_bits(bits as u32).into()),
            (0, 6) => addresses.map(|bits| Ipv6Addr::from_bits(bits).into()),
            _ => return None,
        };
        let source = SocketAddr::new(source, raw.source_port.get());
        Some((
            Self {
                source,
                destination,
            },
            rest,
        ))
    }
}
