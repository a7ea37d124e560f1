//! The driver's barriers, compiled for processors that the tests do not run on.

use std::process::Command;

/// What rdma-core's `util/udma_barrier.h` needs at least. RISC-V prints `fence iorw, iorw` bare.
const INSTRUCTIONS: [(&str, &str); 3] = [
    ("aarch64", "dmb osh"),
    ("riscv64gc", "fence"),
    ("loongarch64", "dbar 0"),
];

#[test]
fn each_barrier_orders_a_devices_accesses() {
    for (processor, barrier) in INSTRUCTIONS {
        let output = Command::new("rustc")
            .env("RUSTC_BOOTSTRAP", "1")
            .args(["--edition=2024", "-O", "--emit=asm", "-o", "-"])
            .arg(format!("--target={processor}-unknown-linux-gnu"))
            .arg("tests/barriers/without_std.rs")
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{errors}");
        let assembly = String::from_utf8(output.stdout).unwrap().replace('\t', " ");
        let uses = assembly.lines().filter(|line| line.trim() == barrier);
        assert_eq!(uses.count(), 2, "{assembly}");
    }
}
