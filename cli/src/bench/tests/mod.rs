//! What the command's output cannot show: what the card saw, virtual time, and wrong data.

mod arithmetic;
mod data;
mod losses;
mod requests;
mod sleeping;

use clap::{Args, Command, FromArgMatches};
use serde_json::Value;
use uhca::model::{self, CardSpec, Fabric, Slot};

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
    fn sped_up(self, speed: u32) -> Self {
        let clock = Clock::Model(self.fabric.clone(), speed);
        Self { clock, ..self }
    }

    fn go(&self) -> Result<Value> {
        self.go_with(opener_for(&self.arguments)?)
    }

    fn go_with(&self, opener: Opener) -> Result<Value> {
        Ok(self.result(self.rows(opener)?))
    }

    fn rows(&self, opener: Opener) -> Result<Vec<Row>> {
        let runner = &mut Runner::new(Peer::Local, Signals::default(), true, 1)?;
        let (arguments, cards, plan) = (&self.arguments, &self.cards, &self.plan);
        Ok(measure(arguments, cards, plan, opener, &self.clock, runner)?.0)
    }

    /// The first row, as `--json` gives it.
    fn result(&self, rows: Vec<Row>) -> Value {
        self.report(rows)["results"][0].take()
    }

    fn report(&self, rows: Vec<Row>) -> Value {
        let report = Report {
            arguments: &self.arguments,
            cards: &self.cards,
            plan: &self.plan,
            peer: &Peer::Local,
            clock_cost: Duration::ZERO,
            rows,
            interrupted: false,
        };
        report.json()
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
