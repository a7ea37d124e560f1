//! Boots a guest with model cards, runs checks in it, and explains a failure.

mod fabric;
mod guest;
mod image;
mod ipxe;
mod process;
mod program;
mod qemu;

use std::fmt::{Display, Write};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

pub use fabric::Report;
pub use guest::{Guest, Job, Output};
pub use image::{compile, example, uhca};
pub use ipxe::Ipxe;
pub use process::output_of;
pub use program::Program;
pub use qemu::{HOST_BRIDGE, Machine, bdf, sibling_bdf};

use crate::cards::Card;
use fabric::{Fabric, Meter};
use image::Image;
use process::read_log;

/// How much of each log a failure shows.
const LOG_LINES: usize = 150;

/// Runs `checks` in one boot of `machine`, and returns what the model saw.
///
/// The first check to fail ends the boot, so that the model's last commands are that check's.
pub fn boot(machine: &Machine, checks: impl FnOnce(&mut Guest) -> Result<()>) -> Result<Report> {
    serve(machine, |host| checks(&mut host.start(machine)?))
}

/// A running fabric, on which guests come and go.
pub struct Host<'a> {
    dir: &'a Path,
    image: &'a Image,
    meter: Option<Meter>,
}

impl Host<'_> {
    /// Boots a guest. Dropping it sends its QEMU SIGKILL.
    pub fn start(&self, machine: &Machine) -> Result<Guest> {
        let logs = self.logs(machine)?;
        let (qemu, line) = machine.start(self.image, &self.image.initrd, self.dir, &logs)?;
        Guest::connect(qemu, line, &logs, self.meter.clone())
    }

    /// Boots a machine that has [`Machine::ipxe`] into `script`.
    pub fn start_ipxe(&self, machine: &Machine, script: &str) -> Result<Ipxe> {
        let logs = self.logs(machine)?;
        let file = logs.join("script");
        fs::write(&file, script)?;
        let (qemu, console) = machine.start(self.image, &file, self.dir, &logs)?;
        Ok(Ipxe { qemu, console })
    }

    fn logs(&self, machine: &Machine) -> Result<PathBuf> {
        let logs = self.dir.join(format!("guest{}", machine.first_card));
        fs::create_dir_all(&logs)?;
        Ok(logs)
    }

    /// Starts a program on the host.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> Result<Program> {
        Program::start(program, arguments, self.dir)
    }

    pub fn uhca(&self) -> Result<&Path> {
        self.image.uhca.as_deref().context("there is no fabric")
    }

    /// The name by which such a program plugs a new `card` into the fabric.
    pub fn device(&self, card: &Card) -> String {
        format!(
            "fabric:{}:{}",
            fabric::folder(self.dir).display(),
            card.name
        )
    }
}

/// Serves all the cards of `machine` during `checks`, and returns what the model saw.
pub fn serve(machine: &Machine, checks: impl FnOnce(&Host) -> Result<()>) -> Result<Report> {
    // Not under target/ or TMPDIR, which may be deep: a socket's path has room for 107 bytes.
    let scratch = tempfile::TempDir::with_prefix_in("uhca-lab-", "/tmp")?;
    let dir = scratch.path();
    let image = Image::build(dir, machine)?;
    let fabric = (image.uhca.as_deref())
        .map(|uhca| Fabric::start(uhca, dir, machine))
        .transpose()?;

    let meter = fabric.as_ref().map(|fabric| fabric.meter(dir));
    let outcome = checks(&Host {
        dir,
        image: &image,
        meter,
    });
    let report = fabric.map_or_else(|| Ok(Report::default()), Fabric::stop);

    match (outcome, report) {
        (Ok(()), Ok(report)) if report.broken_rules.is_empty() => Ok(Report {
            log: read_log(dir, fabric::STDERR),
            ..report
        }),
        (outcome, report) => Err(anyhow!(explain(dir, outcome, report)?)),
    }
}

/// The logs first and the causes last, where a terminal leaves them in view.
fn explain(dir: &Path, outcome: Result<()>, report: Result<Report>) -> Result<String> {
    let mut text = String::new();
    let mut section = |title: &str, body: &str| {
        let lines: Vec<_> = body.lines().collect();
        match &lines[lines.len().saturating_sub(LOG_LINES)..] {
            [] => Ok(()),
            tail => writeln!(text, "\n--- {title}\n{}", tail.join("\n")),
        }
    };

    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (logs, name) = (entry.path(), entry.file_name().display().to_string());
        section(
            &format!("{name}'s console"),
            &read_log(&logs, qemu::CONSOLE),
        )?;
        section(
            &format!("{name}'s QEMU's stderr"),
            &read_log(&logs, qemu::STDERR),
        )?;
    }
    // Readings of the counters would crowd out the rest.
    let log = read_log(dir, fabric::STDERR);
    let log = String::from_iter(
        log.split_inclusive('\n')
            .filter(|line| !line.starts_with('{')),
    );
    section("the fabric's stderr", &log)?;
    match report {
        Ok(report) => {
            for (index, card) in report.cards.iter().enumerate() {
                let title = format!("last commands of {} at {}", card.card, bdf(index));
                section(&title, &card.last_commands.join("\n"))?;
                section("its counters", &format!("{:?}", card.counters))?;
            }
            section("FAILED: broken rules", &report.broken_rules.join("\n"))?;
        }
        Err(error) => section("FAILED: the fabric", &format!("{error:#}"))?,
    }
    if let Err(error) = outcome {
        writeln!(text, "\n--- FAILED\n{error:#}")?;
    }
    Ok(text)
}

/// Prints what a measurement found, on a line of its own: the last check has left its line open.
pub fn print_results(results: impl Display) {
    eprintln!();
    println!("\n{results}");
}

/// Parses the one JSON value that a program printed.
pub fn parse_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    ensure!(!text.trim().is_empty(), "expected JSON, but got nothing");
    serde_json::from_str(text).with_context(|| format!("unexpected JSON `{}`", text.trim()))
}
