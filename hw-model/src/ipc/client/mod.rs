//! A client, which is a process with a joined card: its links to the server and to each peer.

mod join;
mod peers;

use std::os::fd::RawFd;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::broken_rules;
use super::cable::Cable;
use super::counters::CardCounters;
use super::link::{IpcLink, LIFETIME};
use super::paths::{MAX_PATHS, Path};
use super::ping_pong::Packet;
use super::record::{self, RecordHead, kind};
use super::thread::Pollable;
use crate::card::earlier;
use crate::fabric::{IpcEndpoint, Network, Pacing, Polled, PortId};
use crate::fault::FaultSpec;
use crate::link::{Burst, FullLinks, Probe};
use peers::Peers;

/// How often QP1 is looked at while a MAD waits for it. No doorbell announces a receive.
const RECEIVE_POLL: Duration = Duration::from_millis(1);

pub struct Client {
    /// What messages call the fabric.
    name: String,
    /// `None` once the fabric is lost.
    server: Option<Cable>,
    peers: Peers,
    paths: Vec<Path>,
    /// The peer whose turn it is in this round.
    turn: usize,
    /// Since when the MADs that have come have found no receive.
    no_receive_since: Option<Duration>,
    /// When the MAD that waits is to be tried again.
    next_try: Option<Duration>,
    /// Where the last MAD ends on the link to the server.
    last_mad: u32,
    rules_sent: usize,
    /// The count of changes up to which the server knows our ports.
    changes_sent: Option<u64>,
    /// What the server knows of this process's own link faults.
    pacing_sent: Pacing,
}

impl Client {
    pub fn new(name: String, server: Cable, peers: Peers) -> Self {
        Self {
            name,
            server: Some(server),
            peers,
            paths: Vec::new(),
            turn: 0,
            no_receive_since: None,
            next_try: None,
            last_mad: 0,
            rules_sent: 0,
            changes_sent: None,
            pacing_sent: Pacing::default(),
        }
    }

