//! Ending an object takes no more instructions when there are many.

use std::fs;

use crate::harness::Host;
use crate::{rdma_cm, verbs};

/// As in each `teardown.c`.
const MANY_OVER_FEW: f64 = 4.0;

#[test]
fn its_work_grows_no_faster_than_the_objects() {
    is_linear(verbs::compile);
}

#[test]
fn its_work_grows_no_faster_than_the_ids() {
    is_linear(rdma_cm::compile);
}

fn is_linear(compile: fn(&Host) -> String) {
    let host = Host::new();
    let valgrind = "valgrind --quiet --tool=callgrind --callgrind-out-file=counts \
                    --toggle-collect=counted --dump-after=counted";
    let command = format!("{valgrind} {} teardown", compile(&host));
    let output = host.run("connectx3", &command).succeeds();
    let instructions = |dump: usize| -> f64 {
        let text = fs::read_to_string(host.dir().join(format!("counts.{dump}"))).unwrap();
        let total = text.lines().find_map(|line| line.strip_prefix("totals:"));
        total.unwrap().trim().parse().unwrap()
    };
    let teardowns = output.lines().filter(|line| line.starts_with("counting"));
    let teardowns = Vec::from_iter(teardowns);
    assert!(!teardowns.is_empty(), "{output}");
    for (teardown, dump) in teardowns.iter().zip((1..).step_by(2)) {
        let growth = instructions(dump + 1) / instructions(dump) / MANY_OVER_FEW;
        println!("{teardown}: {growth:.2}");
        assert!((0.75..1.25).contains(&growth), "{teardown}: {growth}");
    }
}
