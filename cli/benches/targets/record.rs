//! Puts a run's timings, and a fresh plot, into the manual.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::programs::{stdout_of, uhca};

/// The first table after this heading is the one that is replaced.
const HEADING: &str = "\n## Timings\n";

pub fn write(table: &str) -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let page = docs.join("performance.md");
    let text = replace_table(&fs::read_to_string(&page)?, table)
        .with_context(|| format!("{} has no table under {HEADING:?}", page.display()))?;
    fs::write(page, text)?;
    let mut sweep = uhca("bench write-bw -a -n 2000 -d model:connectx3 --plot");
    stdout_of(sweep.arg(docs.join("write-bw.svg"))).map(drop)
}

fn replace_table(text: &str, table: &str) -> Option<String> {
    let (before, section) = text.split_once(HEADING)?;
    let (opening, old) = section.split_once("\n|")?;
    let (_, after) = old.split_once("|\n\n")?;
    Some(format!("{before}{HEADING}{opening}\n{table}\n{after}"))
}
