//! A kind of model card: one from the catalogue, or one from a report.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use uhca_hw_model::CardSpec;

use super::spec_from_report::reported_spec;
use crate::error::Result;

/// A card that there is a model of: `sinai`, `arbel`, `connectx2`, `connectx3pro` or, by default,
/// `connectx3`; or one of those with the limits in a report.
#[derive(Clone, Debug)]
pub struct ModelCard {
    spec: Arc<CardSpec>,
    pub(crate) report: Option<PathBuf>,
}

impl ModelCard {
    /// The card with this name, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        CardSpec::named(name).map(|spec| Self {
            spec: spec.into(),
            report: None,
        })
    }

    /// The card that a [self-test's report](crate::selftest::Report::to_json) is about, with its
    /// PCI ids, PCIe link, firmware version, limits and ports.
    ///
    /// It claims even the features that the model lacks. Its UARs are cut to the model's BAR.
    pub fn reported(path: &Path) -> Result<Self> {
        Ok(Self {
            spec: reported_spec(path)?.into(),
            // So that its name holds in another directory, and is never taken for a card's.
            report: Some(std::path::absolute(path).unwrap_or(path.into())),
        })
    }

    /// The name of its kind, in lower case.
    pub fn name(&self) -> &'static str {
        self.spec.name
    }

    /// The model's description of the card.
    pub fn spec(&self) -> CardSpec {
        CardSpec::clone(&self.spec)
    }
}

impl Default for ModelCard {
    fn default() -> Self {
        Self::named("connectx3").expect("it is in the catalogue")
    }
}

impl PartialEq for ModelCard {
    fn eq(&self, other: &Self) -> bool {
        (self.name(), &self.report) == (other.name(), &other.report)
    }
}

impl Eq for ModelCard {}
