//! What the command's output cannot show: what the card saw, virtual time, and wrong data.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::marker::PhantomData;

use clap::{Args, Command, FromArgMatches};
use serde_json::Value;
use uhca::model::{self, CardSpec, Fabric, Slot};
use uhca::{Batch, Refused, Request, Span};

use super::memory::Message;
use super::traffic::Tally;
use super::verb::Verb;
use super::wire::Route;
use super::*;

/// A run between two ConnectX-3s in virtual time, with the slot of the client's.
struct Run {
    arguments: Arguments,
    fabric: Fabric,
    slot: Slot,
    cards: Cards,
    plan: Plan,
    clock: Clock,
}

impl Run {
    fn of(words: &str) -> Result<Self> {
        let parser = Arguments::augment_args(Command::new("bench").no_binary_name(true));
        let arguments =
            Arguments::from_arg_matches(&parser.try_get_matches_from(words.split(' '))?)?;
        let fabric = Fabric::stepped();
        let slot = fabric.add_card(CardSpec::named("connectx3").unwrap());
        let cards = Cards {
            own: model::open(&slot, &arguments.options())?,
            peer: Some(fabric.open_with("connectx3", &arguments.options())?),
        };
        Ok(Self {
            plan: Plan::new(&arguments, &cards, &Signals::default())?,
            clock: Clock::Model(fabric.clone(), 1),
            arguments,
            fabric,
            slot,
            cards,
        })
    }

    fn on_link(self, faults: &str) -> Result<Self> {
        self.fabric.inject(format!("link:{faults}").parse()?);
        Ok(self)
    }

    /// The benchmark's clock runs this many times as fast as the fabric's.
    fn hurried(self, speed: u32) -> Self {
        Self {
            clock: Clock::Model(self.fabric.clone(), speed),
            ..self
        }
    }

    fn go(&self) -> Result<Value> {
        self.go_with(opener_for(&self.arguments)?)
    }

    fn go_with(&self, opener: Opener) -> Result<Value> {
        let watch = &mut Watch::new(Peer::Here, Signals::default(), true, 1)?;
        let (rows, _) = measure(
            &self.arguments,
            &self.cards,
            &self.plan,
            opener,
            &self.clock,
            watch,
        )?;
        Ok(self.result(rows))
    }

    /// The first row, as `--json` gives it.
    fn result(&self, rows: Vec<Row>) -> Value {
        let report = Report {
            arguments: &self.arguments,
            cards: &self.cards,
            plan: &self.plan,
            peer: &Peer::Here,
            clock_cost: Duration::ZERO,
            rows,
            interrupted: false,
        };
        report.json()["results"][0].take()
    }
}

#[track_caller]
fn assert_fails(outcome: Result<Value>, phrase: &str) {
    let error = format!("{:#}", outcome.expect_err("the run passed"));
    assert!(error.contains(phrase), "no `{phrase}` in: {error}");
}

#[track_caller]
fn assert_near(result: &Value, key: &str, expected: f64, tolerance: f64) {
    let found = result[key].as_f64().unwrap_or(f64::NAN);
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{key} is not {expected} in {result}"
    );
}

/// What the specification adds to each packet: LRH, BTH, ICRC and VCRC.
const PACKET_OVERHEAD: f64 = 8.0 + 12.0 + 4.0 + 2.0;

#[test]
fn bandwidth_is_the_rate_of_the_link() -> Result<()> {
    for (words, gbits, mtu, ways) in [
        ("write-bw", 8.0, 4096.0, 1.0),
        ("write-bw -m 256", 4.0, 256.0, 1.0),
        ("write-bw -q 4 -l 4 -t 8", 32.0, 4096.0, 1.0),
        ("write-bw -b -t 8", 8.0, 4096.0, 2.0),
        ("read-bw", 8.0, 4096.0, 1.0),
        ("send-bw", 16.0, 4096.0, 1.0),
        // These complete as they are queued, so only the receiver knows the rate.
        ("send-bw -c UC", 16.0, 4096.0, 1.0),
    ] {
        let run = Run::of(&format!("{words} -s 16K -n 200 --warm-up 2"))?;
        let run = run.on_link(&format!("rate={gbits}Gb/s,delay=1us"))?;
        let result = run.go()?;
        // Both ways, each link also has the acknowledgements, which have an AETH.
        let acknowledgement = (ways - 1.0) * (PACKET_OVERHEAD + 4.0);
        let payload = ways * gbits * mtu / (mtu + PACKET_OVERHEAD + acknowledgement);
        assert_near(&result, "gbit_per_s", payload, 0.01);
        assert_near(
            &result,
            "mib_per_s",
            payload * 1e9 / 8.0 / 1_048_576.0,
            0.01,
        );
        assert_near(&result, "mpps", payload * 1e3 / 8.0 / 16384.0, 0.01);
    }
    Ok(())
}

