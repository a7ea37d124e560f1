//! The eventfds through which the card's MSI-X vectors reach the guest.
//!
//! QEMU keeps the MSI-X table and its masks to itself, so the card sees no write to them.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};

use super::protocol::SetIrqs;

/// One eventfd, or none, for each vector. Clones share the table.
#[derive(Clone)]
pub struct Interrupts(Arc<Mutex<Vec<Option<OwnedFd>>>>);

impl Interrupts {
    pub fn new(vectors: u16) -> Self {
        Self(Arc::new(Mutex::new((0..vectors).map(|_| None).collect())))
    }

    pub fn raise(&self, vector: u16) {
        if let Some(Some(eventfd)) = self.table().get(usize::from(vector)) {
            signal(eventfd);
        }
    }

    pub fn set(&self, request: &SetIrqs, eventfds: Vec<OwnedFd>) -> Result<(), Errno> {
        let mut table = self.table();
        let vectors = table
            .get_mut(request.start as usize..)
            .and_then(|rest| rest.get_mut(..request.count as usize))
            .ok_or(Errno::INVAL)?;
        match request.flags {
            SetIrqs::TRIGGER if vectors.is_empty() => table.fill_with(|| None),
            SetIrqs::TRIGGER => vectors.iter().flatten().for_each(signal),
            SetIrqs::ASSIGN if eventfds.is_empty() => vectors.fill_with(|| None),
            SetIrqs::ASSIGN if eventfds.len() == vectors.len() => {
                for (vector, eventfd) in vectors.iter_mut().zip(eventfds) {
                    io::ioctl_fionbio(&eventfd, true)?;
                    *vector = Some(eventfd);
                }
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    fn table(&self) -> MutexGuard<'_, Vec<Option<OwnedFd>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Signals an eventfd. The fabric's lock is held, so this must not wait, even if the client has
/// made the eventfd a blocking one again. The reader of a full one has been told already.
fn signal(eventfd: &OwnedFd) {
    let room = &mut [PollFd::new(eventfd, PollFlags::OUT)];
    if io::retry_on_intr(|| poll(room, Some(&Timespec::default()))) == Ok(1) {
        let _ = io::write(eventfd, &1u64.to_ne_bytes());
    }
}
