//! A run of successes whose CQEs are given back, and passing on its completions.

use std::hint::cold_path;

use uhca_fw_cmds::cqe::Arrival;

use super::decode::Details;
use crate::queue::{Outstanding, WrSlot};
use crate::verbs::completion::Completion;

/// Bounds what is spent on a run that turns out not to be one.
pub(super) const LONGEST_RUN: usize = 32;

type RunDetails = [Details; LONGEST_RUN];

pub(super) static NO_DETAILS: RunDetails = [Details::NONE; _];

/// What a run of receives needs once its CQEs are the card's again.
pub(super) struct Copies {
    pub immediates: [u32; LONGEST_RUN],
    pub details: RunDetails,
    /// Those of an SRQ, which are taken as their CQEs are checked.
    pub slots: [WrSlot; LONGEST_RUN],
}

impl Copies {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            immediates: [0; _],
            details: NO_DETAILS,
            slots: [WrSlot::EMPTY; _],
        })
    }
}

/// Requests that have succeeded, and whose CQEs are given back.
#[repr(u8)] // A plain tag is quicker to test than a niche.
pub(super) enum Run<'a> {
    /// Sends, or receives that have no details.
    Plain(u32, Outstanding<'a>),
    /// Receives with immediates, or with keys that they invalidated.
    Messages(Arrival, u32, Outstanding<'a>, &'a [u32; LONGEST_RUN]),
    Datagrams(Arrival, u32, Outstanding<'a>, &'a RunDetails),
    SharedReceives(Arrival, u32, &'a mut [WrSlot], &'a RunDetails),
}

impl Run<'_> {
    /// Passes the completions that are awaited to `each`, and returns how many.
    #[inline(always)]
    pub fn pass_on(self, each: &mut impl FnMut(Completion)) -> usize {
        match self {
            Self::Plain(qpn, slots) => {
                let mut passed = slots.len();
                slots.take_all(
                    #[inline(always)]
                    |_, slot| {
                        if slot.is_awaited() {
                            each(Completion::of(qpn, slot));
                        } else {
                            cold_path();
                            passed -= 1;
                        }
                    },
                );
                passed
            }
            Self::Messages(arrival, qpn, slots, immediates) => {
                let immediates = &immediates[..slots.len()];
                slots.take_all(
                    #[inline(always)]
                    |index, slot| {
                        let details = Details::of_message(immediates[index]);
                        each(Completion::received(qpn, slot, arrival, &details));
                    },
                );
                immediates.len()
            }
            Self::Datagrams(arrival, qpn, slots, details) => {
                let details = &details[..slots.len()];
                slots.take_all(
                    #[inline(always)]
                    |index, slot| each(Completion::received(qpn, slot, arrival, &details[index])),
                );
                details.len()
            }
            Self::SharedReceives(arrival, qpn, slots, details) => {
                let (len, rest) = (slots.len(), Emptied(slots));
                for (slot, details) in rest.0.iter_mut().zip(details) {
                    each(Completion::received(qpn, slot.take(), arrival, details));
                }
                std::mem::forget(rest);
                len
            }
        }
    }
}

/// Drops the buffers that a panic leaves in some slots, so that the next run finds none.
struct Emptied<'a>(&'a mut [WrSlot]);

impl Drop for Emptied<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.fill_with(|| WrSlot::EMPTY);
    }
}
