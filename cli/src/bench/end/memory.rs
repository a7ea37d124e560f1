//! An end's memory: what its messages carry, where they land, and the proof that they did.

use anyhow::{Result, bail, ensure};
use uhca::{Access, Mr, Pd, Remote, Span};

use super::pattern::{Pattern, SHIFT};
use crate::bench::kind::{Operation, Side, Test};
use crate::bench::plan::Plan;

/// No two of its bytes are alike, so that a wrong byte order shows.
const FIRST_COUNT: u64 = 0x0123_4567_89ab_cdef;
/// Messages land on a cache line, after room for any transport's header.
const LINE: usize = 64;

/// All that a request needs but its QP's peer, worked out before the clock starts.
pub struct Message {
    pub local: Span,
    /// From the place that the peer offers.
    pub offset: u64,
    /// The bytes of `local`, if they travel in the request.
    pub inline: Option<Vec<u8>>,
}

/// All of an end's QPs share it. The pattern, or the counter of atomics, is at its start.
pub struct Memory {
    pub region: Mr,
    /// Where data arrives.
    pub landing: usize,
    operation: Operation,
    /// Whether this end's data goes to the other.
    gives: bool,
    takes: bool,
}

impl Memory {
    pub fn new(plan: &Plan, side: Side, pd: &Pd) -> Result<Self> {
        let operation = plan.test.operation();
        let (access, giver) = match operation {
            Operation::Send => (Access::empty(), side),
            Operation::Write => (Access::REMOTE_WRITE, side),
            Operation::Read => (Access::REMOTE_READ, side.other()),
            Operation::Atomic => (Access::REMOTE_ATOMIC, side.other()),
        };
        let largest = plan.largest_size().max(plan.cycle_bytes) as usize;
        let room = (largest + SHIFT).next_multiple_of(LINE);
        // Locked memory is scarce, so there is room for two only where data goes both ways.
        let landing = LINE + if plan.is_two_way() { room } else { 0 };
        Ok(Self {
            region: pd.region(landing + room, access)?,
            landing,
            operation,
            gives: plan.makes_requests(giver),
            takes: plan.makes_requests(giver.other()),
        })
    }

    /// Where the peer's requests are to go.
    pub fn offered(&self) -> Remote {
        match self.operation {
            Operation::Write => self.region.remote().offset(self.landing as u64),
            _ => self.region.remote(),
        }
    }

    /// What every receive names, so that those left over from one size serve the next.
    pub fn sink(&self, plan: &Plan, header: usize) -> Result<Span> {
        let end = self.landing + plan.largest_size() as usize;
        Ok(self.region.span(self.landing - header..end)?)
    }

    /// The message of each even number, and that of each odd one.
    pub fn messages(&self, plan: &Plan, bytes: u32) -> Result<[Message; 2]> {
        let message = |number| -> Result<Message> {
            let start = Pattern::start_of(number);
            let (here, there) = match self.operation {
                Operation::Send | Operation::Write => (start, 0),
                // perftest's memory ends where one message does.
                Operation::Read if !plan.against_perftest => (self.landing, start),
                Operation::Read | Operation::Atomic => (self.landing, 0),
            };
            let is_inline = (1..=plan.inline_bytes).contains(&bytes);
            Ok(Message {
                local: self.region.span(here..here + bytes as usize)?,
                offset: there as u64,
                inline: is_inline.then(|| Pattern::of(bytes).message(number)),
            })
        };
        Ok([message(0)?, message(1)?])
    }

    pub fn fill(&self, bytes: u32) -> Result<()> {
        match self.operation {
            Operation::Atomic => Ok(()),
            _ if self.gives => Pattern::of(bytes).fill(&self.region),
            _ => Ok(()),
        }
    }

    /// Wipes out what earlier messages left. None may be on its way.
    pub fn clear(&self, bytes: u32) -> Result<()> {
        match self.operation {
            Operation::Atomic => Ok(self.region.write(0, &FIRST_COUNT.to_ne_bytes())?),
            _ if self.takes => Pattern::of(bytes).clear(&self.region, self.landing),
            _ => Ok(()),
        }
    }

    /// Checks what is left once each of the peer's `requests` has been carried out, and our own.
    pub fn check(&self, plan: &Plan, bytes: u32, [own, peers]: [u64; 2]) -> Result<()> {
        if self.operation == Operation::Atomic {
            self.check_count("the counter", 0, FIRST_COUNT.wrapping_add(peers))?;
            // Several QPs fetch into one place, in any order.
            if self.takes && plan.qps == 1 {
                let last = FIRST_COUNT.wrapping_add(own).wrapping_sub(1);
                self.check_count("the last value fetched", self.landing, last)?;
            }
        } else if self.takes {
            // A ping-pong numbers its messages up from 1, and the other tests down to it.
            let last = if plan.test.is_ping_pong() { peers } else { 1 };
            let pattern = Pattern::of(bytes);
            if plan.test == Test::WriteLat {
                let mark = self.landing + bytes as usize - 1;
                self.region.write(mark, &[pattern.last_byte_of(last)])?;
            }
            if let Some(flaw) = pattern.flaw_in(last, &self.region, self.landing)? {
                bail!(
                    "wrong data arrived: {flaw}; do not trust this card, link or driver with data"
                );
            }
        }
        Ok(())
    }

    fn check_count(&self, what: &str, offset: usize, expected: u64) -> Result<()> {
        let mut found = [0; size_of::<u64>()];
        self.region.read(offset, &mut found)?;
        let found = u64::from_ne_bytes(found);
        ensure!(
            found == expected,
            "wrong data arrived: {what} is {found:#x}, and should be {expected:#x}; do not trust \
             this card, link or driver with atomics"
        );
        Ok(())
    }
}
