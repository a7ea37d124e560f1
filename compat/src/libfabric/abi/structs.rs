//! Attributes, messages and entries.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use super::Handle;

c_abi! {
    headers ["rdma/fi_rma.h"];

    struct fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: *mut c_void,
        handle: Handle,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: usize,
    }

    struct fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }

    struct fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }

    struct fi_ep_attr {
        r#type: u32,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: usize,
    }

    struct fi_domain_attr prefix {
        domain: usize,
        /// A `char *`, as a number so that the struct can cross threads.
        name: usize,
        threading: u32,
        control_progress: u32,
        data_progress: u32,
        resource_mgmt: u32,
        av_type: u32,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: usize,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
        tclass: u32,
    }

    struct fi_fabric_attr {
        fabric: usize,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: u32,
        api_version: u32,
    }

    struct fi_av_attr {
        r#type: u32,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: usize,
        flags: u64,
    }

    struct fi_mr_attr prefix {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: usize,
        auth_key_size: usize,
        auth_key: usize,
    }

    struct fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: u32,
        signaling_vector: c_int,
        wait_set: usize,
    }

    struct fi_eq_err_entry {
        fid: usize,
        context: usize,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut u8,
        err_data_size: usize,
    }

    struct fi_cq_attr {
        size: usize,
        flags: u64,
        format: u32,
        wait_obj: u32,
        signaling_vector: c_int,
        wait_cond: u32,
        wait_set: usize,
    }

    /// Each shorter format is a prefix of this one.
    struct fi_cq_tagged_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
    }

    struct fi_cq_err_entry prefix {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: usize,
        err_data_size: usize,
    }

    struct fi_msg {
        msg_iov: *const iovec,
        desc: *const usize,
        iov_count: usize,
        addr: u64,
        context: usize,
        data: u64,
    }

    struct fi_rma_iov { addr: u64, len: usize, key: u64 }

    struct fi_msg_rma {
        msg_iov: *const iovec,
        desc: *const usize,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: usize,
        data: u64,
    }
}
