//! `--listen` and HOST, over loopback. The lab has perftest itself at the other end.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::fabric::{Running, fabric, signal};
use crate::{HUNG, command, fails};

const ENDLESS: &str = "-s 8 -n 1000000000000 --warm-up 0";

struct Hosts {
    _fabric: Running,
    dir: TempDir,
}

/// An end that runs.
struct End(Child, BufReader<ChildStderr>);

impl Hosts {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self {
            _fabric: Running::start(fabric(&dir.path().join("fabric"), "")),
            dir,
        }
    }

    fn command(&self, words: &str, card: &str) -> Command {
        let mut command = command(&format!("bench {words} --json"));
        command.env(
            "UHCA_DEVICE",
            format!("fabric:{}/fabric:{card}", self.dir.path().display()),
        );
        command
    }

    /// A server, and its port.
    fn listen(&self, words: &str) -> (End, u16) {
        let words = format!("{words} --listen --bind 127.0.0.1 -p 0");
        let (mut server, mut line) = (End::start(self.command(&words, "sinai")), String::new());
        server.1.read_line(&mut line).unwrap();
        let port = line
            .strip_prefix("uhca: listening on 127.0.0.1:")
            .expect(&line);
        (server, port.trim().parse().unwrap())
    }

    fn client(&self, words: &str, port: u16) -> Command {
        self.command(&format!("{words} -p {port} 127.0.0.1"), "connectx3")
    }

    /// The server and the client.
    fn pair(&self, server: &str, client: &str) -> [End; 2] {
        let (server, port) = self.listen(server);
        [server, End::start(self.client(client, port))]
    }
}

impl End {
    fn start(mut command: Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self(child, stderr)
    }

    /// Its stdout and stderr, once it has ended with `status`.
    #[track_caller]
    fn ends(mut self, status: i32) -> [String; 2] {
        eventually(|| self.0.try_wait().unwrap().is_some());
        let [mut stdout, mut stderr] = [String::new(), String::new()];
        (self.0.stdout.take().unwrap())
            .read_to_string(&mut stdout)
            .unwrap();
        self.1.read_to_string(&mut stderr).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{stderr}");
        [stdout, stderr]
    }

    #[track_caller]
    fn reports(self, status: i32) -> Value {
        let [stdout, stderr] = self.ends(status);
        assert_eq!(stderr, "");
        serde_json::from_str(&stdout).unwrap()
    }

    #[track_caller]
    fn fails(self, phrase: &str) {
        let [stdout, stderr] = self.ends(1);
        assert!(
            stdout.is_empty() && stderr.contains(phrase),
            "no `{phrase}` in: {stdout}{stderr}"
        );
    }

