//! The unsupported calls that could otherwise hand one of our ids to the real library.

use std::ffi::c_int;

use crate::boundary::{Errno, minus_one};

macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            minus_one(|| Err(Errno::OPNOTSUPP))
        }
    )*};
}

unsupported! {
    rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece
    // These are in newer versions of the library.
    rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event
    // With no rsocket, the real library's other calls on them find none.
    rsocket
}
