//! Allocators of numbers: table indexes, and aligned ranges.

mod indexes;
mod ranges;

pub(crate) use indexes::{Index, IndexAllocator};
pub(crate) use ranges::RangeAllocator;
