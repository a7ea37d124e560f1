//! rdma-core's own suite, which comes with its Python bindings.

use std::process::Command;

use crate::harness::{Host, Running};

/// Where Debian has it, gzipped.
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// It draws its attributes at random, and skips a test if the card lacks what was drawn.
const SEEDED: &str = "import random, runpy
random.seed(0)
runpy.run_path('tests/run_tests.py', run_name='__main__')";

#[test]
#[ignore = "needs pyverbs"]
fn the_suite_has_no_failure() {
    let host = Host::new();
    let mut unpack = Command::new("sh");
    unpack.args(["-c", &format!("cp -r {SUITE} . && gunzip tests/*.gz")]);
    unpack.current_dir(host.dir());
    Running::start(unpack).succeeds();

    // The rest skip themselves: most are for other vendors' cards, or for Ethernet.
    // Ten more run on a host that has an interface besides loopback.
    for (card, least) in [("sinai", 76), ("connectx3", 88)] {
        let mut suite = host.under(card, "/usr/bin/python3 -c");
        suite.args([SEEDED, "-v"]).env("PYTHONPATH", ".:tests");
        let output = Running::start(suite).succeeds();
        let number_after = |text| -> u32 {
            let (_, rest) = output.rsplit_once(text).unwrap();
            rest.split([' ', ')']).next().unwrap().parse().unwrap()
        };
        let passed = number_after("\nRan ") - number_after("\nOK (skipped=");
        assert!(passed >= least, "{passed} passed on {card}:\n{output}");
    }
}
