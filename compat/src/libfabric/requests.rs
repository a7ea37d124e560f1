//! What a CQ keeps of one work queue's requests, to turn their completions into entries.

use std::ffi::c_int;
use std::task::Waker;

use uhca::{Completion, Operation, Status};

use super::abi::*;
use super::sg_list::datagram_bytes;

/// Which completions of a request the program gets an entry for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Report {
    /// For `fi_inject`, which has no context. ofi_rxm would follow a null one.
    #[default]
    Never,
    Failure,
    Always,
}

#[derive(Clone, Copy, Default)]
pub struct RequestInfo {
    pub context: usize,
    /// The flags of the request's CQ entry.
    pub flags: u64,
    pub report: Report,
    /// For a datagram's receive, the size of the program's buffers.
    pub capacity: Option<usize>,
}

pub struct Entry {
    pub fields: fi_cq_tagged_entry,
    pub failure: Option<Failure>,
}

pub struct Failure {
    pub status: Status,
    /// The bytes of a datagram that did not fit.
    pub excess: usize,
}

pub struct RequestTable {
    /// A ring as deep as the work queue, so no entry is replaced before its request has completed.
    requests: Box<[RequestInfo]>,
    next: usize,
    /// Tells the endpoint that its QP has failed.
    waker: Waker,
    /// The endpoint is closing, and gets no more entries.
    pub is_discarding: bool,
}

impl RequestTable {
    pub fn new(depth: u32, waker: Waker) -> Self {
        Self {
            requests: vec![RequestInfo::default(); depth as usize].into(),
            next: 0,
            waker,
            is_discarding: false,
        }
    }

    pub fn depth(&self) -> u32 {
        self.requests.len() as u32
    }

    /// The `wr_id` of the next request, if this is the CQ's table `number`.
    pub fn next_id(&self, number: usize) -> u64 {
        (number as u64) << 32 | self.next as u64
    }

    pub fn number_in(id: u64) -> usize {
        (id >> 32) as usize
    }

    pub fn push(&mut self, info: RequestInfo) {
        self.requests[self.next] = info;
        self.next = (self.next + 1) % self.requests.len();
    }

    /// The entry for a completion, if the program is to have one.
    pub fn entry(&mut self, done: &Completion) -> Option<Entry> {
        // The entry is cleared, as both requests of a confirmed write may fail.
        let info = (self.requests.get_mut(done.id as u32 as usize)).map(std::mem::take);
        let info = info.filter(|_| !self.is_discarding)?;
        let arrived = match info.capacity {
            Some(_) => datagram_bytes(done.bytes),
            None => done.bytes as usize,
        };
        let len = arrived.min(info.capacity.unwrap_or(arrived));
        let status = match done.status {
            Status::Success if len < arrived => Status::LocalLength,
            Status::Success => done.status,
            broken => {
                self.waker.wake_by_ref();
                broken
            }
        };
        let (flags, report) = match done.operation {
            Operation::ReceiveRdmaWithImm => (FI_RMA | FI_REMOTE_WRITE, Report::Always),
            _ => (info.flags, info.report),
        };
        let failure = (status != Status::Success).then_some(Failure {
            status,
            excess: arrived - len,
        });
        let is_wanted = report == Report::Always || report == Report::Failure && failure.is_some();
        is_wanted.then(|| Entry {
            fields: fi_cq_tagged_entry {
                op_context: info.context,
                flags: flags | done.immediate.map_or(0, |_| FI_REMOTE_CQ_DATA),
                len,
                data: done.immediate.unwrap_or(0).into(),
                ..Default::default()
            },
            failure,
        })
    }
}

impl Failure {
    pub fn number(&self) -> c_int {
        match self.status {
            Status::Flushed => libc::ECANCELED,
            Status::LocalLength => FI_ETRUNC,
            Status::LocalProtection | Status::LocalAccess | Status::RemoteAccess => libc::EACCES,
            Status::RemoteInvalidRequest | Status::RemoteOperation => libc::EREMOTEIO,
            Status::RetriesExceeded => libc::ETIMEDOUT,
            Status::RnrRetriesExceeded => FI_ENORX,
            _ => libc::EIO,
        }
    }
}