    /// Returns once it has used far more CPU time than it takes to get to the messages.
    fn await_traffic(&self) {
        eventually(|| {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
            let ticks = stat.split(' ').nth(13).unwrap();
            ticks.parse::<u32>().unwrap() >= 25
        });
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < HUNG, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn two_processes_report_the_same_figures() {
    let hosts = Hosts::start();
    for (words, rows) in [
        ("write-bw -q 3 -l 4 -n 20", 1),
        ("write-lat -s 300 -n 20", 1),
        ("send-bw -c UD -a -b -n 20", 11),
        ("send-bw -g -n 20", 1),
        ("send-bw -s 8 -D 0.05 -e", 1),
        ("send-lat -n 20 -e", 1),
        ("send-lat -D 0.05", 1),
        ("read-bw -b -n 20", 1),
        ("read-lat -n 20", 1),
        ("atomic-bw -n 20", 1),
        ("atomic-lat -n 20", 1),
    ] {
        let words = format!("{words} --warm-up 2");
        let [server, client] = hosts.pair(&words, &words).map(|end| end.reports(0));
        for report in [&server, &client] {
            assert_eq!(report["peer"]["kind"], "uhca");
            assert_eq!(report["mtu"], 2048);
            assert_eq!(report["results"].as_array().unwrap().len(), rows);
        }
        for (key, figure) in client["results"][0].as_object().unwrap() {
            let (ours, theirs) = (figure.as_f64(), server["results"][0][key].as_f64());
            let gap = (ours.unwrap_or(0.0) - theirs.unwrap_or(0.0)).abs();
            assert!(
                gap <= 1e-9 * ours.unwrap_or(0.0),
                "{words}: {client} {server}"
            );
        }
    }
}

#[test]
fn ends_that_disagree_both_name_what_on() {
    let hosts = Hosts::start();
    for (server, client, what, theirs, ours) in [
        ("write-bw", "write-bw -a", "size", "-s 65536", "-a"),
        ("write-lat", "read-lat", "test", "write-lat", "read-lat"),
        (
            "send-bw -s 8",
            "send-bw -s 8 -c UD",
            "transport",
            "-c RC",
            "-c UD",
        ),
        ("send-lat -n 5", "send-lat -D 1", "length", "-n 5", "-D 1"),
        ("read-bw -q 2", "read-bw", "number of QPs", "-q 2", "-q 1"),
        ("read-bw", "read-bw -b", "direction", "no -b", "-b"),
    ] {
        let [server, client] = hosts.pair(server, client);
        server.fails(&format!(
            "disagree on the {what} ({theirs} here, {ours} there);"
        ));
        client.fails(&format!(
            "disagree on the {what} ({ours} here, {theirs} there);"
        ));
    }
}

#[test]
fn a_datagram_must_fit_the_smaller_mtu() {
    let hosts = Hosts::start();
    for end in hosts.pair("send-bw -c UD -s 1K", "send-bw -c UD -s 1K -m 1K") {
        end.reports(0);
    }
    let (server, port) = hosts.listen("send-bw -c UD -s 2K");
    let _perftest = greet(port, b"3\0");
    let [stdout, stderr] = server.ends(2);
    assert!(
        stdout.is_empty() && stderr.contains("give -s 1024 or less"),
        "{stderr}"
    );
}

#[test]
fn ctrl_c_gives_the_figures_so_far_at_both_ends() {
    let hosts = Hosts::start();
    for (test, pressed) in [("write-bw", 0), ("send-lat", 1)] {
        let words = format!("{test} {ENDLESS}");
        let ends = hosts.pair(&words, &words);
        ends[1].await_traffic();
        signal(&ends[pressed].0, Signal::SIGINT);
        let [server, client] = ends.map(|end| end.reports(130));
        assert_eq!([&server["interrupted"], &client["interrupted"]], [true; 2]);
        let iterations = &client["results"][0]["iterations"];
        assert!(iterations.as_u64() > Some(0) && server["results"][0]["iterations"] == *iterations);
    }

    let alone = End::start(command(&format!("bench read-bw {ENDLESS} --json")));
    alone.await_traffic();
    signal(&alone.0, Signal::SIGINT);
    assert!(alone.reports(130)["results"][0]["mpps"].as_f64() > Some(0.0));

    let (lonely, _) = hosts.listen("send-bw");
    signal(&lonely.0, Signal::SIGTERM);
    assert_eq!(lonely.ends(130), ["", ""]);
}

#[test]
fn ctrl_c_ends_the_wait_for_a_port() {
    let words = "bench write-bw --wait 1000 --fault no-cable";
    let (mut waiting, mut line) = (End::start(command(words)), String::new());
    waiting.1.read_line(&mut line).unwrap();
    assert!(line.contains("it has no link"), "{line}");
    signal(&waiting.0, Signal::SIGINT);
    assert_eq!(waiting.ends(130), ["", ""]);
}

#[test]
fn a_peer_that_dies_or_hangs_is_named() {
    let hosts = Hosts::start();
    for (test, victim, fate, phrase) in [
        ("write-bw", 0, Signal::SIGKILL, "has closed the connection"),
        ("send-lat", 1, Signal::SIGKILL, "has closed the connection"),
        (
            "read-bw --wait 3",
            1,
            Signal::SIGSTOP,
            "has not answered for 3s",
        ),
    ] {
        let words = format!("{test} {ENDLESS}");
        let mut ends = Vec::from(hosts.pair(&words, &words));
        ends[1].await_traffic();
        signal(&ends[victim].0, fate);
        ends.remove(1 - victim).fails(phrase);
    }
}

#[test]
fn a_server_that_is_absent_or_mute_is_named() {
    let hosts = Hosts::start();
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = mute.local_addr().unwrap().port();
    fails(
        hosts.client("send-bw --wait 1", port),
        1,
        "has not answered for 1s",
    );
    let taken = format!("send-bw --listen --bind 127.0.0.1 -p {port}");
    fails(
        hosts.command(&taken, "sinai"),
        1,
        "give both ends another -p",
    );

    // This end of a connection holds a port on which nothing listens.
    let held = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let port = held.local_addr().unwrap().port();
    fails(
        hosts.client("send-bw --wait 1", port),
        1,
        "start the server there first",
    );
}

#[test]
fn a_handshake_that_is_not_perftests_is_refused() {
    let hosts = Hosts::start();
    for (words, phrase) in [
        (
            &b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"[..],
            r#"neither perftest nor `uhca bench`: it began with "GET / HTTP/1.1\r\n""#,
        ),
        (
            b"0002:000401:9e3779:00000000000000000000000000000000\0",
            "neither perftest nor",
        ),
        (b"\x1b[2J\n", r#"it began with "\x1b[2J\n""#),
        (b"5.60\0\0\0\0\0\0\0\0\0\0\0\0", "it needs 5.70 or later"),
        (b"6.24 uhca 9\0\0\0\0\0", "another release of uhca"),
        (b"", "there was no greeting"),
    ] {
        let (server, port) = hosts.listen("write-bw");
        TcpStream::connect(("127.0.0.1", port))
            .unwrap()
            .write_all(words)
            .unwrap();
        server.fails(phrase);
    }
}

fn round(stream: &mut TcpStream, words: &[u8]) -> Vec<u8> {
    let mut answer = vec![0; words.len()];
    stream.write_all(words).unwrap();
    stream.read_exact(&mut answer).unwrap();
    answer
}

/// Opens as perftest's client does.
fn greet(port: u16, mtu: &[u8; 2]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(HUNG)).unwrap();
    assert!(round(&mut stream, b"6.24\0\0\0\0\0\0\0\0\0\0\0\0").starts_with(b"6.24 "));
    assert_eq!(round(&mut stream, &[0, 0, 0x10, 0]), [0, 0, 0x10, 0]);
    assert_eq!(round(&mut stream, &[0, 0, 0, 0x40]), [0, 0, 0, 0x40]);
    assert_eq!(round(&mut stream, mtu), b"4\0");
    stream
}

#[test]
fn a_perftest_that_runs_something_else_gets_a_hint() {
    const ADDRESS: &[u8] = b"0009:0001:000401:9e3779:a0010100:00007f3a5c001000:00000000\0";
    let hosts = Hosts::start();
    // It gives up after its set-up, as it does when its requests fail; or it reports another size.
    for (size, cause) in [
        (None, "has closed the connection"),
        (Some(8u64 << 20), "had 8388608 bytes"),
    ] {
        let (server, port) = hosts.listen("write-bw");
        let mut stream = greet(port, b"5\0");
        (0..3).for_each(|_| drop(round(&mut stream, ADDRESS)));
        if let Some(size) = size {
            round(&mut stream, ADDRESS);
            for word in [size, 5000, 0, 0, 0] {
                round(&mut stream, &word.to_be_bytes());
            }
        }
        drop(stream);
        let [stdout, stderr] = server.ends(1);
        let hint = "check that the peer is ib_write_bw, with the same -s, -a";
        assert!(
            stdout.is_empty() && stderr.contains(cause) && stderr.contains(hint),
            "{stderr}"
        );
    }
}
