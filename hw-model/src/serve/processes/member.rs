//! A joined card's side of its links: one to the hub, and one to each other member.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::attendant::Process;
use super::cable::Cable;
use super::link::Link;
use super::paths::{MAX_PATHS, Path};
use super::record::{Head, kind};
use super::sockets::{Sockets, Watched};
use super::{FabricServer, handshake, rules};
use crate::card::Jam;
use crate::fabric::{End, Network, Outside, Pacing};
use crate::transport::Burst;

/// Those who have left count until their links are empty.
const MAX_PEERS: usize = 4 * FabricServer::MAX_CARDS;

pub struct Member {
    /// What messages call the fabric.
    name: String,
    /// `None` once the fabric is lost.
    hub: Option<Cable>,
    introductions: Option<Watched<UnixStream>>,
    sockets: Sockets,
    peers: Vec<(u32, Link)>,
    paths: Vec<Path>,
    /// The peer whose turn it is in this round.
    turn: usize,
    rules_told: usize,
    /// The count of changes up to which the hub knows our ports.
    changes_told: Option<u64>,
    /// What the hub knows of this process's own link faults.
    pacing_told: Pacing,
}

impl Member {
    pub fn new(name: String, hub: Cable, socket: UnixStream, sockets: Sockets) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            name,
            hub: Some(hub),
            introductions: Some(sockets.watch(socket)?),
            sockets,
            peers: Vec::new(),
            paths: Vec::new(),
            turn: 0,
            rules_told: 0,
            changes_told: None,
            pacing_told: Pacing::default(),
        })
    }

    /// Opens the links that the hub has sent. If one cannot be opened, its other end sees it close,
    /// and the two talk through the hub.
    fn meet_peers(&mut self) {
        for _ in 0..MAX_PEERS {
            let Some(socket) = &self.introductions else {
                return;
            };
            match handshake::meet(socket) {
                Ok((peer, plug)) if self.peers.len() < MAX_PEERS => {
                    let link = Link::open(plug, &self.sockets);
                    self.peers.extend(link.map(|link| (peer, link)));
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => self.introductions = None,
            }
        }
    }

    /// Takes a record from the hub that is not a burst. `None` if it makes no sense.
    fn take_note(&mut self, network: &mut Network, head: &Head, burst: &Burst) -> Option<()> {
        match head.kind {
            kind::FACE => self.hub.as_mut()?.see(network, head, &burst.payload),
            kind::PATHS => {
                let bytes = burst.payload.to_vec();
                let paths = bytes.chunks(size_of::<Path>()).take(MAX_PATHS);
                let paths = paths.map(|path| Path::read_from_bytes(path).ok());
                self.paths = paths.collect::<Option<_>>()?;
                // The links of these paths were sent first.
                self.meet_peers();
                Some(())
            }
            kind::PACING => {
                let pacing = Pacing::read_from_bytes(&burst.payload.to_vec()).ok()?;
                network.links.set_far_pacing(pacing);
                Some(())
            }
            _ => None,
        }
    }

    fn see_off(&mut self, network: &mut Network) {
        self.peers.retain(|(_, link)| !link.is_over());
        if let Some(hub) = self.hub.as_ref().filter(|hub| hub.link.is_over()) {
            let what = if hub.link.is_corrupt() {
                "sent what no fabric sends"
            } else {
                "has ended"
            };
            network.far.loss = Some(format!(
                "{} {what}, so the card's ports are down; start it again, and open the card again",
                self.name
            ));
            self.close(network);
        }
    }

    fn all_links(&self) -> impl Iterator<Item = &Link> {
        let hub = self.hub.iter().map(|hub| &hub.link);
        hub.chain(self.peers.iter().map(|(_, link)| link))
    }
}

impl Outside for Member {
    /// The hub's link is looked at first and emptied last. So what a peer sent through the hub,
    /// such as a disconnection, never overtakes the data that it sent before.
    fn begin_round(&mut self, now: Duration) {
        self.turn = 0;
        self.links().for_each(|link| link.begin_round(now));
    }

    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        while let Some((_, link)) = self.peers.get_mut(self.turn) {
            match link.next(burst) {
                Some(head) if head.kind == kind::BURST => {
                    return Some(self.hub.as_ref()?.end(head.port));
                }
                Some(_) => link.condemn(),
                None => self.turn += 1,
            }
        }
        while let Some(head) = self.hub.as_mut()?.link.next(burst) {
            if head.kind == kind::BURST {
                return Some(self.hub.as_ref()?.end(head.port));
            }
            if self.take_note(network, &head, burst).is_none() {
                self.hub.as_mut()?.link.condemn();
            }
        }
        self.see_off(network);
        None
    }

    fn carry(&mut self, network: &mut Network, at: End, burst: &Burst) {
        let (Some(hub), load) = (&mut self.hub, burst.load()) else {
            return;
        };
        let path = (self.paths.iter()).find(|path| path.carries(at.port, burst, load));
        if let Some(path) = path
            && let Some((_, link)) = self.peers.iter_mut().find(|(peer, _)| *peer == path.peer)
        {
            path.count(load, &hub.link);
            link.carry(path.peer_port, burst, network.now);
        } else {
            // The hub learns of a new LID before the manager does.
            hub.show(network);
            hub.link.carry(at.port, burst, network.now);
            network.keep_to_joined_rate(at, load);
        }
    }

    fn publish(&mut self, network: &mut Network) {
        self.links().for_each(Link::end_round);
        let (Some(hub), now) = (&mut self.hub, network.now) else {
            return;
        };
        let changes = network.far.changes;
        if self.changes_told != Some(changes) {
            self.changes_told = hub.show(network).then_some(changes);
        }
        let pacing = Pacing::at_any_rate(network.links.have_faults());
        if self.pacing_told != pacing && hub.link.tell(kind::PACING, 0, pacing.as_bytes(), now) {
            self.pacing_told = pacing;
        }
        let untold = network.nodes[0].card.chip.rules.since(self.rules_told);
        let tell = |broken: &&_| hub.link.tell(kind::RULE, 0, &rules::encode(broken), now);
        self.rules_told += untold.iter().take_while(tell).count();
    }

    fn jam(&self) -> Option<Jam> {
        if self.hub.as_ref()?.link.is_full() {
            return Some(Jam::Everywhere);
        }
        let mut lids = Vec::new();
        for (peer, _) in self.peers.iter().filter(|(_, link)| link.is_full()) {
            let paths = self.paths.iter().filter(|path| path.peer == *peer);
            lids.extend(paths.map(|path| path.lids));
        }
        (!lids.is_empty()).then_some(Jam::Towards(lids))
    }

    fn deadline(&self) -> Option<Duration> {
        self.all_links().filter_map(Link::deadline).min()
    }

    fn poll(&mut self) -> bool {
        self.links().any(Link::poll)
    }

    fn close(&mut self, network: &mut Network) {
        if let Some(hub) = self.hub.take() {
            network.unseat_far(hub.place);
        }
        self.introductions = None;
        self.peers.clear();
    }
}

impl Process for Member {
    fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        let hub = self.hub.iter_mut().map(|hub| &mut hub.link);
        hub.chain(self.peers.iter_mut().map(|(_, link)| link))
    }

    fn hear(&mut self, ready: RawFd, _: &mut Network) {
        if (self.introductions.as_ref()).is_some_and(|socket| socket.is(ready)) {
            self.meet_peers();
        }
    }
}
