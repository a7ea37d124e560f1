//! rdma_cm's own test programs, with each other and with our CM.

use anyhow::{Result, ensure};

use super::linux_node::LinuxNode;
use super::peer::Peer;
use crate::harness::{Guest, Job, Output};

const UCMATOSE_PORT: u16 = 7471;
/// `rping`'s and `udaddy`'s.
const OTHER_PORT: u16 = 7174;

/// `rping` reads and writes its messages, and with `-V` compares them.
pub fn between_linux_nodes(guest: &mut Guest, [first, second]: &[LinuxNode; 2]) -> Result<()> {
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

pub fn with_peer(guest: &mut Guest, linux: &LinuxNode, peer: &mut Peer) -> Result<()> {
    let ends = format!("{} and our {}", linux.device, peer.card.name);
    let address = format!("{} {} {}", linux.gid, Peer::IP, linux.ip);
    let (connect, look_up) = (format!("connect {address}"), format!("look-up {address}"));

    guest.check(&format!("ucmatose as client, {ends}"), |guest| {
        ucmatose_client(guest, linux, peer)?;
        let by_gid = format!("{} -f gid -b {} -s {}", ucmatose(), linux.gid, peer.gid);
        client(
            guest,
            linux,
            &by_gid,
            peer,
            "accept",
            &linux.gid.to_string(),
        )
    })?;
    guest.check(&format!("ucmatose as server, {ends}"), |guest| {
        let job = serve(guest, linux, &ucmatose(), UCMATOSE_PORT)?;
        expect_done(peer.ask(&connect)?, "")?;
        completed(&guest.wait(job)?)
    })?;
    guest.check(&format!("udaddy as both, {ends}"), |guest| {
        let (udaddy, addresses) = (format!("udaddy -s {}", Peer::IP), ip_header(linux));
        client(guest, linux, &udaddy, peer, "answer", &addresses)?;
        let job = serve(guest, linux, "udaddy", OTHER_PORT)?;
        expect_done(peer.ask(&look_up)?, "")?;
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
            let output = guest.run(&linux.command(&format!("{program} -s {}", Peer::IP)))?;
            ensure!(output.stdout.contains(event), "no {event}{output}");
        }
        Ok(())
    })
}

pub fn ucmatose_client(guest: &mut Guest, linux: &LinuxNode, peer: &mut Peer) -> Result<()> {
    linux.add_neighbour(guest, peer)?;
    let command = format!("{} -s {}", ucmatose(), Peer::IP);
    client(guest, linux, &command, peer, "accept", &ip_header(linux))
}

fn ucmatose() -> String {
    format!("ucmatose -S {}", Peer::MESSAGE_BYTES)
}

/// The addresses that a request from `linux` has.
fn ip_header(linux: &LinuxNode) -> String {
    format!("{} {}", linux.ip, Peer::IP)
}

/// Runs a client against the `role` of our node, which must hear from `addresses`.
fn client(
    guest: &mut Guest,
    linux: &LinuxNode,
    command: &str,
    peer: &mut Peer,
    role: &str,
    addresses: &str,
) -> Result<()> {
    peer.listen(role)?;
    let job = guest.start(&linux.command(command))?;
    if let Err(error) = peer.outcome().and_then(|line| expect_done(line, addresses)) {
        return Err(error.context(guest.kill(job)?.to_string()));
    }
    completed(&guest.wait(job)?)
}

/// Starts a server, and returns once it listens.
fn serve(guest: &mut Guest, linux: &LinuxNode, command: &str, port: u16) -> Result<Job> {
    let job = guest.start(&linux.command(command))?;
    guest.wait_until(&format!(
        "rdma resource show cm_id | grep -q 'LISTEN.*:{port} '"
    ))?;
    Ok(job)
}

fn expect_done(line: String, addresses: &str) -> Result<()> {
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
