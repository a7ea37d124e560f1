//! `-d fabric:DIR`: cards in this process and in others, cabled to a running `uhca fabric`.

mod endings;
mod joining;
mod member;
mod stops;
mod switches;
mod traffic;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use uhca::{Qp, Remote, Status};

use crate::HUNG;
use crate::fabric::{Running, fabric};
use member::{End, Member, PATIENT, REGION};

/// A card of each family.
const FAMILIES: [&str; 2] = ["sinai", "connectx3"];
/// How long a full link waits for its receiver before it drops packets.
const LIFETIME: Duration = Duration::from_nanos(4096 << 18);

/// A fabric, in a directory whose name has capitals, a blank and a colon.
struct Subnet {
    fabric: Running,
    dir: PathBuf,
    _parent: TempDir,
}

impl Subnet {
    fn start(flags: &str) -> Self {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("Rack 1:A");
        Self {
            fabric: Running::start(fabric(&dir, flags)),
            dir,
            _parent: parent,
        }
    }

    fn device(&self, card: &str) -> String {
        format!("fabric:{}:{card}", self.dir.display())
    }

    /// A card in this process.
    fn open(&self, card: &str) -> End {
        End::open(&self.device(card))
    }

    /// Has the two talk until they need the fabric no more.
    fn link(&self, end: &mut End, member: &mut Member) {
        let (mut qp, theirs) = member.reliable(end, PATIENT);
        eventually(|| {
            assert_eq!(end.write(&mut qp, theirs, 8), Status::Success);
            self.fabric.signal(Signal::SIGSTOP);
            end.post_write(&mut qp, theirs, 8);
            let is_direct = end.cq.wait(Duration::from_millis(50)).is_ok();
            self.fabric.signal(Signal::SIGCONT);
            if !is_direct {
                end.next();
            }
            is_direct
        });
    }

    fn command(&self, words: &str, card: &str) -> Command {
        let mut command = crate::command(words);
        command.args(["-d", &self.device(card)]);
        command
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

/// What the other process's region holds.
fn read_back(end: &mut End, qp: &mut Qp, theirs: Remote) -> Vec<u8> {
    end.region.write(0, &vec![0; REGION]).unwrap();
    let mut batch = qp.batch();
    batch.read(end.region.span(..).unwrap(), theirs, 0).unwrap();
    batch.submit();
    assert_eq!(end.next().status, Status::Success);
    end.contents(REGION)
}

/// How many links a process has.
fn links(process: u32) -> usize {
    let maps = std::fs::read_to_string(format!("/proc/{process}/maps"));
    maps.unwrap().matches("uhca-link").count()
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
