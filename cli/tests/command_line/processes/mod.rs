//! `-d fabric:DIR`: cards in this process and in others, cabled to a running `uhca fabric`.

mod endings;
mod joining;
mod member;
mod switches;
mod traffic;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::HUNG;
use crate::fabric::{Running, fabric};
use member::End;

/// A card of each family.
const FAMILIES: [&str; 2] = ["sinai", "connectx3"];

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

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
