//! Regions keep their pages beside other allocators and memory hooks. `verbs` runs the plain case.

use uhca_tests::FAMILIES;

use crate::harness::{Host, Running};
use crate::verbs::{compile, compile_with};

/// The output must have no report of anyone's.
fn passes(host: &Host, program: &str, suites: &[&str]) {
    for suite in suites {
        let mut command = host.under(FAMILIES[1], &format!("{program} {suite}"));
        // A block in quarantine stays mapped, whether or not we hear that it is freed.
        command.env("ASAN_OPTIONS", "quarantine_size_mb=0");
        let output = Running::start(command);
        assert_eq!(output.succeeds(), format!("passed {suite}\n"));
    }
}

#[test]
fn a_heap_can_be_trimmed_under_a_region() {
    let host = Host::new();
    passes(&host, &compile(&host), &["heap"]);
}

#[test]
fn a_large_region_can_be_changed_page_by_page() {
    let host = Host::new();
    passes(&host, &compile(&host), &["many-pages"]);
}

#[test]
fn a_limit_on_the_size_of_files_changes_nothing() {
    let host = Host::new();
    let program = format!("prlimit --fsize=1000000000 {}", compile(&host));
    passes(&host, &program, &["protection"]);
}

#[test]
fn sanitizers_change_nothing() {
    let host = Host::new();
    for flag in ["-fsanitize=address", "-fsanitize=thread"] {
        let program = compile_with(&host, flag);
        passes(&host, &program, &["pages", "shared-pages", "pages-in-use"]);
        passes(
            &host,
            &program,
            &["protection", "freed-block", "sanitized-blocks"],
        );
    }
}

#[test]
fn valgrind_changes_nothing() {
    let host = Host::new();
    let program = format!("valgrind -q --fair-sched=yes {}", compile(&host));
    passes(&host, &program, &["pages"]);
}

#[test]
#[ignore = "needs UCX"]
fn ucx_keeps_its_hooks() {
    let host = Host::new();
    let program = format!("{} pages-with-ucx", compile(&host));
    // Preloaded, it patches the C library before we do.
    for (mode, preloaded) in [("bistro", ""), ("bistro", "libucs.so.0"), ("reloc", "")] {
        let mut command = host.under(FAMILIES[1], &program);
        command.envs([("UCX_TLS", "self"), ("UCX_NET_DEVICES", "uhca0:1")]);
        command.envs([("UCX_MEM_MMAP_HOOK_MODE", mode), ("LD_PRELOAD", preloaded)]);
        Running::start(command).succeeds();
    }
}
