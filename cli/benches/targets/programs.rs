//! The programs that are timed: `uhca`, and libfabric's `fi_pingpong` over the kernel's sockets.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::Value;
use uhca_tests::free_port;

pub const UHCA: &str = env!("CARGO_BIN_EXE_uhca");
pub const MIB: usize = 1 << 20;
/// Each figure is the best of this many, since other work on the machine only ever slows a run.
const RUNS: usize = 5;
/// How long a server may take to listen.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Runs a command that must succeed.
pub fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = (command.stderr(Stdio::inherit()).output()).with_context(|| missing(command))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(output.stdout)
}

/// The line of JSON that one of the lab's measurements prints.
pub fn measure_in_the_lab(test: &str) -> Result<Value> {
    let output = stdout_of(
        Command::new(env!("CARGO"))
            .args("test --locked --quiet --workspace --test lab -- --ignored --exact".split(' '))
            .arg(test)
            .env("UHCA_LAB_BIN", UHCA),
    )?;
    let output = String::from_utf8(output)?;
    let line = output.lines().find(|line| line.starts_with('{'));
    Ok(line.context("the lab printed no counts")?.parse()?)
}

fn missing(command: &Command) -> String {
    format!("cannot run {:?}; install it", command.get_program())
}

/// A program that is ended when this is dropped.
pub struct Background(pub Child);

impl Background {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| missing(command))?))
    }

    /// Waits for it to end by itself, and well.
    pub fn finish(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.success(), "the server failed: {status}");
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// What follows `start` in the first line that has it.
pub fn await_line(output: Option<impl Read>, start: &str) -> Result<String> {
    let mut before = String::new();
    for line in BufReader::new(output.context("no pipe")?).lines() {
        let line = line?;
        match line.split_once(start) {
            Some((_, rest)) => return Ok(rest.into()),
            None => before += &line,
        }
    }
    bail!("uhca ended without saying `{start}`: {before}")
}

/// The two ends of a run. They spin, so on one processor each message would wait for a time slice.
#[derive(Clone, Copy)]
pub enum End {
    Server,
    Client,
}

impl End {
    /// `program`, kept to this end's own processor.
    pub fn command(self, program: &str, words: &str) -> Result<Command> {
        let allowed = sched_getaffinity(None)?;
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let cpu = (cpus.nth(self as usize)).context("this needs two processors")?;
        let mut command = Command::new("taskset");
        command.args(["-c", &cpu.to_string(), program]);
        command.args(words.split(' '));
        Ok(command)
    }
}

pub fn uhca(words: &str) -> Command {
    let mut command = Command::new(UHCA);
    command.args(words.split(' '));
    command
}

/// One field of what `uhca bench` reports.
pub fn result_of(bench: &mut Command, field: &str) -> Result<f64> {
    let report: Value = serde_json::from_slice(&stdout_of(bench.arg("--json"))?)?;
    (report["results"][0][field].as_f64()).with_context(|| format!("{bench:?} gave no {field}"))
}

/// Runs the sides of a comparison in turn, so that a busy spell meets both, and keeps the `better`
/// of each one's runs.
pub fn best_of<const N: usize>(
    better: fn(f64, f64) -> f64,
    sides: [&dyn Fn() -> Result<f64>; N],
) -> Result<[f64; N]> {
    // Both `f64::min` and `f64::max` prefer any number to this.
    let mut best = [f64::NAN; N];
    for _ in 0..RUNS {
        for (best, side) in best.iter_mut().zip(sides) {
            *best = better(*best, side()?);
        }
    }
    Ok(best)
}

/// The mean time of 64 bytes over UDP, one way, in microseconds.
pub fn udp_latency() -> Result<f64> {
    pingpong("-p udp -S 64 -I 20000", "usec/xfer")
}

/// The rate of 64 KiB messages over TCP, in MiB/s.
pub fn tcp_bandwidth() -> Result<f64> {
    // Its MB are 10^6 bytes. It adds up both directions, of which one is in use at a time.
    Ok(pingpong("-p tcp -e msg -S 65536 -I 3000", "MB/sec")? * 1e6 / MIB as f64)
}

/// One column of what `fi_pingpong` reports between two processes, on the loopback interface.
fn pingpong(words: &str, column: &str) -> Result<f64> {
    let port = free_port();
    let end = |end: End, role: String| end.command("fi_pingpong", &format!("-d lo {words} {role}"));
    let mut server = end(End::Server, format!("-B {port}"))?;
    let server = Background::start(server.stdout(Stdio::null()))?;
    await_listener(port, "fi_pingpong, of libfabric-bin,")?;
    let mut client = end(End::Client, format!("-P {port} 127.0.0.1"))?;
    let report = String::from_utf8(stdout_of(&mut client)?)?;
    server.finish()?;

    let mut lines = report.lines().map(str::split_whitespace);
    let cells = lines.next().zip(lines.next());
    let cell =
        cells.and_then(|(names, values)| names.zip(values).find(|(name, _)| *name == column));
    let (_, value) = cell.with_context(|| format!("fi_pingpong gave no {column}: {report}"))?;
    Ok(value.parse()?)
}

/// Waits for a listening socket. The server prints nothing, and would take a trial connection for
/// its client.
pub fn await_listener(port: u16, program: &str) -> Result<()> {
    const LISTENING: &str = "00000000:0000 0A";
    let (start, entry) = (Instant::now(), format!(":{port:04X} {LISTENING}"));
    while !fs::read_to_string("/proc/net/tcp")?.contains(&entry) {
        ensure!(
            start.elapsed() < TIMEOUT,
            "{program} does not listen on port {port}; is it installed?"
        );
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
