//! C's socket addresses.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use nix::sys::socket::{SockaddrIn, SockaddrIn6, SockaddrLike, SockaddrStorage};

/// # Safety
///
/// `address` must point to an address of any family.
pub unsafe fn family(address: *const sockaddr) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe { address.cast::<libc::sa_family_t>().read_unaligned() }.into()
}

pub fn length_of(is_v6: bool) -> usize {
    match is_v6 {
        true => size_of::<libc::sockaddr_in6>(),
        false => size_of::<libc::sockaddr_in>(),
    }
}

/// An IPv4 or IPv6 address. `None` for null, or any other family.
///
/// # Safety
///
/// `address` must be null, or point to a whole address of the family that it starts with.
pub unsafe fn read(address: *const sockaddr) -> Option<SocketAddr> {
    let address = std::ptr::NonNull::new(address.cast_mut())?.as_ptr();
    // SAFETY: the caller vouches for it. Addresses are often kept in arrays of bytes.
    unsafe {
        match family(address) {
            libc::AF_INET => {
                let v4 = SockaddrIn::from(address.cast::<sockaddr_in>().read_unaligned());
                Some(SocketAddrV4::from(v4).into())
            }
            libc::AF_INET6 => {
                let v6 = SockaddrIn6::from(address.cast::<sockaddr_in6>().read_unaligned());
                Some(SocketAddrV6::new(v6.ip(), v6.port(), 0, 0).into())
            }
            _ => None,
        }
    }
}

/// `address` as a zero-padded C struct, with its length.
pub fn write(address: SocketAddr) -> (sockaddr_storage, socklen_t) {
    let length = length_of(address.is_ipv6());
    let address = SockaddrStorage::from(address);
    // SAFETY: zeros are a `sockaddr_storage`, which is large enough for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let bytes = address.as_ptr().cast::<u8>();
        bytes.copy_to_nonoverlapping((&raw mut storage).cast(), length);
        (storage, length as socklen_t)
    }
}
