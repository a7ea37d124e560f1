//! What a self-test found.

use super::Cause;
use crate::error::Error;
use crate::model::report::{Outcome, ReportFile, Step};

/// What a self-test found, and all that is needed to mend a fault from afar.
#[derive(Debug)]
pub struct Report {
    pub(super) contents: ReportFile,
    pub(super) cause: Option<Cause>,
}

impl Report {
    /// The steps that were taken, in order.
    pub fn steps(&self) -> &[Step] {
        &self.contents.steps
    }

    /// The step that failed, if one did.
    pub fn failure(&self) -> Option<&Step> {
        let last = self.steps().last();
        last.filter(|step| step.outcome == Outcome::Failed)
    }

    /// The driver's error at that step. A step that finds wrong data, or none, has no such error.
    pub fn error(&self) -> Option<&Error> {
        self.cause.as_ref()?.downcast_ref()
    }

    /// Which card it was, if the test came that far.
    pub fn card(&self) -> Option<&str> {
        self.contents.card.as_deref()
    }

    /// The text of the file from which [`ModelCard::reported`](crate::ModelCard::reported) makes a
    /// model, in this release and every later one.
    ///
    /// It has the card's identifiers, but no message's data, no key of the subnet's, and no name of
    /// the host or its users.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&self.contents).expect("its keys are all strings") + "\n"
    }
}
