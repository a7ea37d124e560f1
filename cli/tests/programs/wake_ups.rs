//! The C libraries' waits under stress, on eager and seeded cards. `UHCA_STRESS` multiplies the rounds.

use crate::harness::{FAMILIES, Rig, Running, SCHEDULES, assert_says};
use crate::{libfabric, rdma_cm, verbs};

fn survives(compile: fn(&Rig) -> String) {
    let rigs = SCHEDULES.map(Rig::with_fabric);
    let program = compile(&rigs[0]);
    for rig in &rigs {
        for card in FAMILIES {
            let mut command = rig.under(card, &format!("{program} wake-ups"));
            command.envs(std::env::vars_os().filter(|(name, _)| name == "UHCA_STRESS"));
            assert_says(&Running::start(command).succeeds(), "passed wake-ups");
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
