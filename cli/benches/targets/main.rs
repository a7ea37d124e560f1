//! The project's figures beside its targets. `scripts/bench` runs this, and `docs/performance.md`
//! gives the method.

mod fabric;
mod figure;
mod instructions;
mod model;
mod objects;
mod processes;
mod programs;
mod record;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use figure::{Figure, Target};
use programs::stdout_of;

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
    /// Only count the instructions of post and poll, and fail if one has grown by more than 5%
    Instructions,
    /// Only count them, and those of Debian's libmthca and libmlx4 in a guest
    Libraries,
    /// Only take the timings: the four parts below
    Timings {
        /// Write them into docs/performance.md, and draw its plot again
        #[arg(long)]
        record: bool,
    },
    /// Only time the in-process model
    Model,
    /// Only time two processes on a fabric, and an idle fabric
    Processes,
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

fn main() -> Result<()> {
    let part = Arguments::parse().part;
    let records = matches!(part, Some(Part::Timings { record: true }));
    let (counts, timings) = match part {
        Some(Part::Exercise { card }) => return instructions::exercise(&card),
        Some(Part::Startup { card }) => return model::startup(&card),
        Some(Part::FatTree { card }) => return fabric::fat_tree(&card),
        Some(Part::Fabric) => (vec![], on_each_card(fabric::time)?),
        Some(Part::Instructions) => (on_each_card(instructions::count)?, vec![]),
        Some(Part::Model) => (vec![], on_each_card(model::time)?),
        Some(Part::Objects) => (vec![], on_each_card(objects::time)?),
        Some(Part::Processes) => (vec![], on_each_card(processes::time)?),
        Some(Part::Timings { .. }) => (vec![], all_timings()?),
        Some(Part::Libraries) => compared_counts()?,
        None => {
            let (counts, mut timings) = compared_counts()?;
            timings.extend(all_timings()?);
            (counts, timings)
        }
    };
    let figures: Vec<_> = counts.iter().chain(&timings).collect();
    let table = figure::table(&figures);
    println!("Every card here is the software model.\n\n{table}");
    println!("{}", figure::json(&figures));
    if records {
        record::write(&table)?;
    }
    // A count is the same on a busy machine, and a time is not.
    ensure!(
        counts.iter().all(|count| count.met() == Some(true)),
        "a count has grown past its limit; if that is meant, record it in instructions/mod.rs"
    );
    Ok(())
}

fn on_each_card(measure: fn(&'static str) -> Result<Vec<Figure>>) -> Result<Vec<Figure>> {
    let figures: Result<Vec<_>> = CARDS.into_iter().map(measure).collect();
    Ok(figures?.into_iter().flatten().collect())
}

fn compared_counts() -> Result<(Vec<Figure>, Vec<Figure>)> {
    let counts = on_each_card(instructions::count)?;
    instructions::compare(&counts).map(|compared| (counts, compared))
}

fn all_timings() -> Result<Vec<Figure>> {
    let mut timings = Vec::new();
    for part in [model::time, processes::time, fabric::time, objects::time] {
        timings.extend(on_each_card(part)?);
    }
    Ok(timings)
}
