//! Runs the program as a child, which is ended by whatever would have ended it after an `exec`.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use anyhow::Result;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

const FORWARDED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

pub fn spawn(program: &mut Command) -> io::Result<Child> {
    // If our parent has left it ignored, the kernel would discard the program's status.
    // SAFETY: the default is no handler.
    let inherited = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let prepare = move || {
        // SAFETY: no handler survives `exec`, and we set none, so this is none either.
        unsafe { signal(Signal::SIGCHLD, inherited) }?;
        Ok(set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: it makes two system calls, and neither allocates nor locks.
    unsafe { program.pre_exec(prepare) }.spawn()
}

/// Waits for the program, and forwards the signals that a process sends us. A terminal sends its
/// own to the program too.
pub fn wait(mut program: Child) -> Result<ExitStatus> {
    let awaited = SigSet::from_iter(FORWARDED) | Signal::SIGCHLD;
    awaited.thread_block()?;
    let signals = SignalFd::new(&awaited)?;
    loop {
        if let Some(status) = program.try_wait()? {
            return Ok(status);
        }
        // The kernel's codes are positive.
        if let Some(info) = signals.read_signal()?.filter(|info| info.ssi_code <= 0) {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            kill(Pid::from_raw(program.id() as i32), signal)?;
        }
    }
}
