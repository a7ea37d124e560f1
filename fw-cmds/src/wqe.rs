//! The segments that work queue elements (WQEs) are made of.
//!
//! A send WQE is a control segment, then the address or atomic segments that its opcode needs, then
//! data. The families differ in the control segment's first two words: [`crate::mthca::Link`] and
//! [`crate::mlx4::Ownership`] with [`crate::mlx4::Extent`].

use crate::Family;
use crate::context::AddressPath;

/// The unit in which sizes and strides are counted.
pub const UNIT_BYTES: usize = 16;
/// The largest size that a WQE can state.
pub const MAX_UNITS: usize = 63;
/// The smallest stride of a send queue, an SRQ, or an mthca receive queue.
pub const MIN_STRIDE_BYTES: usize = 64;
/// The size of the control segment.
pub const CONTROL_BYTES: usize = 16;

layouts! {
    /// What both families say of a send WQE, in the same bits of the two words that hand it over.
    pub struct Summary(0x08) {
        /// What it does.
        opcode: SendOpcode = at 0x00[4:0];
        /// It waits for earlier reads and atomics.
        fence: bool = at 0x04[6];
        /// Its size in 16-byte units.
        units: u8 = at 0x04[5:0] as "nds" "fence_size";
    }

    /// The second half of a send WQE's control segment.
    pub struct SendFlags(0x08) as "mlx4_wqe_ctrl_seg" {
        /// [`SendFlags::SIGNALLED`] for a CQE, or 0.
        completion: u8 = mthca 0x00[3], mlx4 0x00[3:2] as "CQ_UPDATE";
        /// Wait for every earlier request to end.
        in_order: bool = mlx4 0x00[7] as "WQE_CTRL_STRONG_ORDER";
        /// Ask the receiver for an event.
        solicited: bool = at 0x00[1] as "WQE_CTRL_SOLICITED";
        /// Set in every WQE that is not on the MLX transport.
        ordinary: bool = mthca 0x00[0];
        /// The immediate, or the R_Key of a send with invalidate.
        immediate: u32 = at 0x04 as "imm";
    }

    /// What the MLX transport has in place of [`SendFlags`]. It repeats parts of the packet's LRH.
    pub struct MlxFlags(0x08) as "mthca_mlx_seg" "mlx4_wqe_mlx_seg" {
        /// Send on VL15, as QP0 does.
        management_lane: bool = at 0x00[17] as "MLX_VL15";
        /// The source LID is the permissive one, and not the port's own.
        permissive: bool = at 0x00[16] as "MLX_SLR";
        /// The service level.
        level: u8 = at 0x00[11:8] as "sl";
        /// As in [`SendFlags`].
        completion: u8 = mthca 0x00[3], mlx4 0x00[3:2];
        dlid: u16 = at 0x04[31:16] as "rlid";
    }

    /// The peer's memory, for an RDMA or atomic.
    pub struct RemoteSegment(0x10) as "mthca_raddr_seg" "mlx4_wqe_raddr_seg" {
        address: u64 = at 0x00 as "raddr";
        rkey: u32 = at 0x08;
    }

    /// The operands of an atomic.
    pub struct AtomicSegment(0x10) as "mthca_atomic_seg" "mlx4_wqe_atomic_seg" {
        /// What to store or add.
        operand: u64 = at 0x00 as "swap_add";
        /// What a compare-and-swap expects.
        expected: u64 = at 0x08 as "compare";
    }

    /// The destination of a UD send.
    pub struct DatagramSegment(0x30) as "mthca_arbel_ud_seg" "mlx4_wqe_datagram_seg" {
        /// The sending port.
        port: u8 = at 0x00[25:24] as "port_pd";
        /// The address handle's protection domain.
        pd: u32 = at 0x00[23:0] as "port_pd";
        /// The rest of the address vector.
        route: AddressPath = at 0x04 as "av";
        /// [`DatagramSegment::MESSAGE_2K`].
        message_size: u8 = mthca 0x08[13:12] as "msg_sr";
        destination: u32 = at 0x20[23:0] as "dqpn";
        qkey: u32 = at 0x24;
    }

    /// A scatter/gather entry (SGE).
    pub struct DataSegment(0x10) as "mthca_data_seg" "mlx4_wqe_data_seg" {
        bytes: u32 = at 0x00[30:0] as "byte_count";
        lkey: u32 = at 0x04;
        address: u64 = at 0x08 as "addr";
    }

    /// The first word of a data segment. If `inline`, the bytes themselves follow it.
    pub struct InlineHeader(0x04) as "mlx4_wqe_inline_seg" {
        /// Whether this is inline data and not a [`DataSegment`].
        inline: bool = at 0x00[31] as "INLINE_SEG";
        /// How many bytes follow.
        bytes: u32 = at 0x00[30:0] as "byte_count";
    }

    /// The first word of a WQE in a shared receive queue, which is a linked list.
    pub struct SrqLink(0x04) as "mlx4_wqe_srq_next_seg" {
        /// The next WQE: its offset in 64-byte units on mthca, its index on mlx4.
        next: u32 = mthca 0x00[31:6], mlx4 0x00[15:0] as "nda_op" "next_wqe_index";
        /// Whether there is one.
        valid: bool = mthca 0x00[0];
    }

    /// The first word of a work queue's doorbell record.
    pub struct PostedRecord(0x04) {
        /// How many requests have been posted.
        count: u16 = at 0x00[15:0];
    }
}

