//! Exit, cancellation and sanitizers, under our tests in `c/endings`.

use nix::sys::signal::Signal;

use crate::harness::{FAMILIES, Rig, Running, assert_fails, assert_says};

const IDS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/programs/c/rdma_cm/ids.c"
);

fn compile(rig: &Rig, flag: &str) -> String {
    rig.compile("endings", &[IDS, flag, "-lrdmacm", "-libverbs", "-pthread"])
}

#[test]
fn a_program_or_a_thread_can_end_at_any_point() {
    let rig = Rig::new();
    let program = compile(&rig, "-g");
    for card in FAMILIES {
        rig.run(card, &format!("{program} cancelled")).succeeds();
        for way in ["main-ends-first", "main-ends-after-opening"] {
            let output = rig.run(card, &format!("{program} {way}")).succeeds();
            assert_eq!(output, "the last thread ends\n");
        }
        let logged = |way: &str| {
            let mut logged = rig.under(card, &format!("{program} {way}"));
            logged.env("UHCA_LOG", "trace");
            Running::start(logged).succeeds()
        };
        logged("cancelled-posting");
        let output = logged("in-a-handler");
        assert_says(&output, "took leave");
        assert!(!output.contains("panicked"), "{output}");
    }
    let interrupted = rig.under(FAMILIES[0], &format!("{program} interrupted"));
    assert_fails(interrupted, Signal::SIGALRM as i32, "");
}

#[test]
fn sanitizers_report_only_the_programs_own_faults() {
    let rig = Rig::new();
    let program = compile(&rig, "-fsanitize=address");
    let output = (rig.run(FAMILIES[0], &format!("{program} in-a-handler"))).succeeds();
    assert_eq!(output, "took leave\n");

    let program = compile(&rig, "-fsanitize=thread");
    let (_, output) = rig.run(FAMILIES[1], &format!("{program} racing")).ends();
    assert_says(&output, "Location is global 'races'");
    assert_says(&output, "ThreadSanitizer: reported 1 warnings");
}
