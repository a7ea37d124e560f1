//! Exit, cancellation and sanitizers, under our tests in `c/endings`.

use uhca_tests::child::Signal;
use uhca_tests::{FAMILIES, assert_contains};

use crate::harness::{Host, assert_fails};

const IDS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/programs/c/rdma_cm/ids.c"
);

fn compile(host: &Host, flag: &str) -> String {
    host.compile("endings", &[IDS, flag, "-lrdmacm", "-libverbs", "-pthread"])
}

#[test]
fn a_program_or_a_thread_can_end_at_any_point() {
    let host = Host::new();
    let program = compile(&host, "-g");
    for card in FAMILIES {
        host.run(card, &format!("{program} cancelled")).succeeds();
        for way in ["main-ends-first", "main-ends-after-opening"] {
            let output = host.run(card, &format!("{program} {way}")).succeeds();
            assert_eq!(output, "the last thread ends\n");
        }
        let logged = |way: &str| {
            host.run_with(card, &format!("{program} {way}"), ["UHCA_LOG", "trace"])
                .succeeds()
        };
        logged("cancelled-posting");
        let output = logged("in-a-handler");
        assert_contains(&output, "took leave");
        assert!(!output.contains("panicked"), "{output}");
    }
    let interrupted = host.under(FAMILIES[0], &format!("{program} interrupted"));
    assert_fails(interrupted, Signal::SIGALRM as i32, "");
}

#[test]
fn sanitizers_report_only_the_programs_own_faults() {
    let host = Host::new();
    let program = compile(&host, "-fsanitize=address");
    let output = (host.run(FAMILIES[0], &format!("{program} in-a-handler"))).succeeds();
    assert_eq!(output, "took leave\n");

    let program = compile(&host, "-fsanitize=thread");
    let (_, output) = host.run(FAMILIES[1], &format!("{program} racing")).ends();
    assert_contains(&output, "Location is global 'races'");
    assert_contains(&output, "ThreadSanitizer: reported 1 warnings");
}
