//! SMInfo, which subnet managers (SMs) exchange, and the Notice that a trap brings them.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::{Attribute, Mad, NodeInfo, class, method};
use crate::Lid;

attributes! {
    class::LID_ROUTED;

    /// SMInfo: who an SM is, and what it is doing.
    SmInfo = 0x20 {
        pub guid: U64 as "SmInfoGuid",
        /// The SM_Key, or 0 to those who do not know it.
        pub key: U64,
        /// A count that rises while it works.
        pub activity: U32 as "SmActivity",
        priority_and_state: u8,
    }

    /// What a trap carries.
    Notice = 0x02 {
        kind_and_producer: U32,
        pub number: U16 as "NoticeTrapNumber",
        pub issuer: U16 as "NoticeIssuerLID",
        toggle_and_count: U16,
        /// In [`Notice::LINK_CHANGED`]: the switch's LID.
        pub switch_lid: U16,
        /// In [`Notice::PORT_CHANGED`]: the port's LID.
        pub port_lid: U16,
        local_changes: U16,
        /// In [`Notice::PORT_CHANGED`]: what the port now offers.
        pub capabilities: U32,
        details: [u8; 44],
    }
}

impl SmInfo {
    /// The `state` of one that has been told to stop.
    pub const NOT_ACTIVE: u8 = 0;
    /// The `state` of one that is looking for others.
    pub const DISCOVERING: u8 = 1;
    /// The `state` of one that watches the master.
    pub const STANDBY: u8 = 2;
    /// The `state` of the one that runs the subnet.
    pub const MASTER: u8 = 3;

    /// The modifier of a Set by which the master gives the subnet to another.
    pub const HANDOVER: u32 = 1;
    /// The modifier of a Set by which the other accepts it.
    pub const ACKNOWLEDGE: u32 = 2;

    bit_fields! {
        /// The higher one is to be master; among equals, the lower GUID.
        priority, set_priority: u8 = priority_and_state[7:4];
        state, set_state: u8 = priority_and_state[3:0] as "SmState";
    }
}

impl Notice {
    /// The `number` by which a switch says that a link came or went.
    pub const LINK_CHANGED: u16 = 128;
    /// The `number` by which a port says that its capabilities changed.
    pub const PORT_CHANGED: u16 = 144;
    const URGENT: u8 = 1;
    const INFORMATION: u8 = 4;

    /// Trap 128, from the switch at `lid`.
    pub fn link_changed(lid: Lid) -> Self {
        Self {
            switch_lid: lid.0.into(),
            ..Self::generic(Self::LINK_CHANGED, Self::URGENT, NodeInfo::SWITCH, lid)
        }
    }

    /// Trap 144, from the port at `lid` on a node of `node_type`.
    pub fn port_changed(node_type: u8, lid: Lid, capabilities: u32) -> Self {
        Self {
            port_lid: lid.0.into(),
            capabilities: capabilities.into(),
            ..Self::generic(Self::PORT_CHANGED, Self::INFORMATION, node_type, lid)
        }
    }

    fn generic(number: u16, kind: u8, node_type: u8, issuer: Lid) -> Self {
        let mut notice = Self {
            number: number.into(),
            issuer: issuer.0.into(),
            ..Self::new_zeroed()
        };
        notice.set_generic(true);
        notice.set_kind(kind);
        notice.set_producer(node_type.into());
        notice
    }

    /// The SMP that takes it to the SM.
    pub fn trap(&self) -> Mad {
        Mad::new(Self::CLASS, method::TRAP, Self::ID, 0).carrying(self)
    }

    bit_fields! {
        /// Whether the specification defines it, rather than a vendor.
        is_generic, set_generic: bool = kind_and_producer[31];
        /// How much it matters: 0 is fatal, 1 urgent, 2 security, 3 management, 4 information.
        kind, set_kind: u8 = kind_and_producer[30:24] as "NoticeType";
        /// The type of the node that sends it.
        producer, set_producer: u32 = kind_and_producer[23:0] as "NoticeProducerType";
    }
}
