//! Completion errors: Linux's drivers and ours must both give the lines of `errors.txt`.

use std::fmt::Write;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cards::Card;
use crate::harness::{Guest, example, output_of};
use crate::pair::Pair;

const TABLE: &str = include_str!("errors.txt");
const STAR: &str = "*";

pub fn are_the_same_in_both_drivers(guest: &mut Guest, pair: &Pair, card: &Card) -> Result<()> {
    let expected: Vec<_> = rows()
        .filter(|row| card.windows || !row.contains(" bind "))
        .map(|row| line_of(row, |_| true))
        .collect();
    let mut program = Command::new(example("completion_errors")?);
    let ours = output_of(program.arg(card.name).args(cases(&expected)))?;
    guest.check("completion errors", |guest| {
        let linux = through_linux(guest, pair, &expected)?;
        compare(&expected, &[("Linux", &linux), ("uhca", &ours)])
    })
}

pub fn are_the_same_in_soft_roce(guest: &mut Guest, pair: &Pair) -> Result<()> {
    let is_event = |word: &str| word.starts_with("QP_");
    let expected: Vec<_> = rows()
        .filter(|row| row.starts_with(STAR))
        .map(|row| line_of(row, |word| !is_event(word)))
        .collect();
    guest.check("completion errors", |guest| {
        let seen = through_linux(guest, pair, &expected)?;
        compare(&expected, &[("Soft-RoCE", &seen)])
    })
}

fn rows() -> impl Iterator<Item = &'static str> {
    (TABLE.lines()).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// A row as the programs print it, with only the words to `keep`.
fn line_of(row: &str, keep: impl Fn(&str) -> bool) -> String {
    let words = row.split_whitespace();
    let kept: Vec<_> = words.filter(|&word| word != STAR && keep(word)).collect();
    kept.join(" ")
}

fn cases(lines: &[String]) -> impl Iterator<Item = &str> {
    lines.iter().filter_map(|line| line.split(" | ").next())
}

fn through_linux(guest: &mut Guest, pair: &Pair, expected: &[String]) -> Result<String> {
    let mut command = format!("verbs-check errors {}", pair.devices.join(" "));
    command.extend(cases(expected).map(|case| format!(" '{case}'")));
    Ok(guest.succeed(&command)?.stdout)
}

/// Fails with every line on which any of the named outputs differs from `expected`.
fn compare(expected: &[String], outputs: &[(&str, &str)]) -> Result<()> {
    let mut report = String::new();
    for (index, expected) in expected.iter().enumerate() {
        let seen = outputs.iter();
        let seen = seen.map(|(name, output)| (name, output.lines().nth(index).unwrap_or("")));
        if seen.clone().any(|(_, line)| line != expected) {
            write!(report, "\n\n{:>9}: {expected}", "expected")?;
            for (name, line) in seen {
                write!(report, "\n{name:>9}: {line}")?;
            }
        }
    }
    ensure!(report.is_empty(), "lines differ{report}");
    Ok(())
}
