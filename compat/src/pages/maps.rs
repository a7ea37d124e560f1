//! What the kernel says of the program's mappings.

use std::ffi::c_int;

use super::descriptor::Descriptor;
use super::kernel::{self, PAGE, Pages};
use crate::boundary::Errno;

/// The leading part of `pages` that is one mapping, if the card can be given a second mapping of it.
/// It cannot for huge pages, nor for shared memory under valgrind.
///
/// This is asked at each `mprotect`, so it does without the list of mappings, which those make longer.
pub fn first_mapping(pages: &Pages) -> Option<Pages> {
    /// The most that `mremap` takes for a size.
    const TOO_LONG: usize = (1 << 47) - PAGE;
    if !kernel::has_all_of_mremap() {
        let private = Mapping::at(pages.start).filter(|mapping| !mapping.is_shared)?;
        return Some(private.part_of(pages));
    }
    let (start, mut len) = (pages.start, pages.len());
    loop {
        // SAFETY: a mapping that may not move can only grow into free addresses.
        match unsafe { kernel::call(libc::SYS_mremap, &[start, len, TOO_LONG]) } {
            // SAFETY: what it has grown by is ours.
            Ok(_) => unsafe { kernel::unmap(&(start + len..start + TOO_LONG)) },
            // The kernel finds several mappings before it finds that they cannot grow.
            Err(Errno(libc::EFAULT)) if len > PAGE => {
                len = len / PAGE / 2 * PAGE;
                continue;
            }
            Err(Errno(libc::ENOMEM | libc::EAGAIN)) => {}
            Err(_) => return None,
        }
        return Some(start..start + len);
    }
}

/// A line of the list of mappings.
pub struct Mapping {
    pub pages: Pages,
    pub protection: c_int,
    is_shared: bool,
    /// For a System V segment, its id.
    inode: usize,
}

impl Mapping {
    /// The mapping that contains `address`.
    pub fn at(address: usize) -> Option<Self> {
        Self::all_in(&(address..address.saturating_add(1))).next()
    }

    /// The mappings that overlap `pages`.
    pub fn all_in(&Pages { start, end }: &Pages) -> impl Iterator<Item = Self> + use<> {
        let mut bytes = bytes_of(Descriptor::open(c"/proc/thread-self/maps").ok());
        let next = move || {
            // Only the fields before the path are needed, so a line is cut to fit.
            let mut line = [0; 96];
            let whole = bytes.by_ref().take_while(|&byte| byte != b'\n');
            for (index, byte) in whole.enumerate() {
                if let Some(out) = line.get_mut(index) {
                    *out = byte;
                }
            }
            Self::parse(&line)
        };
        std::iter::from_fn(next)
            .skip_while(move |mapping| mapping.pages.end <= start)
            .take_while(move |mapping| mapping.pages.start < end)
    }

    pub fn part_of(&self, pages: &Pages) -> Pages {
        self.pages.start.max(pages.start)..self.pages.end.min(pages.end)
    }

    /// Reads a line such as `7f00-7f10 rw-s 00000000 00:01 32769 /SYSV00000000`.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.utf8_chunks().next()?.valid().split([' ', '\0']);
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        let letters = fields.next()?;
        let right = |letter, bit| if letters.contains(letter) { bit } else { 0 };
        Some(Self {
            pages: address(start)?..address(end)?,
            protection: right('r', libc::PROT_READ)
                | right('w', libc::PROT_WRITE)
                | right('x', libc::PROT_EXEC),
            is_shared: letters.ends_with('s'),
            inode: fields.nth(2)?.parse().ok()?,
        })
    }
}

fn bytes_of(file: Option<Descriptor>) -> impl Iterator<Item = u8> {
    let (mut chunk, mut unread) = ([0; 1024], 0..0);
    std::iter::from_fn(move || {
        if unread.is_empty() {
            unread = 0..file.as_ref()?.read(&mut chunk).ok()?;
        }
        unread.next().map(|index| chunk[index])
    })
}

/// The size of the System V segment with this id, or 0 if there is none.
pub fn segment_size(id: usize) -> usize {
    // SAFETY: zeros are a value of the struct, which the call fills in.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        let arguments = [id, libc::IPC_STAT as usize, (&raw mut status) as usize];
        kernel::call(libc::SYS_shmctl, &arguments).map_or(0, |_| status.shm_segsz)
    }
}

/// The size of the segment that is attached at `start`, or 0 if none is.
pub fn segment_size_at(start: usize) -> usize {
    Mapping::at(start).map_or(0, |mapping| segment_size(mapping.inode))
}
