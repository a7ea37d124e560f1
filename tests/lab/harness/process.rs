//! Programs on the host, none of which may outlive the test.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use uhca_tests::child::Child;

/// Runs a program to its end, and returns its stdout.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = (command.stderr(Stdio::inherit()).output())
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// A log's text, which is empty if its program never started.
pub fn read_log(dir: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(dir.join(name)).unwrap_or_default()).into_owned()
}

/// Waits until `condition` holds, and says whether it did in time.
pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(Duration::from_millis(50));
    }
    true
}

/// A command whose process the kernel kills if the harness dies without unwinding.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program);
    command
}

/// Takes the command by value: it holds the child's end of the line until it is dropped.
pub fn spawn(mut command: Command, stderr: &Path) -> Result<(Child, Line)> {
    let (ours, theirs) = UnixStream::pair()?;
    command
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .stderr(fs::File::create(stderr)?);
    let child = Child::spawn(&mut command).with_context(|| format!("cannot run {command:?}"))?;
    Ok((child, Line(BufReader::new(ours))))
}

pub fn wait(child: &mut Child, limit: Duration) -> Result<ExitStatus> {
    let ended = holds_within(limit, || child.has_ended());
    ensure!(ended, "still running after {limit:?}");
    Ok(child.wait()?)
}

/// A child's stdin and stdout. It is a socket because a pipe's reads cannot time out.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn send(&mut self, line: &str) -> Result<()> {
        writeln!(self.0.get_ref(), "{line}").context("it has exited")
    }

    pub fn receive_line(&mut self, limit: Duration) -> Result<String> {
        let mut line = String::new();
        let length = self.read(limit, |reader| reader.read_line(&mut line))?;
        ensure!(length > 0, "it has exited");
        Ok(line.trim_end().to_owned())
    }

    pub fn receive_bytes(&mut self, length: usize, limit: Duration) -> Result<String> {
        let mut bytes = vec![0; length];
        self.read(limit, |reader| reader.read_exact(&mut bytes))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn receive_rest(&mut self, limit: Duration) -> Result<String> {
        let mut text = String::new();
        self.read(limit, |reader| reader.read_to_string(&mut text))?;
        Ok(text)
    }

    fn read<T>(
        &mut self,
        limit: Duration,
        read: impl FnOnce(&mut BufReader<UnixStream>) -> std::io::Result<T>,
    ) -> Result<T> {
        self.0.get_ref().set_read_timeout(Some(limit))?;
        match read(&mut self.0) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("silent for {limit:?}"),
            result => Ok(result?),
        }
    }
}
