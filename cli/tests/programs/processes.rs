//! Many processes on one fabric, and those that die with their connections open.

use uhca_tests::child::Signal;
use uhca_tests::{BOTH_WAYS, FAMILIES, assert_contains};

use crate::client_server::await_listening;
use crate::harness::{Host, Running};

const NODE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/c/verbs/node.c");

/// The fabric has the same limit as the programs.
fn run_ring(size: usize) {
    let host = Host::new();
    let program = host.compile("ring", &[NODE, "-libverbs", "-pthread"]);
    let mut limited = host.command("sh");
    let run = format!("./uhca run --model connectx3 --fabric-dir shared {program} {size}");
    limited.args(["-c", &format!("ulimit -n 1024 && exec {run}")]);
    let output = Running::start(limited).succeeds();
    assert_contains(&output, &format!("{size} processes map"));
    print!("{output}");
}

#[test]
fn a_ring_of_128_needs_1024_descriptors_at_most() {
    run_ring(128);
}

#[test]
#[ignore = "fills a fabric, which takes a while"]
fn a_ring_of_248_and_its_newcomers_fill_a_fabric() {
    run_ring(248);
}

#[test]
fn a_server_hears_of_a_client_that_is_killed() {
    let host = Host::new();
    for [own, peer] in BOTH_WAYS {
        let mut server = host.run(own, "rping -s");
        await_listening(&mut server);
        let mut client = host.run(peer, "rping -c -a 127.0.0.1 -v");
        client.await_text("rdma-ping-1");
        client.signal(Signal::SIGKILL);
        assert_contains(&server.ends().1, "DISCONNECT EVENT");
    }
}

#[test]
fn thousands_of_connections_end_with_their_process() {
    let host = Host::new();
    let program = crate::rdma_cm::compile(&host);
    host.run(FAMILIES[1], &format!("{program} many-deaths"))
        .succeeds();
}
