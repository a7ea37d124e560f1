//! What the kernel says of the program's mappings.

use rustix::fs::{Mode, OFlags, open};

use super::kernel::{self, Pages};

pub struct Mapping {
    pub pages: Pages,
    pub is_shared: bool,
    /// For a System V segment, its id.
    inode: usize,
}

impl Mapping {
    /// The one that has `address`.
    pub fn at(address: usize) -> Option<Self> {
        let maps = open(c"/proc/thread-self/maps", OFlags::CLOEXEC, Mode::empty()).ok()?;
        // Only the fields before the path are needed, so a line is cut to fit.
        let (mut chunk, mut line, mut len) = ([0; 1024], [0; 96], 0);
        while let count @ 1.. = rustix::io::read(&maps, &mut chunk).ok()? {
            for &byte in &chunk[..count] {
                if byte == b'\n' {
                    let mapping = Self::parse(&line[..std::mem::take(&mut len)])?;
                    if mapping.pages.end > address {
                        return Some(mapping).filter(|it| it.pages.start <= address);
                    }
                } else if len < line.len() {
                    line[len] = byte;
                    len += 1;
                }
            }
        }
        None
    }

    /// Reads a line such as `7f00-7f10 rw-s 00000000 00:01 32769 /SYSV00000000`.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.utf8_chunks().next()?.valid().split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        Some(Self {
            pages: address(start)?..address(end)?,
            is_shared: fields.next()?.ends_with('s'),
            inode: fields.nth(2)?.parse().ok()?,
        })
    }
}

/// The size of the System V segment with this id, or 0 if there is none.
pub fn segment_size(id: usize) -> usize {
    // SAFETY: zeros are a value of the struct, for which the call is given room.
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
