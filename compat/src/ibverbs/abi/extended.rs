//! CQs and QPs, with the calls of their extended forms.
//!
//! Our objects always have the extended size, so one struct here serves as both.

use std::ffi::{c_int, c_uint, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::*;

/// An operation that reads one field of the current completion.
pub type Read<T> = Option<unsafe extern "C" fn(*mut ibv_cq) -> T>;

c_abi! {
    headers ["infiniband/verbs.h"];

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    /// Omits the readers of fields that no completion of these cards has.
    struct ibv_cq as "struct ibv_cq_ex" prefix {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: c_uint,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq, *const ibv_poll_cq_attr) -> c_int>,
        next_poll: Option<unsafe extern "C" fn(*mut ibv_cq) -> c_int>,
        end_poll: Option<unsafe extern "C" fn(*mut ibv_cq)>,
        read_opcode: Read<c_uint>,
        read_vendor_err: Read<u32>,
        read_byte_len: Read<u32>,
        read_imm_data: Read<u32>,
        read_qp_num: Read<u32>,
        read_src_qp: Read<u32>,
        read_wc_flags: Read<c_uint>,
        read_slid: Read<u32>,
        read_sl: Read<u8>,
        read_dlid_path_bits: Read<u8>,
        _other_readers: [usize; 5],
    }

    const IBV_WC_EX_WITH_BYTE_LEN: u64 = 1;
    const IBV_WC_EX_WITH_IMM: u64 = 1 << 1;
    const IBV_WC_EX_WITH_QP_NUM: u64 = 1 << 2;
    const IBV_WC_EX_WITH_SRC_QP: u64 = 1 << 3;
    const IBV_WC_EX_WITH_SLID: u64 = 1 << 4;
    const IBV_WC_EX_WITH_SL: u64 = 1 << 5;
    const IBV_WC_EX_WITH_DLID_PATH_BITS: u64 = 1 << 6;
    const IBV_WC_STANDARD_FLAGS: u64 = 0x7f;
    const IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1;
    const IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1;

    struct ibv_cq_init_attr_ex prefix {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
    }

    struct ibv_data_buf {
        addr: *const u8,
        length: usize,
    }

    /// Omits the operations that these cards lack.
    struct ibv_qp as "struct ibv_qp_ex" prefix {
        context as "qp_base.context": *mut ibv_context,
        qp_context as "qp_base.qp_context": *mut c_void,
        pd as "qp_base.pd": *mut ibv_pd,
        send_cq as "qp_base.send_cq": *mut ibv_cq,
        recv_cq as "qp_base.recv_cq": *mut ibv_cq,
        srq as "qp_base.srq": *mut ibv_srq,
        handle as "qp_base.handle": u32,
        qp_num as "qp_base.qp_num": u32,
        state as "qp_base.state": c_uint,
        qp_type as "qp_base.qp_type": c_uint,
        mutex as "qp_base.mutex": pthread_mutex_t,
        cond as "qp_base.cond": pthread_cond_t,
        events_completed as "qp_base.events_completed": u32,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: c_uint,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut ibv_qp, u32, u64, u64)>,
        wr_bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, u32, *const ibv_mw_bind_info)>,
        wr_local_inv: Option<unsafe extern "C" fn(*mut ibv_qp, u32)>,
        wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp, u32, u64)>,
        wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut ibv_qp, u32, u64, u32)>,
        wr_send: Option<unsafe extern "C" fn(*mut ibv_qp)>,
        wr_send_imm: Option<unsafe extern "C" fn(*mut ibv_qp, u32)>,
        wr_send_inv: Option<unsafe extern "C" fn(*mut ibv_qp, u32)>,
        _wr_send_tso: usize,
        wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_ah, u32, u32)>,
        _wr_set_xrc_srqn: usize,
        wr_set_inline_data: Option<unsafe extern "C" fn(*mut ibv_qp, *const u8, usize)>,
        wr_set_inline_data_list: Option<unsafe extern "C" fn(*mut ibv_qp, usize, *const ibv_data_buf)>,
        wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp, u32, u64, u32)>,
        wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp, usize, *const ibv_sge)>,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp) -> c_int>,
        wr_abort: Option<unsafe extern "C" fn(*mut ibv_qp)>,
    }

    const IBV_QP_INIT_ATTR_PD: u32 = 1;
    const IBV_QP_INIT_ATTR_CREATE_FLAGS: u32 = 1 << 2;
    const IBV_QP_INIT_ATTR_MAX_TSO_HEADER: u32 = 1 << 3;
    const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
    const IBV_QP_CREATE_BLOCK_SELF_MCAST_LB: u32 = 1 << 1;

    // Each operation's flag is the bit that its opcode numbers.
    const IBV_QP_EX_WITH_RDMA_WRITE: u64 = 1 << IBV_WR_RDMA_WRITE;
    const IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u64 = 1 << IBV_WR_RDMA_WRITE_WITH_IMM;
    const IBV_QP_EX_WITH_SEND: u64 = 1 << IBV_WR_SEND;
    const IBV_QP_EX_WITH_SEND_WITH_IMM: u64 = 1 << IBV_WR_SEND_WITH_IMM;
    const IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << IBV_WR_RDMA_READ;
    const IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP: u64 = 1 << IBV_WR_ATOMIC_CMP_AND_SWP;
    const IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD: u64 = 1 << IBV_WR_ATOMIC_FETCH_AND_ADD;
    const IBV_QP_EX_WITH_LOCAL_INV: u64 = 1 << IBV_WR_LOCAL_INV;
    const IBV_QP_EX_WITH_BIND_MW: u64 = 1 << IBV_WR_BIND_MW;
    const IBV_QP_EX_WITH_SEND_WITH_INV: u64 = 1 << IBV_WR_SEND_WITH_INV;


    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        _xrcd: usize,
        create_flags: u32,
        max_tso_header: u16,
        _for_rss: [usize; 4],
        _source_qpn: u32,
        send_ops_flags: u64,
    }

    const IBV_SRQ_INIT_ATTR_TYPE: u32 = 1;
    const IBV_SRQ_INIT_ATTR_PD: u32 = 1 << 1;
    const IBV_SRQT_BASIC: c_uint = 0;

    struct ibv_srq_init_attr_ex prefix {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: c_uint,
        pd: *mut ibv_pd,
    }
}

impl ibv_qp_init_attr {
    pub fn extended(&self, pd: *mut ibv_pd) -> ibv_qp_init_attr_ex {
        ibv_qp_init_attr_ex {
            qp_context: self.qp_context,
            send_cq: self.send_cq,
            recv_cq: self.recv_cq,
            srq: self.srq,
            cap: self.cap,
            qp_type: self.qp_type,
            sq_sig_all: self.sq_sig_all,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        }
    }
}
