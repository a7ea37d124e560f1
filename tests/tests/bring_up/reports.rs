//! A self-test's report, and the model card that is made from it.

use std::fs;
use std::mem::discriminant;

use fastrand::Rng;
use serde_json::{Value, json};
use uhca::model::CardSpec;
use uhca::selftest::Report;
use uhca::{Device, DeviceName, Error};
use uhca_fw_cmds::Family;
use uhca_tests::{assert_says, card_spec};

use crate::card::{Card, cards};
use crate::selftest::test;
use crate::unusual_cards::{connectx3_pro, randomised};

/// Every later release must open it.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bring_up/report-1.json");

pub fn as_json(report: &Report) -> Value {
    serde_json::from_str(&report.to_json()).unwrap()
}

pub fn trace(report: &Value) -> impl Iterator<Item = &str> {
    report["trace"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str)
}

/// The card that `model:FILE` names, for a file with these bytes.
fn replica(bytes: impl AsRef<[u8]>) -> uhca::Result<CardSpec> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    match format!("model:{}", file.path().display()).parse()? {
        DeviceName::Model(card) => Ok(card.spec()),
        other => panic!("{other}"),
    }
}

fn assert_round_trip(spec: &CardSpec) {
    let report = as_json(&test(&Card::new(spec)));
    let copy = replica(report.to_string()).unwrap();
    let again = as_json(&test(&Card::new(&copy)));
    for key in ["card", "firmware", "config_space", "answers", "steps"] {
        assert_eq!(again[key], report[key], "{key}");
    }
    let info = |spec| {
        Card::new(spec)
            .open()
            .map(|device| device.info().clone())
            .ok()
    };
    assert_eq!(info(&copy), info(spec));
}

#[test]
fn a_replica_answers_as_the_reported_card_did() {
    assert_round_trip(&connectx3_pro());
    for spec in cards() {
        assert_round_trip(&spec);
        for seed in 0..3 {
            let mut spec = randomised(spec.clone(), &mut Rng::with_seed(seed));
            // The model's BAR has no room for more, with BlueFlame's pages.
            spec.limits.log_uar_mib = spec.limits.log_uar_mib.min(2);
            (spec.negotiated_link.lanes, spec.firmware.version.patch) = (4, 999);
            assert_round_trip(&spec);
        }
    }
}

#[test]
fn a_card_that_was_refused_for_its_limits_is_refused_again() {
    for mut spec in cards() {
        spec.limits.cq_entry_bytes = 96;
        assert_eq!(test(&Card::new(&spec)).failure().unwrap().name, "firmware");
        assert_round_trip(&spec);
    }
}

#[test]
fn a_report_has_the_trace_but_neither_payloads_nor_the_bodies_of_mads() {
    for spec in cards() {
        let report = as_json(&test(&Card::new(&spec)));
        for kind in [
            "command INIT_HCA",
            "answer MAD_IFC",
            " wqe ",
            " doorbell ",
            " cqe ",
            " eqe ",
        ] {
            assert!(trace(&report).any(|line| line.contains(kind)), "no {kind}");
        }
        // The start of what the self-test sends, also inline.
        assert!(!report.to_string().contains("0102030405"));
        for line in trace(&report).filter(|line| line.contains("MAD_IFC")) {
            assert!(line.rsplit(' ').next().unwrap().len() <= 2 * 24, "{line}");
        }
    }
}

#[test]
fn version_1_opens_however_an_editor_has_saved_it() {
    let device = Device::open(&format!("model:{VERSION_1}")).unwrap();
    let info = device.info();
    assert_eq!(
        (info.card, &*info.firmware, info.device_id),
        ("connectx3pro", "2.42.5000", 0x1007)
    );
    assert_eq!(info.limits.receive_depth, 1 << 13);
    assert_eq!(info.pcie.unwrap().negotiated.to_string(), "2.5 GT/s x8");

    let text = fs::read_to_string(VERSION_1).unwrap();
    let clean = format!("{:?}", replica(&text).unwrap());
    for saved in [
        format!("\u{feff}{text}"),
        text.replace('\n', "\r\n\r\n"),
        text.replace("b315", "B315"),
        text.replacen('{', "{\"added later\": [1],", 1),
    ] {
        assert_eq!(format!("{:?}", replica(saved).unwrap()), clean);
    }
}

