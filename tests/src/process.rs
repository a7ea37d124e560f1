//! What this process holds of the system's. A test that looks must be the only one of its program.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

/// The kernel's flag for a thread that has begun to exit.
const PF_EXITING: u32 = 4;

/// Descriptors and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handles {
    descriptors: usize,
    threads: usize,
}

impl Handles {
    /// Those that are open or running now.
    pub fn now() -> Self {
        let threads = fs::read_dir("/proc/self/task").unwrap();
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            threads: threads
                .filter(|task| is_running(&task.as_ref().unwrap().path()))
                .count(),
        }
    }

    /// Checks that there are again just as many.
    #[track_caller]
    pub fn assert_unchanged(self) {
        // An event thread that drops its device's last handle ends by itself.
        let deadline = Instant::now() + Duration::from_secs(10);
        while Self::now().threads > self.threads && Instant::now() < deadline {
            std::thread::yield_now();
        }
        assert_eq!(Self::now(), self);
    }
}

/// A thread that has been joined may be listed for a moment longer.
fn is_running(task: &Path) -> bool {
    let stat = fs::read_to_string(task.join("stat")).unwrap_or_default();
    // The flags are the seventh field after the name.
    let flags = || stat.rsplit_once(") ")?.1.split(' ').nth(6)?.parse().ok();
    flags().is_some_and(|flags: u32| flags & PF_EXITING == 0)
}

/// A line of `/proc/self/status` that is in KiB, such as `VmRSS`.
pub fn status_kib(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
