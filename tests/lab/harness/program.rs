//! Programs that the checks run on the host, as further nodes of the fabric.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use uhca_tests::child::{Child, Signal};

use super::process::{self, Line, holds_within};

/// As long as a check may take.
const LIMIT: Duration = Duration::from_secs(120);

/// A running program, which is killed when this is dropped. Its errors quote its stderr.
pub struct Program {
    child: Child,
    line: Line,
    stderr: PathBuf,
}

impl Program {
    pub(super) fn start(program: &Path, arguments: &[&str], dir: &Path) -> Result<Self> {
        let stderr = tempfile::NamedTempFile::new_in(dir)?.keep()?.1;
        let mut command = process::command(program);
        command.args(arguments);
        let (child, line) = process::spawn(command, &stderr)?;
        Ok(Self {
            child,
            line,
            stderr,
        })
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        self.line.send(line).with_context(|| self.stderr())
    }

    /// The next line of its stdout.
    pub fn line(&mut self) -> Result<String> {
        self.line.receive_line(LIMIT).with_context(|| self.stderr())
    }

    /// Returns once its stderr has `text`.
    pub fn await_progress(&mut self, text: &str) -> Result<()> {
        let has_said = |program: &Self| program.stderr().contains(text);
        holds_within(LIMIT, || has_said(self) || self.child.has_ended());
        ensure!(has_said(self), "no `{text}`; {}", self.stderr());
        Ok(())
    }

    pub fn terminate(&self) {
        self.child.signal(Signal::SIGTERM);
    }

    /// Waits for it to exit with 0, and returns the rest of its stdout.
    pub fn finish(mut self) -> Result<String> {
        let stdout = (self.line.receive_rest(LIMIT)).with_context(|| self.stderr())?;
        let status = process::wait(&mut self.child, LIMIT)?;
        ensure!(
            status.success(),
            "{status} after `{stdout}`; {}",
            self.stderr()
        );
        Ok(stdout)
    }

    fn stderr(&self) -> String {
        let text = std::fs::read_to_string(&self.stderr).unwrap_or_default();
        format!("its stderr has `{}`", text.trim_end())
    }
}
