//! The other end of a test, and how the two keep in step.

mod perftest;
mod protocol;
mod socket;

use std::net::TcpListener;

use anyhow::{Result, anyhow};

use perftest::Rounds;
pub use perftest::Summary;
use protocol::Notes;
use socket::Socket;
pub use socket::{await_readable, listen};

use super::Interrupted;
use super::arguments::Arguments;
use super::kind::{Side, Test};
use super::plan::{self, Plan};
use crate::signals::Signals;

pub enum Peer {
    /// This thread runs it too.
    Here,
    Uhca(Notes),
    Perftest(Rounds),
}

impl Peer {
    /// Finds the peer, and fits `plan` to it.
    pub fn meet(
        arguments: &Arguments,
        listener: Option<TcpListener>,
        plan: &mut Plan,
        signals: &Signals,
    ) -> Result<Self> {
        let (port, patience) = (arguments.tcp_port(), plan.patience);
        let (side, socket) = match (listener, &arguments.host) {
            (Some(listener), _) => (Side::Server, Socket::accept(listener, patience, signals)),
            (None, Some(host)) => (Side::Client, Socket::connect(host, port, patience, signals)),
            (None, None) => return Ok(Self::Here),
        };
        let mut rounds = Rounds::new(socket?, side);
        let (cycle_bytes, mtu) = rounds.greet(plan.mtu)?;
        let peer = if rounds.is_uhca() {
            let mut notes = Notes::new(rounds.socket);
            notes.agree(&plan::terms(arguments))?;
            Self::Uhca(notes)
        } else {
            plan.expect_perftest(cycle_bytes);
            Self::Perftest(rounds)
        };
        plan.lower_mtu(arguments, mtu)?;
        Ok(peer)
    }

    /// Takes in what it has said, without waiting.
    pub fn glance(&mut self, test: Test) -> Result<()> {
        match self {
            Self::Here => Ok(()),
            Self::Uhca(notes) => notes.glance(),
            Self::Perftest(rounds) => rounds.glance(test),
        }
    }

    /// Whether it was seen to have gone on to its next step.
    pub fn has_moved_on(&self) -> bool {
        match self {
            Self::Here => false,
            Self::Uhca(notes) => notes.has_spoken(),
            Self::Perftest(rounds) => rounds.socket.is_closed || !rounds.socket.unread.is_empty(),
        }
    }

    /// Adds what is known of the peer to the `error` that ends a test.
    pub fn part(&mut self, plan: &Plan, error: anyhow::Error) -> anyhow::Error {
        match self {
            Self::Uhca(notes) => notes.part(error),
            Self::Perftest(_) if !error.is::<Interrupted>() => anyhow!(
                "{error:#}. perftest does not say what it runs: check that the peer is {}, with \
                 the same -s, -a, -n, -D, -c, -q, -b and -g, and without -x or -R",
                plan.test.program()
            ),
            _ => error,
        }
    }
}
