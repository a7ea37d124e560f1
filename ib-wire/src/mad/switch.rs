//! A switch and its forwarding tables.

use zerocopy::big_endian::U16;

use super::class;
use crate::Lid;

attributes! {
    class::LID_ROUTED;

    /// A switch's limits and settings.
    SwitchInfo = 0x12 {
        /// How many LIDs its [`LftBlock`] holds.
        pub linear_capacity: U16 as "LinearFdbCap",
        /// How many LIDs its random table holds: 0 where it has a linear one.
        pub random_capacity: U16 as "RandomFdbCap",
        /// How many MLIDs its [`MftBlock`] holds.
        pub multicast_capacity: U16 as "McastFdbCap",
        /// The highest LID that it forwards.
        pub linear_top: U16 as "LinearFdbTop",
        /// Where a random table sends the LIDs that it lacks.
        pub default_port: u8,
        /// Where MLIDs past the table go.
        pub default_multicast_port: u8 as "DefMcastPrimPort",
        /// Where they go if they came in by that port.
        pub other_multicast_port: u8 as "DefMcastNotPrimPort",
        life_and_change: u8,
        /// How many LIDs a random table holds for each port.
        pub lids_per_port: U16,
        /// The entries in the P_Key table of each port but port 0.
        pub partitions: U16 as "PartEnforceCap",
        flags: u8,
        reserved: u8,
        /// The highest MLID that it forwards; 0 sets no bound.
        pub multicast_top: U16 as "MulticastFDBTop",
    }

    /// A block of a switch's linear forwarding table (LFT). The modifier is the block's number.
    #[doc(alias("LFT", "LinearForwardingTable"))]
    LftBlock = 0x19 {
        /// The egress port for each LID, or [`LftBlock::NO_PORT`].
        pub ports: [u8; LftBlock::LIDS],
    }

    /// A block of a switch's multicast forwarding table (MFT), for 16 of its ports.
    #[doc(alias("MFT", "MulticastForwardingTable"))]
    MftBlock = 0x1b {
        /// The egress ports for each MLID, a bit to a port.
        pub masks: [U16; MftBlock::LIDS],
    }
}

impl SwitchInfo {
    bit_fields! {
        /// A packet lives in the switch for 4.096 µs times two to this power.
        packet_life, set_packet_life: u8 = life_and_change[7:3] as "LifeTime";
        /// Whether a link has come or gone. A Set with this bit clears it.
        ports_changed, set_ports_changed: bool = life_and_change[2] as "StateChange";
        /// Whether its ports can check the P_Keys of what comes in.
        can_enforce_inbound, set_can_enforce_inbound: bool = flags[7] as "InboundPartEnf";
        can_enforce_outbound, set_can_enforce_outbound: bool = flags[6] as "OutboundPartEnf";
        /// Whether port 0 has states, as a card's port has.
        enhanced_port_0, set_enhanced_port_0: bool = flags[3];
    }
}

impl LftBlock {
    /// The LIDs in a block.
    pub const LIDS: usize = 64;
    /// The entry of a LID that is dropped.
    pub const NO_PORT: u8 = 0xff;
}

impl MftBlock {
    /// The MLIDs in a block. The first block starts at [`Lid::FIRST_MULTICAST`].
    pub const LIDS: usize = 32;
    /// The ports in a mask.
    pub const PORTS: usize = 16;
    const POSITION_SHIFT: u32 = 28;
    const BLOCKS: u32 = (0x1_0000 - Lid::FIRST_MULTICAST.0 as u32) / Self::LIDS as u32;

    /// The modifier of `block`, for the ports from `position` times 16.
    pub const fn modifier(block: u16, position: u8) -> u32 {
        (position as u32) << Self::POSITION_SHIFT | block as u32
    }

    /// The block and position that a modifier names.
    pub const fn block_and_position(modifier: u32) -> (u16, u8) {
        (
            (modifier % Self::BLOCKS) as u16,
            (modifier >> Self::POSITION_SHIFT) as u8,
        )
    }
}
