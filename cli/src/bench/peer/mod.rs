//! The other end of a test, and how the two keep in step.

mod perftest;
mod protocol;
mod socket;

use std::net::TcpListener;

use anyhow::{Result, anyhow};

pub use perftest::BwReport;
use perftest::PerftestPeer;
use protocol::UhcaPeer;
use socket::Socket;
pub use socket::{await_readable, listen};

use super::Interrupted;
use super::arguments::Arguments;
use super::kind::{Side, Test};
use super::plan::{self, Plan};
use crate::signals::Signals;

pub enum Peer {
    /// This thread runs both ends.
    Local,
    Uhca(UhcaPeer),
    Perftest(PerftestPeer),
}

impl Peer {
    /// Connects to the peer, or accepts it, and fits `plan` to it.
    pub fn connect(
        arguments: &Arguments,
        listener: Option<TcpListener>,
        plan: &mut Plan,
        signals: &Signals,
    ) -> Result<Self> {
        let (port, timeout) = (arguments.tcp_port(), plan.timeout);
        let (side, socket) = match (listener, &arguments.host) {
            (Some(listener), _) => (Side::Server, Socket::accept(listener, timeout, signals)),
            (None, Some(host)) => (Side::Client, Socket::connect(host, port, timeout, signals)),
            (None, None) => return Ok(Self::Local),
        };
        let mut perftest = PerftestPeer::new(socket?, side);
        let (cycle_bytes, mtu) = perftest.handshake(plan.mtu)?;
        let peer = if perftest.is_uhca() {
            let mut uhca = UhcaPeer::new(perftest.socket);
            uhca.agree(&plan::shared_flags(arguments))?;
            Self::Uhca(uhca)
        } else {
            plan.expect_perftest(cycle_bytes);
            Self::Perftest(perftest)
        };
        plan.lower_mtu(arguments, mtu)?;
        Ok(peer)
    }

    /// Reads what the peer has sent, without waiting.
    pub fn poll(&mut self, test: Test) -> Result<()> {
        match self {
            Self::Local => Ok(()),
            Self::Uhca(uhca) => uhca.poll(),
            Self::Perftest(perftest) => perftest.poll(test),
        }
    }

    /// Whether the peer was seen to have gone on to its next step.
    pub fn has_moved_on(&self) -> bool {
        match self {
            Self::Local => false,
            Self::Uhca(uhca) => uhca.has_step(),
            Self::Perftest(perftest) => {
                perftest.socket.is_closed || !perftest.socket.unread.is_empty()
            }
        }
    }

    /// Adds what is known of the peer to the `error` that ends a test.
    pub fn explain_failure(&mut self, plan: &Plan, error: anyhow::Error) -> anyhow::Error {
        match self {
            Self::Uhca(uhca) => uhca.explain_failure(error),
            Self::Perftest(_) if !error.is::<Interrupted>() => anyhow!(
                "{error:#}. perftest does not say what it runs: check that the peer is {}, with \
                 the same -s, -a, -n, -D, -c, -q, -b and -g, and without -x or -R",
                plan.test.program()
            ),
            _ => error,
        }
    }
}
