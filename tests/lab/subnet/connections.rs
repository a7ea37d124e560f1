//! rdma_cm's own test programs, with each other and with our connection manager.

use anyhow::{Result, ensure};

use super::peer::Peer;
use super::station::Station;
use crate::harness::{Guest, Job, Output};

const UCMATOSE_PORT: u16 = 7471;
/// `rping`'s and `udaddy`'s.
const OTHER_PORT: u16 = 7174;

/// `rping` reads and writes its messages, and with `-V` compares them.
pub fn between_stations(guest: &mut Guest, [first, second]: &[Station; 2]) -> Result<()> {
    for (server, client) in [(first, second), (second, first)] {
        let title = format!("rping, {} to {}", client.device, server.device);
        guest.check(&title, |guest| {
            let rping = format!("rping -a {} -C 10 -S 200 -V -v", server.ip);
            let job = serve(guest, server, &format!("{rping} -s"), OTHER_PORT)?;
            let client = guest.succeed(&client.command(&format!("{rping} -c")))?;
            for end in [client, guest.wait(job)?] {
                let pings = end.stdout.matches("ping data: rdma-ping-").count();
                ensure!(end.status == 0 && pings == 10, "not 10 pings{end}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn with_peer(guest: &mut Guest, station: &Station, peer: &mut Peer) -> Result<()> {
    let ends = format!("{} and our {}", station.device, peer.card.name);
    let address = format!("{} {} {}", station.gid, Peer::IP, station.ip);
    let (connect, look_up) = (format!("connect {address}"), format!("look-up {address}"));

    guest.check(&format!("ucmatose as client, {ends}"), |guest| {
        ucmatose_client(guest, station, peer)?;
        let by_gid = format!("{} -f gid -b {} -s {}", ucmatose(), station.gid, peer.gid);
        client(
            guest,
            station,
            &by_gid,
            peer,
            "accept",
            &station.gid.to_string(),
        )
    })?;
    guest.check(&format!("ucmatose as server, {ends}"), |guest| {
        let job = serve(guest, station, &ucmatose(), UCMATOSE_PORT)?;
        played(peer.ask(&connect)?, "")?;
        completed(&guest.wait(job)?)
    })?;
    guest.check(&format!("udaddy as both, {ends}"), |guest| {
        let (udaddy, addresses) = (format!("udaddy -s {}", Peer::IP), ip_header(station));
        client(guest, station, &udaddy, peer, "answer", &addresses)?;
        let job = serve(guest, station, "udaddy", OTHER_PORT)?;
        played(peer.ask(&look_up)?, "")?;
        completed(&guest.wait(job)?)
    })?;
    guest.check(&format!("nobody listens, {ends}"), |guest| {
        for command in [&connect, &look_up] {
            let line = peer.ask(command)?;
            ensure!(
                line.contains("nothing there listens"),
                "our node said `{line}`"
            );
        }
        for (program, event) in [
            ("ucmatose", "REJECTED, error: 8"),
            ("udaddy", "UNREACHABLE, error: 1"),
        ] {
            let output = guest.run(&station.command(&format!("{program} -s {}", Peer::IP)))?;
            ensure!(output.stdout.contains(event), "no {event}{output}");
        }
        Ok(())
    })
}

pub fn ucmatose_client(guest: &mut Guest, station: &Station, peer: &mut Peer) -> Result<()> {
    station.introduce(guest, peer)?;
    let command = format!("{} -s {}", ucmatose(), Peer::IP);
    client(
        guest,
        station,
        &command,
        peer,
        "accept",
        &ip_header(station),
    )
}

fn ucmatose() -> String {
    format!("ucmatose -S {}", Peer::MESSAGE_BYTES)
}

/// The addresses that a request from `station` has.
fn ip_header(station: &Station) -> String {
    format!("{} {}", station.ip, Peer::IP)
}

/// Runs a client against the `role` of our node, which must hear from `addresses`.
fn client(
    guest: &mut Guest,
    station: &Station,
    command: &str,
    peer: &mut Peer,
    role: &str,
    addresses: &str,
) -> Result<()> {
    peer.listen(role)?;
    let job = guest.start(&station.command(command))?;
    if let Err(error) = peer.outcome().and_then(|line| played(line, addresses)) {
        return Err(error.context(guest.kill(job)?.to_string()));
    }
    completed(&guest.wait(job)?)
}

/// Starts a server, and returns once it listens.
fn serve(guest: &mut Guest, station: &Station, command: &str, port: u16) -> Result<Job> {
    let job = guest.start(&station.command(command))?;
    guest.wait_until(&format!(
        "rdma resource show cm_id | grep -q 'LISTEN.*:{port} '"
    ))?;
    Ok(job)
}

fn played(line: String, addresses: &str) -> Result<()> {
    ensure!(
        line == format!("done {addresses}").trim_end(),
        "our node said `{line}`"
    );
    Ok(())
}

/// These programs all end alike.
pub fn completed(output: &Output) -> Result<()> {
    let is_done = output.status == 0 && output.stdout.contains("data transfers complete");
    ensure!(is_done, "it did not finish{output}");
    Ok(())
}
