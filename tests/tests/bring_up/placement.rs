//! Where the card's memory and the event thread go, as Linux itself reports it.

use std::fs;

use anyhow::Result;
use uhca::model::Fabric;
use uhca::{Access, Options};
use uhca_tests::assert_contains;
use uhca_tests::child::eventually;

#[test]
fn memory_prefers_the_node_that_is_named() -> Result<()> {
    let open =
        |node| Fabric::stepped().open_with("sinai", &Options::default().numa_node(Some(node)));
    for absent in [1023, u32::MAX] {
        let error = open(absent).unwrap_err().to_string();
        assert_contains(&error, &format!("NUMA node {absent}"));
    }
    let device = match open(0) {
        // A container may forbid it, and a kernel may be built without it.
        Err(error)
            if ["os error 1)", "os error 38)"]
                .iter()
                .any(|code| error.to_string().contains(code)) =>
        {
            eprintln!("not run: {error}");
            return Ok(());
        }
        opened => opened?,
    };
    let buffer = device.create_pd()?.buffer(1 << 20)?;
    let start = |line: &str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
    let maps = fs::read_to_string("/proc/self/numa_maps")?;
    let mapping = maps
        .lines()
        .rfind(|line| start(line) <= buffer.as_ptr().addr())
        .unwrap();
    assert_contains(&mapping, " prefer:0");
    Ok(())
}

/// The lab has a host with huge pages.
#[test]
fn huge_pages_that_the_host_lacks_are_named() -> Result<()> {
    let device = Fabric::stepped().open_with("sinai", &Options::default().huge_pages(true))?;
    let error = device
        .create_pd()?
        .region(1 << 40, Access::empty())
        .unwrap_err();
    assert_contains(&error, "nr_hugepages");
    Ok(())
}

#[test]
fn the_event_thread_keeps_off_the_reserved_cpu() -> Result<()> {
    /// The first of the CPUs that a thread may run on, and whether there are more.
    fn cpus(status: &str) -> Option<(usize, bool)> {
        let list = status
            .split("Cpus_allowed_list:\t")
            .nth(1)?
            .lines()
            .next()?;
        Some((
            list.split(['-', ',']).next()?.parse().ok()?,
            list.contains(['-', ',']),
        ))
    }
    let (reserved, has_others) = cpus(&fs::read_to_string("/proc/thread-self/status")?).unwrap();
    let options = Options::default().reserved_cpu(Some(reserved));
    let _device = Fabric::live().open_with("sinai", &options)?;

    // Other tests' devices have such threads too, which stay where they are.
    let has_moved = |status: String| {
        status.contains("uhca-events") && cpus(&status).is_some_and(|(first, _)| first > reserved)
    };
    let status = |task: fs::DirEntry| fs::read_to_string(task.path().join("status"));
    let tasks = || fs::read_dir("/proc/self/task").unwrap().flatten();
    eventually(|| !has_others || tasks().flat_map(status).any(has_moved));
    Ok(())
}
