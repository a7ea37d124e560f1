//! The recipes of `docs/c/mpi.md`, as they stand there, with `c/mpi` for the program.

use std::fs;

use uhca_tests::{FAMILIES, assert_contains, free_port};

use crate::harness::{Host, Running, assert_fails};
use crate::traffic::Report;

const MANUAL: &str = include_str!("../../../docs/c/mpi.md");
/// What four ranks of the program send, put and get, besides their collectives.
const PAYLOAD_BYTES: u64 = 4 * 4 * 4 * (1 + 25 + 1000 + 20_000 + 300_000);

/// The first commands under `heading`.
fn recipe(heading: &str) -> &'static str {
    let (_, section) = MANUAL.split_once(&format!("# {heading}\n")).unwrap();
    let (_, commands) = section.split_once("```sh\n").unwrap();
    commands.split_once("```").unwrap().0
}

fn host_with(compiler: &str) -> Host {
    let host = Host::new();
    let program = host.compile_with(compiler, "mpi", &[]);
    fs::rename(program, host.dir().join("app")).unwrap();
    host
}

fn shell(host: &Host, card: &str, script: &str) -> std::process::Command {
    let mut shell = host.command("sh");
    shell.args(["-ec", &format!("PATH=$PWD:$PATH\n{script}")]);
    shell.env("UHCA_DEVICE", host.device(card));
    shell
}

fn passes(compiler: &str, headings: &[&str]) {
    let host = host_with(compiler);
    let script: String = headings.iter().copied().map(recipe).collect();
    for card in FAMILIES {
        let output = Running::start(shell(&host, card, &script)).succeeds();
        for part in ["point-to-point", "collective", "one-sided"] {
            assert_contains(&output, &format!("4 ranks passed {part}\n"));
        }
        let report = Report::in_output(&output);
        assert_eq!(report.cards, 4, "{output}");
        assert!(report.sent.bytes > PAYLOAD_BYTES, "{output}");
        assert!(report.received.bytes > PAYLOAD_BYTES, "{output}");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_passes_over_libfabric() {
    passes("mpicc.openmpi", &["Open MPI", "Over libfabric"]);
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_passes_over_openib() {
    passes("mpicc.openmpi", &["Open MPI", "Over openib"]);
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_passes_over_ucx() {
    passes("mpicc.openmpi", &["Open MPI", "Over UCX"]);
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_passes() {
    passes("mpicc.mpich", &["MPICH"]);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_run_over_shared_memory_fails() {
    let run = "uhca run --require-traffic -- mpirun.openmpi -n 4 \
               --mca pml ob1 --mca btl self,vader --mca osc sm,pt2pt ./app";
    let host = host_with("mpicc.openmpi");
    let script = recipe("Open MPI").to_owned() + run;
    let complaint = "the program succeeded, but 0 bytes";
    assert_fails(shell(&host, "connectx3", &script), 1, complaint);
}

#[test]
#[ignore = "needs UCX's tools"]
fn ucx_perftest_passes_between_the_families() {
    let (host, port) = (Host::new(), free_port());
    let [settings, server, client] = Vec::from_iter(recipe("UCX").lines())[..] else {
        panic!("the recipe is not three lines");
    };
    let start =
        |card, line| Running::start(shell(&host, card, &format!("{settings}\n{line} -p {port}")));
    let mut server = start(FAMILIES[0], server);
    server.await_listener(port);
    let output = start(FAMILIES[1], client).succeeds();
    assert!(
        Report::in_output(&output).sent.bytes > 100 << 16,
        "{output}"
    );
    server.succeeds();
}
