//! The transport's acknowledgements and timers.

use core::time::Duration;

/// A retry count for RNR NAKs that means "for ever".
pub const RNR_RETRY_FOREVER: u8 = 7;
/// The largest retry count.
pub const MAX_RETRIES: u8 = 7;
/// The largest code of either timer.
pub const MAX_TIMER_CODE: u8 = 31;
/// The size and alignment of an atomic operation's target.
pub const ATOMIC_BYTES: u32 = 8;
/// A Q_Key with this bit in a request stands for the sending QP's own.
pub const QKEY_FROM_QP: u32 = 1 << 31;

/// An ACK or a NAK: the syndrome of an AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("syndrome", "NAK"))]
pub enum AethSyndrome {
    /// Everything up to and including this PSN arrived.
    Ack,
    /// RNR NAK. No receive was posted: try again after the [`rnr_timer`] with this code.
    RnrNak(u8),
    /// PSN sequence error. A packet is missing: go on from this PSN.
    PsnSequenceError,
    /// The request makes no sense to this QP.
    InvalidRequest,
    /// The R_Key, range or right is wrong.
    AccessError,
    /// The responder failed, through no fault of the request.
    OperationError,
}

impl AethSyndrome {
    /// In an ACK, the code that says that it carries no credit count.
    const NO_CREDITS: u8 = 0x1f;

    /// As an AETH has it. Only an ACK has `credits`.
    pub(crate) fn syndrome(self, credits: Option<u8>) -> u8 {
        match self {
            Self::Ack => credits.unwrap_or(u8::MAX).min(Self::NO_CREDITS),
            Self::RnrNak(code) => 0x20 | code.min(MAX_TIMER_CODE),
            Self::PsnSequenceError => 0x60,
            Self::InvalidRequest => 0x61,
            Self::AccessError => 0x62,
            Self::OperationError => 0x63,
        }
    }

    /// The reverse of [`Self::syndrome`], whose top bit is reserved.
    pub(crate) fn from_syndrome(syndrome: u8) -> Option<(Self, Option<u8>)> {
        let syndrome = match syndrome & 0x7f {
            credits @ ..Self::NO_CREDITS => return Some((Self::Ack, Some(credits))),
            Self::NO_CREDITS => Self::Ack,
            code @ 0x20..0x40 => Self::RnrNak(code & MAX_TIMER_CODE),
            0x60 => Self::PsnSequenceError,
            0x61 => Self::InvalidRequest,
            0x62 => Self::AccessError,
            0x63 => Self::OperationError,
            _ => return None,
        };
        Some((syndrome, None))
    }
}

/// The local ACK timeout: 4.096 µs × 2^`code`, or for ever at 0.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << code.min(MAX_TIMER_CODE)))
}

/// How long a requester holds back after an RNR NAK: 10 µs at 1, to 655.36 ms at 0.
pub fn rnr_timer(code: u8) -> Duration {
    // From code 2 on, the scale alternates 2 and 3 times a power of two; 0 stands after 31.
    let tens_of_micros: u64 = match code.min(MAX_TIMER_CODE) {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}
