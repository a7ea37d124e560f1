//! Child processes that do not outlive their test, and waits on the wall clock.

use std::ops::{Deref, DerefMut};
use std::process::{self, Command};
use std::time::{Duration, Instant};

pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

/// Only a hang takes this long.
pub const HUNG: Duration = Duration::from_secs(120);

/// Waits until `done`, and fails the test if that takes as long as a hang.
#[track_caller]
pub fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < HUNG, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A child process that is killed and reaped when dropped.
pub struct Child(process::Child);

impl Child {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> std::io::Result<Self> {
        command.spawn().map(Self)
    }

    /// Its process id.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.id() as i32)
    }

    /// Sends it a signal. After SIGSTOP, returns only once it has stopped.
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
        if signal == Signal::SIGSTOP {
            waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
        }
    }

    /// Whether it has exited or been killed.
    pub fn has_ended(&mut self) -> bool {
        self.try_wait().unwrap().is_some()
    }
}

impl Deref for Child {
    type Target = process::Child;

    fn deref(&self) -> &process::Child {
        &self.0
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut process::Child {
        &mut self.0
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // These fail only for a child that is already gone.
        let _ = self.kill().and_then(|()| self.wait());
    }
}
