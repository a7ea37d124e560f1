//! `uhca bench`: perftest's tests.
//!
//! [`Arguments`] and the cards' limits give a [`Plan`]. A [`Session`] runs it on one end, or on
//! both. An end's loops are the same whether its [`Peer`] is in this thread, another `uhca` or
//! perftest.

mod arguments;
mod clock;
mod cpu;
mod end;
mod kind;
mod peer;
mod plan;
mod report;
mod row;
mod session;
mod traffic;

use std::net::TcpListener;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use uhca::subnet::{SmEvent, SmState};
use uhca::{Rc, SmRole, Uc, Ud};

pub use arguments::{Arguments, with_advice};
use clock::Clock;
use end::verb::{FetchAdd, Read, Send, Write};
use end::{Opener, open};
use kind::{Connection, Operation, Side};
use peer::Peer;
use plan::Plan;
use report::Report;
use row::Row;
use session::{Runner, Session};

use crate::cards::Cards;
use crate::output::{UsageError, print, remark};
use crate::pcie;
use crate::signals::Signals;
use crate::{save, sm};

/// How long a test that is ending waits for outstanding messages.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Ctrl-C, at either end. What was measured until then is reported.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

impl Interrupted {
    /// As a shell gives for a program that Ctrl-C has ended.
    const STATUS: u8 = 130;
}

/// What a test leaves to be written, once its cards have closed.
struct Output {
    text: String,
    plot: Option<Result<String>>,
    interrupted: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    arguments.check()?;
    let opener = opener_for(arguments)?;
    arguments.cpu.map(cpu::check).transpose()?;
    let listener = arguments.listen.then(|| peer::listen(arguments));
    let listener = listener.transpose()?;
    let signals = Signals::catch()?;
    let output = Cards::with(
        &arguments.device,
        arguments.peer.as_ref(),
        &arguments.options(),
        &arguments.model,
        |cards| test_on(cards, arguments, opener, listener, signals),
    );
    let output = match output {
        Err(error) if error.is::<Interrupted>() => return Ok(Interrupted::STATUS.into()),
        output => output?,
    };

    // The figures come first, so that a plot that cannot be saved does not cost them.
    let status = print(output.text)?;
    if let Some((file, svg)) = arguments.plot.as_ref().zip(output.plot) {
        save::replace(file, svg?.as_bytes())
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(match output.interrupted {
        true => Interrupted::STATUS.into(),
        false => status,
    })
}

fn test_on(
    cards: &Cards,
    arguments: &Arguments,
    opener: Opener,
    listener: Option<TcpListener>,
    signals: Signals,
) -> Result<Output> {
    let _role = arguments
        .sm
        .then(|| start_sm(arguments, cards))
        .transpose()?;
    let (card, mut plan) = (cards.own.info(), Plan::new(arguments, cards, &signals)?);
    for warning in pcie::warnings(card.pcie, &[plan.port]) {
        remark(&warning);
    }
    let peer = Peer::connect(arguments, listener, &mut plan, &signals)?;
    arguments.cpu.map(cpu::pin).transpose()?;

    let clock = Clock::start();
    let mut runner = Runner::new(peer, signals, card.address.is_none(), plan.sizes.len())?;
    let (rows, interrupted) = measure(arguments, cards, &plan, opener, &clock, &mut runner)?;
    let has_plot = arguments.plot.is_some() && !(interrupted && rows.is_empty());
    let report = Report {
        arguments,
        cards,
        plan: &plan,
        peer: &runner.peer,
        clock_cost: clock.cost(),
        rows,
        interrupted,
    };
    Ok(Output {
        text: match (arguments.json, arguments.csv) {
            (true, _) => report.json().to_string(),
            (_, true) => report.csv()?,
            _ => report.table(),
        },
        plot: has_plot.then(|| report.plot()),
        interrupted,
    })
}

/// Opens this process's ends and runs the test. Returns the rows, and whether Ctrl-C cut it short.
fn measure(
    arguments: &Arguments,
    cards: &Cards,
    plan: &Plan,
    open: Opener,
    clock: &Clock,
    runner: &mut Runner,
) -> Result<(Vec<Row>, bool)> {
    let sides: &[Side] = match runner.peer {
        Peer::Local => &[Side::Client, Side::Server],
        _ if arguments.listen => &[Side::Server],
        _ => &[Side::Client],
    };
    let ends = std::iter::zip(sides, cards.ends()).map(|(&side, card)| open(plan, side, card));
    let mut rows = Vec::new();
    let outcome = ends.collect::<Result<_>>().and_then(|ends| {
        Session {
            plan,
            clock,
            unit: arguments.unit(),
            ends,
            runner,
        }
        .run(&mut rows)
    });
    match outcome.map_err(|error| runner.peer.explain_failure(plan, error)) {
        Err(error) if !error.is::<Interrupted>() => Err(error),
        outcome => Ok((rows, outcome.is_err())),
    }
}

/// Runs an SM for `--sm`, which reports only what may spoil the run or make the flag needless.
fn start_sm(arguments: &Arguments, cards: &Cards) -> Result<SmRole> {
    sm::start(&cards.own, arguments.ib_port, sm::SWEEP_SECONDS, |event| {
        if let SmEvent::Became(SmState::StandingBack(_)) | SmEvent::LeftOut(..) = event {
            remark(&format!("--sm: {event}"));
        }
    })
}

/// Chooses the loops for the transport and verb. Each pair is compiled apart, so that no loop
/// branches on either.
fn opener_for(arguments: &Arguments) -> Result<Opener, UsageError> {
    let (test, connection) = (arguments.test, arguments.connection());
    let only = |choices| {
        Err(UsageError(format!(
            "there is no {test} on {connection}; give -c {choices}"
        )))
    };
    match (test.operation(), connection) {
        (Operation::Send, Connection::Rc) => Ok(open::<Rc, Send>),
        (Operation::Send, Connection::Uc) => Ok(open::<Uc, Send>),
        (Operation::Send, Connection::Ud) => Ok(open::<Ud, Send>),
        (Operation::Write, Connection::Rc) => Ok(open::<Rc, Write>),
        (Operation::Write, Connection::Uc) => Ok(open::<Uc, Write>),
        (Operation::Write, _) => only("RC or UC"),
        (Operation::Read, Connection::Rc) => Ok(open::<Rc, Read>),
        (Operation::Atomic, Connection::Rc) => Ok(open::<Rc, FetchAdd>),
        (Operation::Read | Operation::Atomic, _) => only("RC"),
    }
}

/// A peer's text, without the control characters that a terminal would obey.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests;
