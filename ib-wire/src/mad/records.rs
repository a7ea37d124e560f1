//! The records that the subnet administrator keeps.

use zerocopy::big_endian::{U16, U32, U64};

use super::{NodeDescription, NodeInfo, PortInfo, SmInfo, class};

/// How a record's MTU, rate or packet life is meant.
pub mod selector {
    /// More than the value.
    pub const GREATER: u8 = 0;
    /// Less than the value.
    pub const LESS: u8 = 1;
    /// The value: what every response says.
    pub const EXACTLY: u8 = 2;
    /// The best there is.
    pub const BEST: u8 = 3;
}

/// The bits of [`McMemberRecord::join_state`]. A port may hold several.
pub mod join_state {
    /// Sends and receives, creates the group and keeps it alive.
    pub const FULL: u8 = 1;
    /// Sends and receives, while others keep the group alive.
    pub const NON_MEMBER: u8 = 2;
    /// Only sends, while others keep the group alive.
    pub const SEND_ONLY_NON_MEMBER: u8 = 4;
    /// Only sends, but creates the group and keeps it alive.
    pub const SEND_ONLY_FULL: u8 = 8;

    /// The states that receive.
    pub const RECEIVING: u8 = FULL | NON_MEMBER;
    /// The states that create a group and keep it alive.
    pub const SUSTAINING: u8 = FULL | SEND_ONLY_FULL;
}

attributes! {
    class::SA;

    /// A node, as seen through one of its LIDs.
    NodeRecord = 0x11 {
        /// The port's address.
        pub lid: U16,
        reserved: U16,
        /// What the node is.
        pub info: NodeInfo,
        /// Its name.
        pub description: NodeDescription,
    }

    /// A port, as the manager last saw it.
    PortInfoRecord = 0x12 {
        /// Its address, or its switch's.
        pub lid: U16,
        /// Its number.
        pub port: u8,
        options: u8,
        /// Its settings.
        pub info: PortInfo,
    }

    /// SMInfoRecord: a subnet manager.
    SmInfoRecord = 0x18 {
        /// Its port's address.
        pub lid: U16,
        reserved: U16,
        /// Who it is.
        pub info: SmInfo,
    }

    /// A way from one port to another.
    PathRecord = 0x35 {
        /// The service that it is wanted for.
        pub service: U64,
        /// The destination's GID.
        pub dgid: [u8; 16],
        /// The source's GID.
        pub sgid: [u8; 16],
        /// The destination's LID.
        pub dlid: U16,
        /// The source's LID.
        pub slid: U16,
        flow: U32,
        /// For the global route header.
        pub traffic_class: u8,
        paths: u8,
        /// The partition.
        pub pkey: U16,
        quality: U16,
        mtu: u8,
        rate: u8,
        life: u8,
        /// 0 for the best of several.
        pub preference: u8,
        reserved: [u8; 6],
    }

    /// MCMemberRecord: a multicast group, and one port's part in it.
    McMemberRecord = 0x38 {
        /// The group's GID. Zero asks the administrator to choose one.
        pub mgid: [u8; 16],
        /// The member's GID.
        pub port_gid: [u8; 16],
        /// The Q_Key of the group's datagrams.
        pub qkey: U32,
        /// The group's LID.
        pub mlid: U16,
        mtu: u8,
        /// For the global route header.
        pub traffic_class: u8,
        /// The partition.
        pub pkey: U16,
        rate: u8,
        life: u8,
        flow: U32,
        membership: u8,
        proxy: u8,
        reserved: [u8; 2],
    }
}

impl NodeRecord {
    /// Mask: `lid`.
    pub const BY_LID: u64 = 1 << 0;
    /// Mask: `node_type`.
    pub const BY_NODE_TYPE: u64 = 1 << 4;
    /// Mask: `system_image_guid`.
    pub const BY_SYSTEM_IMAGE_GUID: u64 = 1 << 6;
    /// Mask: `node_guid`.
    pub const BY_NODE_GUID: u64 = 1 << 7;
    /// Mask: `port_guid`.
    pub const BY_PORT_GUID: u64 = 1 << 8;
    /// Mask: `description`.
    pub const BY_DESCRIPTION: u64 = 1 << 14;
}

