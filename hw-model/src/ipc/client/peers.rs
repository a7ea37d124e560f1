//! A member's links to other members, which the hub makes when two first exchange data.
//!
//! Their data has gone through the hub until then, and the change must neither lose nor reorder it.
//! So each tells the other, through the hub, that it has [opened](kind::OPENED) the link. Whoever
//! hears that answers that it now sends [directly](kind::DIRECT), behind its last packet by the old
//! way. Only then does the other read the link.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::ipc::cable::Cable;
use crate::ipc::epoll::{Sockets, Watched};
use crate::ipc::handshake;
use crate::ipc::link::Link;
use crate::ipc::paths::MAX_LINKS;
use crate::ipc::record::kind;

/// Those who have left count until their links are empty.
const MAX_PEERS: usize = 4 * MAX_LINKS;

pub struct Peer {
    pub serial: u32,
    pub link: Link,
    sending: Sending,
}

/// How far the change has got for what we send.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    ThroughHub,
    /// The peer has opened the link, and is yet to be told that we use it.
    Changing,
    Directly,
}

pub struct Peers {
    pub all: Vec<Peer>,
    /// `None` after a failure. Later peers are then reached through the hub.
    introductions: Option<Watched<UnixStream>>,
    sockets: Sockets,
}

impl Peers {
    pub fn new(socket: UnixStream, sockets: Sockets) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            all: Vec::new(),
            introductions: Some(sockets.watch(socket)?),
            sockets,
        })
    }

    fn find(&mut self, serial: u32) -> Option<&mut Peer> {
        self.all.iter_mut().find(|peer| peer.serial == serial)
    }

    /// The link to a peer, if our data goes by it.
    #[inline]
    pub fn link_to(&mut self, serial: u32) -> Option<&mut Link> {
        let peer = self.find(serial)?;
        (peer.sending == Sending::Directly).then_some(&mut peer.link)
    }

    /// Opens a link that the hub has sent, if its socket is the one which is `ready`.
    pub fn hear(&mut self, ready: RawFd, hub: &mut Cable, now: Duration) {
        if (self.introductions.as_ref()).is_some_and(|socket| socket.is(ready)) {
            self.meet(hub, now);
        }
    }

    /// The hub sends one link at a time.
    fn meet(&mut self, hub: &mut Cable, now: Duration) {
        let Some(socket) = &self.introductions else {
            return;
        };
        let met = handshake::meet(socket)
            .and_then(|(serial, plug)| Ok((serial, Link::open(plug, &self.sockets)?)));
        match met {
            Ok((serial, mut link)) if self.all.len() < MAX_PEERS => {
                link.hold();
                // The other end of an earlier one never reached the peer.
                self.all.retain(|peer| peer.serial != serial);
                let sending = Sending::ThroughHub;
                self.all.push(Peer {
                    serial,
                    link,
                    sending,
                });
                hub.post(kind::OPENED, serial, now);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.introductions = None,
        }
    }

    /// Takes the hub's word, of this `kind`, about a peer.
    pub fn take_note(&mut self, kind: u8, serial: u32, hub: &mut Cable, now: Duration) {
        // The link was sent first.
        self.meet(hub, now);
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
    pub fn change_over(&mut self, hub: &mut Link, now: Duration) {
        for peer in &mut self.all {
            if peer.sending == Sending::Changing
                && hub.tell(kind::DIRECT, 0, peer.serial.as_bytes(), now)
            {
                peer.sending = Sending::Directly;
            }
        }
    }

    pub fn close(&mut self) {
        self.introductions = None;
        self.all.clear();
    }
}
