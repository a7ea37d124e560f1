//! What this process holds of the system's. A test that looks must be the only one of its program.

use std::time::{Duration, Instant};

/// Descriptors and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handles {
    descriptors: usize,
    threads: usize,
}

impl Handles {
    /// Those that are open or running now.
    pub fn now() -> Self {
        let count = |folder: &str| std::fs::read_dir(folder).unwrap().count();
        Self {
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
        }
    }

    /// Checks that there are again just as many.
    #[track_caller]
    pub fn assert_unchanged(self) {
        // A thread that has been joined may be listed for a moment longer.
        let deadline = Instant::now() + Duration::from_secs(10);
        while Self::now().threads > self.threads && Instant::now() < deadline {
            std::thread::yield_now();
        }
        assert_eq!(Self::now(), self);
    }
}

/// A line of `/proc/self/status` that is in KiB, such as `VmRSS`.
pub fn status_kib(name: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
