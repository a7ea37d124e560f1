//! What the command's output cannot show: what the card saw, and runs that go wrong.

use std::marker::PhantomData;
use std::time::Duration;

use clap::{Args, Command, FromArgMatches};
use uhca::model::{self, CardSpec, Fabric, LinkFaults, Slot};
use uhca::{Batch, Refused, Request};

use super::patience::Patience;
use super::verb::{Flow, Message};
use super::*;

/// A run between two ConnectX-3s, with the slot of the near one.
struct Run {
    arguments: Arguments,
    fabric: Fabric,
    slot: Slot,
    cards: Cards,
    plan: Plan,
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
            plan: Plan::new(&arguments, &cards)?,
            arguments,
            fabric,
            slot,
            cards,
        })
    }

    fn go(&self) -> Result<Vec<Row>> {
        sweep_for(&self.arguments)?(&self.plan, &self.cards)
    }
}

#[track_caller]
fn assert_fails(outcome: Result<Vec<Row>>, phrase: &str) {
    let error = format!("{:#}", outcome.err().expect("the run passed"));
    assert!(error.contains(phrase), "no `{phrase}` in: {error}");
}

#[test]
fn with_blueflame_every_request_is_pushed() -> Result<()> {
    for (test, requests) in [
        // A write test ends with a send.
        ("write-bw", 51),
        ("write-lat -s 220", 51),
        ("send-lat -s 236", 50),
        ("send-lat -c UD -s 180", 50),
        ("send-lat -c UD -s 188", 50),
        ("read-bw", 50),
        ("atomic-lat", 50),
    ] {
        for (flag, pushed) in [("", 0), (" --blueflame", requests)] {
            let run = Run::of(&format!("{test} -n 50{flag}"))?;
            run.go()?;
            assert_eq!(run.slot.counters().blueflame, pushed, "{test}{flag}");
        }
    }
    Ok(())
}

/// The verb `V`, on a card that moves the first message's bytes for every message.
struct Stuck<V>(PhantomData<V>);

impl<V: Verb<Rc>> Verb<Rc> for Stuck<V> {
    fn prepare(plan: &Plan, bytes: u32, near: &mut End<Rc>, far: &mut End<Rc>) -> Result<Flow> {
        V::prepare(plan, bytes, near, far)
    }

    fn stage(
        batch: &mut Batch<'_>,
        (): &(),
        message: &Message,
        request: Request,
    ) -> Result<(), Refused> {
        V::stage(batch, &(), message, request)
    }

    fn check(plan: &Plan, flow: &Flow, near: &mut End<Rc>, far: &mut End<Rc>) -> Result<()> {
        V::check(plan, flow, near, far)
    }

    fn post(near: &mut End<Rc>, flow: &Flow, number: u64, signalled: bool) -> Result<()> {
        let mut batch = near.qp.batch();
        V::stage(
            &mut batch,
            &(),
            flow.message(0),
            Request::new(number).signalled(signalled),
        )?;
        batch.submit();
        Ok(())
    }
}

#[test]
fn stale_bytes_fail_the_run() -> Result<()> {
    for (test, stuck) in [
        ("write-bw", sweep::<Rc, Stuck<Write>> as Sweep),
        ("send-bw", sweep::<Rc, Stuck<Send>>),
        ("send-lat", sweep::<Rc, Stuck<Send>>),
        ("read-lat", sweep::<Rc, Stuck<Read>>),
    ] {
        let run = Run::of(&format!("{test} -n 10"))?;
        assert_fails(stuck(&run.plan, &run.cards), "wrong data arrived");
    }
    Ok(())
}

#[test]
fn an_atomic_that_runs_twice_fails_the_run() -> Result<()> {
    let Run { plan, cards, .. } = &Run::of("atomic-lat -n 10")?;
    let [mut near, mut far] = End::pair(plan, cards.ends())?;
    let flow = FetchAdd::prepare(plan, 8, &mut near, &mut far)?;
    for passes in [true, false] {
        latency::round_trips::<Rc, FetchAdd>(plan, &flow, &mut near)?;
        assert_eq!(
            FetchAdd::check(plan, &flow, &mut near, &mut far).is_ok(),
            passes
        );
    }
    Ok(())
}

fn on_a_dead_link(words: &str) -> Result<Run> {
    let (run, mut faults) = (Run::of(words)?, LinkFaults::default());
    faults.drop = 1.0;
    run.fabric.set_link_faults(faults);
    Ok(run)
}

#[test]
fn a_lost_message_ends_the_run() -> Result<()> {
    for test in [
        "send-bw -c UD",
        "send-lat -c UC",
        "write-bw -c UC",
        "write-lat -c UC",
    ] {
        let mut run = on_a_dead_link(&format!("{test} -s 8 -n 10"))?;
        run.plan.patience = Patience::of(Duration::from_millis(10));
        assert_fails(run.go(), "nothing happened for 10ms");
    }
    Ok(())
}

#[test]
fn a_failed_request_is_named() -> Result<()> {
    for test in ["write-bw", "write-lat", "send-lat", "read-lat"] {
        let run = on_a_dead_link(&format!("{test} -s 8 -n 10"))?;
        assert_fails(run.go(), "transport retries exceeded");
    }
    Ok(())
}
