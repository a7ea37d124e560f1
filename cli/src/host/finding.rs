//! The result of one of `uhca doctor`'s checks.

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

    /// Splits `problem`, which reads as all our errors do: what is wrong, a semicolon, and what to
    /// do.
    pub fn of(verdict: Verdict, check: &str, problem: impl Display) -> Self {
        let problem = format!("{problem:#}");
        let parts = problem.split_once("; ");
        Self {
            verdict,
            remedy: parts.map(|(_, remedy)| remedy.into()),
            ..Self::ok(check, parts.map_or(&*problem, |(found, _)| found))
        }
    }

    pub fn failed(check: &str, problem: impl Display) -> Self {
        Self::of(Verdict::Failed, check, problem)
    }

    pub fn from_result(check: &str, outcome: Result<impl Display, impl Display>) -> Self {
        match outcome {
            Ok(found) => Self::ok(check, found),
            Err(problem) => Self::failed(check, problem),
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
