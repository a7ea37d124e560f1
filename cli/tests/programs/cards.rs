//! Several cards in one program, and a card that fails under it.

use std::process::Command;

use uhca_tests::{FAMILIES, assert_contains, free_port};

use crate::client_server::await_listening;
use crate::harness::{Host, Running, assert_fails};
use crate::traffic::Report;
use crate::{libfabric, rdma_cm, verbs};

const MODELS: [&str; 2] = ["model:sinai", "model:connectx3"];

/// `uhca run` with a `-d` for each of `devices`, and then `words`.
fn with_cards(host: &Host, devices: &[impl AsRef<str>], words: &str) -> Command {
    let mut command = host.uhca("run");
    for device in devices {
        command.args(["-d", device.as_ref()]);
    }
    command.args(words.split_whitespace());
    command
}

#[track_caller]
fn output_with(host: &Host, devices: &[impl AsRef<str>], words: &str) -> String {
    Running::start(with_cards(host, devices, words)).succeeds()
}

/// Runs the suite `failed-card`. The fault goes by the clock, so it comes later each time that a
/// busy machine has not let the program get ready.
fn outlives_its_first_card(host: &Host, program: &str) {
    for milliseconds in [500, 2000, 8000, 32_000] {
        let mut command = with_cards(host, &MODELS, &format!("{program} failed-card"));
        command.env("UHCA_FAULTS", format!("firmware-dies:at={milliseconds}ms"));
        let (status, output) = Running::start(command).ends();
        if output.contains("ready") {
            return assert!(status.success(), "{output}");
        }
    }
    panic!("{program} was never ready");
}

#[test]
fn each_library_moves_data_between_two_cards_and_outlives_one() {
    let host = Host::new();
    let programs = [verbs::compile, rdma_cm::compile, libfabric::compile].map(|it| it(&host));
    let joined = [FAMILIES[1], FAMILIES[0]].map(|card| host.device(card));
    for program in &programs {
        output_with(&host, &MODELS, &format!("{program} two-cards"));
        output_with(&host, &joined, &format!("{program} two-cards"));
        outlives_its_first_card(&host, program);
    }

    // The private card's subnet has neither the GID of the server's second port nor its listener.
    let apart = [MODELS[0].into(), host.device("arbel")];
    let mut server = host.run("connectx3", "rping -s -P -a ::");
    await_listening(&mut server);
    let listing = output_with(&host, &apart[1..], "--addresses");
    let peer = listing.lines().rfind(|line| line.contains(" other "));
    let gid = peer.unwrap().split_whitespace().last().unwrap();
    let mut command = with_cards(&host, &apart, &format!("{} two-subnets", programs[1]));
    command.env("PEER", gid);
    Running::start(command).succeeds();
    output_with(&host, &apart, "rping -c -V -C 1 -a ::1");
}

#[test]
fn stock_programs_see_every_card_and_open_only_their_own() {
    let host = Host::new();
    let cards = FAMILIES.map(|card| host.device(card));
    let listed = output_with(&host, &cards, "ibv_devices");
    let names = listed
        .lines()
        .skip(2)
        .map(|line| line.split_whitespace().next());
    assert_eq!(Vec::from_iter(names.flatten()), ["uhca0", "uhca1"]);
    let seen = output_with(&host, &cards, "ls /dev/infiniband /sys/class/infiniband");
    assert_eq!(seen.matches("uhca0\nuhca1\n").count(), 2, "{seen}");
    let domains = output_with(&host, &cards, "fi_info -p uhca -t FI_EP_DGRAM");
    assert_contains(&domains, "domain: uhca0\n");
    assert_contains(&domains, "domain: uhca1\n");
    // 0x6274 is Sinai's PCI id, and 0x1003 ConnectX-3's.
    for (name, id) in [("uhca0", "25204"), ("uhca1", "4099")] {
        let info = output_with(&host, &MODELS, &format!("ibv_devinfo -d {name}"));
        assert_contains(&info, &format!("vendor_part_id:\t\t\t{id}\n"));
    }

    let port = free_port();
    let pingpong = |card| format!("--traffic ibv_rc_pingpong -e -n 5 -p {port} -d {card}");
    let mut server = Running::start(with_cards(&host, &cards, &pingpong("uhca1")));
    server.await_listener(port);
    let client = output_with(&host, &cards, &format!("{} 127.0.0.1", pingpong("uhca0")));
    for output in [server.succeeds(), client] {
        let report = Report::in_output(&output);
        assert!(
            report.cards == 1 && report.sent.bytes > 5 * 4096,
            "{output}"
        );
    }
}