impl PortInfoRecord {
    /// Mask: `lid`.
    pub const BY_LID: u64 = 1 << 0;
    /// Mask: `port`.
    pub const BY_PORT: u64 = 1 << 1;
    /// Mask: the options.
    pub const BY_OPTIONS: u64 = 1 << 2;
    /// Mask: `info.lid`.
    pub const BY_BASE_LID: u64 = 1 << 5;
    /// Mask: `info.capabilities`.
    pub const BY_CAPABILITIES: u64 = 1 << 7;
}

impl SmInfoRecord {
    /// Mask: `lid`.
    pub const BY_LID: u64 = 1 << 0;
    /// Mask: `guid`.
    pub const BY_GUID: u64 = 1 << 2;
}

impl PathRecord {
    /// Mask: `service`.
    pub const BY_SERVICE: u64 = 0b11;
    /// Mask: `dgid`.
    pub const BY_DGID: u64 = 1 << 2;
    /// Mask: `sgid`.
    pub const BY_SGID: u64 = 1 << 3;
    /// Mask: `dlid`.
    pub const BY_DLID: u64 = 1 << 4;
    /// Mask: `slid`.
    pub const BY_SLID: u64 = 1 << 5;
    /// Mask: `flow_label`.
    pub const BY_FLOW_LABEL: u64 = 1 << 8;
    /// Mask: `hop_limit`.
    pub const BY_HOP_LIMIT: u64 = 1 << 9;
    /// Mask: `traffic_class`.
    pub const BY_TRAFFIC_CLASS: u64 = 1 << 10;
    /// Mask: `reversible`.
    pub const BY_REVERSIBLE: u64 = 1 << 11;
    /// Mask: `paths`.
    pub const BY_PATHS: u64 = 1 << 12;
    /// Mask: `pkey`.
    pub const BY_PKEY: u64 = 1 << 13;
    /// Mask: `qos_class`.
    pub const BY_QOS_CLASS: u64 = 1 << 14;
    /// Mask: `sl`.
    pub const BY_SL: u64 = 1 << 15;
    /// Mask: `mtu_selector`.
    pub const BY_MTU_SELECTOR: u64 = 1 << 16;
    /// Mask: `mtu`.
    pub const BY_MTU: u64 = 1 << 17;
    /// Mask: `rate_selector`.
    pub const BY_RATE_SELECTOR: u64 = 1 << 18;
    /// Mask: `rate`.
    pub const BY_RATE: u64 = 1 << 19;
    /// Mask: `life_selector`.
    pub const BY_LIFE_SELECTOR: u64 = 1 << 20;
    /// Mask: `life`.
    pub const BY_LIFE: u64 = 1 << 21;

    narrow_fields! {
        /// For the global route header.
        flow_label, set_flow_label: flow[27:8] as u32;
        /// How many routers it may cross: 0 or 1 stays in the subnet.
        hop_limit, set_hop_limit: flow[7:0];
        /// Whether it also works from the destination to the source.
        reversible, set_reversible: paths[7];
        /// In a request: the most records wanted for each pair of ports.
        paths, set_paths: paths[6:0];
        /// The class of service asked for.
        qos_class, set_qos_class: quality[15:4] as u16;
        /// The service level.
        sl, set_sl: quality[3:0];
        /// How `mtu` is meant: a [`selector`].
        mtu_selector, set_mtu_selector: mtu[7:6];
        /// The code of an [`Mtu`](crate::Mtu).
        mtu, set_mtu: mtu[5:0];
        /// How `rate` is meant.
        rate_selector, set_rate_selector: rate[7:6];
        /// The code of a [`Rate`](super::Rate).
        rate, set_rate: rate[5:0];
        /// How `life` is meant.
        life_selector, set_life_selector: life[7:6];
        /// A packet arrives within 4.096 µs times two to this power.
        life, set_life: life[5:0];
    }
}

