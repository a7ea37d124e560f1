//! `UHCA_LOG`.

use std::process::Command;

use crate::{command, fails, run, stdout};

fn logging(filter: &str, words: &str) -> Command {
    let mut command = command(words);
    command.env("UHCA_LOG", filter);
    command
}

fn trace(filter: &str) -> String {
    let run = run(logging(filter, "bench write-lat -n 5")).success();
    String::from_utf8(run.get_output().stderr.clone()).unwrap()
}

#[test]
fn each_filter_shows_its_part() {
    let signs = [
        "uhca::driver: card0",
        "uhca::model: card0",
        "command INIT_HCA",
        " wqe qp=",
        "uhca::raw::model",
    ];
    for (filter, shown) in [
        ("DEBUG", [true, true, true, false, false]),
        (" Trace\r\n", [true, true, true, true, false]),
        ("uhca", [true, true, true, true, false]),
        ("uhca::driver=trace", [true, false, true, true, false]),
        (
            "warn, uhca::model=debug,",
            [false, true, true, false, false],
        ),
        ("uhca::raw", [false, false, false, false, true]),
    ] {
        let trace = trace(filter);
        assert_eq!(signs.map(|sign| trace.contains(sign)), shown, "{filter}");
    }
}

#[test]
fn a_quiet_filter_shows_nothing() {
    for filter in ["", " ", "off", "info"] {
        assert_eq!(stdout(logging(filter, "info")), stdout(command("info")));
    }
}

#[test]
fn a_bad_filter_is_named() {
    for (filter, phrase) in [
        ("dbeug", "`dbeug` is not a level"),
        ("true", "give a level (off, error"),
        ("debug,uhca=loud", "`uhca=loud`"),
    ] {
        fails(logging(filter, "info"), 2, phrase);
    }
}
