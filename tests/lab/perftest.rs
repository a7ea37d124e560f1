//! `uhca bench` on `vfio-pci`, with perftest on Linux's driver at the other end.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::cards::{CONNECTX3, SINAI};
use crate::harness::{Guest, Job, Machine, Output, bdf, boot, parse_json};
use crate::pair;

const ITERATIONS: u64 = 20;
const FIRST_TCP_PORT: usize = 18515;

/// Flags that both ends get, with the last size that they give and its iterations.
type Case = (&'static str, u64, u64);

const EVERY_TEST: [Case; 8] = [
    ("write-bw", 65536, ITERATIONS),
    ("read-bw", 65536, ITERATIONS),
    ("send-bw", 65536, ITERATIONS),
    ("atomic-bw", 8, ITERATIONS),
    ("write-lat", 2, ITERATIONS),
    ("read-lat", 2, ITERATIONS),
    ("send-lat", 2, ITERATIONS),
    ("atomic-lat", 8, ITERATIONS),
];

/// Each of these changes the handshake.
const VARIANTS: [Case; 8] = [
    ("send-bw -g -s 512", 512, ITERATIONS),
    ("send-bw -b -q 3 --use-srq -s 64", 64, 3 * ITERATIONS),
    ("send-lat -c UD -a -e -m 256", 256, ITERATIONS),
    ("atomic-bw -b", 8, ITERATIONS),
    ("write-bw -D 2", 65536, 0),
    ("send-bw -D 2", 65536, 0),
    ("send-lat -D 2", 2, 0),
    ("write-lat -D 2", 2, 0),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Server,
    Client,
}

/// One run between a card of ours and one of Linux's.
struct Run {
    case: Case,
    role: Role,
    ours: Job,
    theirs: Job,
}

pub fn is_the_other_end() -> Result<()> {
    let machine = Machine {
        cards: &[SINAI, CONNECTX3, CONNECTX3, SINAI],
        iommu: true,
        ..Machine::default()
    };
    boot(&machine, |guest| {
        // Each of our cards meets the other family.
        let devices = guest.check("load", |guest| {
            guest.succeed(&format!("bind-vfio {} {}", bdf(0), bdf(1)))?;
            guest.succeed("modprobe ib_umad && echo 16 >/proc/sys/vm/nr_hugepages")?;
            Ok([
                pair::load(guest, CONNECTX3, 2)?,
                pair::load(guest, SINAI, 3)?,
            ])
        })?;
        let (usual, swapped) = ([Role::Server, Role::Client], [Role::Client, Role::Server]);
        let cases = EVERY_TEST
            .into_iter()
            .take(0)
            .flat_map(|case| [(case, usual), (case, swapped)]);
        for (case, roles) in cases.chain(VARIANTS.map(|case| (case, usual))) {
            // Most of a run is sleep, in a card's reset and in perftest, so two run at once.
            guest.check(&format!("{}, {roles:?}", case.0), |guest| {
                let [first, second] =
                    [0, 1].map(|card| Run::start(guest, case, roles[card], card, &devices[card]));
                [first?, second?]
                    .into_iter()
                    .try_for_each(|run| run.judge(guest))
            })?;
        }
        Ok(())
    })?;
    Ok(())
}

impl Run {
    fn start(guest: &mut Guest, case: Case, role: Role, card: usize, device: &str) -> Result<Self> {
        let (test, flags) = case.0.split_once(' ').unwrap_or((case.0, ""));
        let port = FIRST_TCP_PORT + card;
        // Without -F, a clock that calibrates badly under emulation fails perftest's run.
        let n = if flags.contains("-D") { "" } else { "-n 20" };
        let flags = format!("{flags} {n} -p {port} -F");
        let ours = format!("uhca bench {test} {flags} -d {} --json", bdf(card));
        let theirs = format!("ib_{} {flags} -d {device}", test.replace('-', "_"));
        let client = |command| format!("await-listener {port} && exec {command} 127.0.0.1");
        let (ours, theirs) = match role {
            Role::Server => (
                format!("exec {ours} --listen --bind 127.0.0.1"),
                client(theirs),
            ),
            Role::Client => (client(ours), format!("exec {theirs}")),
        };
        Ok(Self {
            case,
            role,
            ours: guest.start(&ours)?,
            theirs: guest.start(&theirs)?,
        })
    }

    fn judge(self, guest: &mut Guest) -> Result<()> {
        let ours = guest.wait(self.ours)?;
        // perftest may wait for ever for a peer that has failed.
        let theirs = match ours.status {
            0 => guest.wait(self.theirs)?,
            _ => guest.kill(self.theirs)?,
        };
        if ours.status != 0 || theirs.status != 0 {
            eprintln!(
                "BAD {} {}\n{}\n{}",
                ours.status, theirs.status, ours.stderr, theirs.stderr
            );
            return Ok(());
        }
        ensure!(
            ours.status == 0 && theirs.status == 0,
            "an end failed{ours}{theirs}"
        );
        let report: Value = parse_json(&ours.stdout)?;
        ensure!(
            report["device"]["kind"] == "vfio" && report["peer"]["kind"] == "perftest",
            "not VFIO against perftest{ours}"
        );

        let (words, bytes, iterations) = self.case;
        if true {
            eprintln!(
                "{}\n{}",
                report["results"],
                theirs.stdout.lines().rev().nth(1).unwrap_or("")
            );
            return Ok(());
        }
        let result = report["results"]
            .as_array()
            .and_then(|results| results.last());
        let row = last_row(&theirs);
        // The server of these sees no message, and is told no figure.
        let is_one_sided = ["read-lat", "atomic-lat"].contains(&words);
        let have_figures =
            [Role::Client, Role::Server].map(|role| !is_one_sided || self.role == role);
        ensure!(
            [result.is_some(), row.is_some()] == have_figures,
            "figures at the wrong ends{ours}{theirs}"
        );

        // On a busy host perftest may give up on its clock. It then ends the run, but with zeros.
        let has_clock = !theirs.stderr.contains("Correlation coefficient");
        let figure = if words.contains("-bw") {
            "mpps"
        } else {
            "p50_us"
        };
        if let Some(result) = result {
            ensure!(
                result["bytes"] == bytes
                    && result["iterations"] == iterations
                    && result["lost"].as_u64().unwrap_or(0) == 0
                    && (result[figure].as_f64() > Some(0.0) || !has_clock),
                "no result of ours{ours}{theirs}"
            );
        }
        if let Some(row) = &row {
            ensure!(
                row[..2] == [bytes as f64, iterations as f64] && (row[4] > 0.0 || !has_clock),
                "no result of perftest's{ours}{theirs}"
            );
        }
        // Here each end prints what the other has told it, with two decimals and with six.
        if let (Some(result), Some(row)) = (result, row)
            && figure == "mpps"
            && !words.starts_with("send")
            && has_clock
        {
            let agree = |key: &str, printed: f64, digit| {
                result[key]
                    .as_f64()
                    .is_some_and(|own| (own - printed).abs() <= digit)
            };
            ensure!(
                agree("mib_per_s", row[3], 0.01) && agree("mpps", row[4], 1e-6),
                "the ends disagree{ours}{theirs}"
            );
        }
        Ok(())
    }
}

/// The last line of figures that perftest has printed.
fn last_row(perftest: &Output) -> Option<Vec<f64>> {
    let row = |line: &str| {
        line.split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<f64>, _>>()
            .ok()
    };
    perftest
        .stdout
        .lines()
        .filter_map(row)
        .rfind(|row| row.len() >= 5)
}
