//! A client's links to other clients, which the server makes when two first exchange data.
//!
//! Their data has gone through the server until then, and the change must neither lose nor reorder
//! it. So each tells the other, through the server, that it has [opened](kind::OPENED) the link.
//! The other answers that it now sends [directly](kind::DIRECT), behind its last packet by the old
//! way. Only then does the first read the link.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::ipc::cable::Cable;
use crate::ipc::epoll::{EpollSet, Watched};
use crate::ipc::handshake;
use crate::ipc::link::IpcLink;
use crate::ipc::paths::MAX_LINKS;
use crate::ipc::record::kind;

/// The most peers. One that has left counts until its link is empty.
const MAX_PEERS: usize = 4 * MAX_LINKS;

pub struct Peer {
    pub serial: u32,
    pub link: IpcLink,
    sending: Sending,
}

/// Which way our data to a peer goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    ThroughServer,
    /// The peer has opened the link, and is yet to be told that we use it.
    Changing,
    Directly,
}

pub struct Peers {
    pub all: Vec<Peer>,
    /// The socket that new links come by. After a failure, later peers are reached through the
    /// server.
    socket: Option<Watched<UnixStream>>,
    epoll: EpollSet,
}

impl Peers {
    pub fn new(socket: UnixStream, epoll: EpollSet) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            all: Vec::new(),
            socket: Some(epoll.watch(socket)?),
            epoll,
        })
    }

    fn find(&mut self, serial: u32) -> Option<&mut Peer> {
        self.all.iter_mut().find(|peer| peer.serial == serial)
    }

    /// The link to a peer, if our data goes by it.
    #[inline]
    pub fn link_to(&mut self, serial: u32) -> Option<&mut IpcLink> {
        let peer = self.find(serial)?;
        (peer.sending == Sending::Directly).then_some(&mut peer.link)
    }

    /// Opens a link that the server has sent, if its socket is the one which is `ready`.
    pub fn on_readable(&mut self, ready: RawFd, server: &mut Cable, now: Duration) {
        if (self.socket.as_ref()).is_some_and(|socket| socket.is(ready)) {
            self.open_new_link(server, now);
        }
    }

    /// Opens the link that the server has sent, if any. It sends one at a time.
    fn open_new_link(&mut self, server: &mut Cable, now: Duration) {
        let Some(socket) = &self.socket else {
            return;
        };
        let opened = handshake::receive_peer_link(socket)
            .and_then(|(serial, fds)| Ok((serial, IpcLink::open(fds, &self.epoll)?)));
        match opened {
            Ok((serial, mut link)) if self.all.len() < MAX_PEERS => {
                link.hold();
                // The peer never got its end of any earlier link.
                self.all.retain(|peer| peer.serial != serial);
                let sending = Sending::ThroughServer;
                self.all.push(Peer {
                    serial,
                    link,
                    sending,
                });
                server.queue_peer_record(kind::OPENED, serial, now);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.socket = None,
        }
    }

    /// Handles the server's record of this `kind` about a peer.
    pub fn handle_control(&mut self, kind: u8, serial: u32, server: &mut Cable, now: Duration) {
        // The link was sent first.
        self.open_new_link(server, now);
        let Some(peer) = self.find(serial) else {
            return;
        };
        match kind {
            kind::OPENED => peer.sending = Sending::Changing,
            kind::DIRECT => peer.link.release(now),
            _ => peer.link.hang_up(now),
        }
    }

    /// Starts to use the links that their peers have opened.
    pub fn switch_to_direct(&mut self, server: &mut IpcLink, now: Duration) {
        for peer in &mut self.all {
            if peer.sending == Sending::Changing
                && server.send_control(kind::DIRECT, 0, peer.serial.as_bytes(), now)
            {
                peer.sending = Sending::Directly;
            }
        }
    }

    pub fn close(&mut self) {
        self.socket = None;
        self.all.clear();
    }
}