    /// The next burst from the peer in turn, or from a later one.
    fn next_from_peers(&mut self, network: &mut Network, burst: &mut Burst) -> Option<PortId> {
        let server = self.server.as_ref()?;
        loop {
            let link = &mut self.peers.all.get_mut(self.turn)?.link;
            match link.next(burst) {
                Some(head) if head.kind == kind::BURST => {
                    link.note_received(burst);
                    return Some(server.end(head.port));
                }
                Some(head)
                    if head.kind == kind::PROBE
                        && server.take_probe(network, &head, &burst.payload).is_some() => {}
                Some(_) => link.mark_corrupt(),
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

    /// Handles a record from the server that is not a burst. `None` if it is invalid.
    fn handle_control(
        &mut self,
        network: &mut Network,
        head: &RecordHead,
        burst: &Burst,
    ) -> Option<()> {
        let server = self.server.as_mut()?;
        match head.kind {
            kind::PORT_STATUS => server.receive_status(network, head, &burst.payload)?,
            kind::PROBE => server.take_probe(network, head, &burst.payload)?,
            kind::PATHS => {
                let bytes = burst.payload.to_vec();
                let paths = bytes.chunks(size_of::<Path>()).take(MAX_PATHS);
                let paths = paths.map(|path| Path::read_from_bytes(path).ok());
                self.paths = paths.collect::<Option<_>>()?;
            }
            kind::PACING => {
                let pacing = Pacing::read_from_bytes(&burst.payload.to_vec()).ok()?;
                network.links.set_ipc_pacing(pacing);
            }
            kind::OPENED | kind::DIRECT | kind::LEFT => {
                let peer = record::serial(&burst.payload)?;
                self.peers
                    .handle_control(head.kind, peer, server, network.now);
                // What the peer has sent directly comes before the server's next record.
                self.turn = 0;
            }
            kind::FAULT => {
                let spec: FaultSpec = String::from_utf8(burst.payload.to_vec())
                    .ok()?
                    .parse()
                    .ok()?;
                network.inject(spec.moved_to(0));
            }
            kind::MARK => {}
            _ => return None,
        }
        Some(())
    }

    fn reap_closed(&mut self, network: &mut Network) {
        self.peers.all.retain(|peer| !peer.link.is_closed());
        if let Some(server) = self
            .server
            .as_ref()
            .filter(|server| server.link.is_closed())
        {
            let what = if server.link.is_corrupt() {
                "sent what no fabric sends"
            } else {
                "has ended"
            };
            network.ipc.disconnect_reason = Some(format!(
                "{} {what}, so the card's ports are down; start it again, and open the card again",
                self.name
            ));
            self.close(network);
        }
    }

    fn publish_counters(&self, network: &Network) {
        if let Some(server) = &self.server {
            (server.link.rings()).set_counters(&CardCounters::of(&network.nodes[0].card));
        }
    }

    fn all_links(&self) -> impl Iterator<Item = &IpcLink> {
        let server = self.server.iter().map(|server| &server.link);
        server.chain(self.peers.all.iter().map(|peer| &peer.link))
    }
}

impl IpcEndpoint for Client {
    fn is_quiet(&self) -> bool {
        self.all_links().all(IpcLink::is_quiet)
    }

    /// Reads the server's link first, and empties it last. So what a peer sent through the server,
    /// such as a DREQ, never overtakes the data that it sent before.
    fn begin_round(&mut self, now: Duration) {
        (self.turn, self.next_try) = (0, None);
        self.links().for_each(|link| link.begin_round(now));
    }

    fn next(&mut self, network: &mut Network, burst: &mut Burst) -> Option<PortId> {
        loop {
            if let Some(from) = self.next_from_peers(network, burst) {
                return Some(from);
            }
            let Some(head) = self.server.as_mut()?.link.next(burst) else {
                break;
            };
            if head.kind != kind::BURST {
                if self.handle_control(network, &head, burst).is_none() {
                    self.server.as_mut()?.link.mark_corrupt();
                }
            } else if burst.is_mad() && self.must_wait(network, head.port, burst) {
                self.server.as_mut()?.link.put_back();
            } else {
                return Some(self.server.as_ref()?.end(head.port));
            }
        }
        self.reap_closed(network);
        None
    }

    fn send_burst(&mut self, network: &mut Network, at: PortId, burst: &Burst) {
        let (Some(server), size) = (&mut self.server, burst.size()) else {
            return;
        };
        let path = (self.paths.iter()).find(|path| path.carries(at.port, burst, size));
        if let Some(path) = path
            && let Some(link) = self.peers.link_to(path.peer)
        {
            path.count(size, &server.link);
            link.ping_pong.sent(Packet::of(burst));
            link.send_burst(path.peer_port, burst, network.now);
        } else {
            // The server learns of a new LID before the SM does.
            server.send_status(network);
            server.link.send_burst(at.port, burst, network.now);
            if burst.is_mad() {
                self.last_mad = server.link.rings().write_position();
            }
            network.pace_to_server(at, size);
        }
    }

    fn send_probe(&mut self, network: &mut Network, at: PortId, probe: Probe) {
        let path = (self.paths.iter()).find(|path| path.leads(at.port, probe.dlid()));
        if let Some(path) = path
            && let Some(link) = self.peers.link_to(path.peer)
        {
            link.send_probe(path.peer_port, probe, network.now);
        } else if let Some(server) = &mut self.server {
            server.link.send_probe(at.port, probe, network.now);
        }
    }

    fn publish(&mut self, network: &mut Network) {
        self.links().for_each(IpcLink::end_round);
        let (Some(server), now) = (&mut self.server, network.now) else {
            return;
        };
        server.send_peer_records(now);
        self.peers.switch_to_direct(&mut server.link, now);
        let changes = network.ipc.changes;
        if self.changes_sent != Some(changes) {
            self.changes_sent = server.send_status(network).then_some(changes);
        }
        let pacing = Pacing::at_any_rate(network.links.have_faults());
        if self.pacing_sent != pacing
            && server
                .link
                .send_control(kind::PACING, 0, pacing.as_bytes(), now)
        {
            self.pacing_sent = pacing;
        }
        let unsent = network.nodes[0].card.res.rules.since(self.rules_sent);
        let link = &mut server.link;
        let send =
            |broken: &&_| link.send_control(kind::RULE, 0, &broken_rules::encode(broken), now);
        self.rules_sent += unsent.iter().take_while(send).count();
    }

    fn is_behind(&self) -> bool {
        (self.server.as_ref()).is_some_and(|server| server.link.rings().is_unread(self.last_mad))
    }

    fn full_links(&self) -> Option<FullLinks> {
        if self.server.as_ref()?.link.is_full() {
            return Some(FullLinks::Everywhere);
        }
        let mut full = (self.peers.all.iter().filter(|peer| peer.link.is_full())).peekable();
        full.peek()?;
        let mut lids = Vec::new();
        for peer in full {
            let paths = self.paths.iter().filter(|path| path.peer == peer.serial);
            lids.extend(paths.map(|path| path.lids));
        }
        (!lids.is_empty()).then_some(FullLinks::Towards(lids))
    }

    fn deadline(&self) -> Option<Duration> {
        let lifetime = self.all_links().filter_map(IpcLink::deadline).min();
        earlier(lifetime, self.next_try)
    }

    fn poll(&mut self) -> Polled {
        self.poll_links()
    }

    fn close(&mut self, network: &mut Network) {
        self.publish_counters(network);
        if let Some(server) = self.server.take() {
            network.vacate(server.place);
        }
        self.peers.close();
    }
}

impl Pollable for Client {
    fn links(&mut self) -> impl Iterator<Item = &mut IpcLink> {
        let server = self.server.iter_mut().map(|server| &mut server.link);
        server.chain(self.peers.all.iter_mut().map(|peer| &mut peer.link))
    }

    fn on_readable(&mut self, ready: RawFd, network: &mut Network) {
        if let Some(server) = &mut self.server {
            self.peers.on_readable(ready, server, network.now);
        }
    }

    fn before_sleep(&mut self, network: &Network) {
        self.publish_counters(network);
    }
}
