//! Checks that run rdma-core's pingpongs and perftest, as Debian ships them.

use anyhow::{Result, ensure};

use crate::harness::{Guest, Output};
use crate::pair::Pair;

/// Where the two ends meet to exchange addresses.
const TCP_PORT: u16 = 18515;
/// No more than `ib_send_bw`'s 512 receives: on UC and UD it has no flow control.
pub const ITERATIONS: u32 = 200;

pub fn basic_programs(guest: &mut Guest, pair: &Pair) -> Result<()> {
    // Polled, by interrupt, and small enough to go inline.
    for flags in ["-c", "-c -e", "-c -s 8"] {
        pingpong(guest, pair, &format!("ibv_rc_pingpong {flags}"))?;
    }
    perftest(guest, pair, "ib_write_bw", 65536)?;
    perftest(guest, pair, "ib_read_bw", 65536)?;
    perftest(guest, pair, "ib_send_lat", 2)
}

pub fn further_programs(guest: &mut Guest, pair: &Pair) -> Result<()> {
    for kind in ["uc", "ud", "srq"] {
        for flags in ["-c", "-c -e"] {
            pingpong(guest, pair, &format!("ibv_{kind}_pingpong {flags}"))?;
        }
    }
    for (program, bytes) in [
        ("ib_atomic_bw -A FETCH_AND_ADD", 8),
        ("ib_atomic_bw -A CMP_AND_SWAP", 8),
        ("ib_send_bw", 65536),
        ("ib_send_bw -e", 65536),
        ("ib_send_bw -c UC", 65536),
        ("ib_send_bw -c UD -s 1024", 1024),
        // These take each event for one new completion.
        ("ib_send_lat -e", 2),
        ("ib_read_lat -e", 2),
        ("ib_atomic_lat -e", 8),
    ] {
        perftest(guest, pair, program, bytes)?;
    }
    Ok(())
}

pub fn pingpong(guest: &mut Guest, pair: &Pair, program: &str) -> Result<()> {
    guest.check(&title(pair, program), |guest| {
        let command = format!("{program}{}", gid_flag(pair, "-g"));
        (run_both_ends(guest, pair, &command)?.iter()).try_for_each(ended_well)
    })
}

/// Checks what one end of a pingpong has printed.
pub fn ended_well(end: &Output) -> Result<()> {
    let finished = end.stdout.contains(&format!("\n{ITERATIONS} iters in "));
    ensure!(finished, "no result{end}");
    // It exits with 0 after saying this.
    ensure!(!end.stdout.contains("invalid data"), "wrong data{end}");
    Ok(())
}

/// Runs one of perftest's programs, which must report messages of `bytes`. The requests go from
/// the pair's second device to its first.
pub fn perftest(guest: &mut Guest, pair: &Pair, program: &str, bytes: u32) -> Result<()> {
    guest.check(&title(pair, program), |guest| {
        // Without -F, a clock that calibrates badly under emulation fails the run.
        let command = format!("{program} -F{}", gid_flag(pair, "-x"));
        let [_, client] = run_both_ends(guest, pair, &command)?;

        // On a busy host it may give up on the clock. It then ends the run, but has no figures.
        let has_clock = !client.stderr.contains("Correlation coefficient");
        let is_result = |line: &str| {
            let row: Result<Vec<f64>, _> = line.split_whitespace().map(str::parse).collect();
            // The fifth column is the message rate, or the typical latency.
            matches!(row.as_deref(), Ok(&[size, iterations, _, _, figure, ..])
                if size == f64::from(bytes) && iterations == f64::from(ITERATIONS) && (figure > 0.0 || !has_clock))
        };
        ensure!(client.stdout.lines().any(is_result), "no result{client}");
        Ok(())
    })
}

fn title(pair: &Pair, program: &str) -> String {
    let [server, client] = &pair.devices;
    format!("{program}, {client} to {server}, port {}", pair.port)
}

fn gid_flag(pair: &Pair, flag: &str) -> String {
    (pair.gid_index).map_or_else(String::new, |index| format!(" {flag} {index}"))
}

/// Runs a program's server on one device and its client on the other.
fn run_both_ends(guest: &mut Guest, pair: &Pair, command: &str) -> Result<[Output; 2]> {
    let command = format!("{command} -i {} -n {ITERATIONS}", pair.port);
    let [server, client] = (pair.devices.each_ref()).map(|device| format!("{command} -d {device}"));
    run_server_and_client(guest, &server, &client)
}

/// Runs a server and its client, and returns what the two did, in that order. Both must exit with 0.
pub fn run_server_and_client(guest: &mut Guest, server: &str, client: &str) -> Result<[Output; 2]> {
    let server = guest.start(&format!("exec {server} -p {TCP_PORT}"))?;
    let client = guest.start(&format!(
        "await-listener {TCP_PORT} && {client} -p {TCP_PORT} 127.0.0.1"
    ))?;
    let [client, server] = guest.wait_both(client, server)?;
    Ok([server, client])
}
