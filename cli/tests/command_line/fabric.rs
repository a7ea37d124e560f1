//! `uhca fabric`. The lab covers what it serves.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use uhca_tests::child::Signal;

use crate::running::Running;
use crate::{command, fails};

pub fn fabric(dir: &Path, flags: &str) -> Command {
    let mut command = command(&format!("fabric {flags}"));
    command.arg("--dir").arg(dir);
    command
}

/// Starts a fabric, and returns once it has said that it is ready.
pub fn serve(command: Command) -> Running {
    // With --json, stdout is for the report alone.
    let is_json = command.get_args().any(|word| word == "--json");
    let fabric = Running::start(command);
    let progress = if is_json {
        &fabric.stderr
    } else {
        &fabric.stdout
    };
    assert_eq!(progress.line(), "ready\n");
    fabric
}

/// A running fabric, in a directory whose name has capitals, a blank and a colon.
pub struct Subnet {
    pub fabric: Running,
    pub dir: PathBuf,
    _parent: TempDir,
}

impl Subnet {
    pub fn start(flags: &str) -> Self {
        let parent = tempdir().unwrap();
        let dir = parent.path().join("Rack 1:A");
        Self {
            fabric: serve(fabric(&dir, flags)),
            dir,
            _parent: parent,
        }
    }

    /// What `-d` calls a new `card` on the fabric.
    pub fn device(&self, card: &str) -> String {
        format!("fabric:{}:{card}", self.dir.display())
    }

    /// The command in `words`, on a new `card`.
    pub fn command(&self, words: &str, card: &str) -> Command {
        let mut command = command(words);
        command.args(["-d", &self.device(card)]);
        command
    }
}

#[test]
fn it_serves_each_card_and_reports_at_sigterm() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("fabric");
    let running = serve(fabric(
        &dir,
        "--vfio-user sinai --vfio-user ConnectX3 --json",
    ));
    assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    for socket in ["card0.sock", "card1.sock"].map(|name| dir.join(name)) {
        assert!(socket.metadata().unwrap().file_type().is_socket());
        UnixStream::connect(socket).unwrap();
    }
    assert!(!dir.join("card2.sock").exists());

    let report: Value = serde_json::from_str(&running.stop(Signal::SIGTERM)).unwrap();
    assert_eq!(report["broken_rules"], json!([]));
    let cards = report["cards"].as_array().unwrap();
    let names: Vec<&Value> = cards.iter().map(|card| &card["card"]).collect();
    assert_eq!(names, ["sinai", "connectx3"]);
    assert!(cards.iter().all(|card| card["counters"]["commands"] == 0));
    assert!(!dir.join("card0.sock").exists());
}

#[test]
fn with_no_broken_rule_it_ends_in_silence() {
    let dir = tempdir().unwrap();
    let running = serve(fabric(&dir.path().join("new"), "--vfio-user arbel"));
    assert_eq!(running.stop(Signal::SIGINT), "");
}

#[test]
fn a_wrong_card_name_is_refused_with_the_right_ones() {
    let dir = tempdir().unwrap();
    fails(
        fabric(dir.path(), "--vfio-user tavor"),
        2,
        "sinai, arbel, connectx2, connectx3",
    );
}

#[test]
fn a_directory_that_cannot_be_made_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fails(
        fabric(&file.path().join("fabric"), ""),
        1,
        "give --dir a place",
    );
}

#[test]
fn pcap_is_complete_at_the_end() {
    let dir = tempdir().unwrap();
    let mut command = fabric(&dir.path().join("new"), "");
    let path = dir.path().join("out.pcap");
    command.arg("--pcap").arg(&path);
    serve(command).stop(Signal::SIGTERM);
    // Only the file's header, which ends in the link type of ERF.
    assert_eq!(std::fs::read(path).unwrap()[20..], 197u32.to_le_bytes());
}

const PAIR: &str = "Ca 2 \"H-10\"\r\n[1] \"H-20\"[1]\r\nCa 2 \"H-20\"\r\n";

/// The command with `listing` as its topology.
fn fabric_of(parent: &Path, listing: &[u8], flags: &str) -> Command {
    let (mut command, path) = (fabric(&parent.join("fabric"), flags), parent.join("my net"));
    std::fs::write(&path, listing).unwrap();
    command.arg("--topology").arg(path);
    command
}

#[test]
fn the_report_has_the_counters_of_each_port() {
    let dir = tempdir().unwrap();
    let flags = "--vfio-user sinai --vfio-user arbel --sm None --json";
    let running = serve(fabric_of(dir.path(), PAIR.as_bytes(), flags));
    let report: Value = serde_json::from_str(&running.stop(Signal::SIGTERM)).unwrap();
    let ports = |card: usize| report["cards"][card]["ports"].as_array().unwrap();
    assert_eq!([0, 1].map(|card| ports(card).len()), [1, 2]);
    assert_eq!(ports(1)[1]["sent_words"], 0);
}

#[test]
fn a_topology_that_cannot_be_built_says_why() {
    let (dir, three) = (tempdir().unwrap(), "--vfio-user sinai ".repeat(3));
    for (listing, flags, reason) in [
        (&b"\nSwitch 8 S-1"[..], "", "my net: line 2: expected '\"'"),
        (b"\xff\xfeS\0", "", "UTF-8"),
        (PAIR.as_bytes(), "--sm builtin", "the topology has none"),
        (PAIR.as_bytes(), three.trim(), "places for 2 cards"),
    ] {
        fails(fabric_of(dir.path(), listing, flags), 2, reason);
    }
    fails(fabric(dir.path(), "--topology /dev/zero"), 2, "16 MiB");
    fails(fabric(dir.path(), "--sm opensm"), 2, "builtin, none");
}
