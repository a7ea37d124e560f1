//! What rdma-core 65 declares and Debian 12's headers lack, so that only programs can check it.

#![allow(non_camel_case_types, reason = "the names are C's")]

use std::ffi::{c_int, c_uint, c_void};

use super::ibv_pd;

pub const IBV_ACCESS_FLUSH_GLOBAL: c_uint = 1 << 8;
pub const IBV_ACCESS_FLUSH_PERSISTENT: c_uint = 1 << 9;

/// What `ibv_alloc_buf` has allocated. Programs cannot see into it.
pub struct ibv_buf {
    pub addr: *mut c_void,
    pub size: usize,
    pub pd: *mut ibv_pd,
}

pub const IBV_REG_MR_MASK_IOVA: u64 = 1 << 0;
pub const IBV_REG_MR_MASK_ADDR: u64 = 1 << 1;
pub const IBV_REG_MR_MASK_FD: u64 = 1 << 2;
pub const IBV_REG_MR_MASK_FD_OFFSET: u64 = 1 << 3;
pub const IBV_REG_MR_MASK_BUF: u64 = 1 << 5;

/// An older caller's struct is shorter, so a field is read only if `comp_mask` names it.
#[repr(C)]
pub struct ibv_mr_init_attr {
    pub length: usize,
    pub access: c_uint,
    pub comp_mask: u64,
    pub iova: u64,
    pub addr: *mut c_void,
    _fd: c_int,
    _fd_offset: u64,
    _dmah: *mut c_void,
    pub buf: *const ibv_buf,
}
