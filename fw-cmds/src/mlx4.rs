//! What only ConnectX cards have.

use crate::command::Bytes;
use crate::icm::Object;
use crate::uar::Trigger;
use crate::wqe::SendOpcode;
use crate::{Layout, PAGE_BYTES};

/// A semaphore in the register BAR: who reads 0 owns the card, until it writes 0.
pub const OWNERSHIP_OFFSET: usize = 0x8_069c;
/// A semaphore in the register BAR that keeps a reset away from a flash update.
pub const FLASH_SEMAPHORE_OFFSET: usize = 0xf_03fc;
/// The command interface that has QUERY_PORT.
pub const INTERFACE_REVISION: u16 = 3;
/// See [`crate::icm::InitHca::version`].
pub const INIT_HCA_VERSION: u8 = 2;
/// The `log_eqs` that says: see `system_eqs`.
pub const LOG_EQS_FROM_SYSTEM: u8 = 0x1f;
/// The entries of the control MPT table: 2^24 for each of four kinds of queue.
pub const CONTROL_MPT_ENTRIES: u32 = 4 << 24;

/// Where a send queue is rung, in a UAR.
pub const SEND_DOORBELL_OFFSET: usize = 0x14;
/// The first UAR pages hold the doorbells of EQs, and serve no other queue.
pub const EQ_UARS: u32 = 128;
/// How many EQs have their doorbell in each of those pages.
pub const EQS_PER_UAR: u32 = 4;
/// The special QPs take this many numbers, from a multiple of it.
pub const SPECIAL_QPS: u32 = 8;
/// Where a CQ's [`ArmRecord`] lies after its consumer record.
pub const ARM_RECORD_OFFSET: usize = 4;

/// The card fetches send WQEs in blocks of this size, in any order. No inline segment spans two.
pub const BLOCK_BYTES: usize = 64;
/// It may fetch this far, and one WQE, past the last request.
pub const PREFETCH_BYTES: usize = 2048;
/// The WQE of an RDMA read may have only 512 bytes, which leave room for this many segments.
pub const MAX_READ_SEGMENTS: u32 = 30;
/// The first word of a block that holds nothing yet.
pub const STAMP: u32 = u32::MAX;

const EQ_DOORBELLS_OFFSET: usize = 0x800;
const EQ_DOORBELL_STRIDE: usize = 8;

layouts! {
    /// A send WQE's first word. Writing it hands the WQE over, doorbell or not.
    pub struct Ownership(0x04) as "owner_opcode" {
        /// Clear on even laps of the queue and set on odd ones. A new queue has it set throughout.
        odd_lap: bool = at 0x00[31];
        /// In a BlueFlame copy: how many requests came before this one.
        count: u16 = at 0x00[23:8];
        opcode: SendOpcode = at 0x00[4:0];
    }

    /// A send WQE's second word.
    pub struct Extent(0x04) as "qpn_vlan" {
        /// In a BlueFlame copy: the QP.
        qpn: u32 = at 0x00[31:8] as "bf_qpn";
        /// Wait for earlier reads and atomics.
        fence: bool = at 0x00[6] as "WQE_CTRL_FENCE";
        /// The WQE's size in 16-byte units.
        units: u8 = at 0x00[5:0] as "fence_size";
    }

    /// Binds a memory window. It follows the control segment.
    pub struct BindSegment(0x20) as "mlx4_wqe_bind_seg" {
        atomic: bool = at 0x00[31] as "BIND_PERM_ATOMIC";
        remote_write: bool = at 0x00[30] as "PERM_REMOTE_WRITE";
        remote_read: bool = at 0x00[29] as "PERM_REMOTE_READ";
        /// The window is of type 2: tied to this QP.
        type_2: bool = at 0x04[31] as "WQE_BIND_TYPE_2";
        /// The peer names the window's first byte as 0.
        zero_based: bool = at 0x04[30] as "WQE_BIND_ZERO_BASED";
        /// The window's key, with its new tag.
        rkey: u32 = at 0x08 as "new_rkey";
        /// The region's key.
        lkey: u32 = at 0x0c;
        /// Where the window starts in the region.
        address: u64 = at 0x10 as "addr";
        bytes: u64 = at 0x18 as "length";
    }

    /// Invalidates a memory window. It follows the control segment.
    pub struct InvalidateSegment(0x20) as "mlx4_wqe_local_inval_seg" {
        /// The window's key.
        key: u32 = at 0x08 as "mem_key";
    }

    /// Tells the card to look at a send queue.
    pub struct SendDoorbell(0x04) {
        qpn: u32 = at 0x00[31:8] as "doorbell_qpn";
    }

    /// Gives EQEs back.
    pub struct EqDoorbell(0x04) {
        /// Interrupt at the next event.
        arm: bool = at 0x00[31] as "req_not";
        /// How many events the host has read.
        consumer: u32 = at 0x00[23:0] as "cons_index";
    }

    /// A CQ's arm doorbell record: a copy of its last [`ArmDoorbell`](crate::uar::ArmDoorbell).
    pub struct ArmRecord(0x04) as "arm_db" {
        sequence: u8 = at 0x00[29:28] as "arm_sn";
        trigger: Trigger = at 0x00[25:24];
        consumer: u32 = at 0x00[23:0] as "cons_index";
    }

    /// The input of MOD_STAT_CFG.
    pub struct StaticConfig(0x100) as "mlx4_mod_stat_cfg" {
        /// Whether `log_pages` counts.
        change_page_size: bool = at 0x00[8] as "log_pg_sz_m";
        /// log2 of the system's page, in 4 KiB pages.
        log_pages: u8 = at 0x00[7:0] as "log_pg_sz";
    }

    /// The answer to DIAG_RPRT: failed completions, by queue and cause.
    pub struct ErrorCounts(0x200) {
        receive_length: u32 = at 0x00 as "rq_num_lle";
        send_length: u32 = at 0x04 as "sq_num_lle";
        receive_qp_operation: u32 = at 0x08 as "rq_num_lqpoe";
        send_qp_operation: u32 = at 0x0c as "sq_num_lqpoe";
        receive_protection: u32 = at 0x18 as "rq_num_lpe";
        send_protection: u32 = at 0x1c as "sq_num_lpe";
        receive_flushed: u32 = at 0x20 as "rq_num_wrfe";
        send_flushed: u32 = at 0x24 as "sq_num_wrfe";
        send_bad_response: u32 = at 0x34 as "sq_num_bre";
        send_invalid_request: u32 = at 0x44 as "sq_num_rire";
        send_remote_access: u32 = at 0x4c as "sq_num_rae";
        send_remote_operation: u32 = at 0x54 as "sq_num_roe";
        /// Sends: transport retries exceeded.
        send_retries: u32 = at 0x5c as "sq_num_tree";
        /// Sends: an RNR NAK retries exceeded.
        send_rnr_retries: u32 = at 0x64 as "sq_num_rree";
    }

    /// The mailbox of MAD_DEMUX: for each method, a mask of the attributes that the firmware keeps
    /// to itself. It travels as bytes, so that the bits with no name here go back as they came.
    pub struct MadDemux(0x100) {
        sets: u32 = at 0x10 as "MAD_DEMUX_SET_ATTR";
        responses: u32 = at 0x20 as "MAD_DEMUX_GETRESP_ATTR";
        traps: u32 = at 0x40 as "MAD_DEMUX_TRAP_ATTR";
        trap_represses: u32 = at 0x70 as "MAD_DEMUX_TRAP_REPRESS_ATTR";
    }

    /// The answer to QUERY_IF_STAT.
    pub struct TrafficCounts(0x30) as "mlx4_counter" {
        received_packets: u64 = at 0x10 as "rx_frames";
        received_bytes: u64 = at 0x18 as "rx_bytes";
        sent_packets: u64 = at 0x20 as "tx_frames";
        sent_bytes: u64 = at 0x28 as "tx_bytes";
    }

    /// A port's static configuration.
    pub struct PortConfig(0x100) {
        guid_high: u32 = at 0x14 as "MOD_STAT_CFG_GUID_H";
        guid_low: u32 = at 0x1c as "MOD_STAT_CFG_GUID_L";
    }
}

