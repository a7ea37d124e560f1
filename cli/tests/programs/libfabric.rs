//! The libfabric provider, under libfabric's own tools and our tests in `c/libfabric`.

use uhca_tests::{BOTH_WAYS, FAMILIES, assert_contains, free_port};

use crate::harness::Host;

pub fn compile(host: &Host) -> String {
    host.compile("libfabric", &["-lfabric", "-pthread"])
}

#[test]
fn fi_info_lists_each_kind_of_endpoint() {
    let host = Host::new();
    for card in FAMILIES {
        // libfabric's own verbs and efa providers look at the card too, and must come to no harm.
        let everyones = host.run(card, "fi_info").succeeds();
        assert_contains(&everyones, "provider: uhca\n");
        let listing = host.run(card, "fi_info -p uhca").succeeds();
        let words = listing.split_whitespace().collect::<Vec<_>>().join(" ");
        for (provider, kind) in [
            ("uhca", "MSG"),
            ("uhca", "DGRAM"),
            ("uhca;ofi_rxm", "RDM"),
            ("uhca;ofi_rxd", "RDM"),
        ] {
            let start = format!("{provider} fabric: uhca domain: uhca0 ");
            let is_it = |it: &str| it.starts_with(&start) && it.contains(&format!("FI_EP_{kind} "));
            assert!(
                words.split("provider: ").any(is_it),
                "{start}{kind}\n{listing}"
            );
        }
    }
}

#[test]
fn the_log_names_a_hint_that_cannot_be_met() {
    let host = Host::new();
    let running = host.run_with(
        "sinai",
        "fi_info -p uhca -t FI_EP_MSG -c FI_MULTICAST",
        ["UHCA_LOG", "info"],
    );
    let (status, log) = running.ends();
    assert!(!status.success(), "{log}");
    assert_contains(&log, "no FI_EP_MSG meets the hints' caps");
}

#[test]
fn fi_pingpong_checks_its_data() {
    let host = Host::new();
    // Between them these are injected and not, and ofi_rxm's eager and rendezvous protocols.
    for (flags, sizes) in [
        ("-p uhca -e dgram", "64 256 1k"),
        ("-p uhca -e msg", "64 256 1k 4k 64k 1m"),
        ("-p uhca -e rdm", "64 256 1k 4k 64k 1m"),
        // A program that names no provider gets libfabric's own, over our libibverbs.
        ("-p verbs -e msg -S 4096", "4k"),
    ] {
        for [server, client] in BOTH_WAYS {
            let (port, command) = (free_port(), format!("fi_pingpong -c -I 2 {flags}"));
            let mut server = host.run(server, &format!("{command} -B {port}"));
            server.await_listener(port);
            let client = host.run(client, &format!("{command} -P {port} 127.0.0.1"));
            for table in [client.succeeds(), server.succeeds()] {
                let rows = table.lines().filter(|row| row.contains(" =2 "));
                let done: Vec<_> = rows.filter_map(|row| row.split(' ').next()).collect();
                assert_eq!(done.join(" "), sizes, "{flags}\n{table}");
            }
        }
    }
}

#[test]
fn our_own_programs_pass() {
    let host = Host::new();
    let program = compile(&host);
    for card in FAMILIES {
        let output = host.run(card, &program).succeeds();
        assert!(output.ends_with("passed layers\n"), "{output}");
    }
    host.run("connectx3", &format!("{program} ports"))
        .succeeds();
}

#[test]
fn a_write_that_must_be_delivered_is_followed_by_a_read() {
    let host = Host::new();
    let running = host.run_with(
        "connectx3",
        &format!("{} delivery", compile(&host)),
        ["UHCA_LOG", "uhca::model=trace"],
    );
    let trace = running.succeeds();
    let requests = trace.lines().filter_map(|line| line.split_once(" wqe qp="));
    let opcodes = requests.filter_map(|(_, request)| request.split(' ').nth(1));
    let rdma: Vec<_> = (opcodes.filter(|it| it.starts_with("WRITE") || *it == "READ")).collect();
    let is_confirmed = |pair: &&[&str]| matches!(pair, ["WRITE" | "WRITE_IMMEDIATE", "READ"]);
    assert_eq!(rdma.chunks(2).filter(is_confirmed).count(), 44, "{rdma:?}");
}

#[test]
fn both_listeners_get_a_groups_message() {
    let host = Host::new();
    let program = compile(&host);
    let run = |card, role, group| host.run(card, &format!("{program} {role} {group}"));
    let listen = |card, group| {
        let mut listener = run(card, "listen", group);
        listener.await_text("joined");
        listener
    };
    // A group has the rate of the port that makes it, so the slower card joins first.
    for sender in FAMILIES {
        let listeners = FAMILIES.map(|card| listen(card, "239.1.2.3"));
        run(sender, "send", "239.1.2.3").succeeds();
        for listener in listeners {
            assert_eq!(listener.succeeds(), "joined\ngreeted\n");
        }
    }

    let faster = listen("connectx3", "239.1.2.5");
    let why = run("sinai", "fail", "239.1.2.5").succeeds();
    assert_contains(&why, "rate");
    run("connectx3", "send", "239.1.2.5").succeeds();
    faster.succeeds();
}

#[test]
fn a_peer_that_ends_without_closing_is_noticed() {
    let host = Host::new();
    let program = compile(&host);
    for (card, end, status) in [
        (FAMILIES[0], "exits", Some(0)),
        (FAMILIES[1], "killed", None),
    ] {
        let mut server = host.run(card, &format!("{program} vanish {end}"));
        server.await_text("listening");
        (host.run(card, &format!("{program} outlive"))).succeeds();
        let (ended, output) = server.ends();
        assert_eq!(ended.code(), status, "{output}");
    }
}
