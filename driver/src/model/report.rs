//! The file format of a self-test's report. Every release reads the files of those before it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Result;

const FORMAT: &str = "uhca-selftest";
/// Raised when an older release would misread a report. A new key does not raise it.
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;

/// A report's contents. `docs/guide/real-cards.md` describes each key.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ReportFile {
    format: String,
    version: u64,
    uhca: String,
    kernel: String,
    architecture: String,
    kind: String,
    pub card: Option<String>,
    pub firmware: Option<String>,
    pub ports: Option<u8>,
    pub steps: Vec<Step>,
    pub config_space: Hex,
    pub config_space_after: Hex,
    pub answers: Vec<Answer>,
    pub trace: Vec<String>,
}

/// What every version starts with.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Heading {
    format: String,
    version: u64,
}

/// The output mailbox of a query.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub command: String,
    pub modifier: u32,
    pub bytes: Hex,
}

/// Why no model can be made from a file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReportError {
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("it is larger than {} MiB, which no report is", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it is damaged, or no report: {0}; `uhca selftest --report FILE` makes one")]
    Damaged(String),
    #[error("its format is version {0}, and this uhca reads up to version {VERSION}; update uhca")]
    Later(u64),
    #[error(
        "it has no answer to {0}, so the card's limits are unknown; its steps say what failed first"
    )]
    NoAnswer(String),
}

impl From<serde_json::Error> for ReportError {
    /// The message may quote a stranger's text, of any length and with a terminal's codes in it.
    fn from(error: serde_json::Error) -> Self {
        let place = format!(" at line {} column {}", error.line(), error.column());
        let message = error.to_string();
        let quoted = message.trim_end_matches(&place).chars().take(120);
        let plain = quoted.map(|letter| if letter.is_control() { '?' } else { letter });
        Self::Damaged(String::from_iter(plain) + &place)
    }
}

impl ReportFile {
    /// An empty report on a card of this `kind`: `vfio` or `model`.
    pub fn new(kind: &str) -> Self {
        Self {
            format: FORMAT.into(),
            version: VERSION,
            uhca: env!("CARGO_PKG_VERSION").into(),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            architecture: std::env::consts::ARCH.into(),
            kind: kind.into(),
            card: None,
            firmware: None,
            ports: None,
            steps: Vec::new(),
            config_space: Hex::default(),
            config_space_after: Hex::default(),
            answers: Vec::new(),
            trace: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self, ReportError> {
        let damaged = |how: &str| ReportError::Damaged(how.into());
        let mut bytes = Vec::new();
        // One byte more than the limit is enough to be refused for it.
        let mut file = File::open(path)?.take(MAX_BYTES + 1);
        if file.read_to_end(&mut bytes)? as u64 > MAX_BYTES {
            return Err(ReportError::TooLarge);
        }
        let text = str::from_utf8(&bytes).map_err(|_| damaged("it is not UTF-8 text"))?;
        let text = text.trim_start_matches('\u{feff}');

        let Heading { format, version } = serde_json::from_str(text)?;
        match version {
            _ if format != FORMAT => Err(damaged(&format!("its `format` is not {FORMAT:?}"))),
            0 => Err(damaged("there is no version 0")),
            1..=VERSION => Ok(serde_json::from_str(text)?),
            later => Err(ReportError::Later(later)),
        }
    }
}

/// Bytes, as lines of eight words in hexadecimal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "Vec<String>", try_from = "Vec<String>")]
pub(crate) struct Hex(pub Vec<u8>);

impl From<Hex> for Vec<String> {
    fn from(Hex(bytes): Hex) -> Self {
        let words: Vec<String> = (bytes.as_chunks().0.iter())
            .map(|&word| format!("{:08x}", u32::from_be_bytes(word)))
            .collect();
        words.chunks(8).map(|line| line.join(" ")).collect()
    }
}

impl TryFrom<Vec<String>> for Hex {
    type Error = String;

    fn try_from(lines: Vec<String>) -> Result<Self, String> {
        let word = |digits: &str| match u32::from_str_radix(digits, 16) {
            // `from_str_radix` takes a sign too.
            Ok(word) if digits.len() == 8 && !digits.starts_with('+') => Ok(word.to_be_bytes()),
            _ => Err(format!(
                "\"{:.20}\" is not 8 hexadecimal digits",
                digits.escape_debug().to_string()
            )),
        };
        let words = lines.iter().flat_map(|line| line.split_whitespace());
        let words: Vec<_> = words.map(word).collect::<Result<_, _>>()?;
        Ok(Self(words.concat()))
    }
}

/// One step of a self-test.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// One word, such as `reset` or `doorbell`.
    pub name: String,
    /// How it ended.
    pub outcome: Outcome,
    /// What it found, or why it failed and what to do.
    pub detail: String,
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// All was as it should be.
    Passed,
    /// The card does not offer what it tests.
    Skipped,
    /// Something was wrong, and no later step was taken.
    Failed,
}
