//! A command in the background, whose output is read line by line.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use serde_json::Value;
use uhca_tests::child::{Child, HUNG, Signal, eventually};

pub struct Running {
    pub child: Child,
    pub stdout: Lines,
    pub stderr: Lines,
}

/// One of a child's outputs. A thread reads it, so that the child never blocks and a wait can end.
pub struct Lines(Receiver<String>);

impl Lines {
    fn of(pipe: impl Read + Send + 'static) -> Self {
        let (mut pipe, (sender, lines)) = (BufReader::new(pipe), channel());
        std::thread::spawn(move || {
            let mut line = String::new();
            while let Ok(1..) = pipe.read_line(&mut line) {
                _ = sender.send(std::mem::take(&mut line));
            }
        });
        Self(lines)
    }

    /// The next line, with its newline.
    #[track_caller]
    pub fn line(&self) -> String {
        self.0.recv_timeout(HUNG).unwrap()
    }
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = Child::spawn(&mut command).unwrap();
        Self {
            stdout: Lines::of(child.stdout.take().unwrap()),
            stderr: Lines::of(child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    /// Waits for its end. Returns its status, and the rest of its stdout and stderr.
    #[track_caller]
    pub fn wait(mut self) -> (ExitStatus, [String; 2]) {
        eventually(|| self.child.has_ended());
        let rest = [&self.stdout, &self.stderr].map(|lines| lines.0.iter().collect());
        (self.child.wait().unwrap(), rest)
    }

    /// The rest of its stdout and stderr, once it has exited with `code`.
    #[track_caller]
    pub fn ends(self, code: i32) -> [String; 2] {
        let (status, [stdout, stderr]) = self.wait();
        assert_eq!(status.code(), Some(code), "{stdout}{stderr}");
        [stdout, stderr]
    }

    /// Sends a signal after which it must succeed, and returns the rest of its stdout.
    #[track_caller]
    pub fn stop(self, signal: Signal) -> String {
        self.signal(signal);
        let [stdout, _] = self.ends(0);
        stdout
    }

    /// Kills it, and waits until it is gone.
    pub fn kill(self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    /// Its JSON, once it has exited with `code` and nothing more on stderr.
    #[track_caller]
    pub fn reports(self, code: i32) -> Value {
        let [stdout, stderr] = self.ends(code);
        assert_eq!(stderr, "");
        serde_json::from_str(&stdout).unwrap()
    }

    /// Checks that it exits with 1, with `phrase` on stderr and nothing on stdout.
    #[track_caller]
    pub fn fails(self, phrase: &str) {
        let [stdout, stderr] = self.ends(1);
        assert!(
            stdout.is_empty() && stderr.contains(phrase),
            "no `{phrase}` in: {stdout}{stderr}"
        );
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprint!("{}", String::from_iter(self.stderr.0.try_iter()));
        }
    }
}
