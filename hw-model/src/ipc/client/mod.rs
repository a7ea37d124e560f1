//! A joined card's side of its links: one to the hub, and one to each peer.

mod join;
mod peers;

use std::os::fd::RawFd;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::broken_rules;
use super::cable::Cable;
use super::link::{LIFETIME, Link};
use super::paths::{MAX_PATHS, Path};
use super::record::{self, Head, kind};
use super::thread::Process;
use crate::card::earlier;
use crate::fabric::{End, Network, Outside, Pacing};
use crate::link::{Burst, Jam, Probe};
use peers::Peers;

/// How often QP1 is looked at while a MAD waits for it. No doorbell announces a receive.
const RECEIVE_POLL: Duration = Duration::from_millis(1);

pub struct Member {
    /// What messages call the fabric.
    name: String,
    /// `None` once the fabric is lost.
    hub: Option<Cable>,
    peers: Peers,
    paths: Vec<Path>,
    /// The peer whose turn it is in this round.
    turn: usize,
    /// Since when the MADs that have come have found no receive.
    no_receive_since: Option<Duration>,
    /// When the one that waits is to be tried again.
    next_try: Option<Duration>,
    /// Where the last MAD ends on the link to the hub.
    last_mad: u32,
    rules_told: usize,
    /// The count of changes up to which the hub knows our ports.
    changes_told: Option<u64>,
    /// What the hub knows of this process's own link faults.
    pacing_told: Pacing,
}

impl Member {
    pub fn new(name: String, hub: Cable, peers: Peers) -> Self {
        Self {
            name,
            hub: Some(hub),
            peers,
            paths: Vec::new(),
            turn: 0,
            no_receive_since: None,
            next_try: None,
            last_mad: 0,
            rules_told: 0,
            changes_told: None,
            pacing_told: Pacing::default(),
        }
    }

    /// The next burst from the peer in turn, or from a later one.
    fn next_from_peers(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        let hub = self.hub.as_ref()?;
        loop {
            let link = &mut self.peers.all.get_mut(self.turn)?.link;
            match link.next(burst) {
                Some(head) if head.kind == kind::BURST => return Some(hub.end(head.port)),
                Some(head)
                    if head.kind == kind::PROBE
                        && hub.take_probe(network, &head, &burst.payload).is_some() => {}
                Some(_) => link.condemn(),
                None => self.turn += 1,
            }
        }
    }

    /// Whether a MAD is to stay on the link until the driver has posted a receive. A process that
    /// has not run finds at once what came over a long time, and a kernel would have kept up.
    fn must_wait(&mut self, network: &mut Network, port: u8, mad: &Burst) -> bool {
        if mad.header.is_management() {
            return false;
        }
        let (now, lacks) = (network.now, network.nodes[0].card.lacks_mad_receive(port));
        self.no_receive_since = lacks.then(|| self.no_receive_since.unwrap_or(now));
        let waits = (self.no_receive_since).is_some_and(|since| now < since + LIFETIME);
        self.next_try = waits.then_some(now + RECEIVE_POLL);
        waits
    }

    /// Takes a record from the hub that is not a burst. `None` if it makes no sense.
    fn take_note(&mut self, network: &mut Network, head: &Head, burst: &Burst) -> Option<()> {
        let hub = self.hub.as_mut()?;
        match head.kind {
            kind::FACE => hub.see(network, head, &burst.payload)?,
            kind::PROBE => hub.take_probe(network, head, &burst.payload)?,
            kind::PATHS => {
                let bytes = burst.payload.to_vec();
                let paths = bytes.chunks(size_of::<Path>()).take(MAX_PATHS);
                let paths = paths.map(|path| Path::read_from_bytes(path).ok());
                self.paths = paths.collect::<Option<_>>()?;
            }
            kind::PACING => {
                let pacing = Pacing::read_from_bytes(&burst.payload.to_vec()).ok()?;
                network.links.set_far_pacing(pacing);
            }
            kind::OPENED | kind::DIRECT | kind::LEFT => {
                let peer = record::serial(&burst.payload)?;
                self.peers.take_note(head.kind, peer, hub, network.now);
                // What the peer has sent directly comes before the hub's next record.
                self.turn = 0;
            }
            _ => return None,
        }
        Some(())
    }

