//! `uhca bench`: perftest's tests, with both ends on one thread.
//!
//! [`Arguments`] and the cards' limits give a [`Plan`]. For each of its sizes, one of three loops
//! times a [`Verb`] between two [`End`]s, and then the verb checks what arrived.

mod arguments;
mod bandwidth;
mod end;
mod latency;
mod patience;
mod pattern;
mod plan;
mod report;
mod verb;
mod wire;

use anyhow::{Context, Result};
use uhca::subnet::{Event, Role};
use uhca::{ManagerRole, Rc, Uc, Ud};

pub use arguments::{Arguments, size};
use arguments::{Connection, Metric, Operation};
use end::End;
use plan::Plan;
use report::{Figures, Report, Row};
use verb::{FetchAdd, Read, Send, Verb, Write};
use wire::Wire;

use crate::cards::Cards;
use crate::{WrongCall, remark, sm};

pub fn run(arguments: &Arguments) -> Result<String> {
    let sweep = sweep_for(arguments)?;
    arguments.check()?;
    let options = arguments.options();
    Cards::with(
        &arguments.device,
        arguments.peer.as_ref(),
        &options,
        &arguments.model,
        |cards| {
            let _role = arguments.sm.then(|| manage(arguments, cards)).transpose()?;
            let plan = Plan::new(arguments, cards)?;
            let report = Report {
                arguments,
                cards,
                rows: sweep(&plan, cards)?,
                plan,
            };
            Ok(if arguments.json {
                report.json().to_string()
            } else {
                report.table()
            })
        },
    )
}

/// Runs a manager that speaks only of what may spoil the run, or makes it needless.
fn manage(arguments: &Arguments, cards: &Cards) -> Result<ManagerRole> {
    sm::start(&cards.own, arguments.ib_port, sm::SWEEP_SECONDS, |event| {
        if matches!(
            event,
            Event::Became(Role::StandingBack(_)) | Event::LeftOut(..)
        ) {
            remark(&format!("--sm: {event}"));
        }
    })
}

type Sweep = fn(&Plan, &Cards) -> Result<Vec<Row>>;

/// Each pairing has loops of its own, so that they decide nothing that is known here.
fn sweep_for(arguments: &Arguments) -> Result<Sweep, WrongCall> {
    let (test, connection) = (arguments.test, arguments.connection);
    let only = |choices| {
        Err(WrongCall(format!(
            "there is no {test} on {connection}; give -c {choices}"
        )))
    };
    match (test.operation(), connection) {
        (Operation::Send, Connection::Rc) => Ok(sweep::<Rc, Send>),
        (Operation::Send, Connection::Uc) => Ok(sweep::<Uc, Send>),
        (Operation::Send, Connection::Ud) => Ok(sweep::<Ud, Send>),
        (Operation::Write, Connection::Rc) => Ok(sweep::<Rc, Write>),
        (Operation::Write, Connection::Uc) => Ok(sweep::<Uc, Write>),
        (Operation::Write, _) => only("RC or UC"),
        (Operation::Read, Connection::Rc) => Ok(sweep::<Rc, Read>),
        (Operation::Atomic, Connection::Rc) => Ok(sweep::<Rc, FetchAdd>),
        (Operation::Read | Operation::Atomic, _) => only("RC"),
    }
}

fn sweep<T: Wire, V: Verb<T>>(plan: &Plan, cards: &Cards) -> Result<Vec<Row>> {
    let [mut near, mut far] = End::pair(plan, cards.ends())?;
    let row = |&bytes: &u32| {
        let figures = measure::<T, V>(plan, bytes, &mut near, &mut far)
            .with_context(|| format!("{} failed at {bytes} bytes", plan.test))?;
        Ok(Row { bytes, figures })
    };
    plan.sizes.iter().map(row).collect()
}

fn measure<T: Wire, V: Verb<T>>(
    plan: &Plan,
    bytes: u32,
    near: &mut End<T>,
    far: &mut End<T>,
) -> Result<Figures> {
    let out = V::prepare(plan, bytes, near, far)?;
    let figures = if plan.test.is_ping_pong() {
        let back = V::prepare(plan, bytes, far, near)?;
        let latency = latency::ping_pong::<T, V>(plan, [&out, &back], near, far)?;
        V::check(plan, &back, far, near)?;
        Figures::Latency(latency)
    } else if plan.test.metric() == Metric::Latency {
        Figures::Latency(latency::round_trips::<T, V>(plan, &out, near)?)
    } else {
        Figures::Bandwidth(bandwidth::stream::<T, V>(plan, &out, near, far)?)
    };
    V::check(plan, &out, near, far)?;
    Ok(figures)
}

#[cfg(test)]
mod tests;
