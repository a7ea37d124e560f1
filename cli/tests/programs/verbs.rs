//! libibverbs, under our tests in `c/verbs`.

use nix::sys::signal::Signal;

use crate::exports::left_to;
use crate::harness::{FAMILIES, Rig, Running};

/// What the real library may go on serving: none of these takes an object.
const HARMLESS: [&str; 17] = [
    "ibv_copy_ah_attr_from_kern",
    "ibv_copy_path_rec_from_kern",
    "ibv_copy_path_rec_to_kern",
    "ibv_copy_qp_attr_from_kern",
    "ibv_dofork_range",
    "ibv_dontfork_range",
    "ibv_event_type_str",
    "ibv_get_sysfs_path",
    "ibv_node_type_str",
    "ibv_port_state_str",
    "ibv_rate_to_mbps",
    "ibv_rate_to_mult",
    "ibv_read_sysfs_file",
    "ibv_register_driver",
    "ibv_wc_status_str",
    "mbps_to_ibv_rate",
    "mult_to_ibv_rate",
];

pub fn compile(rig: &Rig) -> String {
    let libraries = ["-libverbs", "-lmlx4", "-lmlx5", "-lefa", "-pthread"];
    rig.compile("verbs", &libraries)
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

#[test]
fn none_of_our_objects_can_reach_the_real_library() {
    assert_eq!(Vec::from_iter(left_to("libibverbs.so")), HARMLESS);
}
