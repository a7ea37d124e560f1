//! Event queues.

use std::ffi::c_int;
use std::fmt::Display;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use super::abi::*;
use super::connreq::ConnReq;
use super::domain::Fabric;
use super::errors::{self, AVAILABLE, BAD_FLAGS, TOO_SMALL, UNSUPPORTED};
use super::wait;
use crate::boundary::{Errno, EventQueue, Result};
use crate::sync::lock;

/// The `fid` and `info` of an `fi_eq_cm_entry`, which the peer's data follows.
const CM_ENTRY_BYTES: usize = 2 * size_of::<usize>();

pub struct Eq {
    /// Keyed by the object that each event is about. The program's own have none.
    events: EventQueue<Option<Fid>, Event>,
    /// The data of the last error, for a program that gave no buffer for it.
    err_data: Mutex<Vec<u8>>,
    can_wait: bool,
    _fabric: Arc<Fabric>,
}

/// The object that an event is about: its `fid` pointer and its context.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fid {
    pub fid: usize,
    pub context: usize,
}

enum Event {
    /// All of `entry` must fit the program's buffer, and `data` is cut to fit.
    Plain {
        kind: u32,
        entry: Vec<u8>,
        data: Vec<u8>,
    },
    /// A request, its `fi_info` once the program has seen it, and the peer's data.
    ConnReq(Arc<ConnReq>, Option<usize>, Vec<u8>),
    /// An error entry's `err`, `prov_errno` and data.
    Error(Errno, c_int, Vec<u8>),
}

impl Eq {
    pub fn open(fabric: &Arc<Fabric>, attributes: &fi_eq_attr) -> Result<Arc<Self>> {
        BAD_FLAGS.unless(attributes.flags & !(FI_WRITE | FI_AFFINITY) == 0)?;
        Ok(Arc::new(Self {
            // A thread in `fi_eq_sread` that closing woke would use the freed EQ.
            events: EventQueue::for_polling()?,
            err_data: Mutex::default(),
            can_wait: wait::is_wanted(attributes.wait_obj)?,
            _fabric: fabric.clone(),
        }))
    }

    /// Adds an event of the program's own.
    pub fn write(&self, kind: u32, entry: &[u8]) {
        let (entry, data) = (entry.to_vec(), Vec::new());
        self.events.push(None, Event::Plain { kind, entry, data });
    }

    /// The next event's kind, and at most `capacity` bytes of its entry. `describe` makes the
    /// `fi_info` of a request.
    pub fn read(
        &self,
        capacity: usize,
        flags: u64,
        describe: impl FnOnce(&Arc<ConnReq>) -> usize,
    ) -> Result<(u32, Vec<u8>)> {
        BAD_FLAGS.unless(flags & !FI_PEEK == 0)?;
        let encode = |owner: Option<Fid>, event: &mut Event| match event {
            Event::Plain { kind, entry, data } => {
                TOO_SMALL.unless(entry.len() <= capacity)?;
                Ok((*kind, [&entry[..], data].concat()))
            }
            Event::ConnReq(request, info, data) => {
                TOO_SMALL.unless(CM_ENTRY_BYTES <= capacity)?;
                let fid = owner.map_or(0, |owner| owner.fid);
                let info = *info.get_or_insert_with(|| describe(request));
                Ok((FI_CONNREQ, [&words([fid, info])[..], data].concat()))
            }
            Event::Error(..) => Err(AVAILABLE),
        };
        let (kind, mut bytes) = self.events.read(flags & FI_PEEK == 0, encode)?;
        bytes.truncate(capacity);
        Ok((kind, bytes))
    }

    /// Takes the next event if it is an error. `copy_out` says where the program finds its data, and
    /// how much. What it is given lasts until the next error is read.
    pub fn read_error(
        &self,
        copy_out: impl FnOnce(&[u8]) -> (*mut u8, usize),
    ) -> Result<fi_eq_err_entry> {
        self.events.read(true, |owner, event| {
            let (Some(Fid { fid, context }), Event::Error(Errno(err), prov_errno, data)) =
                (owner, event)
            else {
                return Err(Errno::AGAIN);
            };
            let mut kept = lock(&self.err_data);
            *kept = std::mem::take(data);
            let (err_data, err_data_size) = copy_out(&kept);
            Ok(fi_eq_err_entry {
                fid,
                context,
                data: 0,
                err: *err,
                prov_errno: *prov_errno,
                err_data,
                err_data_size,
            })
        })
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        self.can_wait.then(|| self.events.descriptor())
    }

    pub fn try_wait(&self) -> Result {
        UNSUPPORTED.unless(self.can_wait)?;
        Errno::AGAIN.unless(self.events.is_empty())
    }
}

fn words<const N: usize>(words: [usize; N]) -> Vec<u8> {
    words.map(usize::to_ne_bytes).concat()
}

/// An object's binding to an EQ. Dropping it removes the events that have not been read, which would
/// name an object that is gone.
pub struct EqBinding {
    pub eq: Arc<Eq>,
    owner: Fid,
}

impl EqBinding {
    pub fn new(eq: &Arc<Eq>, owner: Fid) -> Self {
        let eq = eq.clone();
        Self { eq, owner }
    }

    fn push(&self, event: Event) {
        self.eq.events.push(Some(self.owner), event);
    }

    /// The number of the object's events that the program has yet to read.
    pub fn unread(&self) -> usize {
        self.eq.events.count(Some(self.owner))
    }

    pub fn requested(&self, request: Arc<ConnReq>, data: &[u8]) {
        self.push(Event::ConnReq(request, None, data.to_vec()));
    }

    /// `FI_CONNECTED` or `FI_SHUTDOWN`.
    pub fn connection(&self, kind: u32, data: &[u8]) {
        let (entry, data) = (words([self.owner.fid, 0]), data.to_vec());
        self.push(Event::Plain { kind, entry, data });
    }

    pub fn joined(&self) {
        let mut entry = words([self.owner.fid, self.owner.context]);
        entry.extend(0u64.to_ne_bytes());
        let (kind, data) = (FI_JOIN_COMPLETE, Vec::new());
        self.push(Event::Plain { kind, entry, data });
    }

    pub fn failed(&self, err: Errno, why: impl Display, data: &[u8]) {
        self.push(Event::Error(err, errors::number_of(why), data.to_vec()));
    }
}

impl Drop for EqBinding {
    fn drop(&mut self) {
        for event in self.eq.events.remove_if(Some(self.owner), |_| true) {
            if let Event::ConnReq(request, ..) = event {
                request.abandon();
            }
        }
    }
}
