//! Ends in processes of their own, on one fabric.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::fabric::{Running, fabric};
use crate::{HUNG, command};

pub struct Hosts {
    _fabric: Running,
    dir: TempDir,
}

/// An end that runs.
pub struct End(pub Child, pub BufReader<ChildStderr>);

impl Hosts {
    pub fn start() -> Self {
        Self::on_fabric("")
    }

    pub fn on_fabric(flags: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self {
            _fabric: Running::start(fabric(&dir.path().join("fabric"), flags)),
            dir,
        }
    }

    pub fn command(&self, words: &str, card: &str) -> Command {
        let mut command = command(&format!("bench {words} --json"));
        command.env(
            "UHCA_DEVICE",
            format!("fabric:{}/fabric:{card}", self.dir.path().display()),
        );
        command
    }

    /// A server, and its port.
    pub fn listen(&self, words: &str) -> (End, u16) {
        let words = format!("{words} --listen --bind 127.0.0.1 -p 0");
        let (mut server, mut line) = (End::start(self.command(&words, "sinai")), String::new());
        server.1.read_line(&mut line).unwrap();
        let port = line
            .strip_prefix("uhca: listening on 127.0.0.1:")
            .expect(&line);
        (server, port.trim().parse().unwrap())
    }

    pub fn client(&self, words: &str, port: u16) -> Command {
        self.command(&format!("{words} -p {port} 127.0.0.1"), "connectx3")
    }

    /// The server and the client.
    pub fn pair(&self, server: &str, client: &str) -> [End; 2] {
        let (server, port) = self.listen(server);
        [server, End::start(self.client(client, port))]
    }
}

impl End {
    pub fn start(mut command: Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self(child, stderr)
    }

    /// Its stdout and stderr, once it has ended with `status`.
    #[track_caller]
    pub fn ends(mut self, status: i32) -> [String; 2] {
        eventually(|| self.0.try_wait().unwrap().is_some());
        let [mut stdout, mut stderr] = [String::new(), String::new()];
        (self.0.stdout.take().unwrap())
            .read_to_string(&mut stdout)
            .unwrap();
        self.1.read_to_string(&mut stderr).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{stderr}");
        [stdout, stderr]
    }

    #[track_caller]
    pub fn reports(self, status: i32) -> Value {
        let [stdout, stderr] = self.ends(status);
        assert_eq!(stderr, "");
        serde_json::from_str(&stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(self, phrase: &str) {
        let [stdout, stderr] = self.ends(1);
        assert!(
            stdout.is_empty() && stderr.contains(phrase),
            "no `{phrase}` in: {stdout}{stderr}"
        );
    }

    /// Returns once it has used far more CPU time than it takes to get to the messages.
    pub fn await_traffic(&self) {
        eventually(|| {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
            let ticks = stat.split(' ').nth(13).unwrap();
            ticks.parse::<u32>().unwrap() >= 25
        });
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < HUNG, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}
