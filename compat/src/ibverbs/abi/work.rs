//! Work requests and their completions.

use std::ffi::{c_int, c_uint};

use super::{ibv_ah, ibv_mw, ibv_mw_bind_info};

c_abi! {
    headers ["infiniband/verbs.h"];

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    const IBV_WR_RDMA_WRITE: c_uint = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: c_uint = 1;
    const IBV_WR_SEND: c_uint = 2;
    const IBV_WR_SEND_WITH_IMM: c_uint = 3;
    const IBV_WR_RDMA_READ: c_uint = 4;
    const IBV_WR_ATOMIC_CMP_AND_SWP: c_uint = 5;
    const IBV_WR_ATOMIC_FETCH_AND_ADD: c_uint = 6;
    const IBV_WR_LOCAL_INV: c_uint = 7;
    const IBV_WR_BIND_MW: c_uint = 8;
    const IBV_WR_SEND_WITH_INV: c_uint = 9;

    const IBV_SEND_FENCE: c_uint = 1;
    const IBV_SEND_SIGNALED: c_uint = 1 << 1;
    const IBV_SEND_SOLICITED: c_uint = 1 << 2;
    const IBV_SEND_INLINE: c_uint = 1 << 3;

    struct ibv_wr_rdma as "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_wr_atomic as "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_wr_ud as "__typeof__(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    union ibv_wr_target as "__typeof__(((struct ibv_send_wr *)0)->wr)" {
        rdma: ibv_wr_rdma,
        atomic: ibv_wr_atomic,
        ud: ibv_wr_ud,
    }

    struct ibv_wr_bind_mw as "__typeof__(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        /// Or the key to invalidate, in the host's byte order.
        imm_data: u32,
        wr: ibv_wr_target,
        _xrc: u32,
        bind_mw: ibv_wr_bind_mw,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    const IBV_WC_SEND: c_uint = 0;
    const IBV_WC_RDMA_WRITE: c_uint = 1;
    const IBV_WC_RDMA_READ: c_uint = 2;
    const IBV_WC_COMP_SWAP: c_uint = 3;
    const IBV_WC_FETCH_ADD: c_uint = 4;
    const IBV_WC_BIND_MW: c_uint = 5;
    const IBV_WC_LOCAL_INV: c_uint = 6;
    const IBV_WC_RECV: c_uint = 1 << 7;
    const IBV_WC_RECV_RDMA_WITH_IMM: c_uint = (1 << 7) + 1;

    const IBV_WC_GRH: c_uint = 1;
    const IBV_WC_WITH_IMM: c_uint = 1 << 1;
    const IBV_WC_WITH_INV: c_uint = 1 << 3;

    struct ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}
