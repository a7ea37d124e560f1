//! `uhca run` itself: what the program inherits, and how it ends.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use uhca_tests::assert_contains;
use uhca_tests::child::Signal;

use crate::harness::{Host, Running, assert_fails};

fn shell(host: &Host, script: &str) -> Command {
    let mut command = host.under("sinai", "sh -c");
    command.arg(script);
    command
}

#[test]
fn the_programs_status_and_signals_are_the_commands() {
    let host = Host::new();
    assert_fails(shell(&host, "echo mine; exit 42"), 42, "mine");
    let (crashed, _) = Running::start(shell(&host, "kill -USR1 $$")).ends();
    assert_eq!(crashed.signal(), Some(Signal::SIGUSR1 as i32));
    // Rust ignores this one, and the program must not inherit that.
    let (piped, _) = Running::start(shell(&host, "kill -PIPE $$")).ends();
    assert_eq!(piped.signal(), Some(Signal::SIGPIPE as i32));

    let script = "trap 'exit 7' TERM; echo waiting; while sleep 0.01; do :; done";
    let mut trapping = Running::start(shell(&host, script));
    trapping.await_text("waiting");
    trapping.signal(Signal::SIGTERM);
    assert_eq!(trapping.ends().0.code(), Some(7));

    assert_fails(
        host.under("sinai", "no-such-program"),
        127,
        "no-such-program",
    );
    assert_fails(host.under("sinai", "/etc/passwd"), 126, "/etc/passwd");
}

#[test]
fn the_users_own_libraries_stay_and_ours_is_added_once() {
    let host = Host::new();
    let words =
        "run -d fabric:fabric:ARBEL ./uhca run printenv LD_PRELOAD FI_PROVIDER_PATH UHCA_DEVICE";
    let mut nested = host.uhca(words);
    nested.envs([("LD_PRELOAD", "libm.so.6"), ("FI_PROVIDER_PATH", "/mine")]);
    let (library, dir, device) = (host.library(), host.dir().display(), host.device("arbel"));
    assert_eq!(
        Running::start(nested).succeeds(),
        format!("libm.so.6:{}\n/mine:{dir}\n{device}\n", library.display())
    );
}

#[test]
fn the_library_is_found_where_a_package_puts_it_or_is_missed_with_advice() {
    let host = Host::new();
    let place = |from: &str, to: &str| {
        let (from, to) = (host.dir().join(from), host.dir().join(to));
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::hard_link(from, &to).unwrap();
        to
    };
    let installed = place("uhca", "usr/bin/uhca");
    let run = |library: &str| {
        let mut command = host.command(&installed);
        command.args(["run", "-d", "model", "printenv", "LD_PRELOAD"]);
        command.env("UHCA_LIBRARY", library);
        command
    };
    assert_fails(run(""), 1, "cargo build --release");
    assert_fails(run("nowhere.so"), 1, "UHCA_LIBRARY");
    fs::write(host.dir().join("notes.txt"), "text").unwrap();
    assert_fails(run("notes.txt"), 1, "no shared object");
    place("libuhca_fi.so", "my files/libuhca_fi.so");
    assert_fails(run("my files/libuhca_fi.so"), 1, "a blank or a colon");

    let packaged = place("libuhca_fi.so", "usr/lib/uhca/libuhca_fi.so");
    for (given, found) in [("", packaged), ("libuhca_fi.so", host.library())] {
        let preloaded = Running::start(run(given)).succeeds();
        assert_eq!(preloaded.trim(), found.to_str().unwrap());
    }
}

#[test]
fn a_wrong_call_runs_nothing() {
    let host = Host::new();
    assert_fails(host.uhca("run"), 2, "PROGRAM");
    assert_fails(host.uhca("run -d mlx4_0 true"), 2, "is not a device");
    assert_fails(host.uhca("run --model tavor true"), 2, "sinai");
    assert_fails(host.uhca("run --model sinai -d model true"), 2, "--model");
    assert_fails(host.uhca("run --wait -1 -d model true"), 2, "seconds");
    let mut hosts = host.under("sinai", "true");
    hosts.env("UHCA_HOSTS", "/etc/passwd");
    assert_fails(hosts, 2, "line 1");
}

#[test]
fn a_card_that_is_missing_is_not_replaced_by_the_model() {
    let host = Host::new();
    let (status, output) = Running::start(host.uhca("run -d ffff:ff:1f.7 udaddy")).ends();
    assert!(!status.success(), "{output}");
    assert_contains(&output, "cannot open ffff:ff:1f.7");
}

#[test]
fn a_program_starts_once_an_sm_has_come_or_the_wait_is_over() {
    let host = Host::with_fabric("--sm none");
    let run = |wait: &str| {
        let mut command = host.uhca(&format!("run --wait {wait} -d"));
        command.args([&host.device("sinai"), "ibv_devinfo"]);
        Running::start(command)
    };
    let brief = run("0.1").succeeds();
    assert_contains(&brief, "going on after 100ms: port 1 has a link, but");
    assert_contains(&brief, "PORT_INIT");

    let mut waiting = run("100");
    waiting.await_text("waiting up to 100s");
    let mut sm = host.uhca("sm -d");
    sm.arg(host.device("sinai"));
    let _sm = Running::start(sm);
    assert_contains(&waiting.succeeds(), "PORT_ACTIVE");
}
