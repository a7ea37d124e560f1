//! `uhca fabric`: a fabric for other processes and for QEMU, until a signal ends it.

use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use uhca_hw_model::{CardSpec, Fabric, FabricServer, PortCounters, Slot, VfioUserServer};

use crate::layout::Layout;
use crate::model_flags::ModelFlags;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the sockets go. A missing DIR is made, for its owner alone. Join with -d fabric:DIR
    #[arg(long)]
    dir: PathBuf,
    /// Serve a card to QEMU: sinai, arbel, connectx2, connectx3 or connectx3pro. Repeat for more;
    /// the n-th, from 0, is DIR/cardN.sock
    #[arg(long, value_name = "CARD", value_parser = card)]
    vfio_user: Vec<CardSpec>,
    #[command(flatten)]
    layout: Layout,
    #[command(flatten)]
    model: ModelFlags,
    /// At the end, print broken rules, counters and last commands as one JSON object. `ready` then
    /// goes to stderr
    #[arg(long)]
    json: bool,
}

pub fn card(name: &str) -> Result<CardSpec, String> {
    CardSpec::named(name).ok_or_else(|| {
        let names: Vec<&str> = CardSpec::all().map(|card| card.name).collect();
        format!(
            "there is no such model card; choose from {}",
            names.join(", ")
        )
    })
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments {
        dir,
        vfio_user,
        layout,
        model,
        json,
    } = arguments;
    let (pcap, fabric) = (&model.pcap, layout.build(vfio_user.len())?);
    let fabric = model.seed.into_iter().fold(fabric, Fabric::with_seed);
    model
        .faults(&vfio_user)?
        .into_iter()
        .for_each(|fault| fabric.inject(fault));
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot catch signals")?;
    let slots: Vec<Slot> = vfio_user
        .into_iter()
        .map(|card| fabric.add_card(card))
        .collect();
    // Before the capture: a second fabric must not replace the first one's file.
    let members = FabricServer::listen(&fabric, &dir)
        .with_context(|| format!("cannot run a fabric in {}", dir.display()))?;
    pcap.start(|file| fabric.start_capture(file))?;
    let listen = |(index, slot): (usize, &Slot)| {
        let path = dir.join(format!("card{index}.sock"));
        VfioUserServer::listen(slot.clone(), &path)
            .with_context(|| format!("cannot serve a card at {}", path.display()))
    };
    let servers: Vec<VfioUserServer> = slots
        .iter()
        .enumerate()
        .map(listen)
        .collect::<Result<_>>()?;
    match json {
        true => writeln!(stderr(), "ready")?,
        false => writeln!(stdout(), "ready")?,
    }
    signals.forever().next();
    drop((servers, members));

    let broken: Vec<String> = fabric
        .broken_rules()
        .iter()
        .map(ToString::to_string)
        .collect();
    if json {
        let cards: Vec<Value> = slots.iter().map(report).collect();
        writeln!(
            stdout(),
            "{}",
            json!({ "cards": cards, "broken_rules": broken })
        )?;
    } else {
        broken
            .iter()
            .try_for_each(|rule| writeln!(stdout(), "{rule}"))?;
    }
    pcap.check(fabric.finish_capture())?;
    Ok(if broken.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn report(slot: &Slot) -> Value {
    let counters = slot.counters();
    let commands: Vec<String> = slot
        .last_commands()
        .iter()
        .map(ToString::to_string)
        .collect();
    json!({
        "card": slot.spec().name,
        "last_commands": commands,
        "ports": (1..).map_while(|port| slot.port_counters(port)).map(port).collect::<Value>(),
        "counters": {
            "commands": counters.commands,
            "doorbells": counters.doorbells,
            "blueflame": counters.blueflame,
            "packets_sent": counters.packets_sent,
            "packets_received": counters.packets_received,
            "retransmissions": counters.retransmissions,
            "interrupts": counters.interrupts,
            "resets": counters.resets,
        },
    })
}

fn port(counters: PortCounters) -> Value {
    json!({
        "sent_packets": counters.sent_packets,
        "sent_words": counters.sent_words,
        "sent_multicast": counters.sent_multicast,
        "received_packets": counters.received_packets,
        "received_words": counters.received_words,
        "received_multicast": counters.received_multicast,
        "send_discards": counters.send_discards,
        "receive_errors": counters.receive_errors,
        "vl15_dropped": counters.vl15_dropped,
        "datagrams_dropped": counters.datagrams_dropped,
        "link_downs": counters.link_downs,
    })
}
