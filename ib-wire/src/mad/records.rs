//! The records that the SA keeps.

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

    /// A port, as the SM last saw it.
    PortInfoRecord = 0x12 {
        /// Its address, or its switch's.
        pub lid: U16,
        /// Its number.
        pub port: u8,
        options: u8,
        /// Its settings.
        pub info: PortInfo,
    }

    /// SMInfoRecord: an SM.
    SmInfoRecord = 0x18 {
        /// Its port's address.
        pub lid: U16,
        reserved: U16,
        /// Who it is.
        pub info: SmInfo,
    }

    /// A path from one port to another.
    PathRecord = 0x35 {
        pub service: U64 as "service_id",
        pub dgid: [u8; 16] as "PathRecDGid",
        pub sgid: [u8; 16] as "PathRecSGid",
        pub dlid: U16 as "PathRecDLid",
        pub slid: U16 as "PathRecSLid",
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
        /// The group's GID. Zero asks the SA to choose one.
        pub mgid: [u8; 16],
        pub port_gid: [u8; 16] as "McastMemPortGid",
        pub qkey: U32 as "McastMemQkey",
        pub mlid: U16 as "McastMemMLid",
        mtu: u8,
        pub traffic_class: u8 as "McastMemTClass",
        pub pkey: U16 as "McastMemPkey",
        rate: u8,
        life: u8,
        flow: U32,
        membership: u8,
        proxy: u8,
        reserved: [u8; 2],
    }
}

impl NodeRecord {
    component_mask! {
        BY_LID = 1 << 0;
        BY_NODE_TYPE = 1 << 4;
        BY_SYSTEM_IMAGE_GUID = 1 << 6;
        BY_NODE_GUID = 1 << 7;
        BY_PORT_GUID = 1 << 8;
        BY_DESCRIPTION = 1 << 14;
    }
}

impl PortInfoRecord {
    component_mask! {
        BY_LID = 1 << 0;
        BY_PORT = 1 << 1;
        BY_OPTIONS = 1 << 2;
        BY_BASE_LID = 1 << 5;
        BY_CAPABILITIES = 1 << 7;
    }
}

impl SmInfoRecord {
    component_mask! {
        BY_LID = 1 << 0;
        BY_GUID = 1 << 2;
    }
}

impl PathRecord {
    component_mask! {
        BY_SERVICE = 0b11;
        BY_DGID = 1 << 2;
        BY_SGID = 1 << 3;
        BY_DLID = 1 << 4;
        BY_SLID = 1 << 5;
        BY_FLOW_LABEL = 1 << 8;
        BY_HOP_LIMIT = 1 << 9;
        BY_TRAFFIC_CLASS = 1 << 10;
        BY_REVERSIBLE = 1 << 11;
        BY_PATHS = 1 << 12;
        BY_PKEY = 1 << 13;
        BY_QOS_CLASS = 1 << 14;
        BY_SL = 1 << 15;
        BY_MTU_SELECTOR = 1 << 16;
        BY_MTU = 1 << 17;
        BY_RATE_SELECTOR = 1 << 18;
        BY_RATE = 1 << 19;
        BY_LIFE_SELECTOR = 1 << 20;
        BY_LIFE = 1 << 21;
    }

    bit_fields! {
        /// For the global route header.
        flow_label, set_flow_label: u32 = flow[27:8];
        /// How many routers it may cross: 0 or 1 stays in the subnet.
        hop_limit, set_hop_limit: u8 = flow[7:0];
        /// Whether it also works from the destination to the source.
        reversible, set_reversible: bool = paths[7];
        /// In a request: the most records wanted for each pair of ports.
        paths, set_paths: u8 = paths[6:0] as "numb_path";
        /// The class of service asked for.
        qos_class, set_qos_class: u16 = quality[15:4];
        sl, set_sl: u8 = quality[3:0] as "PathRecSL";
        /// How `mtu` is meant: a [`selector`].
        mtu_selector, set_mtu_selector: u8 = mtu[7:6];
        /// The code of an [`Mtu`](crate::Mtu).
        mtu, set_mtu: u8 = mtu[5:0];
        /// How `rate` is meant.
        rate_selector, set_rate_selector: u8 = rate[7:6];
        /// The code of a [`Rate`](super::Rate).
        rate, set_rate: u8 = rate[5:0];
        life_selector, set_life_selector: u8 = life[7:6] as "packet_life_time_selector";
        /// A packet arrives within 4.096 µs times two to this power.
        life, set_life: u8 = life[5:0] as "packet_life_time";
    }
}

impl McMemberRecord {
    component_mask! {
        BY_MGID = 1 << 0;
        BY_PORT_GID = 1 << 1;
        BY_QKEY = 1 << 2;
        BY_MLID = 1 << 3;
        BY_MTU_SELECTOR = 1 << 4;
        BY_MTU = 1 << 5;
        BY_TRAFFIC_CLASS = 1 << 6;
        BY_PKEY = 1 << 7;
        BY_RATE_SELECTOR = 1 << 8;
        BY_RATE = 1 << 9;
        BY_LIFE_SELECTOR = 1 << 10;
        BY_LIFE = 1 << 11;
        BY_SL = 1 << 12;
        BY_FLOW_LABEL = 1 << 13;
        BY_HOP_LIMIT = 1 << 14;
        BY_SCOPE = 1 << 15;
        BY_JOIN_STATE = 1 << 16;
    }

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

    bit_fields! {
        /// How `mtu` is meant: a [`selector`].
        mtu_selector, set_mtu_selector: u8 = mtu[7:6];
        /// The code of an [`Mtu`](crate::Mtu).
        mtu, set_mtu: u8 = mtu[5:0];
        /// How `rate` is meant.
        rate_selector, set_rate_selector: u8 = rate[7:6];
        /// The code of a [`Rate`](super::Rate).
        rate, set_rate: u8 = rate[5:0];
        life_selector, set_life_selector: u8 = life[7:6] as "packet_life_time_selector";
        /// A packet arrives within 4.096 µs times two to this power.
        life, set_life: u8 = life[5:0] as "packet_life_time";
        sl, set_sl: u8 = flow[31:28] as "McastMemSL";
        flow_label, set_flow_label: u32 = flow[27:8] as "McastMemFlowLbl";
        /// How many routers its packets may cross.
        hop_limit, set_hop_limit: u8 = flow[7:0];
        /// How far the group reaches, as its MGID says.
        scope, set_scope: u8 = membership[7:4];
        /// The port's [`join_state`] bits.
        join_state, set_join_state: u8 = membership[3:0];
        /// Whether another port joined on this one's behalf.
        proxy, set_proxy: bool = proxy[7] as "proxy_join";
    }
}