impl MadDemux {
    /// What a mailbox says.
    pub fn of(Bytes(mailbox): &Bytes<0x100>) -> Self {
        Self::decode(&zerocopy::transmute!(*mailbox))
    }

    /// The mailbox that says this.
    pub fn bytes(&self) -> Bytes<0x100> {
        Bytes(zerocopy::transmute!(self.encode()))
    }

    /// Whether the card is in secure-host mode, in which its host can neither send nor receive
    /// SMPs.
    pub fn is_smp_firewall(&self) -> bool {
        ![self.sets, self.responses, self.traps, self.trap_represses].contains(&0)
    }
}

impl EqDoorbell {
    /// Where the doorbell of `eq` is, in the doorbell BAR.
    pub const fn offset(eq: u32) -> usize {
        let (page, place) = ((eq / EQS_PER_UAR) as usize, (eq % EQS_PER_UAR) as usize);
        page * PAGE_BYTES + EQ_DOORBELLS_OFFSET + place * EQ_DOORBELL_STRIDE
    }

    /// The EQ whose doorbell is at `offset`, if any.
    pub fn at(offset: usize) -> Option<u32> {
        let place = (offset % PAGE_BYTES).checked_sub(EQ_DOORBELLS_OFFSET)? / EQ_DOORBELL_STRIDE;
        let eq = (offset / PAGE_BYTES) as u32 * EQS_PER_UAR + place as u32;
        (Self::offset(eq) == offset).then_some(eq)
    }
}

/// The first entry of the control MPT table that serves this kind of object.
pub const fn control_mpt_start(object: Object) -> Option<u32> {
    match object {
        Object::Qp => Some(0),
        Object::Srq => Some(1 << 24),
        Object::Cq => Some(2 << 24),
        Object::Eq => Some(3 << 24),
        Object::Mpt => None,
    }
}

/// Where a QP's send and receive queues start in its buffer: the one with the larger stride first.
///
/// Each queue is given as its entries and stride.
pub const fn queue_offsets(send: (u32, u32), receive: (u32, u32)) -> (u32, u32) {
    if receive.1 > send.1 {
        (receive.0 * receive.1, 0)
    } else {
        (0, send.0 * send.1)
    }
}

/// The send WQEs past the last request that the card may prefetch, and that so cannot be in use.
pub const fn headroom(stride: usize) -> u32 {
    (PREFETCH_BYTES / stride) as u32 + 1
}
