//! What each end brings to a connection, and the QP attributes that follow.

use std::time::Duration;

use uhca_fw_cmds::context::Service;
use uhca_ib_wire::transport::{MAX_RETRIES, MAX_TIMER_CODE, RNR_RETRY_FOREVER, ack_timeout};

use crate::error::within;
use crate::{Attributes, Gid, Guid, Mtu, Path, Psn, Qp, QpState, Qpn, Result, Transport};

const MAX_MESSAGE_RETRIES: u8 = 15;

settings! {
    /// What one end asks of a connection. A timer code stands for 4.096 µs × 2^code, up to 31.
    pub struct Terms {
        /// The most reads and atomics to serve at once. The card's limit caps it.
        responder_resources: u8 = u8::MAX,
        /// The most to have in flight. The card's limit and the peer cap it.
        initiator_depth: u8 = u8::MAX,
        /// Whether those caps apply. Without them the depths go as in Linux: each message carries
        /// them as they are given, and the reply decides for both ends.
        cap_depths: bool = true,
        /// The code of how long the peer waits when we have no receive: 12 is 640 µs, as
        /// [`Qp::connect`] has it, and 0 is 655 ms. No message carries it.
        min_rnr_timer: u8 = 12,
        /// Whether we say that our QP gives credits. Without this we do unless it uses an SRQ.
        flow_control: Option<bool> = None,
        /// How often the *peer* tries again when we have no receive, up to 6; with 7, for ever.
        rnr_retries: u8 = RNR_RETRY_FOREVER,
        /// The timer code for which our QP waits for an acknowledgement, in place of the path's.
        timeout: Option<u8> = None,
        /// The transport retries of both QPs, up to 7. The requester decides.
        retries: u8 = MAX_RETRIES,
        /// The timer code after which either manager repeats a message. The requester decides.
        response_time: u8 = 20,
        /// How often it does so, up to 15. The requester decides.
        message_retries: u8 = MAX_MESSAGE_RETRIES,
    }
}

impl Terms {
    pub(super) fn check(&self) -> Result<()> {
        [
            ("rnr_retries", self.rnr_retries, MAX_RETRIES),
            ("timeout", self.timeout.unwrap_or(0), MAX_TIMER_CODE),
            ("min_rnr_timer", self.min_rnr_timer, MAX_TIMER_CODE),
            ("retries", self.retries, MAX_RETRIES),
            ("response_time", self.response_time, MAX_TIMER_CODE),
            ("message_retries", self.message_retries, MAX_MESSAGE_RETRIES),
        ]
        .into_iter()
        .try_for_each(|(what, value, most)| within(what, value, 0, most))
    }

    pub(super) fn gives_credits(&self, qp: QpInfo) -> bool {
        self.flow_control.unwrap_or(!qp.uses_srq)
    }
}

/// A QP's transport, as a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A reliable connection.
    #[default]
    Rc,
    /// An unreliable connection.
    Uc,
    /// Unreliable datagrams, which have lookups in place of connections.
    Ud,
}

settings! {
    /// What a peer is told of a QP. A `&Qp` converts into it.
    pub struct QpInfo {
        /// Its number.
        qpn: Qpn = Qpn::new(0),
        /// Its transport.
        kind: Kind = Kind::Rc,
        /// Whether it takes its receives from an SRQ.
        uses_srq: bool = false,
    }
}

impl<T: Transport> From<&Qp<T>> for QpInfo {
    fn from(qp: &Qp<T>) -> Self {
        let kind = match T::SERVICE {
            Service::UC => Kind::Uc,
            Service::UD => Kind::Ud,
            _ => Kind::Rc,
        };
        Self {
            qpn: qp.qpn(),
            kind,
            uses_srq: qp.uses_srq(),
        }
    }
}

