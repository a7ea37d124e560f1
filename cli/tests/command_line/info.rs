//! `uhca info`.

use serde_json::json;

use crate::{CARDS, command, json, stdout};

#[test]
fn json_describes_each_card() {
    for ((card, ports), part) in CARDS
        .into_iter()
        .zip([0x6274, 0x6282, 0x673c, 0x1003, 0x1007])
    {
        let report = json(&format!("info -d model:{card}"));
        assert_eq!(report["device"], json!({ "kind": "model", "card": card }));
        assert_eq!(
            [&report["vendor_id"], &report["vendor_part_id"]],
            [0x15b3, part]
        );
        assert!(report["limits"]["max_qp"].as_u64() > Some(0));
        let listed = report["ports"].as_array().unwrap();
        assert_eq!(listed.len(), usize::from(ports));
        for (port, number) in listed.iter().zip(1..) {
            assert_eq!(port["port"], number);
            assert_eq!(port["state"], "PORT_ACTIVE");
            assert!(port["port_lid"].as_u64() > Some(0));
        }
    }
}

/// Its lines, with each run of tabs as one blank.
fn lines(words: &str) -> Vec<String> {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    stdout(command(words)).lines().map(squeeze).collect()
}

#[test]
fn every_report_of_an_fdr_link_says_so() {
    for (words, phrase) in [
        ("info", "rate: 56 Gb/s (4X FDR)"),
        ("info -v", "active_speed: 14.0 Gbps"),
        ("doctor", "4 lanes of 14 Gb/s (FDR)"),
        ("selftest", "4 lanes of 14 Gb/s (FDR)"),
        ("bench send-lat -n 5", "56 Gb/s (4X)"),
    ] {
        let text = lines(&format!("{words} -d model:connectx3pro")).join("\n");
        assert!(text.contains(phrase), "no `{phrase}` in {text}");
    }
    let record = json("bench send-lat -n 5 -d model:connectx3pro");
    assert_eq!(record["link"], json!({ "gbit_per_s": 56.0, "lanes": 4 }));
    assert_eq!(record["link_speed"], "FDR");
}

#[test]
fn text_reads_as_ibv_devinfos() {
    let brief = lines("info -d model:sinai");
    let verbose = lines("info -v -d model:sinai");
    assert!(brief[0].contains("software model"));
    for line in [
        "hca_id: model:sinai",
        "transport: InfiniBand (0)",
        "fw_ver: 1.2.0",
        "vendor_part_id: 25204",
        "phys_port_cnt: 1",
        "state: PORT_ACTIVE (4)",
        "max_mtu: 2048 (4)",
        "port_lmc: 0x00",
        "link_layer: InfiniBand",
    ] {
        assert!(brief.contains(&line.into()), "no `{line}` in {brief:#?}");
    }
    assert!(brief.iter().all(|line| verbose.contains(line)));
    for line in [
        "max_qp_rd_atom: 4",
        "active_width: 4X",
        "phys_state: LINK_UP (5)",
    ]
    .map(String::from)
    {
        assert!(verbose.contains(&line) && !brief.contains(&line), "{line}");
    }
}

#[test]
fn the_flag_outranks_the_environment() {
    for (words, card) in [("info", "arbel"), ("info -d model", "connectx3")] {
        let mut run = command(words);
        run.env("UHCA_DEVICE", "model:arbel");
        assert!(stdout(run).contains(&format!("hca_id:\tmodel:{card}\n")));
    }
}

#[test]
fn a_host_without_a_card_gets_the_model_and_is_told() {
    if !matches!(uhca::DeviceName::choose(), Ok(uhca::DeviceName::Model(_))) {
        return eprintln!("not run: this host has a card, which the test would reset");
    }
    let (mut unset, mut empty) = (command("info"), command("bench send-lat -n 1"));
    unset.env_remove("UHCA_DEVICE");
    empty.env("UHCA_DEVICE", "");
    for run in [unset, empty] {
        assert!(
            stdout(run)
                .starts_with("This host has no supported card, so this is the software model")
        );
    }
}
