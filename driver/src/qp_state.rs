//! A QP's states.

use uhca_fw_cmds::context;

/// A QP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// It does nothing, and takes no request.
    Reset,
    /// It takes receives. A new QP is here.
    Init,
    /// It receives and responds.
    ReadyToReceive,
    /// It sends too.
    ReadyToSend,
    /// It has been moved to [`QpState::Drained`], and is finishing the sends that it had begun.
    Draining,
    /// It starts no send, and has none in progress.
    Drained,
    /// A UC or UD send failed. It flushes sends, and still receives.
    SendError,
    /// It flushes every request.
    Error,
}

const STATES: [(QpState, context::QpState); 8] = [
    (QpState::Reset, context::QpState::RESET),
    (QpState::Init, context::QpState::INIT),
    (QpState::ReadyToReceive, context::QpState::RTR),
    (QpState::ReadyToSend, context::QpState::RTS),
    (QpState::Draining, context::QpState::DRAINING),
    (QpState::Drained, context::QpState::SQD),
    (QpState::SendError, context::QpState::SQE),
    (QpState::Error, context::QpState::ERROR),
];

impl QpState {
    pub(crate) fn from_code(code: context::QpState) -> Option<Self> {
        STATES
            .into_iter()
            .find(|(_, known)| *known == code)
            .map(|(state, _)| state)
    }

    pub(crate) fn code(self) -> context::QpState {
        STATES[self as usize].1
    }
}
