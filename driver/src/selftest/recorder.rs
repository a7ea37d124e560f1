//! What a self-test keeps of all that passes between driver and card.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::hcr::{Hcr, Opcode, Status};
use uhca_fw_cmds::trace::{Item, Kind};

use crate::model::report::{Answer, Hex};
use crate::sync::lock;
use crate::trace::{Observer, Stage};

/// The lines kept from the start of a trace, and again from its end.
const KEPT_LINES: usize = 2000;
/// What all MADs start with. After it come the subnet's keys, and what it says of other hosts.
const MAD_HEADER_BYTES: usize = 24;
const QUERIES: [Opcode; 5] = [
    Opcode::QUERY_FW,
    Opcode::QUERY_DEV_LIM,
    Opcode::QUERY_PORT,
    Opcode::QUERY_FUNC,
    Opcode::QUERY_ADAPTER,
];

#[derive(Default)]
pub(super) struct Recorder(Mutex<Lines>);

#[derive(Default)]
struct Lines {
    stage: Stage,
    answers: Vec<Answer>,
    first: Vec<String>,
    left_out: usize,
    last: VecDeque<String>,
}

impl Recorder {
    pub fn stage(&self) -> Stage {
        lock(&self.0).stage
    }

    /// The firmware's answers, and the trace.
    pub fn take(&self) -> (Vec<Answer>, Vec<String>) {
        let lines = std::mem::take(&mut *lock(&self.0));
        let gap = (lines.left_out > 0).then(|| format!("({} lines are left out)", lines.left_out));
        let trace = lines.first.into_iter().chain(gap).chain(lines.last);
        (lines.answers, trace.collect())
    }
}

impl Observer for Recorder {
    fn enter(&self, stage: Stage) {
        lock(&self.0).stage = stage;
    }

    fn see(&self, now: Duration, item: Item<'_>) {
        let (mut lines, mut bytes) = (lock(&self.0), item.bytes.to_vec());
        let is_call = matches!(item.kind, Kind::Command | Kind::Answer);
        if let Some((call, mailbox)) = Hcr::split_from(item.bytes).filter(|_| is_call) {
            let (opcode, status) = (call.control.opcode, call.control.status);
            if opcode == Opcode::MAD_IFC {
                let private = bytes.iter_mut().skip(Hcr::BYTES + MAD_HEADER_BYTES);
                private.for_each(|byte| *byte = 0);
            } else if item.kind == Kind::Answer && status == Status::OK && QUERIES.contains(&opcode)
            {
                lines.answers.push(Answer {
                    command: format!("{opcode:?}"),
                    modifier: call.modifier,
                    bytes: Hex(mailbox.to_vec()),
                });
            }
        }

        let item = Item {
            bytes: &bytes,
            ..item
        };
        let line = format!("{:.6} {item}", now.as_secs_f64());
        if lines.first.len() < KEPT_LINES {
            return lines.first.push(line);
        }
        lines.last.push_back(line);
        if lines.last.len() > KEPT_LINES {
            lines.last.pop_front();
            lines.left_out += 1;
        }
    }
}
