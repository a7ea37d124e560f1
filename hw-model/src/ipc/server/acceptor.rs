//! Letting processes onto a fabric.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fmt, io};

use super::Hub;
use super::session::Seat;
use crate::fabric::{Fabric, Network};
use crate::ipc::cable::{Cable, PORTS};
use crate::ipc::directory::Directory;
use crate::ipc::epoll::{Sockets, Watched};
use crate::ipc::handshake::{self, Version, Welcome, answer};
use crate::ipc::link::{Link, Plug};
use crate::ipc::thread::Attendant;

/// The most callers that have yet to speak. One more, and the longest silent is hung up on. With
/// two descriptors for each member, that keeps the fabric within the usual 1,024.
const MAX_CALLERS: usize = FabricServer::MAX_CARDS + 128;
/// More than a listening socket queues.
const MAX_BACKLOG: usize = 1 << 13;

/// Lets other processes cable their cards to a fabric, with [`Slot::join`](crate::Slot::join),
/// until it is dropped.
///
/// To the fabric, a process that ends or sends nonsense is a pulled cable, and the peers of its
/// connection manager are told as Linux would tell them. The rules that its driver breaks are among
/// [`Fabric::broken_rules`], where such cards are counted after the fabric's own in the order of
/// joining.
pub struct FabricServer {
    _attendant: Attendant,
    directory: Directory,
    _fabric: Fabric,
}

impl FabricServer {
    /// The most cards that can have joined at one time.
    pub const MAX_CARDS: usize = 256;

    /// Makes `dir` if it is missing, and serves `fabric` there from a new thread.
    ///
    /// # Errors
    ///
    /// If `dir` is not this user's alone, has a fabric already, or is too long a path for a socket;
    /// or if `fabric` is stepped, or served already.
    pub fn listen(fabric: &Fabric, dir: &Path) -> io::Result<Self> {
        let ((directory, listener), sockets) = (Directory::take(dir)?, Sockets::new()?);
        listener.set_nonblocking(true)?;
        let porter = Porter {
            listener: sockets.watch_listener(listener)?,
            callers: VecDeque::new(),
            sockets: sockets.clone(),
            admitted: 0,
        };
        Ok(Self {
            _attendant: Attendant::start(fabric, Hub::new(porter), sockets)?,
            directory,
            _fabric: fabric.clone(),
        })
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.directory.socket
    }
}

impl fmt::Debug for FabricServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("FabricServer").field(&self.directory.socket)).finish()
    }
}

/// Answers the fabric's socket. It works under the fabric's lock, so it never waits.
pub struct Porter {
    listener: Watched<UnixListener>,
    callers: VecDeque<Watched<UnixStream>>,
    sockets: Sockets,
    /// The last serial number given.
    admitted: u32,
}

impl Porter {
    pub fn hear(&mut self, ready: RawFd, network: &mut Network, seats: &mut Vec<Seat>) {
        if self.listener.is(ready) {
            let callers = self.listener.incoming().take(MAX_BACKLOG);
            for caller in callers.map_while(Result::ok) {
                if self.callers.len() == MAX_CALLERS {
                    self.callers.pop_front();
                }
                let caller =
                    (caller.set_nonblocking(true)).and_then(|()| self.sockets.watch(caller));
                self.callers.extend(caller);
            }
        } else if let Some(index) = self.callers.iter().position(|caller| caller.is(ready)) {
            match Version::expect(&self.callers[index]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                greeted => {
                    if let Some(caller) = self.callers.remove(index) {
                        self.answer(&caller, greeted.is_ok(), network, seats);
                    }
                }
            }
        }
    }

    fn answer(
        &mut self,
        caller: &UnixStream,
        greeted: bool,
        network: &mut Network,
        seats: &mut Vec<Seat>,
    ) {
        let refuse = |why| handshake::welcome(caller, &Welcome::refusal(why), None);
        let admitted = if !greeted {
            Err(answer::NOT_UNDERSTOOD)
        } else if seats.len() == FabricServer::MAX_CARDS {
            Err(answer::TOO_MANY)
        } else {
            self.admit(caller, network)
        };
        let (mut seat, plug) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => {
                refuse(refusal);
                return;
            }
        };
        // The card finds its links there when it starts its ports.
        seat.cable.show(network);
        let cabled = PORTS.map(|port| network.peer(seat.cable.end(port)).is_some());
        let managed = PORTS.map(|port| network.is_managed(seat.cable.end(port)));
        let identity = network.places[seat.cable.place].identity;
        // Each card is the first of its own process, so one seed would give all the same delays.
        let seed = (network.seed).map(|seed| seed.wrapping_add(seat.cable.place as u64));
        let welcome = Welcome::new(identity, cabled, managed, seed);
        if handshake::welcome(caller, &welcome, Some(&plug)) {
            seats.push(seat);
        } else {
            // If it is still there, the user has too many descriptors on their way.
            refuse(answer::NO_RESOURCES);
            network.unseat_far(seat.cable.place);
        }
    }

    fn admit(&mut self, caller: &UnixStream, network: &mut Network) -> Result<(Seat, Plug), u8> {
        let open = || {
            let [ours, theirs] = Plug::pair()?;
            io::Result::Ok((
                Link::open(ours, &self.sockets)?,
                theirs,
                caller.try_clone()?,
            ))
        };
        let (link, plug, socket) = open().map_err(|_| answer::NO_RESOURCES)?;
        let serial = self.admitted.checked_add(1).ok_or(answer::NO_RESOURCES)?;
        let place = network.seat_far().ok_or(answer::NO_PLACE)?;
        self.admitted = serial;
        Ok((Seat::new(serial, Cable::new(link, place), socket), plug))
    }
}
