//! librdmacm's entry points. Each asks of its caller what its manual page does.

#![allow(unsafe_code)]

mod addrinfo;
mod endpoints;
mod events;
mod ids;
mod unsupported;

use std::ffi::c_int;
use std::sync::Arc;

use super::abi::rdma_cm_id;
use super::id::Id;
use crate::boundary::{Result, minus_one};

/// The body of a function that takes an id, and returns 0 or -1.
fn on(id: *mut rdma_cm_id, body: impl FnOnce(&Arc<Id>) -> Result) -> c_int {
    minus_one(|| body(&Id::find(id)?).map(|()| 0))
}

/// As [`on`], for an `extern "C-unwind"` function that waits for an event if the id is synchronous.
/// `body` says whether one follows.
fn with_event(id: *mut rdma_cm_id, body: impl Copy + Fn(&Arc<Id>) -> Result<bool>) -> c_int {
    let must_wait: c_int = minus_one(|| {
        let id = Id::find(id)?;
        // Read first, as another thread may destroy the id on that event.
        let is_synchronous = id.state().is_synchronous;
        Ok((body(&id)? && is_synchronous).into())
    });
    if must_wait != 1 {
        return must_wait;
    }
    events::wait_on_channel(
        || Ok(Id::find(id)?.channel()),
        |channel| Id::find(id)?.complete_sync_call(channel),
    )
}
