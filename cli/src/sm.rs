//! `uhca sm`: the subnet manager on a card's port, until a signal ends it.

use std::process::ExitCode;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::value_parser;
use serde_json::{Value, json};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use uhca::subnet::{Event, Options, Role};
use uhca::{Device, Error, SmRole};

use crate::cards::{Cards, Choice, identity, label};
use crate::model_flags::ModelFlags;
use crate::{ports, print, remark};

/// As in opensm.
pub const SWEEP_SECONDS: u32 = 10;
/// The events that wait for a slow reader. The subnet does not wait: later ones go untold.
const UNTOLD: usize = 4096;
/// How soon a signal is noticed, and how soon a card's failure or a link's loss.
const LISTEN: Duration = Duration::from_millis(50);
const LOOK: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    device: Choice,
    /// The port whose subnet it manages
    #[arg(
        short = 'i',
        long,
        visible_alias = "port",
        value_name = "PORT",
        default_value_t = 1
    )]
    ib_port: u8,
    /// Seconds between sweeps of the subnet; 0 relies on traps alone
    #[arg(short, long, value_name = "SECONDS", default_value_t = SWEEP_SECONDS)]
    #[arg(value_parser = value_parser!(u32), allow_negative_numbers = true)]
    sweep: u32,
    #[command(flatten)]
    model: ModelFlags,
    /// Print each event as a JSON object on a line of its own
    #[arg(long)]
    json: bool,
}

/// Runs a manager in this process, until the role is dropped.
pub fn start(
    card: &Device,
    port: u8,
    sweep_seconds: u32,
    tell: impl FnMut(Event) + Send + 'static,
) -> Result<SmRole> {
    let mut options = Options::default();
    options.sweep_every = (sweep_seconds > 0).then(|| Duration::from_secs(sweep_seconds.into()));
    (card.manage_subnet(port, options, tell)).map_err(|error| ports::blame(card, error))
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot catch signals")?;
    let Arguments { device, model, .. } = arguments;
    let options = ports::options(Duration::ZERO);
    Cards::with(device, None, &options, model, |cards| {
        manage(arguments, &cards.own, &mut signals)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn manage(arguments: &Arguments, card: &Device, signals: &mut Signals) -> Result<()> {
    let number = arguments.ib_port;
    let (sender, events) = sync_channel(UNTOLD);
    let _role = start(card, number, arguments.sweep, move |event| {
        _ = sender.try_send(event)
    })?;
    let say = |text: String, object: Value| {
        print(if arguments.json {
            object.to_string()
        } else {
            text
        })
    };

    let (name, guid) = (
        format!("port {number} of {}", label(card.info())),
        card.port(number)?.guid,
    );
    let notice = arguments.device.model_notice(card.info());
    let notice = notice.map(|line| format!("{line}\n")).unwrap_or_default();
    say(
        format!("{notice}subnet manager on {name}, GUID {guid}"),
        json!({
            "event": "started", "device": identity(card.info()), "port": number,
            "guid": guid.to_string(),
        }),
    )?;
    let (mut looked, mut had_link) = (Instant::now(), true);
    while signals.pending().next().is_none() {
        if let Ok(event) = events.recv_timeout(LISTEN) {
            say(event.to_string(), object(event))?;
        }
        if looked.elapsed() >= LOOK {
            let has_link = match card.wait_until_active(number, Duration::ZERO) {
                Ok(_) | Err(Error::NoManager { .. }) => true,
                Err(Error::NoLink { .. }) => false,
                Err(error) => return Err(ports::blame(card, error)),
            };
            if had_link && !has_link {
                let why = ports::why_down(&card.port(number)?);
                remark(&format!("waiting for {name}: {why}"));
            }
            (looked, had_link) = (Instant::now(), has_link);
        }
    }
    Ok(())
}

fn object(event: Event) -> Value {
    let at = |event: &str, guid: uhca::Guid, lid: uhca::Lid| json!({ "event": event, "guid": guid.to_string(), "lid": lid.0 });
    match event {
        Event::Became(Role::Discovering) => json!({ "event": "discovering" }),
        Event::Became(Role::Master) => json!({ "event": "master" }),
        Event::Became(Role::StandingBack(other)) => {
            json!({ "event": "standing_back", "guid": other.to_string() })
        }
        Event::PortActive(guid, lid) => at("port_active", guid, lid),
        Event::SwitchFound(guid, lid) => at("switch_found", guid, lid),
        Event::Lost(guid, lid) => at("lost", guid, lid),
        Event::LeftOut(route, cause) => {
            json!({ "event": "left_out", "route": route.to_string(), "cause": cause.to_string() })
        }
        _ => json!({ "event": "other", "text": event.to_string() }),
    }
}
