//! What only InfiniHost III cards have.

pub mod abi;

use crate::uar::Trigger;
use crate::wqe::SendOpcode;

/// Where a send queue is rung, in a UAR. It takes both words in one store, or in order.
pub const SEND_DOORBELL_OFFSET: usize = 0x10;
/// The most requests that one doorbell can announce.
pub const MAX_REQUESTS_PER_DOORBELL: u32 = 255;
/// The word of the EQ arm register with a bit for each of the first [`EQS`] queues.
pub const EQ_ARM_OFFSET: usize = 4;
/// How many EQs that word serves.
pub const EQS: u32 = 32;
/// The distance between two EQs' consumer-index registers.
pub const EQ_CONSUMER_STRIDE: usize = 8;
/// The size of a doorbell record: a counter, then a [`RecordTag`].
pub const RECORD_BYTES: usize = 8;
/// The ICM that each read or atomic being served takes.
pub const RESPONDER_ENTRY_BYTES: u16 = 32;
/// A region's MTT entries start on a multiple of this many bytes.
pub const MTT_SEGMENT_BYTES: u64 = 64;
/// log2 of the longest message.
pub const LOG_MESSAGE_BYTES: u8 = 31;
/// The special QPs take this many numbers, from an even one.
pub const SPECIAL_QPS: u32 = 4;
/// The destination GID of an address vector without a GRH: Arbel wants its last word to be 2.
pub const LOCAL_DGID: [u8; 16] = 2u128.to_be_bytes();

layouts! {
    /// A WQE's first two words, which describe the *next* WQE. The second is written last.
    pub struct Link(0x08) as "mthca_next_seg" {
        /// Its offset in the buffer, in [`Link::OFFSET_UNIT`]s.
        next: u32 = at 0x00[31:6] as "nda_op";
        opcode: SendOpcode = at 0x00[4:0] as "nda_op";
        /// A doorbell counts it. Set for every send.
        rung: bool = at 0x04[7] as "NEXT_DBD";
        /// It waits for earlier reads and atomics.
        fence: bool = at 0x04[6] as "NEXT_FENCE";
        /// Its size in 16-byte units.
        units: u8 = at 0x04[5:0] as "ee_nds";
    }

    /// Announces send requests, and describes the first.
    pub struct SendDoorbell(0x08) {
        /// How many.
        count: u8 = at 0x00[31:24] as "nreq";
        /// How many requests came before them.
        first: u16 = at 0x00[23:8] as "head";
        /// The first waits for earlier reads and atomics.
        fence: bool = at 0x00[5] as "SEND_DOORBELL_FENCE";
        /// What the first does.
        opcode: SendOpcode = at 0x00[4:0] as "op0";
        qpn: u32 = at 0x04[31:8];
        /// The first's size in 16-byte units.
        units: u8 = at 0x04[5:0] as "size0";
    }

    /// A doorbell record's second word, which says whose it is.
    pub struct RecordTag(0x04) {
        /// The queue's number.
        queue: u32 = at 0x00[31:8] as "qn";
        /// What the record holds.
        kind: RecordKind = at 0x00[7:5] as "mthca_db_type";
        /// In an arm record: as in the doorbell.
        sequence: u8 = at 0x00[4:3] as "arm_sn";
        /// In an arm record: as in the doorbell.
        trigger: Trigger = at 0x00[2:0];
    }
}

codes! {
    /// What a doorbell record holds.
    pub struct RecordKind(u8) {
        CQ_CONSUMER = 1, "a CQ's consumer index" as "DB_TYPE_CQ_SET_CI";
        CQ_ARM = 2, "a CQ's arming" as "DB_TYPE_CQ_ARM";
        SEND = 3, "a send queue's count" as "DB_TYPE_SQ";
        RECEIVE = 4, "a receive queue's count" as "DB_TYPE_RQ";
        SRQ = 5, "a shared receive queue's count" as "DB_TYPE_SRQ";
    }
}

impl Link {
    /// The unit of `next`.
    pub const OFFSET_UNIT: u32 = 64;
}

impl RecordKind {
    /// Whether records of this kind fill a UAR's context from the bottom. The rest fill from the
    /// top.
    pub const fn grows_upwards(self) -> bool {
        matches!(self, Self::CQ_ARM | Self::SEND)
    }
}

/// The nearest key field that keeps Sinai's rule: the top byte is 0, and bit 23 copies bit 3.
pub const fn sinai_key(field: u32) -> u32 {
    field & 0x7f_ffff | (field & 1 << 3) << 20
}
