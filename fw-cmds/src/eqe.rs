//! Event queue entries. They are the same in both families; ownership is as for CQEs.

use crate::hcr::Status;

layouts! {
    /// An event about a queue or a port.
    pub struct Eqe(0x20) as "mthca_eqe" "mlx4_eqe" {
        kind: EventKind = at 0x00[23:16] as "type";
        /// For a port: [`Eqe::PORT_DOWN`] or [`Eqe::PORT_ACTIVE`].
        detail: u8 = at 0x00[7:0] as "subtype";
        /// The number of the CQ, QP or SRQ.
        object: u32 = at 0x04[23:0] as "cqn" "qpn" "srqn";
        port: u8 = at 0x0c[29:28];
        /// For a CQ error: [`Eqe::CQ_OVERRUN`] or [`Eqe::CQ_UNREACHABLE`].
        syndrome: u8 = at 0x0c[7:0];
    }

    /// The port management event for PortInfo.
    pub struct PortInfoEqe(0x20) as "port_mgmt_change" {
        /// [`EventKind::PORT_MANAGEMENT`].
        kind: EventKind = at 0x00[23:16];
        /// The number of the SMP attribute that was set: PortInfo's.
        attribute: u8 = at 0x00[7:0] as "subtype";
        port: u8 = at 0x04[7:0];
        manager_lid: u16 = at 0x08[31:16] as "mstr_sm_lid";
        lid: u16 = at 0x08[15:0] as "port_lid";
        manager_level_changed: bool = at 0x0c[4] as "MSTR_SM_SL_CHANGE_MASK";
        /// Whether the SM asks for every subscription again.
        reregister: bool = at 0x0c[3] as "CLIENT_REREG_MASK";
        lid_changed: bool = at 0x0c[2] as "LID_CHANGE_MASK";
        gid_prefix_changed: bool = at 0x0c[1] as "GID_PFX_CHANGE_MASK";
        manager_lid_changed: bool = at 0x0c[0] as "MSTR_SM_LID_CHANGE_MASK";
        /// The service level on which to reach the SM.
        manager_level: u8 = at 0x10[3:0] as "mstr_sm_sl";
        gid_prefix: u64 = at 0x14;
    }

    /// The port management event for a table of GUIDs or P_Keys.
    pub struct PortTableEqe(0x20) as "tbl_change_info" {
        /// [`EventKind::PORT_MANAGEMENT`].
        kind: EventKind = at 0x00[23:16];
        /// The number of the SMP attribute that was set: the table's.
        attribute: u8 = at 0x00[7:0] as "subtype";
        port: u8 = at 0x04[7:0];
        /// Which 32 entries `changed` is about.
        block: u32 = at 0x08 as "block_ptr";
        /// A bit for each that is new.
        changed: u32 = at 0x0c as "tbl_entries_mask";
    }

    /// The port management event for the SL-to-VL table.
    pub struct LaneMapEqe(0x20) as "sl2vl_tbl_change_info" {
        /// [`EventKind::PORT_MANAGEMENT`].
        kind: EventKind = at 0x00[23:16];
        /// The number of the SMP attribute that was set: the table's.
        attribute: u8 = at 0x00[7:0] as "subtype";
        port: u8 = at 0x04[7:0];
        /// The new table.
        lanes: [u8; 8] = at 0x08 as "sl2vl_table";
    }

    /// A warning that the card may soon fail.
    pub struct WarningEqe(0x20) {
        /// [`EventKind::FATAL_WARNING`].
        kind: EventKind = at 0x00[23:16];
        /// Why. Only [`WarningEqe::OVERHEATED`] is known.
        cause: u8 = at 0x00[7:0] as "subtype";
        /// Its temperature, in °C.
        celsius: u16 = at 0x04[31:16] as "current_temperature";
        /// The temperature at which it warns.
        threshold: u16 = at 0x04[15:0] as "warning_threshold";
    }

    /// The event that ends a command.
    pub struct CommandEqe(0x20) {
        /// [`EventKind::COMMAND`].
        kind: EventKind = at 0x00[23:16];
        token: u16 = at 0x04[15:0];
        status: Status = at 0x0c[7:0];
        /// Its immediate result.
        output: u64 = at 0x10 as "out_param";
    }
}

codes! {
    /// What an event reports.
    pub struct EventKind(u8) {
        COMPLETION = 0x00, "an armed CQ has a completion" as "EVENT_TYPE_COMP";
        PATH_MIGRATED = 0x01, "a QP moved to its alternate path" as "EVENT_TYPE_PATH_MIG";
        ESTABLISHED = 0x02, "a QP that is only ready to receive got its first packet" as "COMM_EST";
        DRAINED = 0x03, "a send queue has drained" as "SQ_DRAINED";
        CQ_ERROR = 0x04, "a CQ overran or could not be written";
        QP_FATAL = 0x05, "a QP failed in a way that no completion can report" as "WQ_CATAS_ERROR";
        MIGRATION_FAILED = 0x07, "a QP could not move to its alternate path" as "PATH_MIG_FAILED";
        CARD_FATAL = 0x08, "the card failed" as "LOCAL_CATAS_ERROR";
        PORT_CHANGED = 0x09, "a port went active or down";
        COMMAND = 0x0a, "a command ended" as "EVENT_TYPE_CMD";
        QP_INVALID_REQUEST = 0x10, "a QP's peer sent an invalid request" as "WQ_INVAL_REQ_ERROR";
        QP_ACCESS_ERROR = 0x11, "a QP's peer broke a region's protection" as "WQ_ACCESS_ERROR";
        SRQ_FATAL = 0x12, "an SRQ failed" as "SRQ_CATAS_ERROR";
        LAST_RECEIVE = 0x13, "a failed QP will take no more receives from its SRQ" as "SRQ_QP_LAST_WQE";
        SRQ_LIMIT = 0x14, "an SRQ fell below its limit";
        FATAL_WARNING = 0x1b, "an mlx4 card may soon fail";
        PORT_MANAGEMENT = 0x1d, "a subnet manager changed a port of an mlx4 card" as "PORT_MNG_CHG_EVENT";
    }
}

impl EventKind {
    /// This kind's bit in the mask of MAP_EQ.
    pub const fn mask(self) -> u64 {
        1 << (self.0 % 64)
    }
}

impl WarningEqe {
    /// The `cause` of a card that is too hot.
    pub const OVERHEATED: u8 = 0;
}

impl Eqe {
    /// The `detail` of a port that went down.
    pub const PORT_DOWN: u8 = 1;
    /// The `detail` of a port that went active.
    pub const PORT_ACTIVE: u8 = 4;
    /// The `detail` of a [`PortInfoEqe`].
    pub const PORT_INFO: u8 = 0x15;
    /// The `detail` of a [`LaneMapEqe`].
    pub const LANE_MAP: u8 = 0x17;
    /// The `syndrome` of a CQ that was full.
    pub const CQ_OVERRUN: u8 = 1;
    /// The `syndrome` of a CQ whose buffer could not be written.
    pub const CQ_UNREACHABLE: u8 = 2;
}
