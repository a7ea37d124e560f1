//! A program's data in the private data of a CM message.

use uhca::cm::IpHeader;

/// What is left of a REQ's 92 bytes of private data, after the IP header and our length byte.
pub const CM_DATA_BYTES: usize = 92 - IpHeader::BYTES - 1;

/// A program's data, cut to fit, after a byte with its length. libfabric's verbs provider has the
/// same on the wire.
pub fn pack(data: &[u8]) -> Vec<u8> {
    let data = &data[..data.len().min(CM_DATA_BYTES)];
    [&[data.len() as u8], data].concat()
}

pub fn unpack(private_data: &[u8]) -> &[u8] {
    let (&length, rest) = private_data.split_first().unwrap_or((&0, &[]));
    &rest[..rest.len().min(length.into()).min(CM_DATA_BYTES)]
}
