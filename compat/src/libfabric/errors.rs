//! libfabric's own error numbers, and the messages behind `prov_errno`.

use std::ffi::{CStr, CString, c_int};
use std::fmt::Display;
use std::sync::Mutex;

use uhca::Error;
use uhca::cm::Failure;

use super::abi::*;
use crate::boundary::Errno;
use crate::sync::{PerProcess, lock};

/// The target that `UHCA_LOG` selects the provider's messages by.
pub const LOG_TARGET: &str = "uhca_fi::provider";

pub const AVAILABLE: Errno = Errno(FI_EAVAIL);
pub const BAD_FLAGS: Errno = Errno(FI_EBADFLAGS);
pub const BAD_STATE: Errno = Errno(FI_EOPBADSTATE);
pub const NO_AV: Errno = Errno(FI_ENOAV);
pub const NO_CQ: Errno = Errno(FI_ENOCQ);
pub const NO_DATA: Errno = Errno(libc::ENODATA);
pub const NO_EQ: Errno = Errno(FI_ENOEQ);
pub const NO_OPTION: Errno = Errno(libc::ENOPROTOOPT);
pub const NOT_CONNECTED: Errno = Errno(libc::ENOTCONN);
pub const OTHER_DOMAIN: Errno = Errno(FI_EDOMAIN);
pub const TOO_LONG: Errno = Errno(libc::EMSGSIZE);
pub const TOO_SMALL: Errno = Errno(FI_ETOOSMALL);
pub const UNSUPPORTED: Errno = Errno(libc::ENOSYS);

/// A peer chooses the reason of a REJ, so there is no end to the messages that it can cause.
const MAX_MESSAGES: usize = 4096;

/// Each distinct message so far. A program may keep a pointer to one, so they are never freed.
static MESSAGES: PerProcess<Mutex<Vec<&'static CStr>>> = PerProcess::new();

/// The error number of a failed connection or SIDR request.
pub fn of_cm_error(error: &Error) -> Errno {
    Errno(match error {
        Error::Connection(Failure::Rejected { .. } | Failure::NotFound { .. }) => {
            libc::ECONNREFUSED
        }
        Error::Connection(Failure::Unanswered { .. }) => libc::ETIMEDOUT,
        Error::Connection(_) => libc::ECONNABORTED,
        _ => return error.into(),
    })
}

/// The `prov_errno` that stands for a message, or 0 if there is no space for another.
pub fn number_of(message: impl Display) -> c_int {
    let message = CString::new(message.to_string()).unwrap_or_default();
    let mut messages = lock(MESSAGES.get());
    if let Some(index) = messages.iter().position(|known| **known == *message) {
        return index as c_int + 1;
    }
    if messages.len() == MAX_MESSAGES {
        return 0;
    }
    messages.push(Box::leak(message.into_boxed_c_str()));
    messages.len() as c_int
}

pub fn message_of(number: c_int) -> &'static CStr {
    let index = (number as usize).wrapping_sub(1);
    let known = lock(MESSAGES.get()).get(index).copied();
    known.unwrap_or(c"no more is known than the entry's `err` says")
}
