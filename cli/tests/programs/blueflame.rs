//! Which of a C program's requests go by BlueFlame.

use uhca_tests::free_port;

use crate::harness::{Host, assert_fails};

#[test]
fn a_variable_chooses_what_goes_by_blueflame() {
    const VARIABLE: &str = "UHCA_BLUEFLAME";
    for (setting, bytes, pushed) in [
        ("", 8, 20),
        ("auto", 4096, 0),
        (" Always ", 4096, 20),
        ("never", 8, 0),
        ("0", 8, 0),
    ] {
        let (mut host, port) = (Host::new(), free_port());
        let program = format!("ibv_rc_pingpong -c -n 20 -s {bytes} -p {port}");
        let mut server = host.run_with("connectx3", &program, [VARIABLE, setting]);
        server.await_listener(port);
        let client = host.run("sinai", &format!("{program} 127.0.0.1"));
        client.succeeds();
        server.succeeds();
        let counters = &host.joined_cards()[0]["counters"];
        assert_eq!(counters["blueflame"], pushed, "{setting:?}");
    }
    let host = Host::new();
    let mut wrong = host.under("connectx3", "ibv_devinfo");
    wrong.env(VARIABLE, "sometimes");
    assert_fails(wrong, 1, "set it to auto, always or never");
}
