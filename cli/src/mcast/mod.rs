//! `uhca mcast`: mckey's job, with its flags and its messages.

mod arguments;
mod qps;
mod report;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use uhca::{Device, DeviceName, JoinState};

pub use arguments::Arguments;
use qps::{BURST, QpSet, Role, join_options};
use report::Report;

use crate::cards::Cards;
use crate::output::{print, remark};
use crate::ports::{self, wait_until_active};
use crate::signals::Signals;

/// As long as mckey gives the SM to route a group, which it may do after answering the join.
const ROUTING_TIME: Duration = Duration::from_secs(3);

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (device, options) = (&arguments.device, ports::options(arguments.wait));
    // Nobody else can reach a private model, so it gets a second card for the receivers.
    let peer = Some(device.name()?).filter(|name| matches!(name, DeviceName::Model(_)));
    let job = |cards: &Cards| {
        let port = arguments.port(&cards.own)?;
        for device in cards.ends() {
            wait_until_active(device, port, arguments.wait, "run `uhca sm` or opensm")?;
        }
        // Only from here on would a signal cost a report.
        let signals = Signals::catch()?;
        match &cards.peer {
            Some(peer) => both_ends(arguments, [&cards.own, peer], port, &signals),
            None => one_end(arguments, &cards.own, port, &signals),
        }
    };
    let report = Cards::with(device, peer.as_ref(), &options, &arguments.model, job)?;
    let printed = match arguments.json {
        true => print(report.json().to_string())?,
        false => print(report.table())?,
    };
    match report.failure() {
        Some(failure) => bail!(failure),
        None => Ok(printed),
    }
}

/// The sizes of the bursts that make up `count`, until Ctrl-C.
fn bursts(count: u32, signals: &Signals) -> impl Iterator<Item = u32> {
    let starts = (0..count).step_by(BURST as usize);
    let sizes = starts.map(move |sent| BURST.min(count - sent));
    sizes.take_while(|_| !signals.is_interrupted())
}

fn one_end<'a>(
    arguments: &'a Arguments,
    device: &Device,
    port: u8,
    signals: &Signals,
) -> Result<Report<'a>> {
    let role = match arguments.sender {
        true => Role::Sender,
        false => Role::Receiver,
    };
    let roles = vec![(role, arguments.join_state()); arguments.connections as usize];
    let options = join_options(arguments, device, port)?;
    let mut qps = QpSet::join(arguments, device, options, &roles)?;
    let (mgid, mlid) = (qps.group.mgid, qps.group.path.dlid.0);
    remark(&format!("joined {mgid}, with the LID {mlid:#x}"));
    let count = arguments.count;
    if arguments.sender {
        signals.sleep(arguments.delay.unwrap_or(ROUTING_TIME));
        bursts(count, signals).try_for_each(|burst| qps.send(arguments, burst))?;
    } else if count > 0 {
        qps.receive(count, arguments.wait, signals)?;
    }
    Ok(report(arguments, device, [qps], count, signals))
}

/// One sender, and on a second card the receivers. Among those is a send-only member, which the
/// packets reach, and which must still get none.
fn both_ends<'a>(
    arguments: &'a Arguments,
    [own, peer]: [&Device; 2],
    port: u8,
    signals: &Signals,
) -> Result<Report<'a>> {
    let options = join_options(arguments, own, port)?;
    let role = (Role::Sender, arguments.join_state());
    let mut sender = QpSet::join(arguments, own, options, &[role])?;
    let mut roles = vec![(Role::Receiver, JoinState::Full); arguments.connections as usize];
    roles.push((Role::Receiver, JoinState::SendOnlyFull));
    let mut receivers = QpSet::join(arguments, peer, options.mgid(sender.group.mgid), &roles)?;
    signals.sleep(arguments.delay.unwrap_or_default());
    let mut sent: u32 = 0;
    for burst in bursts(arguments.count, signals) {
        sender.send(arguments, burst)?;
        sent += burst;
        receivers.receive(sent, arguments.wait, signals)?;
    }
    Ok(report(arguments, own, [sender, receivers], sent, signals))
}

fn report<'a, const N: usize>(
    arguments: &'a Arguments,
    device: &Device,
    sets: [QpSet; N],
    expected: u32,
    signals: &Signals,
) -> Report<'a> {
    Report {
        arguments,
        card: device.info().clone(),
        port: sets[0].port,
        group: sets[0].group,
        expected,
        members: sets.into_iter().flat_map(QpSet::leave).collect(),
        interrupted: signals.is_interrupted(),
    }
}