#[test]
fn a_new_report_has_every_key_of_version_1() {
    let sample: Value = serde_json::from_slice(&fs::read(VERSION_1).unwrap()).unwrap();
    let report = as_json(&test(&Card::new(&card_spec("connectx3"))));
    for place in ["", "/steps/0", "/answers/0"] {
        let [old, new] = [&sample, &report].map(|file| file.pointer(place).unwrap());
        for (key, value) in old.as_object().unwrap() {
            assert_eq!(discriminant(value), discriminant(&new[key]), "{key}");
        }
    }
}

#[test]
fn a_report_that_cannot_be_used_is_refused_with_the_reason() {
    let text = fs::read_to_string(VERSION_1).unwrap();
    let with = |pointer: &str, value: Value| {
        let mut report: Value = serde_json::from_str(&text).unwrap();
        *report.pointer_mut(pointer).unwrap() = value;
        report.to_string().into_bytes()
    };
    let zeros = json!(vec!["00000000"; 64]);
    for (bytes, reason) in [
        (Vec::new(), "damaged, or no report: EOF"),
        (text[..text.len() / 2].into(), "EOF while parsing"),
        (b"{}".into(), "missing field `format`"),
        (b"\xff\xfe{\0".into(), "UTF-8"),
        (vec![b' '; (16 << 20) + 1], "larger than 16 MiB"),
        (
            br#"{"format": "uhca-selftest", "version": 2}"#.into(),
            "is version 2, and this uhca reads up to version 1",
        ),
        (with("/version", json!(0)), "no version 0"),
        (with("/format", json!("other")), "`format`"),
        (with("/steps", json!(null)), "expected a sequence"),
        (
            with("/steps/0/outcome", json!("\x1b[2J".repeat(1 << 16))),
            "unknown variant `?[2J",
        ),
        (with("/config_space", json!([])), "has 0 bytes, not 256"),
        (
            with("/config_space", zeros.clone()),
            "no model of 0000:0000",
        ),
        (with("/answers", json!([])), "no answer to QUERY_DEV_LIM"),
        (
            with("/answers/0/bytes/0", json!("0606000")),
            "\"0606000\" is not 8 hexadecimal digits",
        ),
        (
            with("/answers/1/bytes/0", json!("")),
            "QUERY_DEV_LIM has 224 bytes, not 256",
        ),
        (with("/answers/1/bytes", zeros), "has 0 ports"),
    ] {
        let error = replica(bytes).unwrap_err();
        assert!(matches!(error, Error::BadReport { .. }), "{error:?}");
        assert_says(&error, &["cannot make a model card from /", reason]);
        assert!(error.to_string().len() < 400);
    }
    assert_says(
        &Device::open("model:absent.json").unwrap_err(),
        &["absent.json", "os error 2"],
    );
}

/// Here the card itself goes by the junk, so neither it nor the driver may panic or hang.
#[test]
fn junk_in_a_report_is_refused_or_survived() {
    for spec in ["arbel", "connectx3"].map(card_spec) {
        let mut healthy = as_json(&test(&Card::new(&spec)));
        healthy["trace"] = json!([]);
        let mut passed = 0;
        for seed in 0..60 {
            println!("{}, seed {seed}", spec.name);
            let (mut rng, mut report) = (Rng::with_seed(seed), healthy.clone());
            for _ in 0..3 {
                let answers = if spec.family == Family::Mlx4 { 4 } else { 2 };
                let (answer, lines) = rng
                    .choice([(0, 3), (1, 6), (1, 6), (answers - 1, 1)])
                    .unwrap();
                let line = &mut report["answers"][answer]["bytes"][rng.usize(..lines)];
                let mut words = Vec::from_iter(line.as_str().unwrap().split(' ').map(String::from));
                let word = &mut words[rng.usize(..8)];
                let flipped = rng.u32(..) & rng.u32(..);
                *word = format!("{:08x}", u32::from_str_radix(word, 16).unwrap() ^ flipped);
                *line = words.join(" ").into();
            }
            if let Ok(copy) = replica(report.to_string()) {
                let card = Card::new(&copy);
                passed += u32::from(test(&card).failure().is_none());
                card.fabric.broken_rules();
                assert_eq!(card.slot.mappings(), 0);
            }
        }
        assert!(passed > 5, "{passed}");
    }
}
