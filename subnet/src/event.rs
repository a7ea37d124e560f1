//! The events that an SM reports.

use core::fmt;

use uhca_ib_wire::mad::{DirectedRoute, status};
use uhca_ib_wire::{Guid, Lid};

use crate::{MAX_NODES, MAX_SWITCHES};

/// An SM's state.
#[doc(alias = "SMState")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SmState {
    /// It reads the subnet and changes nothing, until it knows that no other SM is there.
    Discovering,
    /// It runs the subnet.
    Master,
    /// It leaves the subnet to the SM on this port, for as long as that one answers. Unlike a
    /// standby, it shows NOT-ACTIVE in its SMInfo.
    StandingBack(Guid),
}

/// Something that an SM did or found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SmEvent {
    /// It has a new role.
    Became(SmState),
    /// The card's port with this GUID and LID is active.
    PortActive(Guid, Lid),
    /// The switch with this GUID and LID has joined the subnet.
    SwitchFound(Guid, Lid),
    /// The port or switch with this GUID and LID can no longer be reached.
    Lost(Guid, Lid),
    /// What is at the end of this route is left out for now.
    LeftOut(DirectedRoute, Cause),
}

/// Why a node is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// It does not answer.
    Silent,
    /// It refuses a request.
    Refused {
        /// The request's attribute ID.
        attribute: u16,
        /// The answer's status.
        status: u16,
    },
    /// Its answers contradict each other, or what it was told.
    Inconsistent,
    /// Another node or port has this GUID too.
    DuplicateGuid(Guid),
    /// The subnet has more nodes or switches than an SM takes on, or than it has LIDs for.
    TooLarge,
}

impl fmt::Display for SmEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Became(SmState::Discovering) => f.write_str("looking for another manager"),
            Self::Became(SmState::Master) => f.write_str("no other manager: managing the subnet"),
            Self::Became(SmState::StandingBack(other)) => {
                write!(f, "standing back for the manager on port {other}")
            }
            Self::PortActive(guid, lid) => write!(f, "port {guid} is active, LID {lid}"),
            Self::SwitchFound(guid, lid) => write!(f, "switch {guid} has LID {lid}"),
            Self::Lost(guid, lid) => write!(f, "{guid}, LID {lid}, is gone"),
            Self::LeftOut(route, cause) => {
                write!(f, "the node at directed route {route} is left out: {cause}")
            }
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Silent => f.write_str("it does not answer; is its driver running?"),
            Self::Refused { attribute, status } => {
                let meaning = status::meaning(status);
                write!(f, "it refuses attribute {attribute:#x}: {meaning}")
            }
            Self::Inconsistent => f.write_str("its answers do not fit together; check its cable"),
            Self::DuplicateGuid(guid) => write!(f, "another has its GUID, {guid}; change one"),
            Self::TooLarge => write!(
                f,
                "the subnet is past {MAX_NODES} nodes, {MAX_SWITCHES} switches or the LIDs that its \
                 switches hold; use opensm"
            ),
        }
    }
}
