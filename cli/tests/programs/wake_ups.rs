//! The C libraries' waits under stress, on eager and seeded cards. `UHCA_STRESS` multiplies the rounds.

use uhca_tests::{FAMILIES, assert_contains};

use crate::harness::{Host, Running, SCHEDULES};
use crate::{libfabric, rdma_cm, verbs};

fn survives(compile: fn(&Host) -> String) {
    let hosts = SCHEDULES.map(Host::with_fabric);
    let program = compile(&hosts[0]);
    for host in &hosts {
        for card in FAMILIES {
            let mut command = host.under(card, &format!("{program} wake-ups"));
            command.envs(std::env::vars_os().filter(|(name, _)| name == "UHCA_STRESS"));
            assert_contains(&Running::start(command).succeeds(), "passed wake-ups");
        }
    }
}

#[test]
fn libibverbs_loses_none() {
    survives(verbs::compile);
}

#[test]
fn librdmacm_loses_none() {
    survives(rdma_cm::compile);
}

#[test]
fn libfabric_loses_none() {
    survives(libfabric::compile);
}
