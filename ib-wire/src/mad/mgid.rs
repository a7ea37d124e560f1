//! The multicast group that stands for an IP address, as RFC 4391 and Linux's `rdma_cm` have it.

use core::net::{IpAddr, Ipv6Addr};

use crate::{Gid, Pkey};

/// A multicast address that is not well known, and stays in its subnet.
const TRANSIENT_LINK_LOCAL: u16 = 0xff12;
const IPV4: u16 = 0x4000;
const IPV6: u16 = 0x6000;
/// The signature of an MGID that an SA chose.
const ASSIGNED: u16 = 0xa01b;
const MULTICAST: u16 = 0xff00;
const TRANSIENT: u16 = 0x0010;
const SCOPE: u16 = 0x000f;

/// Whose groups an IP address names. The discriminants end the MGID's signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortSpace {
    /// `rdma_cm`'s own: `RDMA_PS_UDP`.
    Udp = 0x01,
    /// Those that IPoIB's interfaces use: `RDMA_PS_IPOIB`.
    Ipoib = 0x1b,
}

/// The group that every IPoIB interface in the partition joins.
pub fn broadcast_mgid(pkey: Pkey) -> Gid {
    mgid(IPV4 | PortSpace::Ipoib as u16, pkey, u32::MAX.into())
}

/// The group that `rdma_join_multicast` joins for `address`. An unspecified or loopback address
/// gives the zero MGID, which asks the SA to choose; one that it chose stands for itself.
pub fn mgid_of(address: IpAddr, pkey: Pkey, space: PortSpace) -> Gid {
    let low_bits = |value: u128, bits: u32| value & ((1 << bits) - 1);
    match address {
        _ if address.is_unspecified() || address.is_loopback() => Gid::default(),
        IpAddr::V4(v4) => mgid(IPV4 | space as u16, pkey, low_bits(v4.to_bits().into(), 28)),
        IpAddr::V6(v6) if Gid(v6.octets()).is_assigned() => Gid(v6.octets()),
        IpAddr::V6(v6) => mgid(IPV6 | space as u16, pkey, low_bits(v6.to_bits(), 80)),
    }
}

fn mgid(signature: u16, pkey: Pkey, group: u128) -> Gid {
    let prefix = Ipv6Addr::new(
        TRANSIENT_LINK_LOCAL,
        signature,
        pkey.full().0,
        0,
        0,
        0,
        0,
        0,
    );
    Gid((prefix.to_bits() | group).to_be_bytes())
}

impl Gid {
    /// The MGID that an SA makes up: the `serial`-th on the subnet `prefix`.
    pub fn assigned(prefix: u64, serial: u32) -> Self {
        let start = Ipv6Addr::new(TRANSIENT_LINK_LOCAL, ASSIGNED, 0, 0, 0, 0, 0, 0).to_bits();
        Self((start | u128::from(prefix) << 32 | u128::from(serial)).to_be_bytes())
    }

    /// Whether it has the form of an MGID that an SA made up.
    pub fn is_assigned(self) -> bool {
        let [start, signature, ..] = Ipv6Addr::from(self.0).segments();
        start | SCOPE == TRANSIENT_LINK_LOCAL | SCOPE && signature == ASSIGNED
    }

    /// The partition in its MGID, if it names a group of IPoIB's.
    pub fn ipoib_partition(self) -> Option<Pkey> {
        let [start, signature, pkey, ..] = Ipv6Addr::from(self.0).segments();
        let signatures = [IPV4, IPV6].map(|family| family | PortSpace::Ipoib as u16);
        let transient = start | SCOPE == TRANSIENT_LINK_LOCAL | SCOPE;
        (transient && signatures.contains(&signature)).then_some(Pkey(pkey))
    }

    /// Whether it names a group, and has none of the flags that are reserved.
    pub fn is_valid_group(self) -> bool {
        Ipv6Addr::from(self.0).segments()[0] & !(TRANSIENT | SCOPE) == MULTICAST
    }

    /// How far the group reaches, if it names one.
    pub fn scope(self) -> u8 {
        self.0[1] & SCOPE as u8
    }
}
