//! BlueFlame: a copy of a lone WQE, written to a ConnectX in place of its doorbell.
//!
//! It saves the card a DMA read, and costs the processor a write-combined copy and a barrier. By
//! default it is for requests that then leave the card nothing to read before it sends them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::mlx4::{Extent, Ownership};
use uhca_fw_cmds::wqe::CONTROL_BYTES;

use crate::pci::{Bar, LINE_BYTES, RingEntry, WordPair, barrier};

/// The BlueFlame registers of one UAR, which all of its send queues share.
pub(crate) struct BlueFlamePage {
    bar: Bar,
    registers: Arc<[Register]>,
    half_bytes: usize,
    /// Whether to push the requests that prefer a doorbell, too.
    pushes_all: bool,
    /// How many send queues have been made.
    queues: AtomicUsize,
}

/// The offset in the BAR of the half that a register takes next, or [`TAKEN`] during a copy. It has
/// a cache line to itself, as different threads use different registers.
#[repr(align(64))]
struct Register(AtomicUsize);

const TAKEN: usize = usize::MAX;

/// A send queue's use of BlueFlame. The default is none.
#[derive(Clone, Default)]
pub(crate) struct BlueFlame {
    /// Half a register, which is the longest WQE to push.
    half_bytes: usize,
    /// The longest to push of those that prefer a doorbell.
    other_bytes: usize,
    /// The bits that a copy adds to its WQE's second word.
    whose: WordPair,
    /// The BAR, and the page's registers.
    page: Option<(Bar, Arc<[Register]>)>,
    /// The register to try first.
    own: usize,
    /// The requests that have been pushed.
    pub requests: u64,
}

impl BlueFlamePage {
    /// The page at `offset` in `bar`, which has `count` registers of `register_bytes`.
    pub fn new(
        (bar, offset): (Bar, usize),
        count: usize,
        register_bytes: usize,
        pushes_all: bool,
    ) -> Self {
        let register = |index| Register(AtomicUsize::new(offset + index * register_bytes));
        Self {
            bar,
            registers: (0..count).map(register).collect(),
            half_bytes: register_bytes / 2,
            pushes_all,
            queues: AtomicUsize::new(0),
        }
    }

    /// A new QP's share. QPs start from the registers in turn, so threads seldom meet.
    pub fn for_qp(&self, qpn: u32) -> BlueFlame {
        let [whose] = Extent {
            qpn,
            ..Default::default()
        }
        .encode();
        BlueFlame {
            half_bytes: self.half_bytes,
            other_bytes: if self.pushes_all { self.half_bytes } else { 0 },
            whose: WordPair::new([Default::default(), whose]),
            page: Some((self.bar.clone(), self.registers.clone())),
            own: self.queues.fetch_add(1, Ordering::Relaxed) % self.registers.len(),
            requests: 0,
        }
    }
}

impl BlueFlame {
    /// Whether a lone WQE of `bytes` is one to push. `prefers_doorbell` is for one whose data the card
    /// must still read from memory, or that sends nothing.
    #[inline(always)]
    pub fn takes(&self, bytes: usize, prefers_doorbell: bool) -> bool {
        let most = if prefers_doorbell {
            self.other_bytes
        } else {
            self.half_bytes
        };
        // libmlx4 takes care never to push a bare control segment.
        bytes <= most && bytes > CONTROL_BYTES
    }

    /// The bits that WQE number `count` must have in its first two words if it is to be pushed.
    #[inline(always)]
    pub fn marks(&self, count: u32) -> WordPair {
        let [which] = Ownership {
            count: count as u16,
            ..Default::default()
        }
        .encode();
        self.whose | WordPair::new([which, Default::default()])
    }

    /// Copies `bytes` of `wqe` to the card, unless other threads have every register. The WQE must
    /// have been handed over with its [`marks`](Self::marks): the card may drop the copy and read
    /// the ring.
    #[inline(always)]
    pub fn push(&mut self, wqe: RingEntry<'_>, bytes: usize) -> bool {
        self.push_lines(wqe, bytes.div_ceil(LINE_BYTES))
    }

    #[inline(never)]
    fn push_lines(&mut self, wqe: RingEntry<'_>, lines: usize) -> bool {
        let Some((bar, registers)) = &self.page else {
            return false;
        };
        let mut left = registers.len();
        let (register, half) = loop {
            let Register(register) = &registers[self.own];
            match register.swap(TAKEN, Ordering::Acquire) {
                TAKEN if left == 1 => return false,
                TAKEN => (self.own, left) = ((self.own + 1) % registers.len(), left - 1),
                half => break (register, half),
            }
        };
        barrier::after_swap_to_combining();
        bar.write_lines(half, wqe, lines);
        barrier::flush_combining();
        register.store(half ^ self.half_bytes, Ordering::Release);
        self.requests += 1;
        true
    }

    /// The BAR that it writes to, for a tap to replace.
    pub(super) fn bar_mut(&mut self) -> Option<&mut Bar> {
        self.page.as_mut().map(|(bar, _)| bar)
    }
}
