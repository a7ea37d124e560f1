//! What a node is, and the tables of its ports.

use zerocopy::big_endian::{U16, U32, U64};

use super::class;

attributes! {
    class::LID_ROUTED;

    /// A node's name.
    NodeDescription = 0x10 {
        /// UTF-8, padded with zeros.
        pub text: [u8; 64],
    }

    /// What a node is.
    NodeInfo = 0x11 {
        /// The MAD format that it speaks: 1.
        pub base_version: u8,
        /// The SMP format that it speaks: 1.
        pub class_version: u8,
        /// [`NodeInfo::CHANNEL_ADAPTER`], [`NodeInfo::SWITCH`], or 3 for a router.
        pub node_type: u8,
        pub ports: u8 as "num_ports",
        pub system_image_guid: U64 as "sys_guid",
        /// Its own GUID.
        pub node_guid: U64,
        /// The GUID of the port asked.
        pub port_guid: U64,
        /// The entries in each port's P_Key table.
        pub partitions: U16 as "partition_cap",
        /// The maker's number for the part.
        pub device_id: U16,
        /// The part's revision.
        pub revision: U32,
        /// The port asked.
        pub local_port: u8 as "local_port_num",
        /// The maker's IEEE number.
        pub vendor_id: [u8; 3],
    }

    /// A block of a port's GUID table.
    GuidInfo = 0x14 {
        /// Zero where unassigned.
        pub guids: [U64; 8],
    }

    /// A block of a port's partition table.
    PkeyTable = 0x16 {
        /// Zero where unassigned.
        pub pkeys: [U16; 32],
    }

    /// Which VL each service level takes.
    SlToVlTable = 0x17 {
        /// A nibble per SL.
        pub lanes: [u8; 8],
    }

    /// A block of the table by which a port's VLs take turns.
    VlArbitrationTable = 0x18 {
        /// A VL and its weight in each.
        pub entries: [[u8; 2]; 32],
    }

    /// Mellanox's own addition to [`PortInfo`](super::PortInfo), for the speed FDR10.
    #[doc(alias = "MlnxExtPortInfo")]
    MellanoxPortInfo = 0xff90 {
        change: U32,
        supported: U32,
        enabled: U32,
        active: U32,
        rest: [U32; 12],
    }
}

impl MellanoxPortInfo {
    bit_fields! {
        /// In a Set: whether [`Self::fdr10_enabled`] counts.
        changes_speeds, set_changes_speeds: bool = change[0];
        /// Whether FDR10 is possible.
        fdr10_supported, set_fdr10_supported: bool = supported[0];
        /// Whether it is allowed.
        fdr10_enabled, set_fdr10_enabled: bool = enabled[0];
        /// Whether it is in use.
        fdr10_active, set_fdr10_active: bool = active[0];
    }
}

impl NodeInfo {
    /// The `node_type` of a host's card.
    pub const CHANNEL_ADAPTER: u8 = 1;
    /// The `node_type` of a switch.
    pub const SWITCH: u8 = 2;
}

impl SlToVlTable {
    /// The VL of a service level.
    pub fn vl(&self, sl: u8) -> u8 {
        let pair = self.lanes[usize::from(sl / 2) % self.lanes.len()];
        if sl.is_multiple_of(2) {
            pair >> 4
        } else {
            pair & 0xf
        }
    }
}

impl VlArbitrationTable {
    /// The block, in the modifier's upper half, with the first entries of low priority.
    pub const LOW: u16 = 1;
    /// The block with the first entries of high priority.
    pub const HIGH: u16 = 3;
}

impl NodeDescription {
    /// As much of `name` as fits.
    pub fn new(name: &str) -> Self {
        let mut text = [0; 64];
        let bytes = name.floor_char_boundary(text.len());
        text[..bytes].copy_from_slice(&name.as_bytes()[..bytes]);
        Self { text }
    }
}