#[test]
fn the_addresses_of_several_cards_are_listed_by_subnet() {
    let host = Host::new();
    let cards = [MODELS[0].into(), host.device("sinai"), "model:sinai".into()];
    let listing = output_with(&host, &cards, "--addresses");
    let owners = |table: &str| {
        let rows = table.lines().skip(1);
        Vec::from_iter(rows.filter_map(|row| row.split_whitespace().nth(1))).join(" ")
    };
    let tables = Vec::from_iter(listing.split("\n\n").map(owners));
    assert_eq!(tables, ["uhca0 uhca2", "uhca1"], "{listing}");
}

#[test]
fn a_nested_run_inherits_every_card_unless_it_names_its_own() {
    let host = Host::new();
    let cards = ["model:arbel", "fabric:/a, b;c:d:sinai"];
    let nested = |flags| {
        let variables = output_with(&host, &cards, &format!("./uhca run {flags} env"));
        let ours = variables.lines().filter(|it| it.starts_with("UHCA_DEVICE"));
        Vec::from_iter(ours).join("\n")
    };
    let both = format!("UHCA_DEVICE={}\nUHCA_DEVICE_1={}", cards[0], cards[1]);
    assert_eq!(nested(""), both);
    assert_eq!(nested("-d model:sinai"), "UHCA_DEVICE=model:sinai");

    let shared = "run --model sinai --model arbel --fabric-dir shared ibv_devices";
    assert_contains(&Running::start(host.uhca(shared)).succeeds(), "uhca1");
}

#[test]
fn a_card_that_cannot_be_opened_leaves_the_others() {
    let host = Host::new();
    let cards = ["fabric:nowhere".into(), host.device("sinai")];
    let info = output_with(&host, &cards, "ibv_devinfo -d uhca1");
    assert!(!info.contains("cannot open"), "{info}");
    let mut server = Running::start(with_cards(&host, &cards, "rping -s"));
    await_listening(&mut server);
    host.run("arbel", "rping -c -C 1 -a 127.0.0.1").succeeds();
    assert_eq!(server.succeeds().matches("cannot open fabric:").count(), 1);
}

#[test]
fn wrong_cards_and_faults_are_named() {
    let host = Host::new();
    let run = |devices: &[&str]| with_cards(&host, devices, "ibv_devinfo");
    assert_fails(run(&["ffff:ff:1f.7"; 2]), 2, "named twice");
    assert_fails(run(&["model"; 17]), 2, "can have 16 cards");
    assert_fails(run(&["model", "mlx4_0"]), 2, "is not a device");
    assert_fails(run(&["model", ""]), 2, "is not a device");
    for (devices, faults, phrase) in [
        (&MODELS[..], "firmware-dies:card=2", "is not there"),
        (&MODELS, "no-cable:port=2", "sinai lacks"),
        (&MODELS, "explodes", "firmware-dies"),
        (&[&*host.device("sinai")], "hold", "give it to `uhca fault"),
    ] {
        let mut command = run(devices);
        command.env("UHCA_FAULTS", faults);
        let (status, output) = Running::start(command).ends();
        assert!(!status.success(), "{output}");
        assert_contains(&output, "UHCA_FAULTS is wrong");
        assert_contains(&output, phrase);
    }
}
