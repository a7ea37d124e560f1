//! Probes, which tell a lost packet from a peer whose process is not running ([`crate::ipc`]).
//!
//! Silicon answers whatever its host is doing, but a model card runs only when its process does. So
//! where a peer may be in another process, an ACK time-out does not count at once. The requester
//! sends a probe behind its packets, and the responder echoes that behind its replies. Only an echo
//! that finds the requester where it was shows that something is lost.
//!
//! A probe is not a packet: no counter, capture or link fault sees it. A full link may drop one, so
//! it is repeated.

use std::time::Duration;

use super::Qp;
use super::requester::Wait;
use crate::card::resources::Resources;
use crate::link::Probe;

/// The pause between probes doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Qp {
    /// Sends a probe, as an acknowledgement is overdue.
    pub(super) fn probe(&mut self, res: &mut Resources) {
        let requester = &mut self.requester;
        if let Wait::Ack(_) = requester.wait {
            // Its last retry is still waiting for room on a link.
            if requester.next == requester.oldest {
                return self.restart_ack_timer(res);
            }
            requester.overdue_since = res.now;
        }
        let probe = Probe {
            overdue_nanos: requester.overdue_since.as_nanos() as u64,
            src_qpn: self.context.number,
            dest_qpn: self.context.peer,
            slid: self.path.slid.0,
            dlid: self.path.dlid.0,
            timeout: self.context.timeout,
            is_echo: 0,
            is_waived: 0,
            spare: 0,
        };
        let waited = res.now.saturating_sub(requester.overdue_since);
        let pause = waited.saturating_add(probe.timeout()).min(LONGEST_PAUSE);
        self.wait_for(res, Wait::Echo(res.now + pause));
        res.probes.push((self.port, probe));
    }

    /// Takes a probe's echo. The time-out now counts, unless the QP has moved on since.
    pub fn take_echo(&mut self, res: &mut Resources, echo: &Probe) {
        let requester = &self.requester;
        if !matches!(requester.wait, Wait::Echo(_))
            || requester.overdue_since != Duration::from_nanos(echo.overdue_nanos)
        {
            return;
        }
        if echo.is_waived == 0 {
            self.retry(res);
        } else {
            self.rewind(res);
            self.restart_ack_timer(res);
        }
    }
}
