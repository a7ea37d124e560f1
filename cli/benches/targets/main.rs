//! The project's figures beside its targets. `scripts/bench` runs this, and `docs/performance.md`
//! gives the method.

mod fabric;
mod instructions;
mod model;
mod objects;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use serde_json::{Value, json};

/// One card of each family.
const CARDS: [&str; 2] = ["sinai", "connectx3"];

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    part: Option<Part>,
    /// Cargo passes this to every benchmark.
    #[arg(long = "bench", global = true, hide = true)]
    _bench: bool,
}

#[derive(Subcommand)]
enum Part {
    /// Only count the instructions of post and poll, and fail if one is not below libmlx4's
    Instructions,
    /// Only time the in-process model
    Model,
    /// Only compare the cost of an object among many with that among a tenth as many
    Objects,
    /// Only bring up 256 nodes on a fat tree
    Fabric,
    /// What `fabric` runs to have a process of its own.
    #[command(hide = true)]
    FatTree { card: String },
    /// What `instructions` runs under callgrind.
    #[command(hide = true)]
    Exercise { card: String },
    /// What `model` runs to have a process whose only children are `uhca info`.
    #[command(hide = true)]
    Startup { card: String },
}

struct Figure {
    card: &'static str,
    name: String,
    value: f64,
    unit: &'static str,
    target: Option<Target>,
}

#[derive(Clone, Copy)]
enum Target {
    Below(f64),
    AtLeast(f64),
}

impl Figure {
    fn met(&self) -> Option<bool> {
        self.target.map(|target| match target {
            Target::Below(limit) => self.value < limit,
            Target::AtLeast(limit) => self.value >= limit,
        })
    }

    fn target(&self) -> Option<String> {
        self.target.map(|target| match target {
            Target::Below(limit) => format!("< {limit}"),
            Target::AtLeast(limit) => format!(">= {limit}"),
        })
    }
}

fn main() -> Result<()> {
    let (counts, timings) = match Arguments::parse().part {
        Some(Part::Exercise { card }) => return instructions::exercise(&card),
        Some(Part::Startup { card }) => return model::startup(&card),
        Some(Part::FatTree { card }) => return fabric::fat_tree(&card),
        Some(Part::Fabric) => (vec![], on_each_card(fabric::time)?),
        Some(Part::Instructions) => (on_each_card(instructions::count)?, vec![]),
        Some(Part::Model) => (vec![], on_each_card(model::time)?),
        Some(Part::Objects) => (vec![], on_each_card(objects::time)?),
        None => {
            let counts = on_each_card(instructions::count)?;
            let mut timings = on_each_card(model::time)?;
            timings.extend(on_each_card(objects::time)?);
            timings.extend(on_each_card(fabric::time)?);
            (counts, timings)
        }
    };
    print(&counts.iter().chain(&timings).collect::<Vec<_>>());
    // A count is the same on a busy machine, and a time is not.
    ensure!(
        counts.iter().all(|count| count.met() == Some(true)),
        "an instruction count is not below libmlx4's"
    );
    Ok(())
}

fn on_each_card(measure: fn(&'static str) -> Result<Vec<Figure>>) -> Result<Vec<Figure>> {
    let figures: Result<Vec<_>> = CARDS.into_iter().map(measure).collect();
    Ok(figures?.into_iter().flatten().collect())
}

fn print(figures: &[&Figure]) {
    println!("Every card here is the software model.");
    println!(
        "{:<11}{:<30}{:>10} {:<14}target",
        "card", "figure", "value", ""
    );
    for figure in figures {
        let Figure {
            card,
            name,
            value,
            unit,
            ..
        } = figure;
        let target = figure.target().unwrap_or_default();
        let verdict = figure
            .met()
            .map_or("", |met| if met { "met" } else { "MISSED" });
        let line = format!("{card:<11}{name:<30}{value:>10.2} {unit:<14}{target:<9}{verdict}");
        println!("{}", line.trim_end());
    }
    let object = |figure: &&Figure| {
        json!({
            "card": figure.card,
            "name": figure.name,
            "value": figure.value,
            "unit": figure.unit,
            "target": figure.target(),
            "met": figure.met(),
        })
    };
    let figures: Value = figures.iter().map(object).collect();
    println!("{}", json!({ "kind": "model", "figures": figures }));
}

/// Runs a command that must succeed.
fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = (command.stderr(Stdio::inherit()).output())
        .with_context(|| format!("cannot run {:?}; install it", command.get_program()))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(output.stdout)
}
