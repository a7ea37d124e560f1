//! What two `uhca` ends say once the greeting has shown them to each other: lines of JSON.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::socket::Socket;
use crate::bench::{Interrupted, WINDING_DOWN, printable};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// Neither end is ever this many steps ahead.
const MOST_STEPS_AHEAD: usize = 8;

#[derive(Serialize, Deserialize)]
enum Note {
    /// What the next step of the test needs.
    Step(Value),
    /// The test goes on, however long the next step takes to come.
    Alive,
    /// Its user has pressed Ctrl-C.
    Stop,
    Failed(String),
}

pub struct Notes {
    pub socket: Socket,
    heard: Heard,
    last_spoken: Instant,
}

#[derive(Default)]
struct Heard {
    steps: VecDeque<Value>,
    stop: bool,
}

impl Heard {
    fn read(&mut self, socket: &mut Socket) -> Result<()> {
        while let Some(end) = socket.unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = socket.unread.drain(..=end).collect();
            match serde_json::from_slice(&line).ok().context(OUT_OF_STEP)? {
                Note::Step(step) => self.steps.push_back(step),
                Note::Alive => {}
                Note::Stop => self.stop = true,
                Note::Failed(why) => bail!(PeerFailed(printable(&why))),
            }
            ensure!(self.steps.len() <= MOST_STEPS_AHEAD, OUT_OF_STEP);
        }
        ensure!(
            !(self.stop && socket.is_closed && self.steps.is_empty()),
            Interrupted
        );
        Ok(())
    }
}

const OUT_OF_STEP: &str = "the peer said something that `uhca bench` never does";

#[derive(Debug, thiserror::Error)]
#[error("the peer failed: {0}")]
struct PeerFailed(String);

impl Notes {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            heard: Heard::default(),
            last_spoken: Instant::now(),
        }
    }

    fn note(&mut self, note: &Note) {
        self.socket.send(format!("{}\n", json!(note)).as_bytes());
        self.last_spoken = Instant::now();
    }

    pub fn tell(&mut self, step: &impl Serialize) {
        self.note(&Note::Step(json!(step)));
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let heard = &mut self.heard;
        let step = self.socket.wait(WINDING_DOWN, |socket| {
            if heard.steps.is_empty() {
                heard.read(socket)?;
            }
            Ok(heard.steps.pop_front())
        })?;
        serde_json::from_value(step).ok().context(OUT_OF_STEP)
    }

    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<T> {
        self.tell(own);
        self.hear()
    }

    /// Names each of the `terms` that the peer has otherwise.
    pub fn agree(&mut self, terms: &BTreeMap<String, String>) -> Result<()> {
        let theirs = self.swap(terms)?;
        let differences: Vec<String> = (terms.iter())
            .filter(|&(name, own)| theirs.get(name) != Some(own))
            .map(|(name, own)| {
                let other = printable(theirs.get(name).map_or("unknown", String::as_str));
                format!("the {name} ({own} here, {other} there)")
            })
            .collect();
        ensure!(
            differences.is_empty(),
            "the two ends disagree on {}; give both the same",
            differences.join(" and ")
        );
        Ok(())
    }

    /// Keeps in touch during a test, and fails if the peer has.
    pub fn glance(&mut self) -> Result<()> {
        if self.last_spoken.elapsed() >= HEARTBEAT {
            self.note(&Note::Alive);
        }
        self.socket.gather()?;
        self.heard.read(&mut self.socket)?;
        match self.has_spoken() {
            true => Ok(()),
            false => self.socket.check(),
        }
    }

    pub fn has_spoken(&self) -> bool {
        !self.heard.steps.is_empty()
    }

    pub fn has_stopped(&self) -> bool {
        self.heard.stop
    }

    pub fn stop(&mut self) {
        self.note(&Note::Stop);
    }

    /// Tells the peer why the test ends here. If it has failed or gone itself, that is the cause.
    pub fn part(&mut self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Interrupted>() {
            self.stop();
            return error;
        }
        if error.is::<PeerFailed>() || self.socket.is_closed {
            return error;
        }
        let gathered = self.socket.gather();
        match gathered.and_then(|()| self.heard.read(&mut self.socket)) {
            Err(cause) if cause.is::<PeerFailed>() => anyhow!("{error:#}; {cause}"),
            _ if self.socket.is_closed => anyhow!("{error:#}; {}", self.socket.gone()),
            _ => {
                self.note(&Note::Failed(format!("{error:#}")));
                error
            }
        }
    }
}
