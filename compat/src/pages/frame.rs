//! Frames: registered pages, independent of their addresses.

use std::ffi::c_int;
use std::sync::Mutex;

use super::kernel::{PAGE, Pages, READ_WRITE};

/// A registered page, which all the regions over it share.
pub type Frame = Mutex<FrameInfo>;

#[derive(Clone, Copy)]
pub struct FrameInfo {
    /// Where the program has the page, or last had it.
    pub program: usize,
    /// Where the card reaches it. Unless the view is [`View::Direct`], that mapping is ours.
    pub card: usize,
    pub view: View,
    /// What the program last asked of `mprotect`. Before that, any value that suits the card.
    pub protection: u8,
    /// How many regions have it.
    pub pins: u32,
    /// Whether the card may write it.
    pub is_writable: bool,
    /// Whether the card has ever had to look for it elsewhere.
    pub has_moved: bool,
}

/// What the program's address for a page shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    /// The page, which the card reaches there too.
    Direct,
    /// The page, which is shared memory, and which the card has mapped a second time.
    Shared,
    /// A private mapping of the card's page. It allows no write, so it follows the card's.
    Memfd(MemfdMapping),
    /// Nothing, as the page was moved. This lasts only during a call that may yet fail.
    Moved,
    /// The page, of which the card has a copy. This too lasts only during such a call.
    Copied,
    /// Nothing of the card's.
    Gone,
}

/// What pages have in common that were moved to a [memfd](super::memfd) together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MemfdMapping {
    /// Keeps pages of two mappings out of one [`Run`].
    pub number: u32,
    /// From the program's address to where its original mapping is kept.
    pub distance: usize,
    /// How many forks had ended when the card's file was made.
    pub forks: u32,
}

impl FrameInfo {
    pub fn new(page: usize) -> Self {
        Self {
            program: page,
            card: page,
            view: View::Direct,
            protection: READ_WRITE as u8,
            pins: 0,
            is_writable: false,
            has_moved: false,
        }
    }

    /// The protection that the card needs.
    pub fn needs(&self) -> c_int {
        if self.is_writable {
            READ_WRITE
        } else {
            libc::PROT_READ
        }
    }

    /// Whether `protection` suffices for the card. On x86-64, what can be written can be read.
    pub fn is_allowed_by(&self, protection: c_int) -> bool {
        protection & self.needs() == self.needs() || protection & libc::PROT_WRITE != 0
    }

    /// Whether the card needs a mapping of its own, and has none.
    pub fn needs_own_mapping(&self) -> bool {
        self.view == View::Direct && !self.is_allowed_by(self.protection.into())
    }
}

/// Pages that are alike, and contiguous for both the program and the card.
pub struct Run {
    pub first: FrameInfo,
    len: usize,
}

impl Run {
    pub fn program(&self) -> Pages {
        self.first.program..self.first.program + self.len
    }

    pub fn card(&self) -> Pages {
        self.first.card..self.first.card + self.len
    }

    fn is_continued_by(&self, next: &FrameInfo) -> bool {
        let kind = |info: &FrameInfo| (info.view, info.protection, info.is_writable);
        (next.program, next.card) == (self.program().end, self.card().end)
            && kind(next) == kind(&self.first)
    }
}

/// Groups pages, so that one system call can serve many.
pub fn runs(infos: impl Iterator<Item = FrameInfo>) -> impl Iterator<Item = Run> {
    let mut infos = infos.peekable();
    std::iter::from_fn(move || {
        let mut run = Run {
            first: infos.next()?,
            len: PAGE,
        };
        while infos.next_if(|next| run.is_continued_by(next)).is_some() {
            run.len += PAGE;
        }
        Some(run)
    })
}
