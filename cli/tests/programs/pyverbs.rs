//! rdma-core's own suite, which comes with its Python bindings.

use std::process::Command;

use crate::harness::{Rig, Running};

/// Where Debian has it, gzipped.
const SUITE: &str = "/usr/share/doc/rdma-core/tests";

#[test]
#[ignore = "needs pyverbs"]
fn the_suite_has_no_failure() {
    let rig = Rig::new();
    let mut unpack = Command::new("sh");
    unpack.args(["-c", &format!("cp -r {SUITE} . && gunzip tests/*.gz")]);
    unpack.current_dir(rig.dir());
    Running::start(unpack).succeeds();

    // The rest skip themselves: most are for other vendors' cards, or for Ethernet.
    for (card, least) in [("sinai", 61), ("connectx3", 61)] {
        let mut suite = rig.under(card, "/usr/bin/python3 tests/run_tests.py -v");
        suite.env("PYTHONPATH", rig.dir());
        let output = Running::start(suite).succeeds();
        let number_after = |text| -> u32 {
            let (_, rest) = output.rsplit_once(text).unwrap();
            rest.split([' ', ')']).next().unwrap().parse().unwrap()
        };
        let passed = number_after("\nRan ") - number_after("\nOK (skipped=");
        assert!(passed >= least, "{passed} passed on {card}:\n{output}");
    }
}
