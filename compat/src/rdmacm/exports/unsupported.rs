//! The unsupported calls that could otherwise hand one of our ids to the real library.

unsupported! {
    std::ffi::c_int = -1 => [
        rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece
        // These are in newer versions of the library.
        rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event
        // With no rsocket, the real library's other calls on them find none.
        rsocket
    ]
}
