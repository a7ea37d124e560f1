//! How a command fails: its status, and the rule that the driver broke.

use std::fmt;

use uhca_fw_cmds::hcr::Status;

use super::memory::Denied;
use crate::host::Unmapped;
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
        let broken = None;
        Self { status, broken }
    }

    pub fn broken(status: Status, rule: Rule, detail: impl Into<String>) -> Self {
        let broken = Some((rule, detail.into()));
        Self { status, broken }
    }
}

/// Fails a command that has broken `rule`.
pub fn refuse<T>(status: Status, rule: Rule, detail: impl Into<String>) -> Answer<T> {
    Err(Refusal::broken(status, rule, detail))
}

pub fn out_of_order<T>(detail: String) -> Answer<T> {
    refuse(Status::BAD_SYSTEM_STATE, Rule::BringUpOrder, detail)
}

pub fn not_handed_over() -> Refusal {
    let detail = "the card does not have it";
    Refusal::broken(Status::BAD_RESOURCE_STATE, Rule::ObjectState, detail)
}

pub fn check_unused(users: u32) -> Answer<()> {
    if users > 0 {
        let detail = "another queue uses it";
        return refuse(Status::RESOURCE_BUSY, Rule::ObjectInUse, detail);
    }
    Ok(())
}

/// Refuses `context`, naming `field`, unless that `is_valid`.
pub fn check_field(is_valid: bool, field: &str, context: &impl fmt::Debug) -> Answer<()> {
    if !is_valid {
        let detail = format!("wrong {field} in {context:?}");
        return refuse(Status::BAD_PARAMETER, Rule::BadContext, detail);
    }
    Ok(())
}

impl From<Unmapped> for Refusal {
    fn from(unmapped: Unmapped) -> Self {
        Denied::from(unmapped).into()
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
