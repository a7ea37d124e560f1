//! `uhca sm` and `uhca bench --sm`, on fabrics with and without a manager of their own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fabric::{Running, fabric};
use crate::{HUNG, command, fails, run};

/// A running `uhca sm`, and the lines that it prints.
struct Manager(Child, Receiver<String>);

impl Manager {
    fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (stdout, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            stdout
                .lines()
                .try_for_each(|line| sender.send(line.ok()?).ok())
        });
        Self(child, lines)
    }

    fn line(&self) -> String {
        self.1.recv_timeout(HUNG).unwrap()
    }

    /// The next JSON object that tells of `event`.
    fn until(&self, event: &str) -> Value {
        let mut objects =
            std::iter::repeat_with(|| serde_json::from_str::<Value>(&self.line()).unwrap());
        objects.find(|object| object["event"] == event).unwrap()
    }

    fn end(mut self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A fabric with no manager.
struct Unmanaged {
    running: Running,
    parent: TempDir,
}

impl Unmanaged {
    fn start() -> Self {
        let parent = tempfile::tempdir().unwrap();
        Self {
            running: Running::start(fabric(&parent.path().join("fabric"), "--sm none")),
            parent,
        }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = command(words);
        command.env(
            "UHCA_DEVICE",
            format!("fabric:{}/fabric", self.parent.path().display()),
        );
        command
    }
}

#[test]
fn it_brings_up_the_cards_of_other_processes() {
    let fabric = Unmanaged::start();
    let manager = Manager::start(fabric.command("sm --json --port 2"));
    let started = manager.until("started");
    assert_eq!(
        (&started["port"], &started["device"]["kind"]),
        (&json!(2), &json!("model"))
    );
    manager.until("master");
    manager.until("switch_found");
    run(fabric.command("bench send-bw -n 10 -s 64")).success();
    assert_ne!(manager.until("lost")["guid"], started["guid"]);
    manager.end(Signal::SIGTERM);
}

#[test]
fn a_second_one_stands_back_until_the_first_is_killed() {
    let fabric = Unmanaged::start();
    let first = Manager::start(fabric.command("sm --json"));
    let guid = first.until("started")["guid"].clone();
    first.until("port_active");
    let second = Manager::start(fabric.command("sm --json"));
    assert_eq!(second.until("standing_back")["guid"], guid);
    drop(first);
    second.until("master");
    second.end(Signal::SIGINT);
}

#[test]
fn it_ends_with_its_fabric_and_says_so() {
    let fabric = Unmanaged::start();
    let mut command = fabric.command("sm --json");
    command.stderr(Stdio::piped());
    let mut manager = Manager::start(command);
    manager.until("port_active");
    fabric.running.stop(Signal::SIGKILL);

    let mut lines = std::iter::repeat_with(|| manager.1.recv_timeout(HUNG));
    let silence = lines.find_map(Result::err);
    assert_eq!(silence, Some(RecvTimeoutError::Disconnected));
    let stderr = std::io::read_to_string(manager.0.stderr.take().unwrap()).unwrap();
    assert!(stderr.contains("fabric has ended"), "{stderr}");
    assert_eq!(manager.0.wait().unwrap().code(), Some(1));
}

#[test]
fn it_stands_back_for_a_model_s_own_manager_and_says_so() {
    let manager = Manager::start(command("sm -d model:sinai"));
    assert!(manager.line().contains("software model"));
    assert!(
        manager
            .line()
            .starts_with("subnet manager on port 1 of model:sinai, GUID 0002:")
    );
    assert!(
        manager
            .line()
            .starts_with("standing back for the manager on port 0002:")
    );
    manager.end(Signal::SIGINT);
}

#[test]
fn wrong_calls_are_refused() {
    fails(command("sm -d model:sinai -i 2"), 2, "model:sinai");
    fails(command("sm --sweep -1"), 2, "--sweep");
}

#[test]
fn a_benchmark_on_a_port_in_init_offers_a_manager_and_runs_with_it() {
    let fabric = Unmanaged::start();
    let bench = "bench write-bw -n 10 -s 64";
    let offer = "stays in INIT, as no subnet manager has set it up; give --sm";
    fails(fabric.command(&format!("{bench} --wait 1")), 1, offer);
    run(fabric.command(&format!("{bench} --sm"))).success();
}

#[test]
fn a_manager_starts_and_info_answers_on_a_dead_link() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path().join("fabric");
    let _fabric = Running::start(fabric(&dir, "--fault link:drop=100%"));
    let on_fabric = |words: &str| {
        let mut command = command(words);
        command.env("UHCA_DEVICE", format!("fabric:{}", dir.display()));
        command
    };
    assert!(crate::stdout(on_fabric("info")).contains("PORT_INIT"));
    let manager = Manager::start(on_fabric("sm --json"));
    manager.until("started");
    manager.end(Signal::SIGINT);
}
