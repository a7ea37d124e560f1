//! `uhca run --traffic` and `--require-traffic`.

use std::fs;
use std::process::Command;

use uhca::Flow;
use uhca_tests::child::{Signal, eventually};
use uhca_tests::{FAMILIES, assert_contains, free_port};

use crate::client_server::await_listening;
use crate::harness::{Host, Running, assert_fails};

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub cards: u64,
    pub sent: Flow,
    pub received: Flow,
}

impl Report {
    #[track_caller]
    pub fn in_output(output: &str) -> Self {
        assert_contains(output, "uhca: traffic: ");
        let (_, report) = output.split_once("uhca: traffic: ").unwrap();
        let mut numbers = (report.split([' ', '('])).filter_map(|word| word.parse().ok());
        let mut next = || numbers.next().unwrap();
        let cards = next();
        let [sent, received] = [(); 2].map(|()| Flow {
            packets: next(),
            bytes: next(),
        });
        Self {
            cards,
            sent,
            received,
        }
    }
}

fn shell(host: &Host, card: &str, flag: &str, script: &str) -> Command {
    let mut command = host.uhca(&format!("run {flag} -d {} sh -c", host.device(card)));
    command.arg(script);
    command
}

#[test]
fn each_datagram_is_counted_and_no_mad() {
    // The LRH, BTH, DETH and ICRC.
    const HEADER_BYTES: u64 = 32;
    let host = Host::new();
    for card in FAMILIES {
        let program = "udaddy -C 7 -S 100";
        let mut server = Running::start(shell(&host, card, "--traffic", program));
        await_listening(&mut server);
        let script = format!("ibv_devinfo && {program} -s 127.0.0.1");
        let client = Running::start(shell(&host, card, "--require-traffic=952", &script));
        // Each also has an immediate.
        let flow = Flow {
            packets: 7,
            bytes: 7 * (HEADER_BYTES + 4 + 100),
        };
        let wanted = Report {
            cards: 2,
            sent: flow,
            received: flow,
        };
        assert_eq!(Report::in_output(&client.succeeds()), wanted);
        let wanted = Report { cards: 1, ..wanted };
        assert_eq!(Report::in_output(&server.succeeds()), wanted);
    }
}

#[test]
fn too_little_traffic_fails_a_run_that_succeeded() {
    let host = Host::new();
    for card in ["sinai", "connectx3", "connectx3pro"] {
        let idle = shell(&host, card, "--require-traffic", "ibv_devinfo");
        assert_fails(
            idle,
            1,
            "1 card opened, 0 packets sent (0 bytes), 0 received",
        );
    }
    let port = free_port();
    let pingpong = format!("ibv_rc_pingpong -e -n 2 -p {port}");
    let mut server = Running::start(shell(&host, "sinai", "--require-traffic=8K", &pingpong));
    server.await_listener(port);
    let client = format!("{pingpong} 127.0.0.1");
    let client = shell(&host, "sinai", "--require-traffic=9000", &client);
    assert_fails(client, 1, "asks for 9000");
    server.succeeds();

    let only_told = Running::start(shell(&host, "sinai", "--traffic", "true")).succeeds();
    assert_eq!(Report::in_output(&only_told), Report::default());
}

#[test]
fn the_programs_own_failure_and_signals_still_count() {
    let host = Host::new();
    let run = |script| shell(&host, "sinai", "--require-traffic", script);
    assert_fails(run("exit 42"), 42, "0 cards opened");
    assert_fails(host.uhca("run --traffic -d model no-such"), 127, "no-such");

    let mut killed = Running::start(run("exec stdbuf -oL ibv_asyncwatch"));
    killed.await_text("async event FD");
    killed.signal(Signal::SIGTERM);
    let (status, output) = killed.ends();
    assert_eq!(status.code(), Some(128 + Signal::SIGTERM as i32));
    assert_contains(&output, "; 1 not counted");
}

#[test]
fn the_program_does_not_outlive_the_command_and_no_file_does() {
    let host = Host::new();
    let files = || host.dir().read_dir().unwrap().count();
    let before = files();
    let mut killed = Running::start(shell(
        &host,
        "sinai",
        "--traffic",
        "echo $$ on; exec sleep 999",
    ));
    killed.await_text(" on");
    let program = killed.output().split(' ').next().unwrap().to_owned();
    killed.signal(Signal::SIGKILL);
    let status = || fs::read_to_string(format!("/proc/{program}/status")).unwrap_or_default();
    eventually(|| status().is_empty() || status().contains("(zombie)"));
    assert_eq!(files(), before);
}

#[test]
fn an_ignored_sigchld_is_the_programs_alone() {
    let host = Host::new();
    for flag in ["", "--traffic"] {
        // SIGCHLD is signal 17. The shared fabric has to be started too.
        let mut shell = host.command("bash");
        shell.arg("-c").arg(format!(
            "trap '' CHLD; exec ./uhca run --model sinai --fabric-dir shared{flag} {flag} \
             grep -E 'SigIgn:.*[13579bdf].{{4}}$' /proc/self/status"
        ));
        Running::start(shell).succeeds();
    }
}

#[test]
fn a_wrong_amount_is_named() {
    let host = Host::new();
    for (flag, status, phrase) in [
        ("=0", 2, "every run would pass"),
        ("=-1", 2, "such as 512, 64K"),
        (" 64K", 127, "--require-traffic=BYTES"),
    ] {
        let command = host.uhca(&format!("run -d model --require-traffic{flag} true"));
        assert_fails(command, status, phrase);
    }
}
