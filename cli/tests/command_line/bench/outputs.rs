//! What a result carries, and its other forms.

use std::fs;
use std::process::Command;

use rustix::thread::{CpuSet, sched_getaffinity};

use super::last_row;
use crate::{command, json, run, stdout};

#[test]
fn a_result_says_what_it_was_measured_on() {
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU)
        .find(|&cpu| allowed.is_set(cpu))
        .unwrap();
    let words = format!("bench write-bw -n 5 --cpu {cpu}");
    let (report, info) = (json(&words), json("info"));
    assert_eq!(report["firmware"], info["fw_ver"]);
    assert_eq!(report["link"], "4X 10 Gb/s");
    assert_eq!(report["pcie"]["negotiated"]["lanes"], 8);
    assert_eq!(report["pinned_cpu"], cpu);
    assert_eq!(report["flags"], format!("{words} --json"));
    let name = report["cpu"].as_str().unwrap();
    assert!(
        name == std::env::consts::ARCH
            || fs::read_to_string("/proc/cpuinfo").unwrap().contains(name)
    );
}

#[test]
fn gigabits_and_timed_latency_have_perftests_columns() {
    let table = stdout(command("bench write-bw -s 1000 -n 10 --report_gbits"));
    assert!(
        table.contains("BW peak[Gb/sec]   BW average[Gb/sec]"),
        "{table}"
    );
    let row: Vec<f64> = last_row(&table)
        .iter()
        .map(|cell| cell.parse().unwrap())
        .collect();
    assert!((row[3] - 8.0 * row[4]).abs() < 0.01, "{table}");

    let table = stdout(command("bench send-lat -D 0.01"));
    assert!(
        table.contains("#iterations   t_avg[usec]   tps average\n"),
        "{table}"
    );
}

#[test]
fn csv_has_a_line_for_each_size_and_keeps_text_as_text() {
    let dir = tempfile::tempdir().unwrap();
    let plot = dir.path().join("a, \"b\"\n.svg");
    let mut bench = command("bench send-bw -c UD -a -n 3 -m 256 --csv --plot");
    bench.arg(&plot);
    let text = stdout(bench);
    let lines = csv::Reader::from_reader(text.as_bytes()).into_deserialize();
    let lines: Vec<std::collections::HashMap<String, String>> = lines.map(Result::unwrap).collect();
    assert_eq!(lines.len(), 8);
    for (line, log) in lines.iter().zip(1..) {
        assert_eq!(line["bytes"], (1 << log).to_string());
        assert_eq!([&line["device"], &line["lost"]], ["model:connectx3", "0"]);
        assert!(line["mib_per_s"].parse::<f64>().unwrap() > 0.0);
        assert!(line["flags"].ends_with(plot.to_str().unwrap()));
    }
}

#[test]
fn each_plot_has_its_points_and_names_the_model() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("plot.SVG");
    for (words, dots, labels) in [
        ("send-bw -c UD -a -n 3", 2 * 12, ["MiB/s", "4K", "peak"]),
        (
            "send-lat -c UD -a -n 3",
            3 * 12,
            ["microseconds", "4K", "median"],
        ),
        ("read-lat", 0, ["microseconds", "50%", "99.9%"]),
        ("read-lat -n 1", 0, ["microseconds", "0%", "90%"]),
    ] {
        let mut bench = command(&format!("bench {words} --plot"));
        bench.arg(&file);
        stdout(bench);
        let svg = fs::read_to_string(&file).unwrap();
        assert_eq!(svg.matches("<circle").count(), dots, "{words}");
        assert!(svg.contains("Software model, not a card"));
        for label in labels {
            assert!(svg.lines().any(|line| line == label), "{words}: no {label}");
        }
    }
}

#[test]
fn a_plot_that_cannot_be_saved_does_not_cost_the_figures() {
    let dir = tempfile::Builder::new().suffix(".svg").tempdir().unwrap();
    let mut bench = command("bench send-lat -n 7 --plot");
    bench.arg(dir.path());
    let output = run(bench).code(1).get_output().clone();
    assert_eq!(last_row(&String::from_utf8_lossy(&output.stdout))[1], "7");
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write"));
}

/// Every other test sees that a pipe gets none.
#[test]
fn a_terminal_gets_a_progress_bar() {
    let mut terminal = Command::new("script");
    terminal
        .args([
            "-qec",
            r#""$UHCA" bench write-bw -s 8 -D 0.1 -d model"#,
            "/dev/null",
        ])
        .env("UHCA", env!("CARGO_BIN_EXE_uhca"))
        .env("TERM", "xterm");
    let screen = stdout(terminal);
    let (before, table) = screen.split_once("This is the software model").unwrap();
    assert!(
        before.contains("8 bytes [") && before.ends_with("\x1b[2K"),
        "{screen:?}"
    );
    assert!(!table.contains('\x1b'), "{screen:?}");
}
