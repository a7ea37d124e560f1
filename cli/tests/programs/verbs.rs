//! libibverbs, under our tests in `c/verbs`.

use nix::sys::signal::Signal;

use crate::harness::{FAMILIES, Rig, Running};

pub fn compile(rig: &Rig) -> String {
    compile_with(rig, "-g")
}

pub fn compile_with(rig: &Rig, flag: &str) -> String {
    let flags = [flag, "-libverbs", "-lmlx4", "-lmlx5", "-lefa", "-pthread"];
    rig.compile("verbs", &flags)
}

#[test]
fn our_own_programs_pass() {
    let rig = Rig::new();
    let program = compile(&rig);
    for card in FAMILIES {
        let output = rig.run(card, &program).succeeds();
        assert!(output.ends_with("passed unserved\n"), "{output}");
        children_do_not_keep_the_cable_in(&rig, &program, card);
        every_context_hears_of_its_port(&rig, &program, card);
    }
}

fn children_do_not_keep_the_cable_in(rig: &Rig, program: &str, card: &str) {
    let other_ports = || {
        let listing = rig.uhca(&format!("run --addresses -d {}", rig.device(card)));
        let listing = Running::start(listing).succeeds();
        let ports = listing.lines().filter(|line| line.contains("fe80::"));
        ports.filter(|port| !port.contains("this")).count()
    };
    let mut parent = rig.run(card, &format!("{program} leave-children"));
    parent.await_text("forked");
    assert_ne!(other_ports(), 0);
    parent.signal(Signal::SIGKILL);
    parent.await_that("its ports to go", |_| other_ports() == 0);
}

fn every_context_hears_of_its_port(rig: &Rig, program: &str, card: &str) {
    let mut fabric = Running::start(rig.uhca("fabric --dir unmanaged --sm none"));
    fabric.await_text("ready");
    let device = format!("fabric:unmanaged:{card}");
    let mut watcher = rig.uhca(&format!("run -d {device} -- {program} watch-port"));
    watcher.env("UHCA_WAIT", "0");
    let mut watcher = Running::start(watcher);
    watcher.await_text("waiting for a manager");
    let _manager = Running::start(rig.uhca(&format!("sm -d {device}")));
    watcher.await_text("waiting for the link to go");
    fabric.signal(Signal::SIGTERM);
    fabric.succeeds();
    watcher.succeeds();
}
