//! Protection domains, and the regions, windows and address handles in them.

use std::ffi::c_uint;
use std::sync::{Arc, Mutex};

use uhca::{Access, MrRights, MwType, RawMw};

use super::abi::*;
use crate::boundary::{Errno, Object, Result};
use crate::pages::Registered;

pub type Pd = Object<ibv_pd, uhca::Pd>;
pub type Mr = Object<ibv_mr, Mutex<Region>>;
pub type Mw = Object<ibv_mw, Window>;
/// An AH does not keep its PD in use, as on Linux, whose kernel never hears of these cards' AHs.
pub type Ah = Object<ibv_ah, uhca::Ah>;

/// A region, which keeps its PD in use.
pub struct Region {
    pub memory: Registered,
    pub rights: MrRights,
    pub pd: Arc<Pd>,
}

/// A window, which keeps its PD in use.
pub struct Window {
    pub kind: MwType,
    pub _inner: RawMw,
    pub _pd: Arc<Pd>,
}

/// A region's rights by its `flags`, after the checks of Linux's `ib_check_mr_access`.
pub fn rights(flags: c_uint) -> Result<MrRights> {
    const PEER_WRITES: c_uint = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    const RIGHTS: c_uint =
        IBV_ACCESS_LOCAL_WRITE | PEER_WRITES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND;
    /// By Linux's drivers too. A region starts at 0 only by its `iova`.
    const IGNORED: c_uint = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    const LACKING: c_uint =
        IBV_ACCESS_ON_DEMAND | IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT;
    let local_write = flags & IBV_ACCESS_LOCAL_WRITE != 0;
    Errno::INVAL.unless(local_write || flags & PEER_WRITES == 0)?;
    Errno::INVAL.unless(flags & !(RIGHTS | IGNORED | LACKING) == 0)?;
    Errno::OPNOTSUPP.unless(flags & LACKING == 0)?;
    Ok(MrRights {
        remote: remote_rights(flags),
        local_write,
        bind: flags & IBV_ACCESS_MW_BIND != 0,
    })
}

/// The driver's bits are libibverbs's.
pub fn remote_rights(flags: c_uint) -> Access {
    Access::from_bits_truncate(flags)
}
