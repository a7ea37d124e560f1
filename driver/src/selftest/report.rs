//! What a self-test found, and its form as a file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Subject;

const FORMAT: &str = "uhca-selftest";
/// Raised when an older release would misread a report. A new key does not raise it.
const VERSION: u64 = 1;

/// All that is needed to mend a fault from afar. It serializes as the file that [`Report::read`] reads.
///
/// It has the card's identifiers, but no message's data, no key of the subnet's, and no name of the
/// host or its users.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    format: String,
    version: u64,
    uhca: String,
    kernel: String,
    architecture: String,
    /// `vfio` or `model`.
    kind: String,
    pub(super) card: Option<String>,
    pub(super) firmware: Option<String>,
    pub(super) ports: Option<u8>,
    pub(super) steps: Vec<Step>,
    pub(super) config_space: Hex,
    pub(super) config_space_after: Hex,
    pub(super) answers: Vec<Answer>,
    pub(super) trace: Vec<String>,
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
    /// It was not, and no later step was taken.
    Failed,
}

/// The output mailbox of a query.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Answer {
    pub command: String,
    pub modifier: u32,
    pub bytes: Hex,
}

/// Why a report cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReportError {
    /// The file cannot be read.
    #[error("it cannot be read as UTF-8 text: {0}")]
    Unreadable(io::Error),
    /// It is longer than [`Report::MAX_BYTES`].
    #[error("it is larger than {} MiB, which no report is", Report::MAX_BYTES >> 20)]
    TooLarge,
    /// It is something else, or a part of it is missing or wrong.
    #[error("it is damaged, or no report: {0}; `uhca selftest --report FILE` makes one")]
    Damaged(String),
    /// A later release wrote it, in this version of the format.
    #[error("its format is version {0}, and this uhca reads up to version {VERSION}; update uhca")]
    Later(u64),
    /// The self-test ended before the firmware gave its limits.
    #[error(
        "it has no answer to {0}, so the card's limits are unknown; its steps say what failed first"
    )]
    NoAnswer(String),
}

impl Report {
    /// The largest file that is read.
    pub const MAX_BYTES: u64 = 16 << 20;

    pub(super) fn new(subject: Subject<'_>) -> Self {
        let kind = match subject {
            Subject::Card(_) => "vfio",
            Subject::Model(_) => "model",
        };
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

    /// Reads one that this or an earlier release saved as JSON.
    pub fn read(path: &Path) -> Result<Self, ReportError> {
        /// What every version starts with.
        #[derive(Deserialize)]
        #[serde(expecting = "a JSON object")]
        struct Heading {
            format: String,
            version: u64,
        }

        let mut bytes = Vec::new();
        // One byte more than the limit is enough to be refused for it.
        let read = File::open(path)
            .and_then(|file| file.take(Self::MAX_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(ReportError::Unreadable)? as u64 > Self::MAX_BYTES {
            return Err(ReportError::TooLarge);
        }
        let text = io::read_to_string(&bytes[..]).map_err(ReportError::Unreadable)?;
        let text = text.trim_start_matches('\u{feff}');

        let damaged = |error: serde_json::Error| ReportError::Damaged(error.to_string());
        let Heading { format, version } = serde_json::from_str(text).map_err(damaged)?;
        match version {
            _ if format != FORMAT => Err(ReportError::Damaged(format!(
                "its `format` is not {FORMAT:?}"
            ))),
            0 => Err(ReportError::Damaged("there is no version 0".into())),
            1..=VERSION => serde_json::from_str(text).map_err(damaged),
            later => Err(ReportError::Later(later)),
        }
    }

    /// The steps that were taken, in order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The step that failed, if one did.
    pub fn failure(&self) -> Option<&Step> {
        self.steps
            .iter()
            .find(|step| step.outcome == Outcome::Failed)
    }

    /// Which card it was, if the test came that far.
    pub fn card(&self) -> Option<&str> {
        self.card.as_deref()
    }

    /// How many ports it has, if the test came that far.
    pub fn ports(&self) -> Option<u8> {
        self.ports
    }
}

/// Bytes, as lines of eight words in hexadecimal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "Vec<String>", try_from = "Vec<String>")]
pub(super) struct Hex(pub Vec<u8>);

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
        Ok(Self(
            words.map(word).collect::<Result<Vec<_>, _>>()?.concat(),
        ))
    }
}
