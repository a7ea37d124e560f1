//! Domains, regions, addresses and queues.

use std::ffi::{c_int, c_uint, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{ibv_context, ibv_cq, ibv_gid};

c_abi! {
    headers ["infiniband/verbs.h"];

    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }

    const IBV_ACCESS_LOCAL_WRITE: c_uint = 1;
    const IBV_ACCESS_REMOTE_WRITE: c_uint = 1 << 1;
    const IBV_ACCESS_REMOTE_READ: c_uint = 1 << 2;
    const IBV_ACCESS_REMOTE_ATOMIC: c_uint = 1 << 3;
    const IBV_ACCESS_MW_BIND: c_uint = 1 << 4;
    const IBV_ACCESS_ZERO_BASED: c_uint = 1 << 5;
    const IBV_ACCESS_ON_DEMAND: c_uint = 1 << 6;
    const IBV_ACCESS_HUGETLB: c_uint = 1 << 7;
    /// Hints, such as relaxed ordering, that a device may ignore.
    const IBV_ACCESS_OPTIONAL_RANGE: c_uint = 0x3ff << 20;

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    const IBV_REREG_MR_CHANGE_TRANSLATION: c_uint = 1;
    const IBV_REREG_MR_CHANGE_PD: c_uint = 1 << 1;
    const IBV_REREG_MR_CHANGE_ACCESS: c_uint = 1 << 2;
    const IBV_REREG_MR_ERR_INPUT: c_int = -1;
    const IBV_REREG_MR_ERR_CMD: c_int = -4;

    const IBV_MW_TYPE_1: c_uint = 1;
    const IBV_MW_TYPE_2: c_uint = 2;

    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        r#type: c_uint,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: c_uint,
    }

    struct ibv_mw_bind {
        wr_id: u64,
        send_flags: c_uint,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    struct ibv_grh {
        version_tclass_flow: u32,
        paylen: u16,
        next_hdr: u8,
        hop_limit: u8,
        sgid: ibv_gid,
        dgid: ibv_gid,
    }

    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    const IBV_CQ_ATTR_MODERATE: u32 = 1;

    struct ibv_modify_cq_attr {
        attr_mask: u32,
        cq_count as "moderate.cq_count": u16,
        cq_period as "moderate.cq_period": u16,
    }

    const IBV_SRQ_LIMIT: c_int = 1 << 1;

    struct ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    struct ibv_srq_init_attr {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }

    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    const IBV_QPT_RC: c_uint = 2;
    const IBV_QPT_UC: c_uint = 3;
    const IBV_QPT_UD: c_uint = 4;

    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }

    const IBV_QPS_RESET: c_uint = 0;
    const IBV_QPS_INIT: c_uint = 1;
    const IBV_QPS_RTR: c_uint = 2;
    const IBV_QPS_RTS: c_uint = 3;
    const IBV_QPS_SQD: c_uint = 4;
    const IBV_QPS_SQE: c_uint = 5;
    const IBV_QPS_ERR: c_uint = 6;
    const IBV_MIG_MIGRATED: c_uint = 0;

    const IBV_QP_STATE: c_int = 1;
    const IBV_QP_CUR_STATE: c_int = 1 << 1;
    const IBV_QP_EN_SQD_ASYNC_NOTIFY: c_int = 1 << 2;
    const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    const IBV_QP_PORT: c_int = 1 << 5;
    const IBV_QP_QKEY: c_int = 1 << 6;
    const IBV_QP_AV: c_int = 1 << 7;
    const IBV_QP_PATH_MTU: c_int = 1 << 8;
    const IBV_QP_TIMEOUT: c_int = 1 << 9;
    const IBV_QP_RETRY_CNT: c_int = 1 << 10;
    const IBV_QP_RNR_RETRY: c_int = 1 << 11;
    const IBV_QP_RQ_PSN: c_int = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    const IBV_QP_SQ_PSN: c_int = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    const IBV_QP_PATH_MIG_STATE: c_int = 1 << 18;
    const IBV_QP_CAP: c_int = 1 << 19;
    const IBV_QP_DEST_QPN: c_int = 1 << 20;
    const IBV_QP_RATE_LIMIT: c_int = 1 << 25;

    struct ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
}
