//! What sharing costs, on a card of each family. These are measurements, and no figure fails.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Daemon, USER};
use crate::cards::{CONNECTX3, SINAI};
use crate::handover::{bind_for_user, json_of};
use crate::harness::{Guest, Job, Machine, bdf, boot, parse_json, print_results};
use crate::pair;
use crate::stock::{ITERATIONS, ended_well};

const ROUNDS: usize = 7;
const CLIENTS: usize = 32;
const FIRST_TCP_PORT: usize = 18700;

pub fn are_measured() -> Result<()> {
    let machine = Machine {
        cards: &[SINAI, CONNECTX3, CONNECTX3],
        iommu: true,
        library: true,
        qp_cost: true,
        ..Machine::default()
    };
    let mut lines = Vec::new();
    boot(&machine, |guest| {
        let linux = guest.check("load", |guest| {
            (0..2).try_for_each(|index| bind_for_user(guest, &bdf(index)).map(drop))?;
            pair::load(guest, CONNECTX3, 2)
        })?;
        for (index, card) in [SINAI.name, CONNECTX3.name].into_iter().enumerate() {
            let times = time_qps(guest, index)?;
            for (step, [alone, shared]) in ["create a QP", "and take it to RTS"].iter().zip(times) {
                let ratio = shared / alone;
                lines.push(format!(
                    "{card}: {step}: {alone:.0} us alone, {shared:.0} us as a client, {ratio:.2} times"
                ));
            }
            let title = format!("{card}, {CLIENTS} clients");
            let crowd = guest.check(&title, |guest| time_a_crowd(guest, index, &linux))?;
            lines.push(format!("{card}: {crowd}"));
        }
        Ok(())
    })?;
    print_results(lines.join("\n"));
    Ok(())
}

/// For each of `qp-cost`'s steps, the median microseconds alone and as a client. The two take turns.
fn time_qps(guest: &mut Guest, card: usize) -> Result<[[f64; 2]; 2]> {
    // Not under `uhca run`, which would start an owner.
    let preload = "env LD_PRELOAD=/opt/bin/libuhca_fi.so UHCA_WAIT=30";
    let command = format!("{USER} {preload} UHCA_DEVICE={} qp-cost", bdf(card));
    let measure = |guest: &mut Guest| parse_json::<[f64; 2]>(&guest.succeed(&command)?.stdout);
    let mut rounds = Vec::new();
    for round in 1..=ROUNDS {
        guest.check(&format!("QPs on card {card}, round {round}"), |guest| {
            let alone = measure(guest)?;
            let serve = Daemon::serve(guest, &format!("-d {}", bdf(card)))?;
            rounds.push([alone, measure(guest)?]);
            serve.stop(guest, "TERM")
        })?;
    }
    let median = |step: usize, way: usize| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[way][step]));
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    };
    Ok([0, 1].map(|step| [0, 1].map(|way| median(step, way))))
}

/// Has every client attach and wait, and then exchange checked messages with a peer on Linux's card.
fn time_a_crowd(guest: &mut Guest, card: usize, linux: &str) -> Result<String> {
    let serve = Daemon::serve(guest, &format!("-d {}", bdf(card)))?;
    let start_each = |guest: &mut Guest, before: &str, after: &str| {
        let ports = FIRST_TCP_PORT..FIRST_TCP_PORT + CLIENTS;
        let program = format!("exec {before} ibv_rc_pingpong -c -e -n {ITERATIONS}");
        let jobs = ports.map(|port| guest.start(&format!("{program} -p {port} {after}")));
        jobs.collect::<Result<Vec<Job>>>()
    };

    let start = Instant::now();
    let servers = start_each(guest, &format!("{USER} uhca run -d {}", bdf(card)), "")?;
    guest.wait_until(&format!("test $(ss -Hlt | wc -l) = {CLIENTS}"))?;
    let attached = start.elapsed();
    let clients = json_of(guest, "uhca list")?["cards"][card]["owner"]["clients"].take();
    ensure!(
        clients.as_array().map(Vec::len) == Some(CLIENTS),
        "{clients}"
    );

    let start = Instant::now();
    let peers = start_each(guest, "", &format!("-d {linux} 127.0.0.1"))?;
    for (peer, server) in peers.into_iter().zip(servers) {
        (guest.wait_both(peer, server)?.iter()).try_for_each(ended_well)?;
    }
    let exchanged = start.elapsed();
    serve.stop(guest, "TERM")?;
    Ok(format!(
        "{CLIENTS} clients start and attach in {attached:.1?}, and make {ITERATIONS} round trips each \
         in {exchanged:.1?}"
    ))
}
