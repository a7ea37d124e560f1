//! What will run: the arguments and perftest's defaults, held against the cards' limits.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use uhca::{Device, Gid, Limits, Mtu, Port, Span};

use super::Interrupted;
use super::arguments::Arguments;
use super::memory::ATOMIC_BYTES;
use super::test::{Connection, Metric, Operation, Side, Test};
use crate::cards::{Cards, label};
use crate::signals::Signals;
use crate::{WrongCall, ports};

/// Waits allow for a link, or an emulator, that is this slow.
const SLOWEST_BYTES_PER_SECOND: f64 = (16 << 20) as f64;
const SLOWEST_MESSAGES_PER_SECOND: f64 = 200.0;
/// As in perftest, a longer run has no peak, since finding it takes memory.
const MOST_ITERATIONS_WITH_PEAK: u64 = 20_000;
const MOST_MESSAGES_WITH_PEAK: u64 = 1 << 20;
/// perftest's small messages go round a buffer of this size, unless its pages are larger.
pub const CYCLE_BYTES: u32 = 4096;

pub struct Plan {
    pub test: Test,
    pub connection: Connection,
    /// The first card's port.
    pub port: Port,
    pub mtu: Mtu,
    pub level: u8,
    /// In rising order.
    pub sizes: Vec<u32>,
    pub length: Length,
    /// Untimed messages on each QP.
    pub warm_up: u64,
    pub bidirectional: bool,
    /// The server's multicast group.
    pub group: Option<Gid>,
    pub qps: u32,
    pub send_depth: u32,
    pub receive_depth: u32,
    /// Requests for each doorbell. It is at most `send_depth`.
    pub post_list: u32,
    /// Requests for each completion. It divides `post_list`, or is a multiple within `send_depth`.
    pub signal_every: u32,
    /// Messages up to this size travel inside their request.
    pub inline_bytes: u32,
    pub reads_in_flight: u32,
    pub ack_timeout: u8,
    pub srq: bool,
    pub events: bool,
    pub has_peak: bool,
    /// How long nothing may happen for.
    pub patience: Duration,
    /// Whether the far end is perftest, which takes part in no warm-up and no check of the data.
    pub against_perftest: bool,
    /// The least memory that the far end expects of us.
    pub cycle_bytes: u32,
}

/// How long each QP sends one size for.
#[derive(Clone, Copy)]
pub enum Length {
    Messages(u64),
    Time(Duration),
}

impl Length {
    pub fn messages(self) -> Option<u64> {
        match self {
            Self::Messages(count) => Some(count),
            Self::Time(_) => None,
        }
    }

    pub fn time(self) -> Option<Duration> {
        match self {
            Self::Messages(_) => None,
            Self::Time(time) => Some(time),
        }
    }
}

/// The smaller of the two cards' limits.
fn least(cards: &Cards, limit: impl Fn(&Limits) -> u32) -> u32 {
    let [near, far] = cards.ends().map(|card| limit(&card.info().limits));
    near.min(far)
}

/// What `flag` was given if that is within `most`, or else as much of `usual` as is.
fn within(flag: &str, given: Option<u32>, usual: u32, most: u32) -> Result<u32, WrongCall> {
    match given {
        Some(value) if value > most => Err(WrongCall(format!(
            "{flag} {value} is past what the card has room for; give {flag} {most} or less"
        ))),
        _ => Ok(given.unwrap_or(usual.min(most))),
    }
}

impl Plan {
    /// Refuses what the cards cannot do before it waits for their ports, so that it does so quickly.
    pub fn new(arguments: &Arguments, cards: &Cards, signals: &Signals) -> Result<Self> {
        let test = arguments.test;
        let longest = least(cards, |card| card.message_bytes).min(Span::MAX_BYTES);
        let sizes = sizes_within(arguments, longest, "the card's limit")?;
        let length = length(arguments);

        let has_both_ends = cards.peer.is_none() && !arguments.listen && arguments.host.is_none();
        let most_qps = least(cards, |card| card.qps) / if has_both_ends { 2 } else { 1 };
        let qps = within("-q", Some(arguments.qp), 1, most_qps)?;
        // All of an end's QPs share its CQs.
        let cq_share = least(cards, |card| card.cq_depth) / qps;
        let most_sends = least(cards, |card| card.send_depth).min(cq_share);
        let post_list = within("-l", Some(arguments.post_list), 1, most_sends)?;
        let usual_sends = match test.metric() {
            Metric::Bandwidth => post_list.max(128),
            Metric::Latency => 1,
        };
        let send_depth = within("-t", arguments.tx_depth, usual_sends, most_sends)?;
        let signal_every = signal_every(arguments, &sizes, send_depth)?;
        let receive_depth = receive_depth(arguments, cards, cq_share)?;
        let inline_bytes = inline_bytes(arguments, cards)?;
        let most_reads = least(cards, |card| card.responder_depth);
        let reads_in_flight = within("-o", arguments.outs, most_reads, most_reads)?;

        let [near, far] = cards.ends();
        let port = active_port(arguments, near, signals)?;
        let most_mtu = port.mtu.min(active_port(arguments, far, signals)?.mtu);
        let mtu = arguments.mtu.unwrap_or(most_mtu);
        within("-m", Some(mtu.bytes()), 0, most_mtu.bytes())?;
        let is_short = |count: u64| {
            count <= MOST_ITERATIONS_WITH_PEAK && count * u64::from(qps) <= MOST_MESSAGES_WITH_PEAK
        };
        let mut plan = Self {
            test,
            connection: arguments.connection(),
            port,
            mtu,
            level: arguments.sl,
            patience: Duration::from_secs(arguments.wait.max(1).into())
                + time_for(sizes.last().copied().unwrap_or(0)),
            sizes,
            length,
            warm_up: warm_up(arguments),
            bidirectional: arguments.bidirectional,
            group: arguments.mcg.then_some(arguments.mgid),
            qps,
            send_depth,
            receive_depth,
            post_list,
            signal_every,
            inline_bytes,
            reads_in_flight,
            ack_timeout: arguments.qp_timeout,
            srq: arguments.use_srq,
            events: arguments.events,
            has_peak: !arguments.no_peak && length.messages().is_some_and(is_short),
            against_perftest: false,
            cycle_bytes: CYCLE_BYTES,
        };
        plan.lower_mtu(arguments, mtu)?;
        Ok(plan)
    }

