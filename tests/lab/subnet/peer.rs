//! A node that our driver runs on the host: the example `cm_peer`.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};

use crate::cards::Card;
use crate::harness::{Host, Program, example};

pub const PROGRAM: &str = "cm_peer";

/// A peer whose port may not be active yet.
pub struct Starting(Program, &'static Card);

pub struct Peer {
    pub card: &'static Card,
    /// As the diagnostics print them: `0x` and 16 digits.
    pub node_guid: String,
    pub port_guid: String,
    pub lid: u16,
    pub gid: Ipv6Addr,
    program: Program,
}

impl Starting {
    pub fn active(self) -> Result<Peer> {
        let Self(mut program, card) = self;
        let line = program.line()?;
        let [node_guid, port_guid, lid, gid] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!("our node began with `{line}`");
        };
        Ok(Peer {
            card,
            node_guid: node_guid.into(),
            port_guid: port_guid.into(),
            lid: lid.parse()?,
            gid: gid.parse()?,
            program,
        })
    }
}

impl Peer {
    /// What a Linux node knows its peer by.
    pub const IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 9);
    /// The size of the ten messages that go each way on a connection.
    pub const MESSAGE_BYTES: u64 = 10_000;

    pub fn start(host: &Host, card: &'static Card) -> Result<Starting> {
        let program = host.run(&example(PROGRAM)?, &[&host.device(card)])?;
        Ok(Starting(program, card))
    }

    /// Starts a command that plays a server.
    pub fn listen(&mut self, command: &str) -> Result<()> {
        let line = self.ask(command)?;
        ensure!(line == "listening", "our node said `{line}`");
        Ok(())
    }

    /// The first line that a command prints.
    pub fn ask(&mut self, command: &str) -> Result<String> {
        self.program.send(command)?;
        self.outcome()
    }

    pub fn outcome(&mut self) -> Result<String> {
        self.program.line().context("our node")
    }
}
