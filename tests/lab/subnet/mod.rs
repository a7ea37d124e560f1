//! Linux and our driver on one subnet, under opensm and under our own manager.

pub mod back_to_back;
mod connections;
mod diagnostics;
pub mod loads;
mod multicast;
mod opensm;
mod peer;
mod station;

use anyhow::{Result, ensure};

use crate::cards::{CONNECTX3, Card, SINAI};
use crate::harness::{Guest, Host, Machine, serve};
use crate::pair::{expect_active_ports, load_driver};
use peer::Peer;
use station::Station;

/// One of each family, the slower first. A group admits no port slower than its creator's.
const FAMILIES: [&Card; 2] = [SINAI, CONNECTX3];

/// Linux's cards, and two nodes that our driver runs on the host.
pub fn under_opensm() -> Result<()> {
    let machine = Machine {
        cards: &FAMILIES,
        unmanaged: true,
        ..Machine::default()
    };
    serve(&machine, |host| {
        let guest = &mut host.start(&machine)?;
        let devices = guest.check("ports stay in INIT", |guest| {
            let devices = load(guest)?;
            guest.wait_until("! grep -qv INIT /sys/class/infiniband/*/ports/*/state")?;
            Ok(devices)
        })?;
        // One node is there for its first sweep, and the other is plugged in after that.
        let early = Peer::start(host, SINAI)?;
        guest.check("opensm", |guest| opensm::start(guest, &devices[1]))?;
        let stations = bring_up(guest, &devices)?;
        let mut peers = guest.check("our nodes go active", |_| {
            Ok([early.active()?, Peer::start(host, CONNECTX3)?.active()?])
        })?;

        // Each tool first reads its card's P_Keys, a command for each, and InfiniHost has fewer.
        for peer in &mut peers {
            diagnostics::show(guest, &stations[0], peer)?;
        }
        // Nodes are about to leave, which it may notice in the middle of a sweep.
        guest.check("opensm's log", opensm::has_no_complaint)?;
        with_our_nodes(host, guest, &stations, &mut peers)?;

        guest.check("opensm on InfiniHost takes over", |guest| {
            opensm::stop(guest)?;
            opensm::start(guest, &devices[0])?;
            diagnostics::follow_the_manager(guest, &stations[0], &peers)?;
            opensm::has_no_complaint(guest)
        })
    })?;
    Ok(())
}

pub fn under_our_manager() -> Result<()> {
    let machine = Machine {
        cards: &FAMILIES,
        ..Machine::default()
    };
    serve(&machine, |host| {
        let guest = &mut host.start(&machine)?;
        loads::all_work(guest, &FAMILIES, 2)?;
        let devices = guest.check("load", load)?;
        let stations = bring_up(guest, &devices)?;
        connections::between_stations(guest, &stations)?;
        multicast::between_stations(guest, &stations)?;

        let [first, second] = FAMILIES.map(|card| Peer::start(host, card)?.active());
        let mut peers = [first?, second?];
        with_our_nodes(host, guest, &stations, &mut peers)?;

        guest.check("saquery lists every port", |guest| {
            diagnostics::list_records(guest, &stations, &peers)
        })?;
        guest.check("opensm takes over", |guest| {
            opensm::start(guest, &devices[0])?;
            diagnostics::follow_the_manager(guest, &stations[0], &peers)
        })
    })?;
    Ok(())
}

fn load(guest: &mut Guest) -> Result<[String; 2]> {
    guest.succeed("modprobe -a ib_umad rdma_ucm ib_ipoib")?;
    Ok([
        load_driver(guest, FAMILIES[0], 0)?,
        load_driver(guest, FAMILIES[1], 1)?,
    ])
}

fn bring_up(guest: &mut Guest, devices: &[String; 2]) -> Result<[Station; 2]> {
    guest.check("Linux's ports go active", |guest| {
        let mut cards = devices.iter().zip(FAMILIES);
        cards.try_for_each(|(device, card)| expect_active_ports(guest, device, card.ports))
    })?;
    guest.check("IPoIB pings", |guest| {
        let stations = [0, 1].map(|index| Station::new(guest, &devices[index], index));
        let [first, second] = stations;
        let (first, second) = (first?, second?);
        // The larger takes several packets.
        for (from, to, bytes) in [(&first, &second, 56), (&second, &first, 8000)] {
            let ping = format!("ping -A -c 3 -W 20 -s {bytes} {}", to.ip);
            let output = guest.succeed(&from.command(&ping))?;
            ensure!(output.stdout.contains("3 packets received"), "loss{output}");
        }
        Ok([first, second])
    })
}

/// What must work under either manager.
fn with_our_nodes(
    host: &Host,
    guest: &mut Guest,
    stations: &[Station; 2],
    peers: &mut [Peer; 2],
) -> Result<()> {
    for (station, peer) in stations.iter().zip(peers.iter_mut().rev()) {
        connections::with_peer(guest, station, peer)?;
    }
    multicast::to_mckey(host, guest, stations)?;
    multicast::from_mckey(host, guest, stations)
}