    pub fn lower_mtu(&mut self, arguments: &Arguments, mtu: Mtu) -> Result<()> {
        self.mtu = self.mtu.min(mtu);
        if self.connection == Connection::Ud {
            let limit = "the MTU, which limits a datagram";
            self.sizes = sizes_within(arguments, self.mtu.bytes(), limit)?;
        }
        Ok(())
    }

    pub fn expect_perftest(&mut self, cycle_bytes: u32) {
        (self.against_perftest, self.cycle_bytes) = (true, cycle_bytes);
        // It counts these, and would take a warm-up for part of the test.
        if self.counts_arrivals() {
            self.warm_up = 0;
        }
    }

    pub fn largest_size(&self) -> u32 {
        self.sizes.last().copied().unwrap_or(0)
    }

    pub fn is_two_way(&self) -> bool {
        self.bidirectional || self.test.is_ping_pong()
    }

    pub fn makes_requests(&self, side: Side) -> bool {
        side == Side::Client || self.is_two_way()
    }

    /// Whether a message's target notices it.
    pub fn counts_arrivals(&self) -> bool {
        self.test.operation() == Operation::Send || self.test.is_ping_pong()
    }

    /// Whether the card does all of a side's work.
    pub fn is_passive(&self, side: Side) -> bool {
        !self.makes_requests(side) && !self.counts_arrivals()
    }

    /// Who sends first. In perftest's test of write latency that is the server.
    pub fn leader(&self) -> Side {
        match self.test {
            Test::WriteLat => Side::Server,
            _ => Side::Client,
        }
    }

    pub fn may_lose(&self) -> bool {
        self.connection != Connection::Rc
    }

    /// The messages of one size that a side sends on all its QPs, where that is known beforehand.
    pub fn total(&self, length: Length) -> Option<u64> {
        Some(length.messages()?.saturating_mul(self.qps.into()))
    }

    /// Longer than all the sizes take together.
    pub fn longest_run(&self) -> Duration {
        let seconds = |&bytes: &u32| {
            let each = time_for(bytes).as_secs_f64() + 1.0 / SLOWEST_MESSAGES_PER_SECOND;
            let time = self.length.time().unwrap_or_default().as_secs_f64();
            time + each * self.total(self.length).unwrap_or(0) as f64
        };
        let run = Duration::try_from_secs_f64(self.sizes.iter().map(seconds).sum());
        self.patience.saturating_add(run.unwrap_or(Duration::MAX))
    }
}

/// What one message takes at the slowest.
pub fn time_for(bytes: u32) -> Duration {
    Duration::from_secs_f64(f64::from(bytes) / SLOWEST_BYTES_PER_SECOND)
}

/// What two ends must agree on, each as its user would give it.
pub fn terms(arguments: &Arguments) -> BTreeMap<String, String> {
    let switch = |flag: &str, on| format!("{}{flag}", if on { "" } else { "no " });
    let size = match arguments.all {
        true => "-a".into(),
        false => format!(
            "-s {}",
            arguments.size.unwrap_or(usual_size(arguments.test).into())
        ),
    };
    let length = match length(arguments) {
        Length::Messages(count) => format!("-n {count}"),
        Length::Time(time) => format!("-D {}", time.as_secs_f64()),
    };
    let warm_up = arguments.warm_up.map(|count| format!("--warm-up {count}"));
    let terms = [
        ("test", arguments.test.to_string()),
        ("transport", format!("-c {}", arguments.connection())),
        ("size", size),
        ("length", length),
        ("warm-up", warm_up.unwrap_or("no --warm-up".into())),
        ("number of QPs", format!("-q {}", arguments.qp)),
        ("direction", switch("-b", arguments.bidirectional)),
        ("use of multicast", switch("-g", arguments.mcg)),
    ];
    terms.map(|(name, term)| (name.into(), term)).into()
}

