//! What will run: the arguments and perftest's defaults, held against the cards' limits.

use std::time::Duration;

use anyhow::{Result, ensure};
use uhca::{Device, Limits, Mtu, Port, Span};

use super::arguments::{Arguments, Connection, Metric, Operation, Test};
use super::patience::Patience;
use super::verb::ATOMIC_BYTES;
use crate::cards::{Cards, label};
use crate::{WrongCall, ports};

pub struct Plan {
    pub test: Test,
    pub port: u8,
    pub mtu: Mtu,
    /// In rising order.
    pub sizes: Vec<u32>,
    pub iterations: u64,
    pub send_depth: u32,
    pub receive_depth: u32,
    /// One request in this many asks for a completion. It is at most `send_depth`.
    pub signal_every: u32,
    /// Messages up to this size travel inside their request.
    pub inline_bytes: u32,
    /// Each loop starts with a copy of this.
    pub patience: Patience,
}

impl Plan {
    pub fn new(arguments: &Arguments, cards: &Cards) -> Result<Self> {
        let (test, ends) = (arguments.test, cards.ends());
        let [near, far] = ends.map(|card| card.info().limits);
        ensure!(
            !arguments.blueflame || near.blueflame_inline_bytes.is_some(),
            WrongCall(format!(
                "{} has no BlueFlame, which came with ConnectX; leave --blueflame out",
                label(cards.own.info())
            ))
        );
        // Before the wait for the ports, so that the refusal is quick.
        let longest = near
            .message_bytes
            .min(far.message_bytes)
            .min(Span::MAX_BYTES);
        let mut sizes = sizes_within(arguments, longest, "the card's limit")?;
        let near_port = active_port(arguments, ends[0])?;
        let mtu = near_port.mtu.min(active_port(arguments, ends[1])?.mtu);
        if arguments.connection == Connection::Ud {
            sizes = sizes_within(arguments, mtu.bytes(), "the MTU, which limits a datagram")?;
        }

        let send_depth = match test.metric() {
            Metric::Bandwidth => near.send_depth.min(far.send_depth).min(128),
            Metric::Latency => 1,
        };
        let signal_every = match sizes[..] {
            [only] if only > 8 << 10 => 1,
            _ => send_depth.min(100),
        };
        let iterations = if test == Test::WriteBw { 5000 } else { 1000 };
        let inline_room = |card: Limits| {
            let pushed = card.blueflame_inline_bytes.filter(|_| arguments.blueflame);
            card.inline_bytes.min(pushed.unwrap_or(u32::MAX))
        };
        let inline_bytes = inline_room(near).min(inline_room(far));
        Ok(Self {
            test,
            port: arguments.ib_port,
            mtu,
            patience: Patience::for_messages_of(sizes.last().copied().unwrap_or(0)),
            sizes,
            iterations: arguments.iters.unwrap_or(iterations),
            send_depth,
            receive_depth: near.receive_depth.min(far.receive_depth).min(512),
            signal_every,
            inline_bytes: inline_bytes.min(usual_inline_bytes(arguments)),
        })
    }

    pub fn largest_size(&self) -> usize {
        self.sizes.last().map_or(0, |&bytes| bytes as usize)
    }
}

fn sizes_within(arguments: &Arguments, most: u32, limit: &str) -> Result<Vec<u32>, WrongCall> {
    if arguments.all {
        let powers = (1..=23).map(|log| 1 << log);
        return Ok(powers.filter(|&bytes| bytes <= most).collect());
    }
    let test = arguments.test;
    Ok(vec![match (arguments.size, test.metric()) {
        (Some(bytes), _) if bytes > most.into() => {
            return Err(WrongCall(format!(
                "a message of {bytes} bytes is past {limit}; give -s {most} or less"
            )));
        }
        (Some(bytes), _) => bytes as u32,
        (None, _) if test.operation() == Operation::Atomic => ATOMIC_BYTES as u32,
        (None, Metric::Bandwidth) => most.min(64 << 10),
        (None, Metric::Latency) => 2,
    }])
}

fn usual_inline_bytes(arguments: &Arguments) -> u32 {
    match (arguments.test, arguments.connection) {
        (test, _) if !test.is_ping_pong() => 0,
        (_, Connection::Ud) => 188,
        (Test::WriteLat, _) => 220,
        _ => 236,
    }
}

fn active_port(arguments: &Arguments, card: &Device) -> Result<Port> {
    let without_manager = match arguments.sm {
        true => "`uhca sm` on the first card tells what the manager finds",
        false => "give --sm to run one in this process, or start opensm on the fabric",
    };
    let patience = Duration::from_secs(arguments.wait.into());
    ports::wait_until_active(card, arguments.ib_port, patience, without_manager)
}
