//! How fast two processes talk on `uhca fabric`, and what that costs while they do not.

use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use uhca::Device;
use uhca_tests::{free_port, perftest};

use crate::figure::Figure;
use crate::programs::{
    Background, End, UHCA, await_line, await_listener, best_of, result_of, stdout_of,
    tcp_bandwidth, udp_latency, uhca,
};

/// Time for the SM's last MADs and their timers to pass.
const SETTLING: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(2);

pub fn time(card: &'static str) -> Result<Vec<Figure>> {
    let parent = tempfile::tempdir()?;
    let dir = parent.path().join("fabric");
    let mut fabric = Background::start(uhca("fabric --dir").arg(&dir).stdout(Stdio::piped()))?;
    await_line(fabric.0.stdout.as_mut(), "ready")?;
    let device = format!("fabric:{}:{card}", dir.display());

    let [alone] = idle_cpu([fabric.0.id()])?;
    let cards = [Device::open(&device)?, Device::open(&device)?];
    let [joined, both_cards] = idle_cpu([fabric.0.id(), process::id()])?;
    drop(cards);

    let send_lat = || between(&device, "send-lat -s 64 -n 50000", "mean_us");
    let write_lat = || stock_latency(&device, "ib_write_lat -s 64");
    let read_lat = || stock_latency(&device, "ib_read_lat -s 64");
    let atomic_lat = || stock_latency(&device, "ib_atomic_lat");
    let [udp, sent, write, read, atomic] = best_of(
        f64::min,
        [&udp_latency, &send_lat, &write_lat, &read_lat, &atomic_lat],
    )?;
    let write_bw = || between(&device, "write-bw -s 65536 -n 20000", "mib_per_s");
    let [tcp, written] = best_of(f64::max, [&tcp_bandwidth, &write_bw])?;

    let figure = |name, value, unit| Figure::new(card, name, value, unit);
    Ok(vec![
        figure("Two processes: UDP at 64 bytes", udp, "us"),
        figure("Two processes: send-lat at 64 bytes", sent, "us"),
        figure("Two processes: send-lat over UDP", sent / udp, "times").at_most(0.5),
        figure("Two processes: ib_write_lat", write, "us"),
        figure("Two processes: ib_write_lat over UDP", write / udp, "times").at_most(1.0),
        figure("Two processes: ib_read_lat", read, "us"),
        figure("Two processes: ib_atomic_lat", atomic, "us"),
        figure(
            "Two processes: the slower over 2 UDP",
            read.max(atomic) / 2.0 / udp,
            "times",
        )
        .at_most(0.5),
        figure("Two processes: TCP at 64 KiB", tcp, "MiB/s"),
        figure("Two processes: write-bw at 64 KiB", written, "MiB/s"),
        figure("Two processes: write-bw over TCP", written / tcp, "times").at_least(1.5),
        figure("Idle CPU: fabric alone", alone, "us/s").at_most(0.0),
        figure("Idle CPU: fabric with two cards", joined, "us/s").at_most(0.0),
        figure("Idle CPU: a card and its driver", both_cards / 2.0, "us/s"),
    ])
}

/// One field of what `uhca bench` reports, with a process and a card at each end.
fn between(device: &str, words: &str, field: &str) -> Result<f64> {
    let end = |end: End, role: &str| -> Result<Command> {
        let mut command = end.command(UHCA, &format!("bench {words} {role}"))?;
        command.args(["-d", device]);
        Ok(command)
    };
    let mut server = end(End::Server, "--listen --bind 127.0.0.1 -p 0")?;
    let mut server = Background::start(server.stdout(Stdio::null()).stderr(Stdio::piped()))?;
    let port = await_line(server.0.stderr.as_mut(), "listening on 127.0.0.1:")?;
    let mut client = end(End::Client, &format!("-p {port} 127.0.0.1"))?;
    let result = result_of(&mut client, field)?;
    server.finish().map(|()| result)
}

/// The mean latency that one of perftest's programs reports under `uhca run`, in microseconds.
fn stock_latency(device: &str, program: &str) -> Result<f64> {
    let port = free_port();
    let end = |end: End| -> Result<Command> {
        let mut command = end.command(UHCA, "run -d")?;
        let words = format!("-- {program} -F -n 20000 -p {port}");
        command.arg(device).args(words.split(' '));
        Ok(command)
    };
    let server = Background::start(end(End::Server)?.stdout(Stdio::null()))?;
    await_listener(port, &format!("{program}, of perftest,"))?;
    let report = String::from_utf8(stdout_of(end(End::Client)?.arg("127.0.0.1"))?)?;
    server.finish()?;
    perftest::figure(&report, "t_avg").with_context(|| format!("{program} gave no mean: {report}"))
}

/// The microseconds of CPU that each process uses in a second, once it has been left alone.
fn idle_cpu<const N: usize>(processes: [u32; N]) -> Result<[f64; N]> {
    let used = || -> Result<Vec<_>> { processes.into_iter().map(cpu_time).collect() };
    thread::sleep(SETTLING);
    let before = used()?;
    thread::sleep(IDLE);
    let after = used()?;
    let share = |index: usize| after[index].abs_diff(before[index]).div_duration_f64(IDLE);
    Ok(std::array::from_fn(|index| share(index) * 1e6))
}

/// What the scheduler has given the threads of a process, but for the one that asks.
fn cpu_time(process: u32) -> Result<Duration> {
    let (asking, mut total) = (fs::canonicalize("/proc/thread-self")?, Duration::ZERO);
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let thread = thread?.path();
        if thread != asking {
            let counts = fs::read_to_string(thread.join("schedstat"))?;
            let (nanos, _) = counts.split_once(' ').context("schedstat is empty")?;
            total += Duration::from_nanos(nanos.parse()?);
        }
    }
    Ok(total)
}
