//! Which EQ takes a CQ's completion events.
//!
//! An EQ needs an entry for each of its CQs, and cannot be resized. One for every CQ would lock
//! megabytes, so the first CQs share the EQ of asynchronous events, and the rest get one on first use.

use std::sync::Mutex;

use uhca_fw_cmds::icm::Object;

use super::Hca;
use super::eq::Eq;
use super::firmware::Firmware;
use super::undo::Undo;
use crate::error::Result;
use crate::pci::EVENT_VECTOR;
use crate::sync::lock;

/// Asynchronous events that can be pending. Each is rare, and the service takes them at once.
const ASYNC_EVENTS: u32 = 64;
/// As many as make the first EQ's entries 2^12.
const FIRST_CQS: u32 = (1 << 12) - ASYNC_EVENTS - Eq::SPARE;
/// Those two, and the one for commands.
const EQS: u32 = 3;

pub(crate) struct CompletionEqs {
    /// How many CQs each of the two serves.
    first_cqs: u32,
    later_cqs: u32,
    /// The second's number, and what destroys it.
    later: Mutex<Option<(u32, Undo)>>,
}

impl CompletionEqs {
    pub fn new(firmware: &Firmware) -> Self {
        let cqs = firmware.numbers(Object::Cq).size();
        let first_cqs = match firmware.numbers(Object::Eq).size() {
            EQS.. => cqs.min(FIRST_CQS),
            _ => cqs,
        };
        Self {
            first_cqs,
            later_cqs: cqs - first_cqs,
            later: Mutex::default(),
        }
    }

    /// How many events can be pending in the first.
    pub fn first_events(&self) -> u32 {
        self.first_cqs + ASYNC_EVENTS
    }

    /// The EQ for CQ number `cq`.
    pub fn of(&self, hca: &Hca, cq: u32) -> Result<u32> {
        let Hca {
            firmware,
            ops,
            event_loop,
            own_pd,
            ..
        } = hca;
        if cq - firmware.numbers(Object::Cq).first() < self.first_cqs {
            return Ok(event_loop.eq);
        }
        let mut later = lock(&self.later);
        if let Some((number, _)) = *later {
            return Ok(number);
        }
        let mut undo = firmware.undo();
        let eq = Eq::new(
            firmware,
            ops,
            *own_pd,
            self.later_cqs,
            EVENT_VECTOR,
            &[],
            &mut undo,
        )?;
        let number = eq.number;
        event_loop.watch_eq(eq, &mut undo);
        *later = Some((number, undo));
        Ok(number)
    }
}
