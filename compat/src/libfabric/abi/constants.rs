//! The constants that the provider uses.

use std::ffi::c_int;

c_abi! {
    headers ["rdma/fi_cm.h"];

    // Capabilities, which are also flags of calls and completions
    const FI_MSG: u64 = 1 << 1;
    const FI_RMA: u64 = 1 << 2;
    const FI_MULTICAST: u64 = 1 << 5;
    const FI_COLLECTIVE: u64 = 1 << 6;
    const FI_READ: u64 = 1 << 8;
    const FI_WRITE: u64 = 1 << 9;
    const FI_RECV: u64 = 1 << 10;
    const FI_SEND: u64 = 1 << 11;
    const FI_REMOTE_READ: u64 = 1 << 12;
    const FI_REMOTE_WRITE: u64 = 1 << 13;
    const FI_LOCAL_COMM: u64 = 1 << 51;
    const FI_REMOTE_COMM: u64 = 1 << 52;

    // Flags
    const FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    const FI_MORE: u64 = 1 << 18;
    const FI_PEEK: u64 = 1 << 19;
    const FI_COMPLETION: u64 = 1 << 24;
    const FI_INJECT: u64 = 1 << 25;
    const FI_INJECT_COMPLETE: u64 = 1 << 26;
    const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    const FI_AFFINITY: u64 = 1 << 29;
    const FI_NUMERICHOST: u64 = 1 << 55;
    const FI_SOURCE: u64 = 1 << 57;
    const FI_SYNC_ERR: u64 = 1 << 58;
    const FI_SYMMETRIC: u64 = 1 << 59;
    const FI_SELECTIVE_COMPLETION: u64 = 1 << 59;

    // Modes
    const FI_LOCAL_MR: u64 = 1 << 55;
    const FI_RX_CQ_DATA: u64 = 1 << 56;
    const FI_MR_BASIC: c_int = 1 << 0;
    const FI_MR_SCALABLE: c_int = 1 << 1;
    const FI_MR_LOCAL: c_int = 1 << 2;
    const FI_MR_VIRT_ADDR: c_int = 1 << 4;
    const FI_MR_ALLOCATED: c_int = 1 << 5;
    const FI_MR_PROV_KEY: c_int = 1 << 6;

    // Orders
    const FI_ORDER_RAR: u64 = 1 << 0;
    const FI_ORDER_RAW: u64 = 1 << 1;
    const FI_ORDER_RAS: u64 = 1 << 2;
    const FI_ORDER_WAW: u64 = 1 << 4;
    const FI_ORDER_WAS: u64 = 1 << 5;
    const FI_ORDER_SAW: u64 = 1 << 7;
    const FI_ORDER_SAS: u64 = 1 << 8;
    const FI_ORDER_RMA_RAR: u64 = 1 << 32;
    const FI_ORDER_RMA_RAW: u64 = 1 << 33;
    const FI_ORDER_RMA_WAW: u64 = 1 << 35;
    const FI_ORDER_STRICT: u64 = 0x1ff;

    // Attributes
    const FI_FORMAT_UNSPEC: u32 = 0;
    const FI_SOCKADDR: u32 = 1;
    const FI_SOCKADDR_IN: u32 = 2;
    const FI_SOCKADDR_IN6: u32 = 3;
    const FI_EP_MSG: u32 = 1;
    const FI_EP_DGRAM: u32 = 2;
    const FI_PROTO_RDMA_CM_IB_RC: u32 = 1;
    const FI_PROTO_IB_UD: u32 = 3;
    const FI_THREAD_SAFE: u32 = 1;
    const FI_PROGRESS_AUTO: u32 = 1;
    const FI_RM_ENABLED: u32 = 2;
    const FI_AV_UNSPEC: u32 = 0;
    const FI_AV_TABLE: u32 = 2;
    const FI_WAIT_NONE: u32 = 0;
    const FI_WAIT_UNSPEC: u32 = 1;
    const FI_WAIT_FD: u32 = 3;
    const FI_CQ_FORMAT_UNSPEC: u32 = 0;
    const FI_CQ_FORMAT_CONTEXT: u32 = 1;
    const FI_CQ_FORMAT_MSG: u32 = 2;
    const FI_CQ_FORMAT_DATA: u32 = 3;
    const FI_CQ_FORMAT_TAGGED: u32 = 4;
    const FI_ADDR_NOTAVAIL: u64 = u64::MAX;

    // Classes of object
    const FI_CLASS_FABRIC: usize = 1;
    const FI_CLASS_DOMAIN: usize = 2;
    const FI_CLASS_EP: usize = 3;
    const FI_CLASS_PEP: usize = 9;
    const FI_CLASS_AV: usize = 11;
    const FI_CLASS_MR: usize = 12;
    const FI_CLASS_EQ: usize = 13;
    const FI_CLASS_CQ: usize = 14;
    const FI_CLASS_CONNREQ: usize = 18;
    const FI_CLASS_MC: usize = 19;

    // Commands and options
    const FI_GETOPSFLAG: c_int = 2;
    const FI_SETOPSFLAG: c_int = 3;
    const FI_GETWAIT: c_int = 5;
    const FI_ENABLE: c_int = 6;
    const FI_BACKLOG: c_int = 7;
    const FI_GETWAITOBJ: c_int = 16;
    const FI_OPT_ENDPOINT: c_int = 0;
    const FI_OPT_CM_DATA_SIZE: c_int = 1;

    // Events
    const FI_CONNREQ: u32 = 1;
    const FI_CONNECTED: u32 = 2;
    const FI_SHUTDOWN: u32 = 3;
    const FI_JOIN_COMPLETE: u32 = 6;

    // Errors beyond the system's
    const FI_ETOOSMALL: c_int = 257;
    const FI_EOPBADSTATE: c_int = 258;
    const FI_EAVAIL: c_int = 259;
    const FI_EBADFLAGS: c_int = 260;
    const FI_ENOEQ: c_int = 261;
    const FI_EDOMAIN: c_int = 262;
    const FI_ENOCQ: c_int = 263;
    const FI_ETRUNC: c_int = 265;
    const FI_ENOAV: c_int = 267;
    const FI_ENORX: c_int = 269;
}
