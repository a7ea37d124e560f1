//! The functions that programs call.
//!
//! The module's contract is libibverbs's: each pointer is null, or is what the manual page says and
//! stays so during the call. An object is one that we made and that has not been destroyed. Every
//! `unsafe fn` below has this contract, and documents only what it needs besides.

#![allow(unsafe_code)]

mod buffers;
mod cq_ex;
mod data_path;
mod device;
mod events;
mod mr;
mod mw;
mod opcodes;
mod pd;
mod post_recv;
mod post_send;
mod qp_ex;
mod queries;
mod queues;
mod unsupported;

pub use device::*;
pub use pd::*;
pub use qp_ex::create_qp_ex;
pub use queues::*;

use std::any::Any;
use std::sync::Arc;

use super::abi::ibv_context;
use super::context::Context;
use crate::boundary::{Object, Result, given};

/// The context that `object` was made on, which is the first field of every such struct.
///
/// # Safety
///
/// The module's contract, for `'a`.
unsafe fn owner<'a, C>(object: *mut C) -> Result<&'a Context> {
    // SAFETY: the caller vouches for it.
    unsafe { context_at(*given(object.cast::<*mut ibv_context>())?) }
}

/// Takes `object` from its context, or fails with `EBUSY` if it is in use.
unsafe fn remove<C: 'static, T: Any + Send + Sync>(object: *mut C) -> Result<Arc<Object<C, T>>> {
    // SAFETY: the caller vouches for it.
    unsafe { owner(object) }?.objects.remove_unused(object)
}
