//! Stock perftest on model cards and on Soft-RoCE, both inside one guest, for `scripts/bench`.

use anyhow::{Context, Result};
use serde_json::json;
use uhca_tests::{FAMILIES, perftest};

use crate::cards::SINAI;
use crate::harness::{Guest, Machine, boot, print_results};
use crate::soft_roce;
use crate::stock::run_server_and_client;

const ROUNDS: usize = 3;
/// Each test's program and size, its iterations, and the column that counts.
const TESTS: [(&str, u32, &str); 5] = [
    ("ib_send_lat -s 64", 5000, "t_avg"),
    ("ib_write_lat -s 64", 5000, "t_avg"),
    ("ib_read_lat -s 64", 5000, "t_avg"),
    ("ib_write_bw -s 65536", 500, "MsgRate"),
    ("ib_write_bw -s 8", 20000, "MsgRate"),
];

/// Prints a line of JSON: by test and then by device, the microseconds of a message in the best run.
pub fn is_measured_beside_soft_roce() -> Result<()> {
    let machine = Machine {
        // A guest with no card would not get `uhca`. This one is never opened.
        cards: &[SINAI],
        library: true,
        ..Machine::default()
    };
    let mut times = json!({});
    boot(&machine, |guest| {
        guest.check("load", soft_roce::load)?;
        for _ in 0..ROUNDS {
            for test in TESTS {
                for device in FAMILIES.into_iter().chain(["rxe"]) {
                    let title = format!("{} on {device}", test.0);
                    let time = guest.check(&title, |guest| time(guest, test, device))?;
                    let best = &mut times[test.0][device];
                    *best = best.as_f64().map_or(time, |best| best.min(time)).into();
                }
            }
        }
        Ok(())
    })?;
    print_results(times);
    Ok(())
}

fn time(
    guest: &mut Guest,
    (program, iterations, column): (&str, u32, &str),
    device: &str,
) -> Result<f64> {
    // Without -F, a clock that calibrates badly under emulation fails perftest's run.
    let program = format!("{program} -n {iterations} -F");
    let program = match device {
        "rxe" => format!("{program} -d rxe0 -x 1"),
        card => format!("uhca run --model {card} -- {program}"),
    };
    let [server, client] = [0, 1].map(|cpu| format!("taskset -c {cpu} {program}"));
    let [_, client] = run_server_and_client(guest, &server, &client)?;
    let figure =
        perftest::figure(&client.stdout, column).with_context(|| format!("no {column}{client}"))?;
    // A rate is in millions a second.
    Ok(if column == "MsgRate" {
        1.0 / figure
    } else {
        figure
    })
}
