//! The CPU that measures.

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::output::UsageError;

/// Refuses a CPU that this process may not run on.
pub fn check(cpu: usize) -> Result<()> {
    let allowed = sched_getaffinity(None).context("cannot learn this process's CPUs")?;
    let allowed = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
    ensure!(
        allowed.contains(&cpu),
        UsageError(format!(
            "this process may not run on CPU {cpu}; give --cpu one of {allowed:?}"
        ))
    );
    Ok(())
}

/// Keeps this thread on `cpu`. Threads that it has started stay where they are.
pub fn pin(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).with_context(|| format!("cannot move to CPU {cpu}"))
}

/// The processor's name, or its architecture where Linux gives none.
pub fn processor() -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = cpuinfo.lines().find(|line| line.starts_with("model name"));
    let name = name.and_then(|line| line.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim())
        .into()
}
