//! A radix tree from the program's addresses to their frames, like a page table.
//!
//! Its nodes come from the kernel and are never freed, so it is read without a lock and grows
//! without `malloc`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::frame::Frame;
use super::kernel::{END, PAGE, Pages};
use super::reservation::Reservation;
use crate::boundary::Result;

const FAN_OUT: usize = PAGE / size_of::<usize>();
/// How many addresses an entry stands for, at each level above the leaves.
const SPANS: [usize; 4] = [1 << 48, 1 << 39, 1 << 30, 1 << 21];
const _: () = assert!(SPANS[0] * FAN_OUT == END);

/// Each entry is null, or points to a node of the next level, or in a leaf to a frame.
type Node = [AtomicPtr<c_void>; FAN_OUT];

pub struct Table(Node);

/// A page's entry in a leaf.
#[derive(Clone, Copy)]
pub struct Entry<'a>(&'a AtomicPtr<c_void>);

impl Entry<'_> {
    pub fn get(self) -> *const Frame {
        self.0.load(Ordering::Relaxed).cast()
    }

    pub fn set(self, frame: *const Frame) {
        self.0.store(frame.cast_mut().cast(), Ordering::Relaxed);
    }
}

impl Default for Table {
    fn default() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; FAN_OUT])
    }
}

impl Table {
    /// The leaf for `address`, or else the empty entry above it and that entry's span.
    fn descend(&self, address: usize) -> std::result::Result<&Node, (&AtomicPtr<c_void>, usize)> {
        let mut node = &self.0;
        for span in SPANS {
            let entry = &node[address / span % FAN_OUT];
            // SAFETY: above the leaves, an entry is null or points to a node, and none is freed.
            node = unsafe { entry.load(Ordering::Acquire).cast::<Node>().as_ref() }
                .ok_or((entry, span))?;
        }
        Ok(node)
    }

    /// Makes an entry for each of `pages`. Only one thread at a time may.
    pub fn extend(&self, pages: &Pages) -> Result {
        let leaf_span = PAGE * FAN_OUT;
        for address in (pages.start - pages.start % leaf_span..pages.end).step_by(leaf_span) {
            while let Err((entry, _)) = self.descend(address) {
                let node = Reservation::anywhere(size_of::<Node>())?.keep();
                entry.store(node.start as *mut c_void, Ordering::Release);
            }
        }
        Ok(())
    }

    /// Those of `pages` that have an entry, and the entry. What has no leaf is skipped whole.
    pub fn entries(&self, pages: &Pages) -> impl Iterator<Item = (usize, Entry<'_>)> + use<'_> {
        let (mut next, end) = (pages.start, pages.end.min(END));
        let mut leaf = None;
        std::iter::from_fn(move || {
            while next < end {
                let (page, index) = (next, next / PAGE % FAN_OUT);
                match leaf
                    .filter(|_| index > 0)
                    .map_or_else(|| self.descend(page), Ok)
                {
                    Ok(node) => {
                        (leaf, next) = (Some(node), page + PAGE);
                        return Some((page, Entry(&node[index])));
                    }
                    Err((_, span)) => next += span - page % span,
                }
            }
            None
        })
    }

    pub fn entry(&self, page: usize) -> Option<Entry<'_>> {
        Some(Entry(&self.descend(page).ok()?[page / PAGE % FAN_OUT]))
    }

    /// Whether any of `pages` is registered.
    pub fn has_any(&self, pages: &Pages) -> bool {
        self.entries(pages).any(|(_, entry)| !entry.get().is_null())
    }
}
