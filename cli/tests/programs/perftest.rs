//! perftest, with a card of each family at each end.

use std::thread;

use uhca_tests::{BOTH_WAYS, assert_contains, free_port};

use crate::client_server::{await_listening, by_rdma_cm, by_tcp};
use crate::harness::{Host, Running, SCHEDULES};

const ITERATIONS: u32 = 20;
/// With `-R` a server replies with its own card's most, which may be more than the client serves.
const READS: &str = "-o 4";

/// Runs a program with each family as its client, which must report messages of `bytes`. One run
/// connects through TCP and one through librdmacm; they are mostly sleep, so all run at once.
fn passes(program: &str, bytes: u32) {
    // Without -F, a clock that calibrates badly on a busy host fails the run.
    let program = &format!("{program} -F -n {ITERATIONS}");
    thread::scope(|scope| {
        for cards in BOTH_WAYS {
            scope.spawn(move || reports(&by_tcp(&Host::new(), cards, program)[1], bytes));
            scope.spawn(move || {
                let (server, client) = (format!("{program} -R"), format!("{program} -R 127.0.0.1"));
                reports(&by_rdma_cm(&Host::new(), cards, &server, &client)[1], bytes);
            });
        }
    });
}

#[track_caller]
fn reports(output: &str, bytes: u32) {
    let start = [bytes, ITERATIONS].map(|number| number.to_string());
    let is_result = |line: &str| line.split_whitespace().take(2).eq(&start);
    assert!(output.lines().any(is_result), "no result in:\n{output}");
}

#[test]
fn writes() {
    passes("ib_write_bw", 65536);
    passes("ib_write_lat", 2);
}

#[test]
fn reads() {
    passes(&format!("ib_read_bw {READS}"), 65536);
    passes(&format!("ib_read_lat {READS}"), 2);
}

#[test]
fn sends() {
    passes("ib_send_bw", 65536);
    passes("ib_send_lat", 2);
}

#[test]
fn atomics() {
    passes(&format!("ib_atomic_bw {READS}"), 8);
    passes(&format!("ib_atomic_lat -A CMP_AND_SWAP {READS}"), 8);
}

/// The lab has the plain tests, against perftest on Linux's driver.
#[test]
fn uhca_bench_is_the_other_end() {
    /// The address of the first card to join a fabric, whose switch has LID 1.
    const FIRST_PORT: &str = "198.18.0.2";
    let meet = |words: &str, we_listen| {
        let (host, port) = (Host::new(), free_port());
        let words = format!("{words} -F -n {ITERATIONS} -s 8 -p {port}");
        let ours = |place| {
            let device = host.device("sinai");
            Running::start(host.uhca(&format!("bench {words} -d {device} --json {place}")))
        };
        let theirs = |place| host.run("connectx3", &format!("{words} {place}"));
        let mut server = if we_listen {
            ours("--listen --bind 127.0.0.1")
        } else {
            theirs("")
        };
        let by_cm = words.contains(" -R");
        match (by_cm, we_listen) {
            (false, _) => server.await_listener(port),
            (true, true) => server.await_text(FIRST_PORT),
            (true, false) => await_listening(&mut server),
        }
        let address = if by_cm { FIRST_PORT } else { "127.0.0.1" };
        let client = if we_listen {
            theirs(address)
        } else {
            ours(address)
        };
        let mut outputs = [client.succeeds(), server.succeeds()];
        outputs.rotate_left(we_listen as usize);
        assert_contains(&outputs[0], &format!(r#""iterations":{ITERATIONS},"#));
        reports(&outputs[1], 8);
    };
    thread::scope(|scope| {
        for (words, we_listen) in [
            ("ib_write_bw --reversed -x 0", true),
            ("ib_send_bw --reversed -c UD -x 0", false),
            ("ib_atomic_bw -A CMP_AND_SWAP -R -o 4", false),
            ("ib_write_bw -R", true),
        ] {
            scope.spawn(move || meet(words, we_listen));
        }
    });
}

/// These take each event for one new completion, and so fail if a card reports any twice.
#[test]
fn latencies_with_events() {
    for program in ["ib_send_lat", "ib_read_lat", "ib_atomic_lat"] {
        let bytes = if program == "ib_atomic_lat" { 8 } else { 2 };
        let program = &format!("{program} -e -F -n {ITERATIONS}");
        thread::scope(|scope| {
            for flags in SCHEDULES {
                for cards in BOTH_WAYS {
                    let run = move || by_tcp(&Host::with_fabric(flags), cards, program);
                    scope.spawn(move || reports(&run()[1], bytes));
                }
            }
        });
    }
}
