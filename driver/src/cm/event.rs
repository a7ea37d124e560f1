//! What happens to a connection or a lookup.

use super::{Kind, Offer, RejectReason, ServiceId, SidrStatus};
use crate::{Lid, Path, Qpn};

/// News of a [`Connection`](super::Connection). Each comes at most once, in this order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The peer accepted our request, and waits for us to confirm.
    Replied(Offer),
    /// The peer that we accepted is ready. It holds the private data of its confirmation, or
    /// nothing if the first sign of that was another message or a packet.
    Established(Vec<u8>),
    /// The peer ended the connection or agreed to end it, with this private data. If we have not
    /// disconnected yet, it waits for us to.
    Disconnected(Vec<u8>),
    /// The connection ended in any other way.
    Failed(Failure),
    /// The last packets of the ended connection have left the subnet.
    TimeWaitOver,
}

/// A peer's datagram service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// The way to its port.
    pub path: Path,
    /// Its QP.
    pub qpn: Qpn,
    /// The key that datagrams to it must carry.
    pub qkey: u32,
    /// What its program said, padded with zeros.
    pub private_data: Vec<u8>,
}

/// Why a connection or a lookup came to nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each message says what its variant and fields are"
)]
pub enum Failure {
    #[error("the peer refused the connection for {service}: {reason}")]
    #[non_exhaustive]
    Rejected {
        service: ServiceId,
        reason: RejectReason,
        private_data: Vec<u8>,
    },

    #[error("the peer named no QP for {service}: {status}")]
    #[non_exhaustive]
    NotFound {
        service: ServiceId,
        status: SidrStatus,
        private_data: Vec<u8>,
    },

    #[error(
        "the connection manager at LID {lid} did not answer in {tries} tries; check that the peer \
         is up and, on Linux, has rdma_cm loaded"
    )]
    #[non_exhaustive]
    Unanswered { lid: Lid, tries: u8 },

    #[error("the peer offered its QP {qpn}, to which we still had a connection; try again")]
    #[non_exhaustive]
    Stale { qpn: Qpn },

    #[error("the peer has stopped waiting for an answer; accept or reject requests sooner")]
    Expired,

    #[error("this port already has a listener for {service}; drop that, or choose another service")]
    #[non_exhaustive]
    ServiceTaken { service: ServiceId },

    #[error("this needs a QP of the kind {needed:?}, not {given:?}")]
    #[non_exhaustive]
    WrongKind { needed: Kind, given: Kind },

    #[error("the connection is of QP {own}, not {given}; give the QP that it was made with")]
    #[non_exhaustive]
    WrongQp { own: Qpn, given: Qpn },

    #[error("QP {qpn} has a connection already; end that and reset the QP, or make another")]
    #[non_exhaustive]
    QpTaken { qpn: Qpn },

    #[error("the peer has not replied yet; wait for `Event::Replied`")]
    NoReplyYet,

    #[error("the connection has ended; make a new one")]
    Ended,
}
