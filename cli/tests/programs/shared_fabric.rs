//! The model fabric that a user's programs share.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use uhca_tests::assert_contains;
use uhca_tests::child::Signal;

use crate::client_server::await_listening;
use crate::harness::{Host, Running, assert_fails};

#[test]
fn programs_share_one_fabric_that_ends_with_the_last() {
    let host = Host::new();
    let shared = |card: &str, words: &str| {
        Running::start(host.uhca(&format!("run --model {card} --fabric-dir shared {words}")))
    };
    let log = || fs::read_to_string(host.dir().join("shared/fabric.log")).unwrap();
    // They race to start it.
    let mut idlers = [(); 3].map(|()| shared("sinai", "sleep 600"));
    let mut server = shared("sinai", "rping -s -V -C 3");
    for idler in &mut idlers {
        idler.await_text("this is the software model");
    }
    let started = log();
    assert_eq!(started.lines().count(), 1, "{started}");
    let [first, second, last] = idlers;
    drop((first, second));

    await_listening(&mut server);
    shared("connectx3", "rping -c -a 127.0.0.1 -V -C 3").succeeds();
    server.succeeds();
    assert_eq!(log(), started);

    let fabric = started.split(' ').nth(1).unwrap();
    let mut observer = host.run("sinai", "sleep 600");
    last.signal(Signal::SIGKILL);
    observer.await_that("the fabric's end", |_| {
        let status = fs::read_to_string(format!("/proc/{fabric}/status"));
        status.ok().is_none_or(|status| status.contains("(zombie)"))
    });
    assert_eq!(
        log(),
        format!("{started}process {fabric} ended, as no program was left\n")
    );

    shared("arbel", "./uhca info").succeeds();
    assert!(!log().starts_with(&started));
}

#[test]
fn a_script_that_uses_its_own_descriptors_keeps_the_fabric() {
    let host = Host::new();
    let mut command = host.uhca("run --model sinai --fabric-dir shared sh -c");
    command.arg(
        "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; \
         ! flock --nonblock shared/users.lock true && ./uhca info",
    );
    assert_contains(&Running::start(command).succeeds(), "sinai");
}

#[test]
fn a_directory_that_others_could_reach_is_refused() {
    let host = Host::new();
    let open = host.dir().join("open");
    fs::create_dir(&open).unwrap();
    fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
    std::os::unix::fs::symlink("fabric", host.dir().join("link")).unwrap();
    for dir in ["open", "link"] {
        let words = format!("run --model sinai --fabric-dir {dir} true");
        assert_fails(host.uhca(&words), 1, "mode 700, and not a link");
    }
    assert_eq!(fs::read_dir(open).unwrap().count(), 0);
    let long = format!("run --model sinai --fabric-dir {} true", "x".repeat(120));
    assert_fails(host.uhca(&long), 1, "choose a shorter path");
}

/// A server on the fabric in `shared`, once it listens.
fn shared_server(host: &Host) -> Running {
    let mut server =
        Running::start(host.uhca("run --model sinai --fabric-dir shared rping -s -C 1"));
    await_listening(&mut server);
    server
}

/// The next server gets the port number of one that is cut off, and its client finds it.
fn starts_afresh(host: &Host) -> String {
    let server = shared_server(host);
    let client = "run --model sinai --fabric-dir shared rping -c -a 127.0.0.1 -C 1";
    Running::start(host.uhca(client)).succeeds();
    server.succeeds()
}

#[test]
fn both_sides_hear_that_the_fabric_was_killed() {
    let host = Host::new();
    let mut old = shared_server(&host);
    let log = fs::read_to_string(host.dir().join("shared/fabric.log")).unwrap();
    let fabric = log.split(' ').nth(1).unwrap().parse().unwrap();
    kill(Pid::from_raw(fabric), Signal::SIGKILL).unwrap();
    old.await_text("shared has ended");
    assert_contains(&starts_afresh(&host), "was killed");
}

#[test]
fn the_fabric_ends_with_its_directory_and_its_programs_say_so() {
    let host = Host::new();
    let mut old = shared_server(&host);
    fs::remove_dir_all(host.dir().join("shared")).unwrap();
    starts_afresh(&host);
    old.await_text("shared has ended");
}
