//! The libfabric provider, under libfabric's own tools and our tests in `c/libfabric`.

use std::path::Path;

use crate::harness::{FAMILIES, Rig, Running, free_port};

fn compile(rig: &Rig) -> String {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/c/libfabric");
    let sources = sources.read_dir().unwrap().map(|file| file.unwrap().path());
    let sources = sources.filter(|path| path.extension().is_some_and(|it| it == "c"));
    let sources: Vec<_> = sources.collect();
    rig.compile_files("libfabric", &sources, &["-lfabric", "-pthread"])
}

#[test]
fn fi_info_lists_each_kind_of_endpoint() {
    let rig = Rig::new();
    for card in FAMILIES {
        let listing = rig.run(card, "fi_info -p uhca").succeeds();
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
fn fi_pingpong_checks_its_data() {
    let rig = Rig::new();
    // Between them these are injected and not, and ofi_rxm's eager and rendezvous protocols.
    for (flags, sizes) in [
        ("-p uhca -e dgram", "64 256 1k"),
        ("-p uhca -e msg", "64 256 1k 4k 64k 1m"),
        ("-p uhca -e rdm", "64 256 1k 4k 64k 1m"),
    ] {
        for [server, client] in [FAMILIES, [FAMILIES[1], FAMILIES[0]]] {
            let (port, command) = (free_port(), format!("fi_pingpong -c -I 2 {flags}"));
            let mut server = rig.run(server, &format!("{command} -B {port}"));
            server.await_listener(port);
            let client = rig.run(client, &format!("{command} -P {port} 127.0.0.1"));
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
    let rig = Rig::new();
    let program = compile(&rig);
    for card in FAMILIES {
        let output = rig.run(card, &program).succeeds();
        assert!(output.ends_with("passed layers\n"), "{output}");
        both_listeners_get_the_message(&rig, &program, card);
    }
}

fn both_listeners_get_the_message(rig: &Rig, program: &str, sender: &str) {
    let listen = |card| rig.run(card, &format!("{program} listen 239.1.2.3"));
    let mut listeners: [Running; 2] = FAMILIES.map(listen);
    for listener in &mut listeners {
        listener.await_text("joined");
    }
    (rig.run(sender, &format!("{program} send 239.1.2.3"))).succeeds();
    for listener in listeners {
        assert_eq!(listener.succeeds(), "joined\ngreeted\n");
    }
}
