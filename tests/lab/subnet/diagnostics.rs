//! What infiniband-diags say of our nodes, against what those say of themselves.

use anyhow::{Context, Result, ensure};

use super::connections;
use super::linux_node::LinuxNode;
use super::peer::Peer;
use crate::harness::{Guest, Output};

pub fn show(guest: &mut Guest, linux: &LinuxNode, peer: &mut Peer) -> Result<()> {
    let title = |tool: &str| format!("{tool} on {} of our {}", linux.device, peer.card.name);
    let titles = ["ibnetdiscover", "smpquery", "saquery", "perfquery"].map(title);
    guest.check(&titles[0], |guest| listing(guest, linux, peer))?;
    guest.check(&titles[1], |guest| attributes(guest, linux, peer))?;
    guest.check(&titles[2], |guest| records(guest, linux, peer))?;
    guest.check(&titles[3], |guest| counters(guest, linux, peer))
}

/// Checks that the SM of every peer is the one on `linux`.
pub fn follow_the_sm(guest: &mut Guest, linux: &LinuxNode, peers: &[Peer]) -> Result<()> {
    peers.iter().try_for_each(|peer| {
        let port = query(guest, linux, &format!("smpquery portinfo {} 1", peer.lid))?;
        shows(&port, &[("SMLid", &linux.lid), ("LinkState", &"Active")])
    })
}

/// Checks a table of the SA's that takes several datagrams.
pub fn list_records(guest: &mut Guest, linux: &[LinuxNode], peers: &[Peer]) -> Result<()> {
    let table = query(guest, &linux[0], "saquery NodeRecord")?;
    let ours = peers.iter().map(|peer| (peer.lid, peer.gid));
    for (lid, gid) in linux.iter().map(|at| (at.lid, at.gid)).chain(ours) {
        let (guid, lid) = (
            format!("{:#018x}", gid.to_bits() as u64),
            format!(".{lid}\n"),
        );
        let is_its = |record: &&str| {
            let has = |name: &str, value: &str| {
                let mut lines = record.split_inclusive('\n');
                lines.any(|line| line.trim_start().starts_with(name) && line.contains(value))
            };
            has("lid.", &lid) && has("port_guid.", &guid)
        };
        let count = table.stdout.split("NodeRecord dump").filter(is_its).count();
        ensure!(count == 1, "{count} records of {guid}{table}");
    }
    Ok(())
}

fn listing(guest: &mut Guest, linux: &LinuxNode, peer: &Peer) -> Result<()> {
    let output = query(guest, linux, "ibnetdiscover")?;
    let head = format!("Ca\t{} \"H-{}\"", peer.card.ports, &peer.node_guid[2..]);
    let node = output
        .stdout
        .split("\n\n")
        .find(|node| node.contains(&head));
    let node = node.with_context(|| format!("no `{head}`{output}"))?;
    let port = format!("[1]({})", peer.port_guid.trim_start_matches(['0', 'x']));
    let is_cabled = |line: &str| {
        line.starts_with(&port)
            && line.contains("\"S-")
            && line.contains(&format!("# lid {} ", peer.lid))
    };
    ensure!(
        node.lines().any(is_cabled),
        "no {port} at LID {}{output}",
        peer.lid
    );
    ensure!(output.stderr.is_empty(), "it complained{output}");
    Ok(())
}

fn attributes(guest: &mut Guest, linux: &LinuxNode, peer: &Peer) -> Result<()> {
    let lid = peer.lid;
    let device_id = peer.card.pci_id.replace("15b3:", "0x");
    let node = query(guest, linux, &format!("smpquery nodeinfo {lid}"))?;
    shows(
        &node,
        &[
            ("NodeType", &"Channel Adapter"),
            ("NumPorts", &peer.card.ports),
            ("Guid", &peer.node_guid),
            ("PortGuid", &peer.port_guid),
            ("DevId", &device_id),
        ],
    )?;
    let port = query(guest, linux, &format!("smpquery portinfo {lid} 1"))?;
    shows(
        &port,
        &[
            ("Lid", &lid),
            ("GidPrefix", &"0xfe80000000000000"),
            ("LinkState", &"Active"),
            ("PhysLinkState", &"LinkUp"),
        ],
    )
}

fn records(guest: &mut Guest, linux: &LinuxNode, peer: &Peer) -> Result<()> {
    let lid = peer.lid;
    let node = query(guest, linux, &format!("saquery NodeRecord {lid}"))?;
    shows(
        &node,
        &[
            ("lid", &lid),
            ("node_guid", &peer.node_guid),
            ("port_guid", &peer.port_guid),
        ],
    )?;
    let ends = format!("saquery --sgid-to-dgid {}-{}", linux.gid, peer.gid);
    let path = query(guest, linux, &ends)?;
    shows(
        &path,
        &[("dgid", &peer.gid), ("dlid", &lid), ("slid", &linux.lid)],
    )
}

/// The port must count a connection's data, and not much more.
fn counters(guest: &mut Guest, linux: &LinuxNode, peer: &mut Peer) -> Result<()> {
    let lid = peer.lid;
    query(guest, linux, &format!("perfquery --Reset_only {lid} 1"))?;
    connections::ucmatose_client(guest, linux, peer)?;
    let counters = query(guest, linux, &format!("perfquery {lid} 1"))?;
    let words = 10 * Peer::MESSAGE_BYTES / 4;
    for name in ["PortXmitData", "PortRcvData"] {
        let count: u64 = field(&counters, name)?.parse()?;
        let is_near = (words..words + words / 4).contains(&count);
        ensure!(is_near, "{name} is not just over {words}{counters}");
    }
    shows(
        &counters,
        &[("PortRcvErrors", &0), ("PortXmitDiscards", &0)],
    )
}

fn query(guest: &mut Guest, linux: &LinuxNode, command: &str) -> Result<Output> {
    // Their own time-out, of a second, is too short for an emulator on a busy host.
    guest.succeed(&format!("{command} -C {} -P 1 -t 10000", linux.device))
}

/// The value in a line such as `Name:....value`.
fn field<'a>(output: &'a Output, name: &str) -> Result<&'a str> {
    let value = |line: &'a str| {
        let rest = line.trim().strip_prefix(name)?.trim_start_matches(':');
        Some(rest.strip_prefix('.')?.trim_start_matches('.'))
    };
    let value = output.stdout.lines().find_map(value);
    value.with_context(|| format!("no {name}{output}"))
}

fn shows(output: &Output, fields: &[(&str, &dyn ToString)]) -> Result<()> {
    for (name, expected) in fields {
        let expected = expected.to_string();
        ensure!(
            field(output, name)? == expected,
            "{name} is not {expected}{output}"
        );
    }
    Ok(())
}
