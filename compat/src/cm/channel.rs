//! Event channels: a queue of notes, and a descriptor that is readable while that has any.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex, Weak};

use uhca::Group;

use super::abi::rdma_event_channel;
use super::id::Id;
use super::registry::Registry;
use crate::boundary::{Mailbox, Object, Result};
use crate::process::{PerProcess, lock};

static CHANNELS: PerProcess<Registry<rdma_event_channel, Mailbox<Note>>> = PerProcess::new();
static LAST_DESTROYED: PerProcess<Mutex<Option<Arc<Channel>>>> = PerProcess::new();

pub type Channel = Object<rdma_event_channel, Mailbox<Note>>;

/// That an id has something to report.
pub struct Note {
    pub id: Weak<Id>,
    pub news: News,
}

#[derive(Clone, Copy)]
pub enum News {
    /// An event of this type and status, which has no parameters.
    Plain(c_uint, c_int),
    /// The id's listener, connection or lookup has one more thing to take.
    Woken,
    /// The outcome of the id's join with this serial number.
    Joined(u64, Result<Group>),
}

impl Channel {
    pub fn open() -> Result<Arc<Self>> {
        let notes = Mailbox::new()?;
        let fd = notes.descriptor();
        Ok(CHANNELS
            .get()
            .add(Self::new(rdma_event_channel { fd }, notes)))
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
        let _ = CHANNELS.get().remove(self.c());
    }

    pub fn push(&self, note: Note) {
        self.change(|notes| notes.push_back(note));
    }

    pub fn pop(&self) -> Option<Note> {
        self.change(VecDeque::pop_front)
    }

    /// Takes out the notes that are `wanted`, in order.
    pub fn withdraw(&self, wanted: impl Fn(&Note) -> bool) -> VecDeque<Note> {
        self.change(|notes| {
            let taken;
            (taken, *notes) = notes.drain(..).partition(wanted);
            taken
        })
    }
}
