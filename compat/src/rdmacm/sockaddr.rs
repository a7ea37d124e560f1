//! The three families of address that librdmacm takes.

#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};

use libc::{sockaddr, sockaddr_storage, socklen_t};
use uhca::{Gid, Pkey};

use super::abi::{AF_IB, sockaddr_ib};
use crate::address::{self, Space, family};
use crate::boundary::{Errno, Result};

/// The address of one end of a connection, or of a multicast group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SockAddr {
    pub socket: SocketAddr,
    /// Whether this is `AF_IB`: a GID and the end of a service ID. Its REQs have no IP header.
    pub is_af_ib: bool,
}

impl SockAddr {
    pub fn ip(socket: SocketAddr) -> Self {
        Self {
            socket,
            is_af_ib: false,
        }
    }

    pub fn ib(gid: Gid, port: u16) -> Self {
        Self {
            socket: (gid.0, port).into(),
            is_af_ib: true,
        }
    }

    /// `EINVAL` for null, or an unknown family.
    ///
    /// # Safety
    ///
    /// As for [`address::read`].
    pub unsafe fn read(address: *const sockaddr) -> Result<Self> {
        Errno::INVAL.unless(!address.is_null())?;
        // SAFETY: the caller vouches for it.
        unsafe {
            if family(address) != AF_IB {
                return address::read(address).map(Self::ip).ok_or(Errno::INVAL);
            }
            let ib = address.cast::<sockaddr_ib>().read_unaligned();
            let port = u64::from_be(ib.sib_sid) as u16;
            Ok(Self::ib(Gid(ib.sib_addr), port))
        }
    }

    /// As [`SockAddr::read`], for an address that may be null, or be left as zeros.
    ///
    /// # Safety
    ///
    /// As for [`address::read`].
    pub unsafe fn read_optional(address: *const sockaddr) -> Result<Option<Self>> {
        // SAFETY: the caller vouches for it.
        unsafe {
            let is_given = !address.is_null() && family(address) != libc::AF_UNSPEC;
            is_given.then(|| Self::read(address)).transpose()
        }
    }

    pub fn has_family_of(self, other: Self) -> bool {
        (self.is_af_ib, self.socket.is_ipv4()) == (other.is_af_ib, other.socket.is_ipv4())
    }

    pub fn gid(self) -> Gid {
        match self.socket.ip() {
            IpAddr::V4(address) => Gid(address.to_ipv6_mapped().octets()),
            IpAddr::V6(address) => Gid(address.octets()),
        }
    }

    pub fn write(self, space: Space) -> (sockaddr_storage, socklen_t) {
        let (mut storage, length) = address::write(self.socket);
        if !self.is_af_ib {
            return (storage, length);
        }
        let ib = sockaddr_ib {
            sib_family: AF_IB as u16,
            sib_pkey: Pkey::DEFAULT.0.to_be(),
            sib_addr: self.gid().0,
            sib_sid: space(self.socket.port()).0.to_be(),
            sib_sid_mask: u64::MAX,
            ..Default::default()
        };
        // SAFETY: the storage has the size and alignment of any address.
        unsafe { (&raw mut storage).cast::<sockaddr_ib>().write(ib) };
        (storage, size_of::<sockaddr_ib>() as socklen_t)
    }
}
