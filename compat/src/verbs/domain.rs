//! Protection domains, and the regions and address handles in them.

use std::ffi::c_uint;
use std::sync::Arc;

use uhca::Access;

use super::abi::*;
use crate::boundary::{Errno, Object, Result};

pub type Pd = Object<ibv_pd, uhca::Pd>;
pub type Mr = Object<ibv_mr, Region>;
/// It does not keep its domain in use, as on Linux, whose kernel never hears of these cards' AHs.
pub type Ah = Object<ibv_ah, uhca::Ah>;

/// A region, which keeps its domain in use.
pub struct Region {
    pub _inner: uhca::Mr,
    pub _pd: Arc<Pd>,
}

/// What a peer may do, and whether the card may write at all, by a region's `flags`.
pub fn rights(flags: c_uint) -> Result<(Access, bool)> {
    const PEER_WRITES: c_uint = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    const KNOWN: c_uint = IBV_ACCESS_LOCAL_WRITE
        | PEER_WRITES
        | IBV_ACCESS_REMOTE_READ
        | IBV_ACCESS_MW_BIND
        | IBV_ACCESS_HUGETLB
        | IBV_ACCESS_OPTIONAL_RANGE;
    Errno::OPNOTSUPP.unless(flags & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) == 0)?;
    let writable = flags & IBV_ACCESS_LOCAL_WRITE != 0;
    Errno::INVAL.unless(flags & !KNOWN == 0 && (writable || flags & PEER_WRITES == 0))?;
    Ok((remote_rights(flags), writable))
}

/// The driver's bits are libibverbs's.
pub fn remote_rights(flags: c_uint) -> Access {
    Access::from_bits_truncate(flags)
}
