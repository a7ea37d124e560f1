//! Bursts that cross the fabric together.
//!
//! Short messages of one connection differ in nothing that a port or a switch looks at. So those
//! that are ready at once are routed once, and one acknowledgement answers them all.

use uhca_ib_wire::Mtu;

use super::burst::{Burst, Header};
use super::packets::Load;

/// One burst, or short ones from one reliable QP.
pub struct Train<'a> {
    pub bursts: &'a [Burst],
    /// The first burst's.
    pub header: &'a Header,
    /// That of all together.
    pub load: Load,
}

/// Where a card builds its trains.
pub type Siding = [Burst; Train::LONGEST];

impl<'a> Train<'a> {
    /// The most bursts in one.
    pub const LONGEST: usize = 16;
    /// The most bytes in a short message: any link takes it as one packet.
    pub const SHORT: u32 = Mtu::B256.bytes();

    /// There must be at least one.
    #[inline]
    pub fn new(bursts: &'a [Burst]) -> Self {
        let mut load = Load::default();
        for burst in bursts {
            let more = burst.load();
            load.packets += more.packets;
            load.words += more.words;
            load.largest = load.largest.max(more.largest);
        }
        Self {
            bursts,
            header: &bursts[0].header,
            load,
        }
    }

    #[inline]
    pub fn of(burst: &'a Burst) -> Self {
        Self::new(std::slice::from_ref(burst))
    }
}
