//! Probes, which tell a lost packet from a peer whose process is not running.
//!
//! Silicon answers whatever its host is doing, but a model card runs only when its process does. So
//! where a peer may be in another process, an ACK time-out does not count at once. The requester
//! sends a probe behind its packets, and the responder echoes that behind its replies. Only an echo
//! that finds the requester where it was shows that something is lost.
//!
//! A probe is not a packet: no counter, capture or link fault sees it. A full link may drop one, so
//! it is repeated.

use std::time::Duration;

use uhca_ib_wire::Lid;
use uhca_ib_wire::transport::ack_timeout;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Qp;
use super::requester::Wait;
use crate::card::Chip;

/// The pause between probes doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Probe {
    /// When the time-out came, on the requester's clock. It tells one time-out from the next.
    overdue_nanos: u64,
    source: u32,
    pub destination: u32,
    slid: u16,
    dlid: u16,
    timeout: u8,
    is_echo: u8,
    /// Not 0 if a link on its way has dropped data because a process was not running.
    is_excused: u8,
    spare: u8,
}

impl Probe {
    pub fn slid(&self) -> Lid {
        Lid(self.slid)
    }

    pub fn dlid(&self) -> Lid {
        Lid(self.dlid)
    }

    /// The requester's ACK time-out.
    pub fn timeout(&self) -> Duration {
        ack_timeout(self.timeout).unwrap_or(Duration::MAX)
    }

    pub fn is_echo(&self) -> bool {
        self.is_echo != 0
    }

    /// Has the retry that it leads to not count.
    pub fn excuse(&mut self) {
        self.is_excused = 1;
    }

    /// The answer that nothing is on its way to the requester.
    pub fn echo(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            slid: self.dlid,
            dlid: self.slid,
            is_echo: 1,
            ..self
        }
    }
}

impl Qp {
    /// Sends a probe, as an acknowledgement is overdue.
    pub(super) fn probe(&mut self, chip: &mut Chip) {
        let requester = &mut self.requester;
        if let Wait::Ack(_) = requester.wait {
            // Its last retry is still waiting for room on a link.
            if requester.next == requester.oldest {
                return self.restart_timer(chip);
            }
            requester.overdue_since = chip.now;
        }
        let probe = Probe {
            overdue_nanos: requester.overdue_since.as_nanos() as u64,
            source: self.context.number,
            destination: self.context.peer,
            slid: self.path.slid.0,
            dlid: self.path.dlid.0,
            timeout: self.context.timeout,
            is_echo: 0,
            is_excused: 0,
            spare: 0,
        };
        let waited = chip.now.saturating_sub(requester.overdue_since);
        let pause = waited.saturating_add(probe.timeout()).min(LONGEST_PAUSE);
        requester.wait = Wait::Echo(chip.now + pause);
        chip.probes.push((self.port, probe));
    }

    /// Lets the time-out count, unless the QP has moved on since.
    pub fn take_echo(&mut self, chip: &mut Chip, echo: &Probe) {
        let requester = &self.requester;
        if !matches!(requester.wait, Wait::Echo(_))
            || requester.overdue_since != Duration::from_nanos(echo.overdue_nanos)
        {
            return;
        }
        if echo.is_excused == 0 {
            self.retry(chip);
        } else {
            self.rewind(chip);
            self.restart_timer(chip);
        }
    }
}
