//! What `uhca doctor` says of one thing.

use std::fmt::{self, Display};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// The card works, but could do better.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: String,
    pub verdict: Verdict,
    pub found: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &str, found: impl Display) -> Self {
        Self {
            check: check.into(),
            verdict: Verdict::Ok,
            found: found.to_string(),
            remedy: None,
        }
    }

    /// `trouble` reads as all our errors do: what is wrong, a semicolon, and what to do.
    pub fn of(verdict: Verdict, check: &str, trouble: impl Display) -> Self {
        let trouble = format!("{trouble:#}");
        let parts = trouble.split_once("; ");
        Self {
            verdict,
            remedy: parts.map(|(_, remedy)| remedy.into()),
            ..Self::ok(check, parts.map_or(&*trouble, |(found, _)| found))
        }
    }

    pub fn failed(check: &str, trouble: impl Display) -> Self {
        Self::of(Verdict::Failed, check, trouble)
    }

    pub fn judge(check: &str, outcome: Result<impl Display, impl Display>) -> Self {
        match outcome {
            Ok(found) => Self::ok(check, found),
            Err(trouble) => Self::failed(check, trouble),
        }
    }

    pub fn is_failure(&self) -> bool {
        self.verdict == Verdict::Failed
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        write!(f, "{verdict:<8}{:<14}{}", self.check, self.found)?;
        (self.remedy.iter()).try_for_each(|remedy| write!(f, "\n{:>22}{remedy}", "to mend: "))
    }
}
