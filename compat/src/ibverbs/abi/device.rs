//! Devices, their ports and their events.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::*;

/// An operation that posts a list of `R` to a `Q`.
pub type Post<Q, R> = Option<unsafe extern "C" fn(*mut Q, *mut R, *mut *mut R) -> c_int>;
/// An operation that creates a `T` from attributes `A`.
pub type Create<A, T> = Option<unsafe extern "C" fn(*mut ibv_context, A) -> *mut T>;
/// `query_device_ex`, which takes the input, the output buffer and that buffer's size.
pub type QueryDevice =
    unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut u8, usize) -> c_int;

c_abi! {
    headers ["infiniband/verbs.h"];

    const IBV_NODE_CA: c_int = 1;
    const IBV_TRANSPORT_IB: c_int = 0;

    struct ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    struct ibv_context_ops {
        _before_windows: [usize; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, c_uint) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *const ibv_mw_bind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _before_poll: [usize; 1],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_srq: [usize; 7],
        post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        _before_qp: [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        _rest: [usize; 5],
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }

    /// In `abi_compat`, says that the context is the end of a [`verbs_context`].
    const __VERBS_ABI_IS_EXTENDED: usize = usize::MAX;

    /// The header's inline functions refuse the operations that are null here.
    struct verbs_context {
        _before_modify: [usize; 17],
        modify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, *const ibv_modify_cq_attr) -> c_int>,
        _before_create_cq: [usize; 7],
        create_cq_ex: Create<*const ibv_cq_init_attr_ex, ibv_cq>,
        _private: usize,
        query_device_ex: Option<QueryDevice>,
        _before_create_qp: [usize; 5],
        create_qp_ex: Create<*mut ibv_qp_init_attr_ex, ibv_qp>,
        _rest: [usize; 5],
        sz: usize,
        context: ibv_context,
    }

    const IBV_DEVICE_BAD_PKEY_CNTR: c_uint = 1 << 1;
    const IBV_DEVICE_BAD_QKEY_CNTR: c_uint = 1 << 2;
    const IBV_DEVICE_PORT_ACTIVE_EVENT: c_uint = 1 << 10;
    const IBV_DEVICE_SYS_IMAGE_GUID: c_uint = 1 << 11;
    const IBV_DEVICE_RC_RNR_NAK_GEN: c_uint = 1 << 12;
    const IBV_DEVICE_MEM_WINDOW: c_uint = 1 << 17;
    const IBV_DEVICE_MEM_MGT_EXTENSIONS: c_uint = 1 << 21;
    const IBV_DEVICE_MEM_WINDOW_TYPE_2B: c_uint = 1 << 24;
    const IBV_ATOMIC_NONE: c_uint = 0;
    const IBV_ATOMIC_HCA: c_uint = 1;

    struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: c_uint,
        max_ee: c_int,
        max_rdd: c_int,
        max_mw: c_int,
        max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int,
        max_mcast_grp: c_int,
        max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int,
        max_ah: c_int,
        max_fmr: c_int,
        max_map_per_fmr: c_int,
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_device_attr_ex prefix {
        orig_attr: ibv_device_attr,
        _before_flags: [u64; 6],
        device_cap_flags_ex: u64,
        _before_moderation: [u64; 10],
        max_cq_count as "cq_mod_caps.max_cq_count": u16,
        max_cq_period as "cq_mod_caps.max_cq_period": u16,
        _before_ports: [u32; 6],
        phys_port_cnt_ex: u32,
    }

    const IBV_LINK_LAYER_INFINIBAND: u8 = 1;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_PORT_DOWN: c_uint = 1;

    /// As much as the oldest callers of `ibv_query_port` allocate.
    struct ibv_port_attr prefix {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }

    struct ibv_gid as "union ibv_gid" {
        raw: [u8; 16],
        _alignment: [u64; 0],
    }

    const IBV_GID_TYPE_IB: u32 = 0;

    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    const IBV_FORK_UNNEEDED: c_uint = 2;

    const IBV_EVENT_CQ_ERR: c_uint = 0;
    const IBV_EVENT_QP_FATAL: c_uint = 1;
    const IBV_EVENT_QP_REQ_ERR: c_uint = 2;
    const IBV_EVENT_QP_ACCESS_ERR: c_uint = 3;
    const IBV_EVENT_COMM_EST: c_uint = 4;
    const IBV_EVENT_SQ_DRAINED: c_uint = 5;
    const IBV_EVENT_DEVICE_FATAL: c_uint = 8;
    const IBV_EVENT_PORT_ACTIVE: c_uint = 9;
    const IBV_EVENT_PORT_ERR: c_uint = 10;
    const IBV_EVENT_LID_CHANGE: c_uint = 11;
    const IBV_EVENT_PKEY_CHANGE: c_uint = 12;
    const IBV_EVENT_SM_CHANGE: c_uint = 13;
    const IBV_EVENT_SRQ_ERR: c_uint = 14;
    const IBV_EVENT_SRQ_LIMIT_REACHED: c_uint = 15;
    const IBV_EVENT_QP_LAST_WQE_REACHED: c_uint = 16;
    const IBV_EVENT_CLIENT_REREGISTER: c_uint = 17;
    const IBV_EVENT_GID_CHANGE: c_uint = 18;

    union ibv_event_element as "" {
        /// A CQ, a QP or an SRQ.
        object: *mut c_void,
        port_num: c_int,
    }

    struct ibv_async_event {
        element: ibv_event_element,
        event_type: c_uint,
    }
}

impl From<uhca::Gid> for ibv_gid {
    fn from(gid: uhca::Gid) -> Self {
        Self {
            raw: gid.0,
            _alignment: [],
        }
    }
}
