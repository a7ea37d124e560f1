//! librdmacm: rdma-core's examples, with a card of each family at each end.

use crate::harness::{FAMILIES, Rig, Running, assert_says};
use crate::meeting::{PAIRS, by_rdma_cm};

pub fn compile(rig: &Rig) -> String {
    rig.compile("rdma_cm", &["-lrdmacm", "-libverbs", "-pthread"])
}

#[test]
fn rping_checks_its_data() {
    let rig = Rig::new();
    for (cards, flags) in PAIRS.into_iter().zip(["-S 64", "-S 60000"]) {
        for own_qp in ["", "-q"] {
            let flags = format!("-V -v -C 3 {flags} {own_qp}");
            let client = format!("rping -c -a 127.0.0.1 {flags}");
            for output in by_rdma_cm(&rig, cards, &format!("rping -s {flags}"), &client) {
                assert_says(&output, "ping data: rdma-ping-2: CDEFG");
            }
        }
    }
}

#[test]
fn ucmatose_and_udaddy_exchange_messages() {
    let rig = Rig::new();
    for cards in PAIRS {
        for program in ["ucmatose -c 3 -m", "udaddy -c 3"] {
            for output in by_rdma_cm(&rig, cards, program, &format!("{program} -s localhost")) {
                assert_says(&output, "data transfers complete");
                assert_says(&output, "return status 0");
            }
        }
    }
}

#[test]
fn the_endpoint_calls_make_a_whole_connection() {
    let rig = Rig::new();
    for cards in PAIRS {
        let [server, client] = by_rdma_cm(&rig, cards, "rdma_server", "rdma_client");
        assert_says(&server, "rdma_server: end 0");
        assert_says(&client, "rdma_client: end 0");
    }
}

/// Each end sleeps 3 s after its join, so all run at once. A receiver ends only with all that it
/// expects, and a sender's status proves nothing.
#[test]
fn mckey_reaches_its_receivers() {
    let rig = Rig::new();
    let mut runs = Vec::new();
    for (index, cards) in PAIRS.into_iter().enumerate() {
        for (receiver, sender) in [
            (format!("-m 239.1.0.{index} -b 127.0.0.1"), ""),
            (format!("-m 239.1.1.{index}"), "-o"),
        ] {
            // IPoIB's groups have an MTU and rate that suit every card, whichever joins first.
            let space = if index == 0 { "" } else { "-p 2" };
            let words = format!("stdbuf -oL mckey {receiver} {space}");
            runs.push((
                rig.run(cards[0], &words),
                cards[1],
                format!("{words} -s {sender}"),
            ));
        }
    }
    let runs = runs.into_iter().map(|(mut receiver, card, words)| {
        receiver.await_text("joined dgid");
        [receiver, rig.run(card, &words)]
    });
    let outputs = runs.collect::<Vec<_>>().into_iter().flatten();
    let outputs: Vec<String> = outputs.map(Running::succeeds).collect();
    for output in &outputs {
        assert_says(output, "data transfers complete");
    }
    assert_says(&outputs[0], "joined dgid: ff12:4001:ffff::f01:0 ");
    assert_says(&outputs[7], "joined dgid: ff12:401b:ffff::f01:101 ");
}

#[test]
fn each_call_keeps_to_its_manual_page() {
    let rig = Rig::new();
    let program = compile(&rig);
    for card in FAMILIES {
        rig.run(card, &program).succeeds();
    }
}

#[test]
fn rsockets_fail_and_do_not_crash() {
    let rig = Rig::new();
    let (status, output) = rig.run("sinai", "rstream -s 127.0.0.1").ends();
    assert!(status.code().is_some(), "{status}");
    assert_says(&output, "Operation not supported");
}

#[test]
fn no_call_waits_for_the_administrator() {
    let rig = Rig::new();
    let program = compile(&rig);
    for card in FAMILIES {
        let mut command = rig.under(card, &format!("{program} stopped-administrator"));
        command.env("FABRIC", rig.fabric().id().to_string());
        Running::start(command).succeeds();
    }
}
