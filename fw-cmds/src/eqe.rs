//! Event queue entries. They are the same in both families; ownership is as for CQEs.

use crate::hcr::Status;

layouts! {
    /// An event about a queue or a port.
    pub struct Eqe(0x20) {
        /// What happened.
        kind: EventKind = at 0x00[23:16];
        /// For a port: [`Eqe::PORT_DOWN`] or [`Eqe::PORT_ACTIVE`].
        detail: u8 = at 0x00[7:0];
        /// The number of the CQ, QP or SRQ.
        object: u32 = at 0x04[23:0];
        /// The port.
        port: u8 = at 0x0c[29:28];
        /// For a CQ error: [`Eqe::CQ_OVERRUN`] or [`Eqe::CQ_UNREACHABLE`].
        syndrome: u8 = at 0x0c[7:0];
    }

    /// The event that ends a command.
    pub struct CommandEqe(0x20) {
        /// [`EventKind::COMMAND`].
        kind: EventKind = at 0x00[23:16];
        /// The command's token.
        token: u16 = at 0x04[15:0];
        /// How it ended.
        status: Status = at 0x0c[7:0];
        /// Its immediate result.
        output: u64 = at 0x10;
    }
}

codes! {
    /// What an event reports.
    pub struct EventKind(u8) {
        COMPLETION = 0x00, "an armed CQ has a completion";
        PATH_MIGRATED = 0x01, "a QP moved to its alternate path";
        ESTABLISHED = 0x02, "a QP that is only ready to receive got its first packet";
        DRAINED = 0x03, "a send queue has drained";
        CQ_ERROR = 0x04, "a CQ overran or could not be written";
        QP_FATAL = 0x05, "a QP failed in a way that no completion can report";
        MIGRATION_FAILED = 0x07, "a QP could not move to its alternate path";
        CARD_FATAL = 0x08, "the card failed";
        PORT_CHANGED = 0x09, "a port went active or down";
        COMMAND = 0x0a, "a command ended";
        QP_INVALID_REQUEST = 0x10, "a QP's peer sent an invalid request";
        QP_ACCESS_ERROR = 0x11, "a QP's peer broke a region's protection";
        SRQ_FATAL = 0x12, "an SRQ failed";
        LAST_RECEIVE = 0x13, "a failed QP will take no more receives from its SRQ";
        SRQ_LIMIT = 0x14, "an SRQ fell below its limit";
    }
}

impl EventKind {
    /// This kind's bit in the mask of MAP_EQ.
    pub const fn mask(self) -> u64 {
        1 << (self.0 % 64)
    }
}

impl Eqe {
    /// The `detail` of a port that went down.
    pub const PORT_DOWN: u8 = 1;
    /// The `detail` of a port that went active.
    pub const PORT_ACTIVE: u8 = 4;
    /// The `syndrome` of a CQ that was full.
    pub const CQ_OVERRUN: u8 = 1;
    /// The `syndrome` of a CQ whose buffer could not be written.
    pub const CQ_UNREACHABLE: u8 = 2;
}
