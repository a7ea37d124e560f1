//! Programs that find the device in sysfs or through `dlopen`, and libraries of other releases.

use std::fs;
use std::path::Path;
use std::process::Command;

use uhca_tests::assert_contains;

use crate::harness::{Host, Running};

const COMPLAINT: &str = "does not know";

/// Checks that we serve, refuse or know to be harmless each call of the libraries in `folder`.
pub fn assert_all_calls_are_known(host: &Host, folder: &Path, devinfo: &str) {
    let names = ["ibverbs", "rdmacm", "efa", "mana", "mlx4"];
    let libraries = names.map(|name| folder.join(format!("lib{name}.so.1")));
    assert!(libraries[0].exists() && libraries[1].exists());
    let present = libraries.iter().filter(|library| library.exists());
    let mut command = host.under("sinai", &format!("{devinfo} -i 1"));
    command.env("UHCA_LOG", "warn");
    // Ours must come first.
    let preloaded = [host.library()].into_iter().chain(present.cloned());
    command.env("LD_PRELOAD", std::env::join_paths(preloaded).unwrap());
    let output = Running::start(command).succeeds();
    assert!(output.starts_with("hca_id:\tuhca0"), "{output}");
}

#[test]
fn every_call_of_the_systems_libraries_is_known() {
    let mut find = Command::new("cc");
    find.arg("-print-file-name=libibverbs.so.1");
    let library = Running::start(find).succeeds();
    let folder = Path::new(library.trim()).parent().unwrap();
    assert_all_calls_are_known(&Host::new(), folder, "ibv_devinfo");
}

#[test]
fn the_unknown_calls_of_a_later_library_are_named_once() {
    let host = Host::new();
    let later = host.dir().join("libibverbs.so.2");
    fs::rename(host.compile("later_library", &["-shared"]), &later).unwrap();
    // libfabric opens the device several times.
    let mut command = host.under("sinai", "fi_info -p verbs");
    let preloaded = std::env::join_paths([host.library(), later]).unwrap();
    command.env("LD_PRELOAD", preloaded);
    let output = Running::start(command).succeeds();
    assert_eq!(output.matches(COMPLAINT).count(), 1, "{output}");
    assert_contains(&output, "libibverbs.so.2 has calls");
    assert_contains(&output, ": ibv_teleport, ibv_untangle_qp. ");
}

#[test]
fn a_program_that_loads_the_libraries_itself_finds_the_device() {
    let host = Host::new();
    let later = host.compile("later_library", &["-shared"]);
    fs::copy(later, host.dir().join("libibverbs.so.77")).unwrap();
    let program = host.compile("loader", &["-Wl,--enable-new-dtags,-rpath,$ORIGIN"]);
    assert_eq!(
        host.run("sinai", &program).succeeds(),
        "uhca0 uhca0 InfiniBand channel adapter\n"
    );
}

#[test]
fn a_shell_sees_the_device_and_opens_no_card() {
    let host = Host::new();
    let mut shell = host.uhca("run -d ffff:ff:1f.7 sh -ec");
    shell.arg(
        "test -c /dev/infiniband/uhca0
         for device in /sys/class/infiniband/*; do
             ls $device && ls -l $device >/dev/null && cat $device/node_type
         done",
    );
    assert_eq!(
        Running::start(shell).succeeds(),
        "device\nnode_type\nports\n1: CA\n"
    );
}