codes! {
    /// What a send request does.
    pub struct SendOpcode(u8) {
        SEND_INVALIDATE = 0x01, "send with invalidate" as "OPCODE_SEND_INVAL";
        WRITE = 0x08, "RDMA write" as "OPCODE_RDMA_WRITE";
        WRITE_IMMEDIATE = 0x09, "RDMA write with an immediate" as "OPCODE_RDMA_WRITE_IMM";
        SEND = 0x0a, "send";
        SEND_IMMEDIATE = 0x0b, "send with an immediate" as "OPCODE_SEND_IMM";
        READ = 0x10, "RDMA read" as "OPCODE_RDMA_READ";
        COMPARE_SWAP = 0x11, "compare-and-swap" as "OPCODE_ATOMIC_CS";
        FETCH_ADD = 0x12, "fetch-and-add" as "OPCODE_ATOMIC_FA";
        BIND = 0x18, "bind a memory window" as "OPCODE_BIND_MW";
        INVALIDATE = 0x1b, "invalidate a memory window" as "OPCODE_LOCAL_INVAL";
    }
}

impl SendFlags {
    /// The `completion` that asks for a CQE.
    pub const SIGNALLED: u8 = 3;
}

impl DataSegment {
    /// Ends a scatter list that is shorter than its WQE.
    pub const END: Self = Self {
        bytes: 0,
        lkey: 0x100,
        address: 0,
        _more: (),
    };
    /// The longest that one entry can be.
    pub const MAX_BYTES: u32 = (1 << 31) - 1;
}

impl DatagramSegment {
    /// The `message_size` that Linux gives every address.
    pub const MESSAGE_2K: u8 = 3;
}

impl SrqLink {
    /// The link to WQE `index` of a queue with this stride.
    #[inline]
    pub const fn to(family: Family, index: u32, stride_bytes: u32) -> Self {
        Self {
            next: index * Self::steps(family, stride_bytes),
            valid: true,
            _more: (),
        }
    }

    /// The index of the WQE linked to.
    pub const fn index(&self, family: Family, stride_bytes: u32) -> u32 {
        self.next / Self::steps(family, stride_bytes)
    }

    const fn steps(family: Family, stride_bytes: u32) -> u32 {
        match family {
            Family::Mthca => stride_bytes.div_ceil(MIN_STRIDE_BYTES as u32),
            Family::Mlx4 => 1,
        }
    }
}

/// The bytes before the scatter list in a QP's own receive WQE. An SRQ's always has 16.
pub const fn receive_header_bytes(family: Family) -> usize {
    match family {
        Family::Mthca => CONTROL_BYTES,
        Family::Mlx4 => 0,
    }
}
