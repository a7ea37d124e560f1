//! librdmacm's entry points. Each asks of its caller what its manual page does.

#![allow(unsafe_code)]

mod endpoints;
mod events;
mod ids;
mod unserved;

use std::ffi::c_int;
use std::sync::Arc;

use super::abi::rdma_cm_id;
use super::id::Id;
use crate::boundary::{Result, minus_one};

/// The body of a function that takes an id, and returns 0 or -1.
fn on(id: *mut rdma_cm_id, body: impl FnOnce(&Arc<Id>) -> Result) -> c_int {
    minus_one(|| body(&Id::find(id)?).map(|()| 0))
}
