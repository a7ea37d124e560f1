//! `uhca mcast`: both ends on a private model, and one end in each of several processes.

use serde_json::{Value, json};
use uhca_tests::assert_contains;
use uhca_tests::child::Signal;

use crate::fabric::Subnet;
use crate::running::Running;
use crate::{CARDS, command, fails, json, refused, stdout};

const MCAST: &str = "mcast -m 239.1.2.3 --json";

#[test]
fn every_receiver_gets_every_message_and_a_send_only_member_none() {
    for (card, port) in CARDS {
        let report = json(&format!(
            "mcast -d model:{card} -b {port} -m 239.1.2.3 -o -c 2 -C 150 -S 2K"
        ));
        assert_eq!(report["device"], json!({ "kind": "model", "card": card }));
        let totals = ["port", "bytes", "sent", "received", "lost"].map(|key| &report[key]);
        assert_eq!(json!(totals), json!([port, 2048, 150, 300, 0]));
        let members = report["members"].as_array().unwrap().iter();
        let rows = members
            .map(|member| json!(["role", "state", "sent", "received"].map(|key| &member[key])));
        assert_eq!(
            rows.collect::<Vec<_>>(),
            [
                json!(["sender", "send-only full", 150, 0]),
                json!(["receiver", "full", 0, 150]),
                json!(["receiver", "full", 0, 150]),
                json!(["receiver", "send-only full", 0, 0]),
            ]
        );
    }
}

#[test]
fn an_address_names_the_group_and_qkey_that_it_does_for_mckey() {
    for (flags, mgid, qkey) in [
        ("-m 239.1.2.3", "ff12:4001:ffff::f01:203", 0x0123_4567),
        (
            "-m 239.1.2.3 -p 0x0002 -s",
            "ff12:401b:ffff::f01:203",
            0x0b1b,
        ),
        (
            "-m FF05::1:3 -p 0X111 -b 1.FFFF",
            "ff12:6001:ffff::1:3",
            0x0123_4567,
        ),
        ("-m ff05::1:3 -p IPoIB", "ff12:601b:ffff::1:3", 0x0b1b),
        ("-M ff12:1234::9", "ff12:1234::9", 0x0123_4567),
        ("-m 0.0.0.0", "ff12:a01b:fe80::", 0x0123_4567),
    ] {
        let report = json(&format!("mcast {flags}"));
        assert!(
            report["mgid"].as_str().unwrap().starts_with(mgid),
            "{report}"
        );
        assert_eq!(
            json!([report["qkey"], report["bytes"], report["received"]]),
            json!([qkey, 100, 10])
        );
    }
}

#[test]
fn a_port_can_be_named_by_its_gid() {
    let gid = json("info")["ports"][1]["gid"].clone();
    assert_eq!(
        json(&format!("mcast -m 239.0.0.1 -b {}", gid.as_str().unwrap()))["port"],
        2
    );
}

#[test]
fn the_table_says_that_it_is_the_models_and_sums_its_rows() {
    let table = stdout(command("mcast -m 239.0.0.1 -c 3"));
    let lines: Vec<&str> = table.lines().collect();
    assert!(lines[0].contains("software model") && lines[2].contains("ff12:4001:ffff::f00:1"));
    assert_eq!(lines.len(), 4 + 5 + 1);
    assert!(
        lines[9].split_whitespace().eq(["total", "10", "30", "0"]),
        "{table}"
    );
}

#[test]
fn what_cannot_work_names_its_cause() {
    refused("mcast", "--address");
    for (flags, status, phrase) in [
        ("-M ff12::1", 2, "cannot be used with"),
        ("-b 192.168.0.1", 2, "no IPoIB interface"),
        ("-b 1.8000", 2, "P_Key in hexadecimal"),
        ("-b fe80::1", 2, "no port of this card has the GID fe80::1"),
        ("-b 3", 2, "there is no port 3"),
        ("-p 0x106", 2, "udp or 0x111"),
        ("-c 0", 2, "1..=1024"),
        ("--wait nan", 2, "number of seconds"),
        ("-b 1.8001", 1, "not in the partition 0x8001"),
        ("-S 4097", 1, "over the MTU of the group"),
        ("-S 4G", 1, "over the MTU of the group"),
        (
            "-d model:sinai -c 57",
            1,
            "QPs in one multicast group is full, at 56",
        ),
    ] {
        fails(
            command(&format!("mcast -m 239.0.0.1 {flags}")),
            status,
            phrase,
        );
    }
    refused("mcast -m example", "IPv4 or IPv6");
    refused("mcast -M fe80::1", "starts with ff");
}

/// Starts an end, and returns once it has said that it has joined.
fn joined(subnet: &Subnet, card: &str, flags: &str) -> Running {
    let end = Running::start(subnet.command(&format!("{MCAST} {flags}"), card));
    assert_contains(&end.stderr.line(), "joined ff12:4001:ffff::f01:203");
    end
}

/// Checks its exit status, what it sent, received and lost, and a phrase on its stderr.
#[track_caller]
fn ends(end: Running, status: i32, figures: [u32; 3], phrase: &str) {
    let [stdout, stderr] = end.ends(status);
    assert_contains(&stderr, phrase);
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        json!(["sent", "received", "lost"].map(|key| &report[key])),
        json!(figures)
    );
}

#[test]
fn processes_report_what_they_got_when_it_is_all_there_or_at_a_signal_or_a_silence() {
    let subnet = Subnet::start("");
    let receiver = joined(&subnet, "sinai", "-c 2 -C 100 --wait 100");
    let send_only = joined(&subnet, "arbel", "-o --wait 100");
    let sender = joined(&subnet, "connectx3", "-s -o -C 100 --delay 0");
    ends(sender, 0, [100, 0, 0], "");
    ends(receiver, 0, [0, 200, 0], "");
    send_only.signal(Signal::SIGTERM);
    ends(send_only, 0, [0, 0, 0], "");

    let late = joined(&subnet, "connectx2", "--wait 100");
    late.signal(Signal::SIGINT);
    ends(late, 1, [0, 0, 10], "interrupted");
    let brief = joined(&subnet, "connectx2", "--wait 0.1");
    ends(brief, 1, [0, 0, 10], "10 messages did not come");
    subnet.fabric.stop(Signal::SIGTERM);
}

#[test]
fn a_fabric_with_no_sm_is_named_after_a_bounded_wait() {
    let subnet = Subnet::start("--sm none");
    let command = subnet.command(&format!("{MCAST} --wait 1"), "sinai");
    fails(command, 1, "no subnet manager");
}
