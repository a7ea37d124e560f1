//! The fields of an id that the program sees.
//!
//! The program's threads use some of them, such as `context`, while ours use others. So we touch one
//! at a time, and never the whole struct.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::marker::PhantomData;

use libc::sockaddr_storage;

use super::abi::*;
use super::id::Id;
use crate::ibverbs::abi::*;
use crate::sync::lock;

/// The offset of a `T` in an `rdma_cm_id`.
#[derive(Clone, Copy)]
pub struct Field<T>(usize, PhantomData<fn() -> T>);

macro_rules! fields {
    ($($name:ident: $ty:ty = $($path:ident).+;)*) => {$(
        pub const $name: Field<$ty> = {
            let _has_that_type = |c: &rdma_cm_id| -> $ty { c.$($path).+ };
            Field(std::mem::offset_of!(rdma_cm_id, $($path).+), PhantomData)
        };
    )*};
}

fields! {
    VERBS: *mut ibv_context = verbs;
    CHANNEL: *mut rdma_event_channel = channel;
    CONTEXT: *mut c_void = context;
    QP: *mut ibv_qp = qp;
    SRC_ADDR: sockaddr_storage = addr.src_storage;
    DST_ADDR: sockaddr_storage = addr.dst_storage;
    SGID: [u8; 16] = addr.sgid;
    DGID: [u8; 16] = addr.dgid;
    PKEY: u16 = addr.pkey;
    PATH_REC: *mut ibv_sa_path_rec = path_rec;
    NUM_PATHS: c_int = num_paths;
    PS: c_uint = ps;
    PORT_NUM: u8 = port_num;
    EVENT: *mut rdma_cm_event = event;
    SEND_CQ_CHANNEL: *mut ibv_comp_channel = send_cq_channel;
    SEND_CQ: *mut ibv_cq = send_cq;
    RECV_CQ_CHANNEL: *mut ibv_comp_channel = recv_cq_channel;
    RECV_CQ: *mut ibv_cq = recv_cq;
    SRQ: *mut ibv_srq = srq;
    PD: *mut ibv_pd = pd;
    QP_TYPE: c_uint = qp_type;
}

impl Id {
    pub fn get<T: Copy>(&self, Field(offset, _): Field<T>) -> T {
        let _ours = lock(&self.fields);
        // SAFETY: the field is there, and the program does not write one that a call of its needs.
        unsafe { self.c().byte_add(offset).cast::<T>().read() }
    }

    /// Returns the former value.
    pub fn set<T: Copy>(&self, Field(offset, _): Field<T>, value: T) -> T {
        let _ours = lock(&self.fields);
        // SAFETY: the field is there, and the program does not use one that a call of its sets.
        unsafe { self.c().byte_add(offset).cast::<T>().replace(value) }
    }

    pub fn set_path(&self, record: ibv_sa_path_rec) {
        let ours = lock(&self.fields);
        // SAFETY: as for a field.
        unsafe { self.path.c().write(record) };
        drop(ours);
        self.set(PATH_REC, self.path.c());
        self.set(NUM_PATHS, 1);
        self.set(DGID, record.dgid);
        self.set(PKEY, record.pkey);
    }
}
