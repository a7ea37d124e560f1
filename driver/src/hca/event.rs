//! What happens outside any request.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::{Eqe, EventKind, PortInfoEqe, WarningEqe};
use uhca_ib_wire::Qpn;

use super::firmware::Firmware;

/// What every card can report. Completion events go where each CQ's context says, and so are not here.
const COMMON_EVENTS: [EventKind; 11] = [
    EventKind::ESTABLISHED,
    EventKind::DRAINED,
    EventKind::CQ_ERROR,
    EventKind::QP_FATAL,
    EventKind::CARD_FATAL,
    EventKind::PORT_CHANGED,
    EventKind::QP_INVALID_REQUEST,
    EventKind::QP_ACCESS_ERROR,
    EventKind::SRQ_FATAL,
    EventKind::LAST_RECEIVE,
    EventKind::SRQ_LIMIT,
];

/// The kinds of event to ask a card for.
pub(crate) fn routed_events(firmware: &Firmware) -> Vec<EventKind> {
    let mut kinds = [&COMMON_EVENTS, firmware.commands.quirks.more_events].concat();
    if firmware.limits.features.port_management_events {
        kinds.push(EventKind::PORT_MANAGEMENT);
    }
    kinds
}

/// Something that happened outside any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// This port became active.
    PortActive(u8),
    /// This port's link went down.
    PortDown(u8),
    /// The manager gave this port another LID. Peers that know the old one no longer reach it.
    LidChanged(u8),
    /// The manager changed this port's subnet prefix.
    GidChanged(u8),
    /// The manager changed this port's table of P_Keys, so an index may stand for another key.
    PkeysChanged(u8),
    /// This port's manager has another LID.
    ManagerChanged(u8),
    /// This port's manager has restarted, and asks for every subscription again. The driver sees
    /// to multicast memberships.
    Reregister(u8),
    /// A QP that is only ready to receive got its first packet.
    Established(Qpn),
    /// A QP that was asked to drain its send queue, and to say so, has.
    Drained(Qpn),
    /// A QP failed in a way that no completion can report, such as its CQ's overrun.
    QpFatal(Qpn),
    /// A QP failed because its peer sent an invalid request.
    InvalidRequest(Qpn),
    /// A QP failed because its peer used a wrong key, range or right.
    AccessViolation(Qpn),
    /// A failed QP will take no more receives from its SRQ.
    LastWqeReached(Qpn),
    /// An SRQ has fewer receives left than its limit, which is now unset.
    SrqLimit(SrqId),
    /// An SRQ failed.
    SrqFatal(SrqId),
    /// A CQ overran, or could not be written.
    CqError(CqId),
    /// A ConnectX card has reached the temperature at which it warns. It still works, but may soon
    /// shut itself down: see to its cooling.
    Overheated {
        /// Its temperature, in °C.
        celsius: u16,
    },
    /// The card failed and has been stopped. Every call now says why.
    DeviceFatal,
}

impl Event {
    /// What an entry of the event queue tells the user, if anything.
    pub(crate) fn of(entry: &RawEntry) -> Option<Self> {
        let Eqe {
            kind,
            detail,
            object,
            port,
            ..
        } = Eqe::decode(entry);
        let qpn = Qpn::new(object);
        Some(match kind {
            EventKind::CQ_ERROR => Self::CqError(CqId(object)),
            EventKind::PORT_CHANGED if detail == Eqe::PORT_ACTIVE => Self::PortActive(port),
            EventKind::PORT_CHANGED => Self::PortDown(port),
            EventKind::ESTABLISHED => Self::Established(qpn),
            EventKind::DRAINED => Self::Drained(qpn),
            EventKind::QP_FATAL => Self::QpFatal(qpn),
            EventKind::QP_INVALID_REQUEST => Self::InvalidRequest(qpn),
            EventKind::QP_ACCESS_ERROR => Self::AccessViolation(qpn),
            EventKind::LAST_RECEIVE => Self::LastWqeReached(qpn),
            EventKind::SRQ_LIMIT => Self::SrqLimit(SrqId(object)),
            EventKind::SRQ_FATAL => Self::SrqFatal(SrqId(object)),
            EventKind::FATAL_WARNING if detail == WarningEqe::OVERHEATED => Self::Overheated {
                celsius: WarningEqe::decode(entry).celsius,
            },
            _ => return None,
        })
    }
}

/// Names a CQ in a notification. See [`Cq::id`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(crate) u32);

/// Names an SRQ in an event. See [`Srq::id`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub(crate) u32);

/// What the management of ports, and of their connections, must hear of.
#[derive(Clone, Copy)]
pub(crate) enum PortEvent {
    Event(Event),
    /// A subnet manager has set something on a port.
    Set {
        port: u8,
        reregister: bool,
    },
}

impl PortEvent {
    /// What an entry of the event queue tells it, if anything.
    pub fn of(entry: &RawEntry) -> Option<Self> {
        // Every port management event starts as this one does.
        let set = PortInfoEqe::decode(entry);
        if set.kind == EventKind::PORT_MANAGEMENT {
            return Some(Self::Set {
                port: set.port,
                reregister: set.attribute == Eqe::PORT_INFO && set.reregister,
            });
        }
        match Event::of(entry)? {
            event @ (Event::PortActive(_) | Event::PortDown(_) | Event::Established(_)) => {
                Some(Self::Event(event))
            }
            _ => None,
        }
    }

    pub fn event(&self) -> Option<Event> {
        match *self {
            Self::Event(event) => Some(event),
            Self::Set { .. } => None,
        }
    }
}
