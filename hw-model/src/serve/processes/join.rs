//! Getting onto a fabric in another process.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::attendant::Attendant;
use super::cable::Cable;
use super::directory;
use super::handshake::{self, SILENT, Version, Welcome};
use super::link::{Link, Plug};
use super::member::Member;
use super::sockets::Sockets;
use crate::{CardSpec, Fabric, Slot};

/// How long the fabric may take over each part of its answer.
const PATIENCE: Duration = Duration::from_secs(5);

impl Slot {
    /// A new card in this process, cabled to the fabric that a
    /// [`FabricServer`](crate::FabricServer) serves in `dir`. It is unplugged when its last handle
    /// is dropped.
    ///
    /// Its [`Slot::fabric`] is a live one with only this card, seeded if the other is. If that ends,
    /// the card's ports go down, and [`Fabric::check`] says why.
    ///
    /// # Errors
    ///
    /// If `dir` is not this user's alone, or its fabric is missing, stopped, full or of another
    /// release.
    pub fn join(dir: &Path, spec: CardSpec) -> io::Result<Self> {
        let socket = directory::enter(dir)?;
        let (welcome, plug) = greet(&socket).map_err(explain)?;
        let sockets = Sockets::new()?;
        let link = Link::open(plug, &sockets)?;

        let (fabric, place) = Fabric::joined(
            welcome.identity(),
            welcome.cabled(),
            welcome.managed(),
            welcome.seed(),
            spec,
        );
        let name = format!("the fabric in {}", dir.display());
        let member = Member::new(name, Cable::new(link, place), socket, sockets.clone())?;
        fabric.keep(Attendant::start(&fabric, member, sockets)?);
        Ok(Self::new(fabric, 0))
    }
}

fn greet(socket: &UnixStream) -> io::Result<(Welcome, Plug)> {
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // If this fails, so does the next line, which says more.
    handshake::send(socket, &[Version::ours().as_bytes()], None);
    Version::expect(socket)?;
    let (welcome, _): (Welcome, _) = handshake::receive(socket)?;
    welcome.check()?;
    let (_, plug) = handshake::meet(socket)?;
    Ok((welcome, plug))
}

fn explain(error: io::Error) -> io::Error {
    let (kind, why) = match error.kind() {
        ErrorKind::WouldBlock => (ErrorKind::TimedOut, SILENT),
        kind @ (ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
            (kind, "the fabric hung up; if it has ended, start it again")
        }
        _ => return error,
    };
    io::Error::new(kind, why)
}
