//! `uhca mcast`: mckey's job, with its flags and its messages.

mod arguments;
mod report;
mod station;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use uhca::{Device, DeviceName};

use crate::signals::Signals;
pub use arguments::Arguments;
use report::Report;
use station::{BURST, Part, Station, terms};

use crate::cards::Cards;
use crate::ports::{self, wait_until_active};
use crate::remark;

/// As long as mckey gives the manager to route a group, which it may do after answering the join.
const ROUTING_TIME: Duration = Duration::from_secs(3);

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    // Nobody else can reach a private model, so it gets a second card for the receivers.
    let peer = Some(arguments.device.name()?).filter(|name| matches!(name, DeviceName::Model(_)));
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
    let report = Cards::with(
        &arguments.device,
        peer.as_ref(),
        &ports::options(arguments.wait),
        &arguments.model,
        job,
    )?;
    let printed = crate::print(if arguments.json {
        report.json().to_string()
    } else {
        report.table()
    })?;
    match report.failure() {
        Some(failure) => bail!(failure),
        None => Ok(printed),
    }
}

/// The sizes of the bursts that make up `count`, until Ctrl-C.
fn bursts(count: u32, signals: &Signals) -> impl Iterator<Item = u32> {
    let sizes = (0..count)
        .step_by(BURST as usize)
        .map(move |sent| BURST.min(count - sent));
    sizes.take_while(|_| !signals.is_interrupted())
}

fn one_end<'a>(
    arguments: &'a Arguments,
    device: &Device,
    port: u8,
    signals: &Signals,
) -> Result<Report<'a>> {
    let part = Part {
        sends: arguments.sender,
        send_only: arguments.send_only,
    };
    let parts = vec![part; arguments.connections as usize];
    let mut station = Station::join(arguments, device, terms(arguments, device, port)?, &parts)?;
    remark(&format!(
        "joined {}, with the LID {:#x}",
        station.group.mgid, station.group.path.dlid.0
    ));
    if part.sends {
        signals
            .slices(arguments.delay.unwrap_or(ROUTING_TIME))
            .for_each(std::thread::sleep);
        bursts(arguments.count, signals).try_for_each(|burst| station.send(arguments, burst))?;
    } else if arguments.count > 0 {
        station.receive(arguments.count, arguments.wait, signals)?;
    }
    Ok(report(
        arguments,
        device,
        [station],
        arguments.count,
        signals,
    ))
}

/// One sender, and on a second card the receivers. Among those is a send-only member, which the
/// packets reach, and which must still get none.
fn both_ends<'a>(
    arguments: &'a Arguments,
    [own, peer]: [&Device; 2],
    port: u8,
    signals: &Signals,
) -> Result<Report<'a>> {
    let (terms, send_only) = (terms(arguments, own, port)?, arguments.send_only);
    let mut sender = Station::join(
        arguments,
        own,
        terms,
        &[Part {
            sends: true,
            send_only,
        }],
    )?;
    let parts: Vec<Part> = (0..=arguments.connections)
        .map(|index| Part {
            sends: false,
            send_only: index == arguments.connections,
        })
        .collect();
    let mut receivers = Station::join(arguments, peer, terms.mgid(sender.group.mgid), &parts)?;
    signals
        .slices(arguments.delay.unwrap_or_default())
        .for_each(std::thread::sleep);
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
    stations: [Station; N],
    expected: u32,
    signals: &Signals,
) -> Report<'a> {
    Report {
        arguments,
        card: device.info().clone(),
        port: stations[0].port,
        group: stations[0].group,
        expected,
        tallies: stations.into_iter().flat_map(Station::leave).collect(),
        interrupted: signals.is_interrupted(),
    }
}