impl McMemberRecord {
    /// Mask: `mgid`.
    pub const BY_MGID: u64 = 1 << 0;
    /// Mask: `port_gid`.
    pub const BY_PORT_GID: u64 = 1 << 1;
    /// Mask: `qkey`.
    pub const BY_QKEY: u64 = 1 << 2;
    /// Mask: `mlid`.
    pub const BY_MLID: u64 = 1 << 3;
    /// Mask: `mtu_selector`.
    pub const BY_MTU_SELECTOR: u64 = 1 << 4;
    /// Mask: `mtu`.
    pub const BY_MTU: u64 = 1 << 5;
    /// Mask: `traffic_class`.
    pub const BY_TRAFFIC_CLASS: u64 = 1 << 6;
    /// Mask: `pkey`.
    pub const BY_PKEY: u64 = 1 << 7;
    /// Mask: `rate_selector`.
    pub const BY_RATE_SELECTOR: u64 = 1 << 8;
    /// Mask: `rate`.
    pub const BY_RATE: u64 = 1 << 9;
    /// Mask: `life_selector`.
    pub const BY_LIFE_SELECTOR: u64 = 1 << 10;
    /// Mask: `life`.
    pub const BY_LIFE: u64 = 1 << 11;
    /// Mask: `sl`.
    pub const BY_SL: u64 = 1 << 12;
    /// Mask: `flow_label`.
    pub const BY_FLOW_LABEL: u64 = 1 << 13;
    /// Mask: `hop_limit`.
    pub const BY_HOP_LIMIT: u64 = 1 << 14;
    /// Mask: `scope`.
    pub const BY_SCOPE: u64 = 1 << 15;
    /// Mask: `join_state`.
    pub const BY_JOIN_STATE: u64 = 1 << 16;

    /// The mask that joins or leaves a group that exists.
    pub const TO_JOIN: u64 = Self::BY_MGID | Self::BY_PORT_GID | Self::BY_JOIN_STATE;
    /// The mask that also creates one that does not.
    pub const TO_CREATE: u64 = Self::TO_JOIN
        | Self::BY_QKEY
        | Self::BY_TRAFFIC_CLASS
        | Self::BY_PKEY
        | Self::BY_SL
        | Self::BY_FLOW_LABEL;
    /// The Q_Key of IPoIB's broadcast group, by custom.
    pub const IPOIB_QKEY: u32 = 0x0b1b;
    /// The Q_Key of the groups that `rdma_cm` joins in its UDP port space.
    pub const UDP_QKEY: u32 = 0x0123_4567;
    /// The `scope` of a group that stays in its subnet.
    pub const LINK_LOCAL: u8 = 2;

    narrow_fields! {
        /// How `mtu` is meant: a [`selector`].
        mtu_selector, set_mtu_selector: mtu[7:6];
        /// The code of an [`Mtu`](crate::Mtu).
        mtu, set_mtu: mtu[5:0];
        /// How `rate` is meant.
        rate_selector, set_rate_selector: rate[7:6];
        /// The code of a [`Rate`](super::Rate).
        rate, set_rate: rate[5:0];
        /// How `life` is meant.
        life_selector, set_life_selector: life[7:6];
        /// A packet arrives within 4.096 µs times two to this power.
        life, set_life: life[5:0];
        /// The service level.
        sl, set_sl: flow[31:28];
        /// For the global route header.
        flow_label, set_flow_label: flow[27:8] as u32;
        /// How many routers its packets may cross.
        hop_limit, set_hop_limit: flow[7:0];
        /// How far the group reaches, as its MGID says.
        scope, set_scope: membership[7:4];
        /// The port's [`join_state`] bits.
        join_state, set_join_state: membership[3:0];
        /// Whether another port joined on this one's behalf.
        proxy, set_proxy: proxy[7];
    }
}