#[test]
fn a_window_of_requests_takes_a_round_trip() -> Result<()> {
    for words in [
        "write-bw -s 8 -t 4 -Q 4",
        "send-bw -s 8 -t 1 -q 4",
        "atomic-bw -o 4",
    ] {
        let run = Run::of(&format!("{words} -n 20 --warm-up 1"))?;
        let result = run.on_link("delay=200us")?.go()?;
        assert_near(&result, "mpps", 4.0 / 400.0, 0.01);
        assert_near(
            &result,
            "peak_mib_per_s",
            8.0 * 4.0 / 400e-6 / 1_048_576.0,
            0.01,
        );
    }
    Ok(())
}

#[test]
fn latency_is_the_delay_of_the_link_and_the_time_of_the_bytes() -> Result<()> {
    // At 1 Gb/s a byte takes 8 ns.
    let long = 0.008 * 16.0 * (4096.0 + PACKET_OVERHEAD);
    for (words, micros) in [
        ("write-lat", 400.0),
        ("send-lat", 400.0),
        ("send-lat -c UD", 400.0),
        ("read-lat", 800.0),
        ("atomic-lat", 800.0),
        ("write-lat -s 64K", 400.0 + long),
        ("read-lat -s 64K", 800.0 + long),
    ] {
        let run = Run::of(&format!("{words} -n 5 --warm-up 1"))?;
        let result = run.on_link("rate=1Gb/s,delay=400us")?.go()?;
        for key in ["min_us", "p50_us", "mean_us", "p99_9_us", "max_us"] {
            assert_near(&result, key, micros, 0.01);
        }
    }
    Ok(())
}

#[test]
fn totals_hold_for_a_week() -> Result<()> {
    const WEEK: u32 = 7 * 24 * 3600;
    // The loop itself, with a week passing in 30 ms of the link's.
    let run = Run::of(&format!("write-bw -D {WEEK} -t 2 --warm-up 0"))?;
    let result = run.on_link("rate=8Gb/s")?.hurried(20_000_000).go()?;
    let payload = 8.0 * 4096.0 / (4096.0 + PACKET_OVERHEAD);
    assert_near(&result, "gbit_per_s", payload / 20e6, 0.01);
    assert_near(
        &result,
        "iterations",
        payload * 1e9 / 8.0 / 65536.0 * 0.03024,
        0.02,
    );
    assert_eq!(result["peak_mib_per_s"], Value::Null);

    // The counts of a week at 56 Gb/s, whose bits are past what a float holds exactly.
    let run = Run::of(&format!("write-bw -s 64 -D {WEEK}"))?;
    let (sent, sending) = (
        u64::from(WEEK) * 109_375_000,
        Duration::from_secs(WEEK.into()),
    );
    let tallies = [
        Tally {
            sent,
            sending,
            ..Tally::default()
        },
        Tally::default(),
    ];
    let result = run.result(Vec::from_iter(Row::of(&run.plan, 64, tallies)));
    assert_eq!(result["iterations"], sent);
    assert_near(&result, "gbit_per_s", 56.0, 1e-12);
    assert_near(&result, "mpps", 109.375, 1e-12);
    Ok(())
}

#[test]
fn losses_are_those_of_the_link() -> Result<()> {
    for test in ["send-bw -c UD", "send-bw -c UC -q 2", "send-lat -c UD"] {
        let run = Run::of(&format!("{test} -s 8 -n 200 --warm-up 0"))?;
        let run = run.on_link("drop=10%")?.hurried(1000);
        let result = run.go()?;
        let [sent, received, lost] =
            ["sent", "received", "lost"].map(|key| result[key].as_u64().unwrap());
        assert_eq!(sent, received + lost);
        let dropped = run.slot.port_counters(1).unwrap().send_discards;
        assert!(dropped > 0);
        match test {
            // The server answers just what the client's link has not dropped.
            "send-lat -c UD" => assert_eq!(sent, 400 - dropped),
            _ => assert_eq!(lost, dropped),
        }
    }
    Ok(())
}

#[test]
fn a_late_answer_is_not_taken_for_the_next() -> Result<()> {
    for test in ["send-lat -c UD", "write-lat -c UC"] {
        // By the benchmark's clock an answer takes 600 ms, and the next message goes before that.
        let run = Run::of(&format!("{test} -n 8 --warm-up 0"))?;
        assert_fails(
            run.on_link("delay=300us")?.hurried(1000).go(),
            "no message was answered",
        );
    }
    Ok(())
}

