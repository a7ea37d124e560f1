//! Fresh pages for a card: of the size asked for, and on its NUMA node.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use uhca_fw_cmds::PAGE_BYTES;

use crate::error::{Error, Result};
use crate::options::Options;

const LOG_HUGE_PAGE_BYTES: u8 = 21;
/// As many as Linux can be built for.
const NODES: usize = 1 << 10;

/// Zeroed pages that have not been touched.
pub(super) struct Pages {
    pub start: NonNull<u8>,
    pub len: usize,
    /// Keeps the pages mapped.
    pub owner: MmapRaw,
}

/// Where pages come from.
#[derive(Clone, Copy, Default)]
pub(super) struct Placement {
    /// Whether buffers and regions get huge ones.
    pub huge_payload: bool,
    chosen_node: Option<u32>,
    card_node: Option<u32>,
}

impl Placement {
    pub fn new(options: &Options, card_node: Option<u32>) -> Self {
        Self {
            huge_payload: options.huge_pages,
            chosen_node: options.numa_node,
            card_node,
        }
    }

    /// At least `len` bytes, in whole pages of `page_bytes` or in huge ones.
    pub fn pages(self, len: usize, page_bytes: usize, huge: bool) -> Result<Pages> {
        let mut request = MmapOptions::new();
        let (unit, slack, what) = if huge {
            request.huge(Some(LOG_HUGE_PAGE_BYTES));
            let what = "huge pages, which /proc/sys/vm/nr_hugepages sets aside,";
            (1 << LOG_HUGE_PAGE_BYTES, 0, what)
        } else {
            // `mmap` aligns to the processor's page, and the IOMMU's may be larger.
            (page_bytes, page_bytes - PAGE_BYTES, "memory")
        };
        let len = len.next_multiple_of(unit);
        let failed =
            |cause| Error::system(format!("get {len} bytes of {what} for the card"), cause);
        let pages = request.len(len + slack).map_anon().map_err(failed)?;
        // After a fork, copy-on-write would leave the card with pages that are no longer ours.
        pages.advise(Advice::DontFork).map_err(failed)?;
        match (self.chosen_node, self.card_node) {
            (Some(node), _) => prefer(node, &pages).map_err(|cause| {
                Error::system(format!("put the card's memory on NUMA node {node}"), cause)
            })?,
            // The node may have no memory, or a container may forbid this. Far memory still works.
            (None, Some(node)) => drop(prefer(node, &pages)),
            (None, None) => {}
        }
        let owner = MmapRaw::from(pages);
        let start = (owner.as_mut_ptr()).map_addr(|start| start.next_multiple_of(page_bytes));
        Ok(Pages {
            start: NonNull::new(start).expect("a mapping is not at 0"),
            len,
            owner,
        })
    }
}

/// Has `pages` come from `node` when they are first touched or pinned.
fn prefer(node: u32, pages: &MmapMut) -> io::Result<()> {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut nodes = [0 as libc::c_ulong; NODES / BITS];
    let word = nodes.get_mut(node as usize / BITS);
    *word.ok_or(io::ErrorKind::InvalidInput)? = 1 << (node as usize % BITS);
    let (start, len, mode) = (pages.as_ptr(), pages.len(), libc::MPOL_PREFERRED as usize);
    // SAFETY: the call changes no memory, and reads one bit less than it is told that `nodes` has.
    match unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, &nodes, NODES + 1, 0usize) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
