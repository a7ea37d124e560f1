//! Event queues.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use super::abi::*;
use super::domain::Fabric;
use super::errors::{self, AVAILABLE, BAD_FLAGS, TOO_SMALL, UNSERVED};
use super::passive::Request;
use super::wait::{self, Semaphore};
use crate::boundary::{Errno, Result};
use crate::process::lock;

/// The `fid` and `info` of an `fi_eq_cm_entry`, which the peer's data follows.
const CM_ENTRY_BYTES: usize = 2 * size_of::<usize>();

pub struct Eq {
    state: Mutex<State>,
    /// Counts the events.
    count: Semaphore,
    can_wait: bool,
    _fabric: Arc<Fabric>,
}

#[derive(Default)]
struct State {
    /// Each with the object that it is about.
    events: VecDeque<(Option<Subject>, Event)>,
    /// The data of the last error, for a program that gave no room for it.
    lent: Vec<u8>,
}

/// An object, as the program knows it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subject {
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
    /// `info` is made when the program first sees it.
    Request {
        request: Arc<Request>,
        info: Option<usize>,
        data: Vec<u8>,
    },
    Error {
        err: c_int,
        prov_errno: c_int,
        data: Vec<u8>,
    },
}

impl Eq {
    pub fn open(fabric: &Arc<Fabric>, attributes: &fi_eq_attr) -> Result<Arc<Self>> {
        BAD_FLAGS.unless(attributes.flags & !(FI_WRITE | FI_AFFINITY) == 0)?;
        Ok(Arc::new(Self {
            state: Mutex::default(),
            count: Semaphore::new()?,
            can_wait: wait::is_wanted(attributes.wait_obj)?,
            _fabric: fabric.clone(),
        }))
    }

    fn push(&self, subject: Option<Subject>, event: Event) {
        let mut state = lock(&self.state);
        state.events.push_back((subject, event));
        self.count.raise(1);
    }

    /// Adds an event of the program's own.
    pub fn write(&self, kind: u32, entry: &[u8]) {
        let (entry, data) = (entry.to_vec(), Vec::new());
        self.push(None, Event::Plain { kind, entry, data });
    }

    /// The next event's kind, and at most `room` bytes of its entry. `describe` makes the
    /// `fi_info` of a request.
    pub fn read(
        &self,
        room: usize,
        flags: u64,
        describe: impl FnOnce(&Arc<Request>) -> usize,
    ) -> Result<(u32, Vec<u8>)> {
        BAD_FLAGS.unless(flags & !FI_PEEK == 0)?;
        let mut state = lock(&self.state);
        let (subject, event) = state.events.front_mut().ok_or(Errno::AGAIN)?;
        let (kind, mut bytes) = match event {
            Event::Plain { kind, entry, data } => {
                TOO_SMALL.unless(entry.len() <= room)?;
                (*kind, [&entry[..], data].concat())
            }
            Event::Request {
                request,
                info,
                data,
            } => {
                TOO_SMALL.unless(CM_ENTRY_BYTES <= room)?;
                let fid = subject.map_or(0, |subject| subject.fid);
                let info = *info.get_or_insert_with(|| describe(request));
                (FI_CONNREQ, [&words([fid, info])[..], data].concat())
            }
            Event::Error { .. } => return Err(AVAILABLE),
        };
        if flags & FI_PEEK == 0 {
            state.events.pop_front();
            self.count.lower();
        }
        bytes.truncate(room);
        Ok((kind, bytes))
    }

    /// Takes the next event if it is an error. `place` says where the program finds its data, and
    /// how much. What it is given lasts until the next error is read.
    pub fn read_error(
        &self,
        place: impl FnOnce(&[u8]) -> (*mut u8, usize),
    ) -> Result<fi_eq_err_entry> {
        let State { events, lent } = &mut *lock(&self.state);
        let error = events.pop_front_if(|(_, event)| matches!(event, Event::Error { .. }));
        let Some((
            Some(Subject { fid, context }),
            Event::Error {
                err,
                prov_errno,
                data,
            },
        )) = error
        else {
            return Err(Errno::AGAIN);
        };
        self.count.lower();
        *lent = data;
        let (err_data, err_data_size) = place(lent);
        Ok(fi_eq_err_entry {
            fid,
            context,
            data: 0,
            err,
            prov_errno,
            err_data,
            err_data_size,
        })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.can_wait.then(|| self.count.as_fd())
    }

    pub fn try_wait(&self) -> Result {
        UNSERVED.unless(self.can_wait)?;
        Errno::AGAIN.unless(lock(&self.state).events.is_empty())
    }
}

fn words<const N: usize>(words: [usize; N]) -> Vec<u8> {
    words.map(usize::to_ne_bytes).concat()
}

/// An object's way into an EQ. Dropping it takes back the events that have not been read, which
/// would name an object that is gone.
pub struct Outlet {
    pub eq: Arc<Eq>,
    subject: Subject,
}

impl Outlet {
    pub fn new(eq: &Arc<Eq>, subject: Subject) -> Self {
        let eq = eq.clone();
        Self { eq, subject }
    }

    fn push(&self, event: Event) {
        self.eq.push(Some(self.subject), event);
    }

    /// How many of its events the program has yet to read.
    pub fn unread(&self) -> usize {
        let events = &lock(&self.eq.state).events;
        let subjects = events.iter().map(|(subject, _)| subject);
        subjects.filter(|&&it| it == Some(self.subject)).count()
    }

    pub fn requested(&self, request: Arc<Request>, data: &[u8]) {
        let (info, data) = (None, data.to_vec());
        self.push(Event::Request {
            request,
            info,
            data,
        });
    }

    /// `FI_CONNECTED` or `FI_SHUTDOWN`.
    pub fn connection(&self, kind: u32, data: &[u8]) {
        let (entry, data) = (words([self.subject.fid, 0]), data.to_vec());
        self.push(Event::Plain { kind, entry, data });
    }

    pub fn joined(&self) {
        let mut entry = words([self.subject.fid, self.subject.context]);
        entry.extend(0u64.to_ne_bytes());
        let (kind, data) = (FI_JOIN_COMPLETE, Vec::new());
        self.push(Event::Plain { kind, entry, data });
    }

    pub fn failed(&self, Errno(err): Errno, why: impl Display, data: &[u8]) {
        self.push(Event::Error {
            err,
            prov_errno: errors::number_of(why),
            data: data.to_vec(),
        });
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        lock(&self.eq.state).events.retain(|(subject, event)| {
            if *subject != Some(self.subject) {
                return true;
            }
            if let Event::Request { request, .. } = event {
                request.abandon();
            }
            self.eq.count.lower();
            false
        });
    }
}
