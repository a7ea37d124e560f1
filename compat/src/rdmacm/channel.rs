//! Event channels: a queue of notes, and a descriptor that is readable while that has any.

use std::ffi::c_uint;
use std::sync::{Arc, Mutex, Weak};

use uhca::Group;

use super::abi::rdma_event_channel;
use super::id::Id;
use crate::address::Route;
use crate::boundary::{Errno, EventQueue, HandleTable, Object, Result};
use crate::sync::{PerProcess, lock};

static CHANNELS: PerProcess<HandleTable> = PerProcess::new();
static LAST_DESTROYED: PerProcess<Mutex<Option<Arc<Channel>>>> = PerProcess::new();

/// By the address of each one's id.
type PendingEvents = EventQueue<usize, Pending>;
pub type Channel = Object<rdma_event_channel, PendingEvents>;

/// That an id has something to report.
pub struct Pending {
    pub id: Weak<Id>,
    pub cause: Cause,
}

#[derive(Clone, Copy)]
pub enum Cause {
    Resolved(Route),
    Routed(Route),
    /// The type of the event that comes in place of one of those, and why.
    Failed(c_uint, Errno),
    /// The id's listener, connection or lookup has one more thing to take.
    Woken,
    /// The outcome of the id's join with this serial number.
    Joined(u64, Result<Group>),
}

impl Channel {
    pub fn open() -> Result<Arc<Self>> {
        let queue = EventQueue::new()?;
        let fd = queue.descriptor();
        Ok(CHANNELS.get().insert(rdma_event_channel { fd }, queue))
    }

    pub fn find(c: *mut rdma_event_channel) -> Result<Arc<Self>> {
        CHANNELS.get().find(c)
    }

    /// The program lets go of it. Many, rping among them, leave a thread in an event loop on it as
    /// they exit, so it stays valid and silent until the next one goes.
    pub fn retire(self: Arc<Self>) {
        let former = lock(LAST_DESTROYED.get()).replace(self.clone());
        if let Some(former) = former.filter(|former| !Arc::ptr_eq(former, &self)) {
            former.close();
        }
    }

    pub fn close(&self) {
        let _: Result<Arc<Self>> = CHANNELS.get().remove(self.c());
    }
}