    fn see_off(&mut self, network: &mut Network) {
        self.peers.all.retain(|peer| !peer.link.is_over());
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
        hub.chain(self.peers.all.iter().map(|peer| &peer.link))
    }
}

impl Outside for Member {
    /// The hub's link is looked at first and emptied last. So what a peer sent through the hub,
    /// such as a disconnection, never overtakes the data that it sent before.
    fn begin_round(&mut self, now: Duration) {
        (self.turn, self.next_try) = (0, None);
        self.links().for_each(|link| link.begin_round(now));
    }

    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<End> {
        loop {
            if let Some(from) = self.next_from_peers(network, burst) {
                return Some(from);
            }
            let Some(head) = self.hub.as_mut()?.link.next(burst) else {
                break;
            };
            if head.kind != kind::BURST {
                if self.take_note(network, &head, burst).is_none() {
                    self.hub.as_mut()?.link.condemn();
                }
            } else if burst.is_mad() && self.must_wait(network, head.port, burst) {
                self.hub.as_mut()?.link.put_back();
            } else {
                return Some(self.hub.as_ref()?.end(head.port));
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
            && let Some(link) = self.peers.link_to(path.peer)
        {
            path.count(load, &hub.link);
            link.carry(path.peer_port, burst, network.now);
        } else {
            // The hub learns of a new LID before the manager does.
            hub.show(network);
            hub.link.carry(at.port, burst, network.now);
            if burst.is_mad() {
                self.last_mad = hub.link.rings().write_position();
            }
            network.keep_to_joined_rate(at, load);
        }
    }

    fn probe(&mut self, network: &mut Network, at: End, probe: Probe) {
        let path = (self.paths.iter()).find(|path| path.leads(at.port, probe.dlid()));
        if let Some(path) = path
            && let Some(link) = self.peers.link_to(path.peer)
        {
            link.probe(path.peer_port, probe, network.now);
        } else if let Some(hub) = &mut self.hub {
            hub.link.probe(at.port, probe, network.now);
        }
    }

    fn publish(&mut self, network: &mut Network) {
        self.links().for_each(Link::end_round);
        let (Some(hub), now) = (&mut self.hub, network.now) else {
            return;
        };
        hub.send_posted(now);
        self.peers.change_over(&mut hub.link, now);
        let changes = network.far.changes;
        if self.changes_told != Some(changes) {
            self.changes_told = hub.show(network).then_some(changes);
        }
        let pacing = Pacing::at_any_rate(network.links.have_faults());
        if self.pacing_told != pacing && hub.link.tell(kind::PACING, 0, pacing.as_bytes(), now) {
            self.pacing_told = pacing;
        }
        let untold = network.nodes[0].card.chip.rules.since(self.rules_told);
        let tell = |broken: &&_| {
            hub.link
                .tell(kind::RULE, 0, &broken_rules::encode(broken), now)
        };
        self.rules_told += untold.iter().take_while(tell).count();
    }

    fn is_behind(&self) -> bool {
        (self.hub.as_ref()).is_some_and(|hub| hub.link.rings().is_unread(self.last_mad))
    }

    fn jam(&self) -> Option<Jam> {
        if self.hub.as_ref()?.link.is_full() {
            return Some(Jam::Everywhere);
        }
        let mut lids = Vec::new();
        for peer in self.peers.all.iter().filter(|peer| peer.link.is_full()) {
            let paths = self.paths.iter().filter(|path| path.peer == peer.serial);
            lids.extend(paths.map(|path| path.lids));
        }
        (!lids.is_empty()).then_some(Jam::Towards(lids))
    }

    fn deadline(&self) -> Option<Duration> {
        let lifetime = self.all_links().filter_map(Link::deadline).min();
        earlier(lifetime, self.next_try)
    }

    fn poll(&mut self) -> bool {
        self.links().any(Link::poll)
    }

    fn close(&mut self, network: &mut Network) {
        if let Some(hub) = self.hub.take() {
            network.unseat_far(hub.place);
        }
        self.peers.close();
    }
}

impl Process for Member {
    fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        let hub = self.hub.iter_mut().map(|hub| &mut hub.link);
        hub.chain(self.peers.all.iter_mut().map(|peer| &mut peer.link))
    }

    fn hear(&mut self, ready: RawFd, network: &mut Network) {
        if let Some(hub) = &mut self.hub {
            self.peers.hear(ready, hub, network.now);
        }
    }
}
