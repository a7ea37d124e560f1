//! Subnet management packets (SMPs), and the directed routes that they take before LIDs are set.

use core::fmt;

use zerocopy::big_endian::{U16, U64};

use super::{Mad, class};
use crate::Lid;

layouts! {
    /// The body of a subnet management packet.
    #[doc(alias = "ib_smp")]
    SmpFields {
        /// The M_Key that the sender shows.
        pub m_key: U64 as "mkey",
        /// Who sent it by LID to where the directed route starts; permissive if that is the sender.
        pub source: U16 as "dr_slid",
        /// Where it goes by LID from the directed route's end; permissive if it stops there.
        pub destination: U16 as "dr_dlid",
        reserved: [u8; 28],
        data: [u8; 64],
        /// The port by which it leaves each node, from index 1.
        pub initial_path: [u8; 64],
        /// The port by which it entered each node, from index 1.
        pub return_path: [u8; 64],
    }
}

/// The ports by which to leave each node on the way to another. The empty route stays at home.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias("DRPath", "initial_path"))]
pub struct DirectedRoute {
    hops: u8,
    ports: [u8; Self::MAX_HOPS],
}

impl DirectedRoute {
    /// The most cables that a route can have.
    pub const MAX_HOPS: usize = 63;
    /// The route to the sender's own node.
    pub const LOCAL: Self = Self {
        hops: 0,
        ports: [0; Self::MAX_HOPS],
    };

    /// The route through `ports`, unless they are too many.
    pub fn new(ports: &[u8]) -> Option<Self> {
        (ports.iter()).try_fold(Self::LOCAL, |route, &port| route.then(port))
    }

    /// The route that goes on through `port`, unless it would be too long.
    pub fn then(mut self, port: u8) -> Option<Self> {
        *self.ports.get_mut(usize::from(self.hops))? = port;
        self.hops += 1;
        Some(self)
    }

    /// The ports, in order.
    pub fn ports(&self) -> &[u8] {
        &self.ports[..self.hops.into()]
    }
}

/// As `smpquery -D` takes it: `0,1,7`.
impl fmt::Display for DirectedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        (self.ports().iter()).try_for_each(|port| write!(f, ",{port}"))
    }
}

impl fmt::Debug for DirectedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where an SMP is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    /// At a card, which forwards nothing.
    Adapter {
        /// The port on which it is sent or received.
        port: u8,
    },
    /// At a switch.
    Switch {
        /// The port by which it came in; 0 if the switch sends it.
        port: u8,
        /// How many ports the switch has, besides port 0.
        ports: u8,
    },
}

impl At {
    fn port(self) -> u8 {
        let (Self::Adapter { port } | Self::Switch { port, .. }) = self;
        port
    }

    fn out_by(self, exit: u8) -> Hop {
        match self {
            Self::Adapter { port } if exit == port => Hop::Out(exit),
            Self::Switch { ports, .. } if (1..=ports).contains(&exit) => Hop::Out(exit),
            _ => Hop::Drop,
        }
    }
}

/// What a node does next with a MAD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Hop {
    /// Gives it to its own agent or, if it is a response, to whoever asked.
    Local,
    /// Sends it out of this port, from and to the permissive LID.
    Out(u8),
    /// Sends it on to this LID: the directed part of its way is over. Only a switch does so.
    ToLid(Lid),
    /// Sends it to the LID that its sender gave. Only [`Mad::depart`] says so.
    AsAddressed,
    /// Drops it: the route makes no sense here.
    Drop,
}

impl Mad {
    /// The body, as an SMP has it.
    pub fn smp(&self) -> &SmpFields {
        self.view()
    }

    /// [`Self::smp`], to write.
    pub fn smp_mut(&mut self) -> &mut SmpFields {
        self.view_mut()
    }

    /// The same SMP, directed all the way along `route`.
    pub fn along(mut self, route: &DirectedRoute) -> Self {
        self.class = class::DIRECTED_ROUTE;
        (self.hop_pointer, self.hop_count) = (0, route.hops);
        let smp = self.smp_mut();
        smp.source.set(Lid::PERMISSIVE.0);
        smp.destination.set(Lid::PERMISSIVE.0);
        smp.initial_path[1..].copy_from_slice(&route.ports);
        self
    }

    /// Starts a request or a response on its way from the node that made it.
    #[doc(alias = "smi_handle_dr_smp_send")]
    pub fn depart(&mut self, at: At) -> Hop {
        if !self.is_directed() || self.ends().0 != Lid::PERMISSIVE {
            Hop::AsAddressed
        } else if self.position() == Some(0) {
            self.advance(at, 0)
        } else {
            Hop::Drop
        }
    }

    /// Takes in a MAD that came over a cable, addressed to this node or to the permissive LID.
    #[doc(alias = "smi_handle_dr_smp_recv")]
    pub fn arrive(&mut self, at: At) -> Hop {
        if !self.is_directed() {
            return Hop::Local;
        }
        let (start, end) = self.ends();
        let (hops, forwards) = (self.hop_count, matches!(at, At::Switch { .. }));
        match self.position() {
            None => Hop::Drop,
            Some(position) if position > hops => Hop::Local,
            // Only a packet that came by LID can still be at the start of its directed part.
            Some(0) if hops > 0 && start == Lid::PERMISSIVE => Hop::Drop,
            Some(position) if forwards || (position == hops && end == Lid::PERMISSIVE) => {
                if position > 0 && !self.is_returning() {
                    self.smp_mut().return_path[usize::from(position)] = at.port();
                }
                self.advance(at, position)
            }
            Some(_) => Hop::Drop,
        }
    }

    /// The LIDs before and after the directed part, in the direction of travel.
    fn ends(&self) -> (Lid, Lid) {
        let [source, destination] = [self.smp().source, self.smp().destination].map(U16::get);
        if self.is_returning() {
            (Lid(destination), Lid(source))
        } else {
            (Lid(source), Lid(destination))
        }
    }

    /// How many cables it has crossed in the direction of travel; one more once it is past the end.
    fn position(&self) -> Option<u8> {
        if usize::from(self.hop_count) > DirectedRoute::MAX_HOPS {
            return None;
        }
        let left = (self.hop_count + 1).checked_sub(self.hop_pointer)?;
        Some(if self.is_returning() {
            left
        } else {
            self.hop_pointer
        })
    }

    /// Moves the pointer on from `position`, which is not past the end.
    fn advance(&mut self, at: At, position: u8) -> Hop {
        let path = if self.is_returning() {
            self.hop_pointer -= 1;
            self.smp().return_path
        } else {
            self.hop_pointer += 1;
            self.smp().initial_path
        };
        match (self.ends().1, at) {
            _ if position < self.hop_count => at.out_by(path[usize::from(self.hop_pointer)]),
            (Lid::PERMISSIVE, _) => Hop::Local,
            (lid, At::Switch { .. }) => Hop::ToLid(lid),
            (_, At::Adapter { .. }) => Hop::Drop,
        }
    }
}