/// What a peer said in its request or its reply. A lookup has only a kind, a path and private data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// Its QP.
    pub qp: QpInfo,
    /// Its node.
    pub guid: Guid,
    /// Its port.
    pub gid: Gid,
    /// The way there.
    pub path: Path,
    /// The reads and atomics that it serves at once.
    pub responder_resources: u8,
    /// Those that it would have in flight.
    pub initiator_depth: u8,
    /// The transport retries of both QPs.
    pub retries: u8,
    /// How often our QP is to try again when the peer has no receive.
    pub rnr_retries: u8,
    /// Whether its QP gives credits.
    pub flow_control: bool,
    /// The whole field, since a message does not say how much of it was given. The rest is zeros.
    pub private_data: Vec<u8>,
}

/// What is known so far of our end of a connection.
#[derive(Clone, Debug, Default)]
pub(super) struct Agreement {
    pub qp: QpInfo,
    pub peer: Offer,
    pub port: u8,
    pub pkey_index: u8,
    pub mtu: Option<Mtu>,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    /// The timer code of a packet's way out and its acknowledgement's way back.
    pub round_trip: u8,
    pub terms: Terms,
}

impl Agreement {
    /// The same, within `terms`.
    pub fn under(self, terms: &Terms) -> Self {
        let (responder_resources, initiator_depth) = match terms.cap_depths {
            true => (
                self.responder_resources.min(terms.responder_resources),
                rounded_down(self.initiator_depth.min(terms.initiator_depth)),
            ),
            false => (terms.responder_resources, terms.initiator_depth),
        };
        Self {
            responder_resources,
            initiator_depth,
            terms: *terms,
            ..self
        }
    }

    /// Fits the requester's depths to those that the peer has replied with.
    pub fn settle_depths(&mut self) {
        let peer = &self.peer;
        if self.terms.cap_depths {
            self.initiator_depth = rounded_down(self.initiator_depth.min(peer.responder_resources));
        } else {
            self.initiator_depth = peer.responder_resources;
            self.responder_resources = peer.initiator_depth;
        }
    }

    /// The attributes that take the QP through `states`.
    pub fn attributes(&self, states: &[QpState]) -> Attributes {
        let reliable = self.qp.kind == Kind::Rc;
        let add = |all: Attributes, state: &QpState| match state {
            QpState::Init => all.port(self.port).pkey_index(self.pkey_index),
            QpState::ReadyToReceive => Attributes {
                path: Some(self.peer.path),
                mtu: self.mtu,
                dest_qpn: Some(self.peer.qp.qpn),
                rq_psn: Some(self.rq_psn),
                max_dest_rd_atomic: reliable.then_some(self.responder_resources.into()),
                min_rnr_timer: reliable.then_some(self.terms.min_rnr_timer),
                ..all
            },
            QpState::ReadyToSend if reliable => all
                .sq_psn(self.sq_psn)
                .max_rd_atomic(self.initiator_depth.into())
                .timeout(self.terms.timeout.unwrap_or(self.round_trip))
                .retries(self.peer.retries)
                .rnr_retries(self.peer.rnr_retries),
            QpState::ReadyToSend => all.sq_psn(self.sq_psn),
            _ => all,
        };
        states.iter().fold(Attributes::default(), add)
    }
}

/// To a power of two: the card would round up, past what the peer serves.
fn rounded_down(depth: u8) -> u8 {
    depth.checked_ilog2().map_or(0, |log| 1 << log)
}

/// The timer code nearest to two packet lifetimes and a card's delay in acknowledging.
pub(super) fn round_trip(lifetime: u8, ack_delay: u8) -> u8 {
    let ticks = |code: u8| 1u64 << code.min(MAX_TIMER_CODE);
    let sum = 2 * ticks(lifetime) + ticks(ack_delay);
    ((sum + sum / 2).ilog2() as u8).min(MAX_TIMER_CODE)
}

/// The time that a timer code stands for, but no less than software can keep to.
pub(super) fn time_of(code: u8) -> Duration {
    let time = ack_timeout(code).unwrap_or_default();
    time.max(Duration::from_millis(1))
}
