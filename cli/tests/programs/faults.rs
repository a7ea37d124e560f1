//! `uhca run --seed` and `--fault`, and `uhca fault` under stock programs.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use uhca_tests::{assert_contains, free_port};

use crate::harness::{Host, Running, SEED, assert_fails};

/// `words` under `uhca run` with these `flags`, in which FABRIC is a new card on the host's fabric.
fn run_with(host: &Host, flags: &str, words: &str) -> Command {
    let flags = flags.replace("FABRIC", &host.device("connectx3"));
    host.uhca(&format!("run {flags} -- {words}"))
}

/// A server, which is card 0, and its client, which has these `flags` for `uhca run`.
fn pingpong(host: &Host, program: &str, flags: &str) -> [Running; 2] {
    let port = free_port();
    let words = format!("stdbuf -oL {program} -e -n 20 -p {port}");
    let mut server = host.run("sinai", &words);
    server.await_listener(port);
    let client = run_with(
        host,
        &format!("-d FABRIC {flags}"),
        &format!("{words} 127.0.0.1"),
    );
    [server, Running::start(client)]
}

#[test]
fn a_partition_uses_up_the_retries() {
    let host = Host::with_fabric("--fault partition:card=0,peer=1");
    let [_server, client] = pingpong(&host, "ibv_rc_pingpong", "");
    assert_contains(&client.ends().1, "transport retry counter exceeded");
}

#[test]
fn held_packets_arrive_once_they_are_released() {
    let host = Host::with_fabric("--fault hold");
    let [server, mut client] = pingpong(&host, "ibv_uc_pingpong", "--seed 7");
    client.await_text("remote address");
    sleep(Duration::from_millis(100));
    assert!(!client.output().contains("iters"));
    Running::start(host.uhca("fault --dir fabric release")).succeeds();
    for end in [client, server] {
        assert_contains(&end.succeeds(), "20 iters");
    }
}

#[test]
fn a_card_fault_strikes_the_programs_own_card() {
    let host = Host::new();
    for cards in [
        "-d model -d model",
        "-d FABRIC -d model",
        "-d model -d FABRIC",
        "--fabric-dir shared --model sinai --model arbel",
    ] {
        let mut command = host.uhca("run --fault");
        command.arg("command-fails: card = 1, status = 0x0b");
        command.args(cards.replace("FABRIC", &host.device("sinai")).split(' '));
        command.args([
            "sh",
            "-c",
            "ibv_devinfo -d uhca0 && echo next && ibv_devinfo -d uhca1",
        ]);
        let (_, output) = Running::start(command).ends();
        let (first, second) = output.split_once("next").expect(&output);
        assert_contains(first, "PORT_ACTIVE");
        assert_contains(second, "the firmware image is corrupt");
    }
}

/// An eager card answers a command at the very time that it gets it.
#[test]
fn a_seed_reaches_each_kind_of_model_card() {
    let host = Host::new();
    for (flags, seed, is_eager) in [
        ("-d FABRIC", "", true),
        ("-d FABRIC", "1", false),
        ("-d model --seed 1", "", false),
    ] {
        let mut command = run_with(&host, flags, "ibv_devinfo");
        command.envs([(SEED, seed), ("UHCA_LOG", "uhca::model=debug")]);
        let trace = Running::start(command).succeeds();
        let times = |item: &str| {
            let heads = trace.lines().filter_map(|line| line.split_once(item));
            Vec::from_iter(heads.map(|(head, _)| head))
        };
        assert_eq!(
            times(" command ") == times(" answer "),
            is_eager,
            "{flags} {seed}"
        );
    }
}

#[test]
fn a_random_seed_is_named_and_passed_on() {
    let host = Host::new();
    let output = Running::start(run_with(
        &host,
        "-d model --seed random",
        "printenv UHCA_SEED",
    ));
    let output = output.succeeds();
    let seed = output.lines().last().unwrap();
    assert_contains(&output, &format!("give --seed {seed}"));
}

#[test]
fn a_seed_or_fault_that_cannot_work_is_refused() {
    let host = Host::new();
    for (flags, phrase) in [
        ("-d ffff:ff:1f.7 --seed 1", "is a real card"),
        (
            "-d model -d ffff:ff:1f.7 --fault overheats:card=1",
            "is a real card",
        ),
        ("-d model --seed soon", "is no seed"),
        (
            "-d FABRIC --fault partition:card=0",
            "give it to `uhca fault --dir",
        ),
        ("-d FABRIC --fault overheats:card=1", "card=0 is uhca0"),
    ] {
        let mut command = run_with(&host, flags, "true");
        command.env_remove(SEED);
        assert_fails(command, 2, phrase);
    }
}
