//! What stock perftest puts on the bus, on Linux's stack and on ours.

use anyhow::{Result, ensure};
use serde_json::json;
use uhca_tests::bus::{self, Cost, Counts, ITERATIONS, Test};

use crate::cards::{CONNECTX3, Card, SINAI};
use crate::harness::{Guest, Machine, bdf, boot, print_results};
use crate::pair;
use crate::stock::run_server_and_client;

/// Prints a line of JSON for `scripts/bench`: the counts of each test's two runs, by card and stack.
pub fn counts_each_test() -> Result<()> {
    let machine = Machine {
        cards: &[SINAI, CONNECTX3],
        iommu: true,
        library: true,
        waits_for_writes: true,
        ..Machine::default()
    };
    let mut counts = json!({});
    boot(&machine, |guest| {
        for (index, card) in machine.cards.iter().enumerate() {
            let device = guest.check("load", |guest| pair::load(guest, card, index))?;
            let linux = |command| format!("{command} -d {device}");
            counts[card.name]["linux"] = json!(each_test(guest, index, &linux)?);

            let bdf = bdf(index);
            guest.check("bind", |guest| guest.succeed(&format!("uhca bind {bdf}")))?;
            let ours = |command| format!("uhca run -d {bdf} -- {command}");
            counts[card.name]["uhca"] = json!(each_test(guest, index, &ours)?);
        }
        Ok(())
    })?;
    print_results(counts);
    Ok(())
}

/// Runs both ends of each test on one card. `on_card` completes an end's command.
fn each_test(
    guest: &mut Guest,
    card: usize,
    on_card: &dyn Fn(String) -> String,
) -> Result<Vec<[Counts; 2]>> {
    let mut run = |test: Test, iterations| {
        let end = on_card(test.command(iterations));
        guest.check(&end, |guest| {
            let work = |guest: &mut Guest| run_server_and_client(guest, &end, &end).map(drop);
            guest.bus_during([card], work).map(|[counts]| counts)
        })
    };
    // The first run of all maps ICM, and starts the owner.
    run(bus::tests().next().expect("there are tests"), 5)?;
    let [short, long] = ITERATIONS;
    bus::tests()
        .map(|test| Ok([run(test, short)?, run(test, long)?]))
        .collect()
}

/// Checks `ib_send_lat`, whose ends do the same work, between our driver on the machine's first card
/// and Linux's `device` on its second. `run` starts a program on ours, whose owner must be up.
pub fn costs_no_more_than_linux(
    guest: &mut Guest,
    card: &Card,
    run: &str,
    device: &str,
) -> Result<()> {
    let test = Test {
        program: "ib_send_lat",
        bytes: 8,
    };
    let mut count = |iterations| {
        let command = test.command(iterations);
        let (ours, linux) = (format!("{run} {command}"), format!("{command} -d {device}"));
        guest.bus_during([0, 1], |guest| {
            run_server_and_client(guest, &ours, &linux).map(drop)
        })
    };
    // The first maps ICM.
    let [few, more] = ITERATIONS;
    let [_, short, long] = [count(5)?, count(few)?, count(more)?];
    let [ours, linux] = [0, 1].map(|end| Cost::between(&short[end], &long[end], more - few));
    ensure!(
        ours.mmio_writes > 0.0 && ours.is_within(linux),
        "a request costs {ours} on our {}, and {linux} on Linux's",
        card.name
    );
    Ok(())
}