fn length(arguments: &Arguments) -> Length {
    let usual = if arguments.test == Test::WriteBw {
        5000
    } else {
        1000
    };
    (arguments.duration).map_or(
        Length::Messages(arguments.iters.unwrap_or(usual)),
        Length::Time,
    )
}

fn warm_up(arguments: &Arguments) -> u64 {
    let usual = arguments.iters.unwrap_or(u64::MAX).min(128);
    arguments.warm_up.unwrap_or(usual)
}

fn usual_size(test: Test) -> u32 {
    match test.metric() {
        _ if test.operation() == Operation::Atomic => ATOMIC_BYTES as u32,
        Metric::Bandwidth => 64 << 10,
        Metric::Latency => 2,
    }
}

fn sizes_within(arguments: &Arguments, most: u32, limit: &str) -> Result<Vec<u32>, WrongCall> {
    if arguments.all {
        let powers = (1..=23).map(|log| 1 << log);
        return Ok(powers.filter(|&bytes| bytes <= most).collect());
    }
    match arguments.size {
        Some(bytes) if bytes > most.into() => Err(WrongCall(format!(
            "a message of {bytes} bytes is past {limit}; give -s {most} or less"
        ))),
        Some(bytes) => Ok(vec![bytes as u32]),
        None => Ok(vec![usual_size(arguments.test).min(most)]),
    }
}

fn signal_every(arguments: &Arguments, sizes: &[u32], send_depth: u32) -> Result<u32> {
    let list = arguments.post_list;
    ensure!(
        list <= send_depth,
        WrongCall(format!(
            "a list of {list} does not fit in -t {send_depth}; raise -t, or lower -l"
        ))
    );
    let usual = match sizes {
        _ if arguments.test.metric() == Metric::Latency => 1,
        _ if list > 1 => list,
        [only] if *only > 8 << 10 && arguments.connection() != Connection::Ud => 1,
        _ => 100,
    };
    let every = arguments.cq_mod.unwrap_or(usual).min(send_depth);
    // Otherwise a queue could lack room for a list, with no completion to come.
    ensure!(
        every.is_multiple_of(list) || list.is_multiple_of(every),
        WrongCall(format!(
            "lists of {list} do not line up with a completion for each {every}; make one of -l \
             and -Q a multiple of the other, and no more than -t"
        ))
    );
    Ok(every)
}

fn receive_depth(arguments: &Arguments, cards: &Cards, cq_share: u32) -> Result<u32> {
    if arguments.test.operation() != Operation::Send {
        return Ok(1);
    }
    let (most, queues) = match arguments.use_srq {
        true => (least(cards, |card| card.srq_depth.min(card.cq_depth)), 1),
        false => (
            least(cards, |card| card.receive_depth).min(cq_share),
            arguments.qp,
        ),
    };
    // Nothing holds the sender back on UC and UD, so a receiver that falls behind loses messages.
    let usual = match (arguments.test, arguments.connection()) {
        (Test::SendBw, Connection::Uc | Connection::Ud) => (16_000 / queues).max(512),
        _ => 512,
    };
    Ok(within("-r", arguments.rx_depth, usual, most)?)
}

fn inline_bytes(arguments: &Arguments, cards: &Cards) -> Result<u32> {
    let own = cards.own.info();
    ensure!(
        !arguments.blueflame || own.limits.blueflame_inline_bytes.is_some(),
        WrongCall(format!(
            "{} has no BlueFlame, which came with ConnectX; leave --blueflame out",
            label(own)
        ))
    );
    let usual = match (arguments.test, arguments.connection()) {
        (test, _) if !test.is_ping_pong() => 0,
        (_, Connection::Ud) => 188,
        (Test::WriteLat, _) => 220,
        _ => 236,
    };
    let pushed = least(cards, |card| {
        (card.blueflame_inline_bytes.filter(|_| arguments.blueflame)).unwrap_or(usual)
    });
    let most = least(cards, |card| card.inline_bytes);
    Ok(within(
        "-I",
        arguments.inline_size,
        usual.min(pushed),
        most,
    )?)
}

fn active_port(arguments: &Arguments, card: &Device, signals: &Signals) -> Result<Port> {
    let without_manager = match arguments.sm {
        true => "`uhca sm` on the first card tells what the manager finds",
        false => "give --sm to run one in this process, or start opensm on the fabric",
    };
    let patience = Duration::from_secs(arguments.wait.into());
    ports::wait_unless(card, arguments.ib_port, patience, without_manager, || {
        ensure!(!signals.is_interrupted(), Interrupted);
        Ok(())
    })
}
