//! What a C program spends on a request through our libibverbs.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{callgrind, cells, median};
use crate::programs::{stdout_of, uhca};

/// As in `tests/guest/costs/main.c`.
const REQUESTS: usize = 128;

/// The counts of `tests/guest/costs`, in the order of [`cells`].
pub fn count(card: &str) -> Result<Vec<f64>> {
    let dir = tempfile::tempdir()?;
    let program = dir.path().join("verbs-cost");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/guest/costs/main.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-o"]).args([&program, &source]);
    stdout_of(compiler.arg("-libverbs")).context("Debian has the header in libibverbs-dev")?;

    let valgrind = uhca(&format!("run -d model:{card} -- valgrind"));
    let dumps = callgrind::dumps(valgrind, "measure", &[program.as_os_str()])?;
    // The median passes over a sample in which a poll had to wait.
    let count = |cell: String| {
        let step = cell.replace(',', "").replace(' ', "_");
        let samples = dumps.iter().filter(|dump| dump.has(&step));
        let samples: Vec<_> =
            (samples.map(|dump| dump.each_of(REQUESTS))).collect::<Result<_>>()?;
        ensure!(!samples.is_empty(), "callgrind did not count {step}");
        Ok(median(samples))
    };
    cells().map(count).collect()
}
