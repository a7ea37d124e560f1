//! As many objects as Linux allows, and as many as `ibv_query_device` says.

use uhca_tests::{FAMILIES, assert_contains};

use crate::harness::Host;
use crate::verbs::compile;

fn passes(suites: &[&str]) {
    let host = Host::new();
    let program = compile(&host);
    for card in FAMILIES {
        for suite in suites {
            let output = host.run(card, &format!("{program} {suite}")).succeeds();
            println!("on {card}:\n{output}");
            assert_contains(&output, &format!("passed {suite}"));
        }
    }
}

#[test]
fn what_linux_allows_fits() {
    passes(&["many", "10-gib"]);
}

#[test]
#[ignore = "takes minutes and 5 GiB; run it in release mode"]
fn every_count_that_is_reported_fits() {
    passes(&["all", "all-groups"]);
}
