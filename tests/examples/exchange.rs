//! `exchange DEVICE`: our end of an RC exchange with `verbs-check exchange`, on stdin and stdout.
//!
//! Each end prints its endpoint and region as one line of numbers, and fills the region with a
//! pattern that depends on its LID. Once both have said `ready`, each writes, reads and sends one
//! message. When the peer's send has come, each compares its whole region, and says `verified`.

use std::io::stdin;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use uhca::{Access, Device, Endpoint, Lid, Mtu, Psn, Qp, QpOptions, Qpn, Remote};

const SLOT: usize = 128 << 10;
const OFFSET: usize = 5;
const LENGTH: usize = 100_003;
const MAX_WAIT: Duration = Duration::from_secs(20);

/// A message goes from the slot with its operation's number to the slot three further on.
#[derive(Clone, Copy)]
enum Operation {
    Write,
    Read,
    Send,
}

const OPERATIONS: [Operation; 3] = [Operation::Write, Operation::Read, Operation::Send];
const REGION: usize = 2 * OPERATIONS.len() * SLOT;

impl Operation {
    fn source(self) -> Range<usize> {
        message_in(self as usize)
    }

    fn target(self) -> Range<usize> {
        message_in(self as usize + OPERATIONS.len())
    }
}

fn message_in(slot: usize) -> Range<usize> {
    let start = slot * SLOT + OFFSET;
    start..start + LENGTH
}

fn pattern(lid: Lid) -> Vec<u8> {
    let first = u32::from(lid.0).wrapping_mul(REGION as u32);
    let byte = |position| (first.wrapping_add(position).wrapping_mul(2_654_435_761) >> 24) as u8;
    (0..REGION as u32).map(byte).collect()
}

fn say_and_listen(line: &str) -> Result<String> {
    println!("{line}");
    Ok(stdin().lines().next().context("the peer has gone")??)
}

fn barrier(word: &str) -> Result<()> {
    let heard = say_and_listen(word)?;
    ensure!(heard == word, "the peer said `{heard}`, not `{word}`");
    Ok(())
}

fn swap_endpoints(own: &Endpoint, Remote { address, rkey }: Remote) -> Result<(Endpoint, Remote)> {
    let (lid, qpn, psn, mtu) = (own.lid, own.qpn.get(), own.psn.get(), own.mtu.code());
    let depth = own.max_dest_rd_atomic;
    let heard = say_and_listen(&format!("{lid} {qpn} {psn} {mtu} {depth} {rkey} {address}"))?;
    let [lid, qpn, psn, mtu, depth, rkey, address] = heard.split(' ').collect::<Vec<_>>()[..]
    else {
        bail!("the peer introduced itself as `{heard}`");
    };
    let peer = Endpoint::default()
        .lid(Lid(lid.parse()?))
        .qpn(Qpn::new(qpn.parse()?))
        .psn(Psn::new(psn.parse()?))
        .mtu(Mtu::from_code(mtu.parse()?).context("the peer's MTU is unknown")?)
        .max_dest_rd_atomic(depth.parse()?);
    let (address, rkey) = (address.parse()?, rkey.parse()?);
    Ok((peer, Remote { address, rkey }))
}

fn main() -> Result<()> {
    let name = std::env::args().nth(1).context("usage: exchange DEVICE")?;
    let device = Device::open(&name)?;
    // Until an SM has found the port, it has no LID to give the peer.
    device.wait_until_active(1, MAX_WAIT)?;
    let pd = device.create_pd()?;
    let (mut sends, mut receives) = (device.create_cq(4)?, device.create_cq(4)?);
    let mut qp: Qp = pd.create_qp(&sends, &receives, &QpOptions::default())?;
    let region = pd.region(REGION, Access::REMOTE_READ | Access::REMOTE_WRITE)?;

    let own = qp.endpoint()?;
    let (peer, theirs) = swap_endpoints(&own, region.remote())?;
    let mut expected = pattern(own.lid);
    region.write(0, &expected)?;
    qp.connect(&peer)?;
    qp.post_receive(region.span(Operation::Send.target())?, 0)?;
    barrier("ready")?;

    let peers = pattern(peer.lid);
    for operation in OPERATIONS {
        let (source, target) = (operation.source(), operation.target());
        expected[target.clone()].copy_from_slice(&peers[source.clone()]);
        let far = |range: Range<usize>| theirs.offset(range.start as u64);
        let mut batch = qp.batch();
        match operation {
            Operation::Write => batch.write(region.span(source)?, far(target), 0),
            Operation::Read => batch.read(region.span(target)?, far(source), 0),
            Operation::Send => batch.send(region.span(source)?, 0),
        }?;
        batch.submit();
        sends.wait(MAX_WAIT)?.ok()?;
    }
    let received = receives.wait(MAX_WAIT)?.ok()?.bytes;
    ensure!(received as usize == LENGTH, "{received} bytes came");

    let mut actual = vec![0; REGION];
    region.read(0, &mut actual)?;
    if let Some(at) = (0..REGION).find(|&at| actual[at] != expected[at]) {
        bail!(
            "byte {at} is {:#04x}, not {:#04x}",
            actual[at],
            expected[at]
        );
    }
    barrier("verified")
}
