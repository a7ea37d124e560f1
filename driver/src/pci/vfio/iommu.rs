//! The IOMMU's limits: which addresses it accepts, and why it refused a mapping.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, io};

use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::process::{Resource, getrlimit};
use uhca_fw_cmds::PAGE_BYTES;
use vfio_ioctls::{VfioContainer, VfioError};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::HostError;

// From <linux/vfio.h>. vfio-ioctls has no call for these.
const VFIO_IOMMU_GET_INFO: Opcode = opcode::none(b';', 112);
const VFIO_IOMMU_MAP_DMA: Opcode = opcode::none(b';', 113);
const DMA_MAP_FLAG_READ: u32 = 1;
const CAP_IOVA_RANGE: u16 = 1;
const CAP_DMA_AVAIL: u16 = 3;
/// The default of `dma_entry_limit`, which Linux reports only since 5.10.
const USUAL_MAPPINGS: u32 = 65_535;

/// `vfio_iommu_type1_info`, with room for capabilities that hold some 250 ranges.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Info {
    argsz: u32,
    flags: u32,
    page_sizes: u64,
    /// From the start of this struct, or 0.
    first_capability: u32,
    padding: u32,
    capabilities: [u8; 4096],
}

#[derive(FromBytes)]
#[repr(C)]
struct CapabilityHeader {
    id: u16,
    _version: u16,
    next: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct RangeList {
    count: u32,
    _reserved: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct IovaRange {
    first: u64,
    last: u64,
}

/// What the IOMMU can map.
pub(crate) struct IommuInfo {
    /// Its smallest page. The kernel shows none smaller than the processor's.
    pub page_bytes: usize,
    /// Its width, less the MSI window and what the firmware reserves.
    pub iova_ranges: Vec<Range<u64>>,
    pub max_mappings: u32,
}

pub(super) fn iommu_info(container: &VfioContainer) -> io::Result<IommuInfo> {
    let mut info = Info::new_zeroed();
    info.argsz = size_of::<Info>() as u32;
    // SAFETY: `container` keeps its descriptor open. The call takes an `Info`, of which the kernel
    // writes at most `argsz` bytes, and any bytes are an `Info`.
    unsafe {
        let container = BorrowedFd::borrow_raw(container.as_raw_fd());
        ioctl(container, Updater::<VFIO_IOMMU_GET_INFO, _>::new(&mut info))?;
    }
    let unlisted = || io::Error::other("the kernel lists none (Linux does since 5.4)");
    Ok(IommuInfo {
        page_bytes: info.page_bytes(),
        iova_ranges: info.iova_ranges().ok_or_else(unlisted)?,
        max_mappings: info.free_mappings().unwrap_or(USUAL_MAPPINGS),
    })
}

/// `vfio_iommu_type1_dma_map`.
#[repr(C)]
struct DmaMap {
    argsz: u32,
    flags: u32,
    address: u64,
    iova: u64,
    size: u64,
}

/// Lets the card read `len` bytes from the host's `address`, and not write them.
pub(super) fn map_read_only(
    container: &VfioContainer,
    iova: u64,
    address: usize,
    len: usize,
) -> io::Result<()> {
    let mut map = DmaMap {
        argsz: size_of::<DmaMap>() as u32,
        flags: DMA_MAP_FLAG_READ,
        address: address as u64,
        iova,
        size: len as u64,
    };
    // SAFETY: `container` keeps its descriptor open, and the call takes a `DmaMap`. The kernel pins
    // the pages, and the card can change nothing through them.
    unsafe {
        let container = BorrowedFd::borrow_raw(container.as_raw_fd());
        Ok(ioctl(
            container,
            Updater::<VFIO_IOMMU_MAP_DMA, _>::new(&mut map),
        )?)
    }
}

impl Info {
    fn page_bytes(&self) -> usize {
        let smallest = self.page_sizes & self.page_sizes.wrapping_neg();
        (smallest as usize).max(PAGE_BYTES)
    }

    fn iova_ranges(&self) -> Option<Vec<Range<u64>>> {
        let (list, mut rest) = RangeList::read_from_prefix(self.find(CAP_IOVA_RANGE)?).ok()?;
        let next_range = |_| {
            let range;
            (range, rest) = IovaRange::read_from_prefix(rest).ok()?;
            Some(range.first..range.last.saturating_add(1))
        };
        (0..list.count).map(next_range).collect()
    }

    fn free_mappings(&self) -> Option<u32> {
        Some(u32::read_from_prefix(self.find(CAP_DMA_AVAIL)?).ok()?.0)
    }

    /// The bytes after the header of capability `id`.
    fn find(&self, id: u16) -> Option<&[u8]> {
        let (mut previous, mut offset) = (0, self.first_capability);
        while offset > previous {
            let bytes = self.as_bytes().get(offset as usize..)?;
            let (header, body) = CapabilityHeader::read_from_prefix(bytes).ok()?;
            if header.id == id {
                return Some(body);
            }
            (previous, offset) = (offset, header.next);
        }
        None
    }
}

/// The process's locked memory, in bytes.
#[derive(Clone, Copy)]
pub(super) struct LockedMemory {
    limit: Option<u64>,
    locked: u64,
}

impl LockedMemory {
    pub fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kib = status.lines().find_map(|line| {
            let amount = line.strip_prefix("VmLck:")?.strip_suffix("kB")?;
            amount.trim().parse::<u64>().ok()
        });
        Self {
            limit: getrlimit(Resource::Memlock).current,
            locked: kib.unwrap_or(0) * 1024,
        }
    }
}

/// Turns VFIO's refusal to map `requested` bytes into its cause.
pub(super) fn explain(refusal: VfioError, requested: u64, memory: LockedMemory) -> HostError {
    let LockedMemory { limit, locked } = memory;
    let is = |errno: Errno| match refusal {
        VfioError::IommuDmaMap(cause) => cause.errno() == errno.raw_os_error(),
        _ => false,
    };
    match limit {
        Some(limit) if is(Errno::NOMEM) && locked.saturating_add(requested) > limit => {
            HostError::LockedMemoryLimit {
                limit,
                locked,
                requested,
            }
        }
        _ if is(Errno::NOSPC) => HostError::MappingLimit,
        _ => HostError::vfio(format!("map {requested} bytes for DMA"), refusal),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info_with(capabilities: &[&[u8]]) -> Info {
        let (mut info, bytes) = (Info::new_zeroed(), capabilities.concat());
        info.first_capability = 24;
        info.capabilities[..bytes.len()].copy_from_slice(&bytes);
        info
    }

    fn header(id: u16, next: u32) -> Vec<u8> {
        [[id, 1].as_bytes(), next.as_bytes()].concat()
    }

    #[test]
    fn ranges_are_found_behind_other_capabilities() {
        let ranges = [0, 0xfedf_ffff, 0xfef0_0000, u64::MAX];
        let info = info_with(&[
            &header(3, 36),
            65535u32.as_bytes(),
            &header(1, 0),
            [2u32, 0].as_bytes(),
            ranges.as_bytes(),
        ]);
        let expected = vec![0..0xfee0_0000, 0xfef0_0000..u64::MAX];
        assert_eq!(info.iova_ranges(), Some(expected));
        assert_eq!(info.free_mappings(), Some(65535));
    }

    #[test]
    fn the_page_is_the_smallest_that_the_kernel_lists() {
        // VT-d, and an Arm SMMU under kernels with pages of 16 and 64 KiB.
        for (sizes, kib) in [(0x4020_1000, 4), (0x0200_4000, 16), (0x2001_0000, 64)] {
            let mut info = info_with(&[]);
            info.page_sizes = sizes;
            assert_eq!(info.page_bytes(), kib << 10);
        }
    }

    #[test]
    fn a_chain_without_whole_ranges_gives_none() {
        for next in [0, 24, u32::MAX] {
            assert_eq!(info_with(&[&header(3, next)]).iova_ranges(), None);
        }
        let endless = info_with(&[&header(1, 0), u32::MAX.as_bytes()]);
        assert_eq!(endless.iova_ranges(), None);
    }

    #[test]
    fn a_refused_mapping_names_the_limit_that_it_met() {
        let message = |errno: Errno, limit| {
            let refusal = VfioError::IommuDmaMap(io::Error::from(errno).into());
            let locked = 6 << 20;
            explain(refusal, 4 << 20, LockedMemory { limit, locked }).to_string()
        };
        let memlock = message(Errno::NOMEM, Some(8 << 20));
        let sums = "cannot lock 4096 KiB for DMA: with the 6144 KiB locked so far that makes \
                    10240 KiB, and RLIMIT_MEMLOCK is 8192 KiB; raise it with `ulimit -l";
        assert!(memlock.starts_with(sums), "{memlock}");
        assert!(message(Errno::NOSPC, Some(0)).contains("dma_entry_limit"));
        for roomy in [None, Some(10 << 20)] {
            assert!(message(Errno::NOMEM, roomy).contains("os error 12"));
        }
    }
}
