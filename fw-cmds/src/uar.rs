//! What both families' user access regions (UARs) share: a page of doorbells each, in the doorbell
//! BAR.

/// Where a CQ is armed, in a UAR. It takes both words in one store, or in order.
pub const ARM_OFFSET: usize = 0x20;

layouts! {
    /// The doorbell that asks for a CQ's next event.
    pub struct ArmDoorbell(0x08) {
        /// Starts at 1, and advances with each event that the host has handled.
        sequence: u8 = at 0x00[29:28] as "arm_sn";
        /// Which completions count.
        trigger: Trigger = at 0x00[25:24] as "CQ_DB_REQ_NOT";
        cq: u32 = at 0x00[23:0] as "cqn";
        /// Its consumer index: completions from here on count.
        consumer: u32 = mthca 0x04, mlx4 0x04[23:0] as "cons_index";
    }
}

codes! {
    /// Which completions raise an armed CQ's event.
    pub struct Trigger(u8) {
        SOLICITED = 1, "a solicited receive, or an error" as "CQ_DB_REQ_NOT_SOL";
        ANY = 2, "any completion" as "CQ_DB_REQ_NOT";
    }
}

impl ArmDoorbell {
    /// The `sequence` of a new CQ's first arming.
    pub const FIRST_SEQUENCE: u8 = 1;

    /// The `sequence` that follows an event.
    pub const fn after(sequence: u8) -> u8 {
        sequence.wrapping_add(1) % 4
    }
}