#[test]
fn a_dead_link_gives_its_cause_and_no_figure() -> Result<()> {
    for (test, phrase) in [
        ("send-bw -c UD", "no message is known to have arrived"),
        ("write-bw -c UC", "no message is known to have arrived"),
        ("send-lat -c UC", "20 messages in a row got no answer"),
        ("write-lat -c UC", "20 messages in a row got no answer"),
        ("write-bw -u 5", "transport retries exceeded"),
        ("write-lat -u 5", "transport retries exceeded"),
        ("send-lat -u 5", "transport retries exceeded"),
        ("read-lat -u 5", "transport retries exceeded"),
        ("write-bw -u 0 --wait 2", "nothing happened for 2s"),
    ] {
        let run = Run::of(&format!("{test} -s 8 -n 30"))?;
        assert_fails(run.on_link("drop=100%")?.hurried(1000).go(), phrase);
    }
    Ok(())
}

#[test]
fn with_blueflame_every_request_is_pushed() -> Result<()> {
    for (test, requests) in [
        // It ends with a send.
        ("write-bw", 51),
        ("write-lat -s 220", 50),
        ("send-lat -s 236", 50),
        ("send-lat -c UD -s 180", 50),
        ("send-lat -c UD -s 188", 50),
        ("read-bw", 50),
        ("atomic-lat", 50),
    ] {
        for (flag, pushed) in [("", 0), (" --blueflame", requests)] {
            let run = Run::of(&format!("{test} -n 50 --warm-up 0{flag}"))?;
            run.go()?;
            assert_eq!(run.slot.counters().blueflame, pushed, "{test}{flag}");
        }
    }
    Ok(())
}

/// A read that counts the completions that it asks for.
struct Counted;

impl Verb<Rc> for Counted {
    fn stage(
        batch: &mut Batch<'_>,
        to: &Route<Rc>,
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        SIGNALLED.set(SIGNALLED.get() + u64::from(request == request.signalled(true)));
        Read::stage(batch, to, message, request)
    }
}

#[test]
fn the_card_sees_the_lists_and_completions_that_were_asked_for() -> Result<()> {
    let cost = |flags: &str, messages: u32| -> Result<[u64; 2]> {
        let run = Run::of(&format!("read-bw -s 8 -n {messages} {flags}"))?;
        let before = run.slot.counters();
        run.go_with(open::<Rc, Counted>)?;
        Ok([
            run.slot.counters().doorbells - before.doorbells,
            SIGNALLED.take(),
        ])
    };
    for (flags, more) in [
        ("-Q 1 --warm-up 0", [64, 64]),
        ("-Q 32 --warm-up 0", [64, 2]),
        ("-l 16 --warm-up 0", [4, 4]),
        ("-l 16 -Q 2 -q 3 --warm-up 0", [12, 96]),
        // The warm-up is as long as a short test.
        ("-l 16", [8, 8]),
    ] {
        let (short, long) = (cost(flags, 32)?, cost(flags, 96)?);
        assert_eq!([long[0] - short[0], long[1] - short[1]], more, "{flags}");
    }
    Ok(())
}

/// The verb `V`, on a card that moves a QP's first message's bytes for every message.
struct Stuck<V>(PhantomData<V>);

thread_local! {
    static SIGNALLED: Cell<u64> = Cell::default();
    static FIRST: RefCell<HashMap<*const Route<Rc>, (Span, u64)>> = RefCell::default();
}

impl<V: Verb<Rc>> Verb<Rc> for Stuck<V> {
    fn stage(
        batch: &mut Batch<'_>,
        to: &Route<Rc>,
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        let (local, offset) = FIRST
            .with_borrow_mut(|first| *first.entry(to).or_insert((message.local, message.offset)));
        V::stage(
            batch,
            to,
            &Message {
                local,
                offset,
                inline: None,
            },
            request,
        )
    }
}

/// An atomic that runs twice.
struct Twice;

impl Verb<Rc> for Twice {
    fn stage(
        batch: &mut Batch<'_>,
        to: &Route<Rc>,
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        batch.fetch_add(message.local, to.memory, 2, request)
    }
}

#[test]
fn wrong_data_fails_the_run() -> Result<()> {
    for (test, faulty) in [
        ("write-bw", open::<Rc, Stuck<Write>> as Opener),
        ("send-bw", open::<Rc, Stuck<Send>>),
        ("send-lat", open::<Rc, Stuck<Send>>),
        ("read-lat", open::<Rc, Stuck<Read>>),
        ("atomic-bw", open::<Rc, Twice>),
    ] {
        FIRST.take();
        let run = Run::of(&format!("{test} -n 10"))?;
        assert_fails(run.go_with(faulty), "wrong data arrived");
    }
    Ok(())
}
