//! How a command fails: its status, and the rule that the driver broke.

use std::fmt;

use uhca_fw_cmds::hcr::Status;

use super::memory::Denied;
use crate::rules::Rule;

/// A status other than success, and the rule whose breaking caused it.
pub struct Refusal {
    pub status: Status,
    pub broken: Option<(Rule, String)>,
}

pub type Answer<T> = Result<T, Refusal>;

impl Refusal {
    /// A status that a correct driver can get.
    pub fn plain(status: Status) -> Self {
        Self {
            status,
            broken: None,
        }
    }

    pub fn broken(status: Status, rule: Rule, detail: impl Into<String>) -> Self {
        Self {
            status,
            broken: Some((rule, detail.into())),
        }
    }

    pub fn out_of_order(detail: String) -> Self {
        Self::broken(Status::BAD_SYSTEM_STATE, Rule::BringUpOrder, detail)
    }

    pub fn not_handed_over() -> Self {
        Self::broken(
            Status::BAD_RESOURCE_STATE,
            Rule::ObjectState,
            "the card does not have it",
        )
    }

    pub fn if_in_use(in_use: bool) -> Answer<()> {
        if in_use {
            return Err(Self::broken(
                Status::RESOURCE_BUSY,
                Rule::ObjectInUse,
                "another queue uses it",
            ));
        }
        Ok(())
    }

    /// Refuses `context`, naming `field`, unless it is `sound`.
    pub fn unless_context(sound: bool, field: &str, context: &impl fmt::Debug) -> Answer<()> {
        if sound {
            return Ok(());
        }
        Err(Self::broken(
            Status::BAD_PARAMETER,
            Rule::BadContext,
            format!("wrong {field} in {context:?}"),
        ))
    }
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        match denied {
            Denied::Protection => Self::broken(
                Status::BAD_PARAMETER,
                Rule::BadContext,
                "its buffer cannot be reached",
            ),
            Denied::Icm(at) => Self::broken(
                Status::ICM_ERROR,
                Rule::IcmNotMapped,
                format!("no ICM at {at:#x}"),
            ),
            Denied::Absent(at) => Self::broken(
                Status::BAD_PARAMETER,
                Rule::MissingTranslation,
                format!("its entry at {at:#x} is not present"),
            ),
            Denied::Dma(at) => Self::broken(
                Status::INTERNAL_ERROR,
                Rule::DmaFault,
                format!("no memory at bus address {at:#x}"),
            ),
        }
    }
}
