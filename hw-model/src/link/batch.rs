//! Bursts that cross the fabric together.
//!
//! Short messages of one connection differ in nothing that a port or a switch looks at. So those
//! that are ready at once are routed once, and one acknowledgement answers them all.

use uhca_ib_wire::Mtu;

use super::burst::{Burst, Header};
use super::packets::WireSize;

/// One burst, or short ones from one RC QP.
pub struct Batch<'a> {
    pub bursts: &'a [Burst],
    /// The first burst's header.
    pub header: &'a Header,
    /// The size of all the bursts together.
    pub size: WireSize,
}

/// Where a card builds its batches.
pub type BatchBuffer = [Burst; Batch::MAX_BURSTS];

impl<'a> Batch<'a> {
    pub const MAX_BURSTS: usize = 16;
    /// The most bytes in a short message: any link takes it as one packet.
    pub const MAX_MESSAGE_BYTES: u32 = Mtu::B256.bytes();

    /// A batch of at least one burst.
    #[inline]
    pub fn new(bursts: &'a [Burst]) -> Self {
        let mut size = WireSize::default();
        for burst in bursts {
            let more = burst.size();
            size.packets += more.packets;
            size.words += more.words;
            size.largest = size.largest.max(more.largest);
        }
        Self {
            bursts,
            header: &bursts[0].header,
            size,
        }
    }

    #[inline]
    pub fn of(burst: &'a Burst) -> Self {
        Self::new(std::slice::from_ref(burst))
    }
}
