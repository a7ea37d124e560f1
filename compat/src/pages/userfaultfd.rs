//! Makes other threads wait for pages that are missing for a moment, where they would read zeros.

use super::descriptor::Descriptor;
use super::kernel::Pages;

// From `<linux/userfaultfd.h>`.
const UFFD_USER_MODE_ONLY: usize = 1;
const UFFD_API: usize = 0xaa;
const UFFDIO_API: usize = 0xc018_aa3f;
const UFFDIO_REGISTER: usize = 0xc020_aa00;
const UFFDIO_UNREGISTER: usize = 0x8010_aa01;
const UFFDIO_WAKE: usize = 0x8010_aa02;
const UFFDIO_REGISTER_MODE_MISSING: usize = 1;

/// A `userfaultfd` that is never read. It is worth keeping, as closing one visits every mapping.
pub struct Userfaultfd(Descriptor);

/// Pages on which faults block, until this is dropped.
pub struct Blocked<'a>(&'a Descriptor, Pages);

impl Userfaultfd {
    /// `None` where the kernel or a seccomp filter has none to give.
    pub fn new() -> Option<Self> {
        // SAFETY: the call makes a descriptor, and the struct is `uffdio_api`.
        unsafe {
            let open = |mode| {
                Descriptor::from_call(libc::SYS_userfaultfd, &[libc::O_CLOEXEC as usize | mode])
            };
            // To make system calls wait too takes a privilege.
            let faults = open(0).or_else(|_| open(UFFD_USER_MODE_ONLY)).ok()?;
            faults.control(UFFDIO_API, [UFFD_API, 0, 0]).ok()?;
            Some(Self(faults))
        }
    }

    /// Blocks faults on `pages`. `None` for a mapping of an ordinary file. The caller must not touch
    /// the pages meanwhile.
    pub fn block(&self, pages: &Pages) -> Option<Blocked<'_>> {
        let wanted = [pages.start, pages.len(), UFFDIO_REGISTER_MODE_MISSING, 0];
        // SAFETY: the struct is `uffdio_register`, and no byte changes.
        unsafe { self.0.control(UFFDIO_REGISTER, wanted) }.ok()?;
        Some(Blocked(&self.0, pages.clone()))
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let Self(faults, pages) = self;
        // The first wakes no one if the mapping has been replaced.
        for request in [UFFDIO_UNREGISTER, UFFDIO_WAKE] {
            // SAFETY: the struct is `uffdio_range`, and no byte changes.
            _ = unsafe { faults.control(request, [pages.start, pages.len()]) };
        }
    }
}
