//! `uhca selftest`, and `-d model:FILE`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{CARDS, command, fails, refused, run, stdout};

pub fn within(dir: &TempDir, words: &str) -> Command {
    let mut command = command(words);
    command.current_dir(dir);
    command
}

fn read(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// Saves the report of `card` as `card.json`, with `change` made to its text.
pub fn save_report(dir: &TempDir, card: &str, change: impl FnOnce(String) -> String) {
    run(within(
        dir,
        &format!("selftest -d model:{card} --report card.json"),
    ))
    .success();
    let file = dir.path().join("card.json");
    fs::write(&file, change(fs::read_to_string(&file).unwrap())).unwrap();
}

#[test]
fn text_has_a_line_for_each_step_and_json_the_same_steps() {
    let text = stdout(command("selftest -d model:sinai"));
    let report = crate::json("selftest -d model:sinai");
    assert!(text.starts_with("This is the software model"));
    assert_eq!(
        report["device"],
        json!({ "kind": "model", "card": "sinai" })
    );
    assert_eq!(
        [&report["passed"], &report["failed_step"]],
        [&json!(true), &Value::Null]
    );
    let steps = report["steps"].as_array().unwrap();
    assert_eq!(text.lines().count(), 1 + steps.len());
    for (line, step) in text.lines().skip(1).zip(steps) {
        let outcome = if step["name"] == "windows" {
            "skipped"
        } else {
            "ok"
        };
        assert_eq!(
            Vec::from_iter(line.split_whitespace().take(2)),
            [outcome, step["name"].as_str().unwrap()]
        );
    }
}

#[test]
fn a_step_that_fails_is_named_and_the_report_is_still_saved() {
    let dir = TempDir::new().unwrap();
    for (flags, step) in [
        ("--fault command-fails", "commands"),
        ("--fault interrupts-lost", "interrupts"),
        ("--fault doorbells-lost", "doorbell"),
        ("--fault no-cable -i 1", "link"),
    ] {
        let ended = run(within(
            &dir,
            &format!("selftest {flags} --report out.json --json"),
        ))
        .code(1);
        let output = ended.get_output();
        assert!(
            String::from_utf8_lossy(&output.stderr)
                .contains(&format!("failed at the step `{step}`"))
        );
        let printed: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            [&printed["passed"], &printed["failed_step"]],
            [&json!(false), &json!(step)]
        );
        assert_eq!(
            read(&dir.path().join("out.json"))["steps"],
            printed["steps"]
        );
    }
    run(command("selftest -d model:sinai -i 2")).code(2);
    refused("selftest --wait 3601", "3600");
}

#[test]
fn a_report_gives_a_model_with_the_same_info() {
    let dir = TempDir::new().unwrap();
    for (card, _) in CARDS {
        save_report(&dir, card, |text| text);
        let info = |device: &str| stdout(within(&dir, &format!("info -v -d model:{device}")));
        assert_eq!(info("card.json"), info(card));
    }

    // From 2^14 requests in a queue to 2^10.
    save_report(&dir, "sinai", |text| {
        text.replace(" 0e0e0a18 ", " 0e0a0a18 ")
    });
    let info: Value =
        serde_json::from_str(&stdout(within(&dir, "info --json -d model:card.json"))).unwrap();
    assert_eq!(info["limits"]["max_qp_wr"], 1024);
    stdout(within(&dir, "bench write-bw -n 10 -d model:card.json"));

    save_report(&dir, "sinai", |text| {
        text.replace("\"version\": 1", "\"version\": 2")
    });
    fails(
        within(&dir, "info -d model:card.json"),
        2,
        "card.json: its format is version 2",
    );
}

#[test]
fn a_report_can_come_through_a_pipe() {
    let dir = TempDir::new().unwrap();
    save_report(&dir, "arbel", |text| text);
    for words in ["doctor", "bench write-bw -n 10"] {
        let script = format!("cat card.json | \"$0\" {words} -d model:/dev/stdin");
        let mut shell = Command::new("sh");
        shell
            .current_dir(&dir)
            .args(["-c", &script, env!("CARGO_BIN_EXE_uhca")]);
        run(shell).success();
    }
}

#[test]
fn a_place_that_cannot_take_the_report_is_refused_before_the_card_is_touched() {
    let dir = TempDir::new().unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(dir.path().join("socket")).unwrap();
    for place in ["absent/report.json", "absent/", ".", "socket"] {
        fails(
            within(&dir, &format!("selftest --report {place}")),
            2,
            "cannot save the report",
        );
    }
    let cause = "as absent/x: No such file or directory (os error 2)\n";
    fails(within(&dir, "selftest --report absent/x"), 2, cause);
}

#[test]
fn an_older_report_is_replaced_only_by_a_whole_one() {
    let dir = TempDir::new().unwrap();
    let older = dir.path().join("older.json");
    fs::write(&older, "older").unwrap();
    fs::set_permissions(&older, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&older, dir.path().join("link")).unwrap();

    let mut cramped = Command::new("sh");
    let script = "trap '' XFSZ; ulimit -f 8; exec \"$0\" selftest -d model --report link";
    cramped
        .current_dir(&dir)
        .args(["-c", script, env!("CARGO_BIN_EXE_uhca")]);
    let ended = run(cramped).code(1);
    assert!(String::from_utf8_lossy(&ended.get_output().stderr).contains("cannot save the report"));
    assert_eq!(fs::read_to_string(&older).unwrap(), "older");

    run(within(&dir, "selftest --report link")).success();
    assert_eq!(read(&older)["version"], 1);
    assert_eq!(
        older.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
}
