//! A [`Function`], on a VFIO container with one device in it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX;
use vfio_ioctls::{VfioContainer, VfioDevice};
use vmm_sys_util::eventfd::EventFd;

use super::bar::MappedBar;
use super::interrupts::Vector;
use super::iommu::{self, IommuInfo, LockedMemory};
use crate::error::{Error, HostError, Result};
use crate::host::PciFunction;
use crate::pci::bar::Bar;
use crate::pci::function::{Function, VECTORS};
use crate::pci_address::PciAddress;

/// A function bound to `vfio-pci`, with an IOMMU domain of its own.
///
/// Once this and every [`MappedBar`] of it are dropped, or the process dies, the kernel stops the
/// function's DMA and unpins its memory.
pub(crate) struct VfioFunction {
    address: PciAddress,
    numa_node: Option<u32>,
    /// The configuration space in sysfs, which this kernel's `vfio-pci` does not filter.
    real_config: PathBuf,
    device: VfioDevice,
    /// The device's file again, for the reads and writes whose errors vfio-ioctls only logs.
    ///
    /// It closes after `device`, whose `Drop` panics if the function has left sysfs: the kernel
    /// holds back an unplugged function's removal for as long as its file is open.
    file: File,
    container: Arc<VfioContainer>,
    iommu_info: IommuInfo,
    vectors: Vec<Vector>,
}

impl VfioFunction {
    pub fn open(found: &PciFunction) -> Result<Self, HostError> {
        let (address, group) = (found.address, found.vfio_group()?);
        let explain = |refusal| found.explain(group, refusal);
        let container = Arc::new(VfioContainer::new(None).map_err(explain)?);
        let device = VfioDevice::new(&found.folder, container.clone(), false).map_err(explain)?;

        // SAFETY: `device` keeps its descriptor open until after this statement.
        let file = unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) }
            .try_clone_to_owned()
            .map_err(|cause| HostError::system(format!("open {address}"), cause))?;
        let iommu_info = iommu::iommu_info(&container)
            .map_err(|cause| HostError::system("read the IOMMU's address ranges", cause))?;
        let vectors = (0..VECTORS)
            .map(|_| Vector::new())
            .collect::<io::Result<_>>()
            .map_err(|cause| HostError::system("create an eventfd", cause))?;
        Ok(Self {
            address,
            numa_node: found.numa_node,
            real_config: found.folder.join("config"),
            device,
            file: file.into(),
            container,
            iommu_info,
            vectors,
        })
    }

    fn config_position(&self, offset: u16) -> u64 {
        self.device.get_region_offset(VFIO_PCI_CONFIG_REGION_INDEX) + u64::from(offset)
    }

    fn failed(&self, action: String, cause: io::Error) -> Error {
        HostError::system(format!("{action} of {}", self.address), cause).into()
    }
}

impl Function for VfioFunction {
    fn name(&self) -> String {
        self.address.to_string()
    }

    fn read_config(&self, offset: u16, data: &mut [u8]) -> Result<()> {
        self.file
            .read_exact_at(data, self.config_position(offset))
            .map_err(|cause| self.failed(format!("read config register {offset:#x}"), cause))
    }

    fn write_config(&self, offset: u16, data: &[u8]) -> Result<()> {
        self.file
            .write_all_at(data, self.config_position(offset))
            .map_err(|cause| self.failed(format!("write config register {offset:#x}"), cause))
    }

    fn read_real_config(&self, offset: u16, data: &mut [u8]) -> bool {
        let file = File::open(&self.real_config);
        file.is_ok_and(|file| file.read_exact_at(data, offset.into()).is_ok())
    }

    fn write_real_config(&self, offset: u16, data: &[u8]) -> bool {
        let file = File::options().write(true).open(&self.real_config);
        file.is_ok_and(|file| file.write_all_at(data, offset.into()).is_ok())
    }

    fn map_bar(&self, index: u8) -> Result<Bar> {
        let offset = self.device.get_region_offset(index.into());
        let bar = match usize::try_from(self.device.get_region_size(index.into())) {
            Ok(0) => Err(io::Error::other("the host gave it no address space")),
            Ok(len) => MappedBar::map(&self.file, offset, len),
            Err(too_large) => Err(io::Error::other(too_large)),
        };
        bar.map(Bar::Mapped)
            .map_err(|cause| self.failed(format!("map BAR {index}"), cause))
    }

    fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    fn page_bytes(&self) -> usize {
        self.iommu_info.page_bytes
    }

    fn iova_ranges(&self) -> Vec<Range<u64>> {
        self.iommu_info.iova_ranges.clone()
    }

    fn max_mappings(&self) -> u32 {
        self.iommu_info.max_mappings
    }

    unsafe fn map_dma(&self, iova: u64, memory: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller keeps `memory` mapped until it is unmapped here, and knows that the
        // card may read and write it until then.
        unsafe { self.container.vfio_dma_map(iova, len, memory.as_ptr()) }
            .map_err(|refusal| iommu::explain(refusal, len as u64, LockedMemory::now()).into())
    }

    unsafe fn map_dma_read_only(&self, iova: u64, memory: NonNull<u8>, len: usize) -> bool {
        iommu::map_read_only(&self.container, iova, memory.addr().get(), len).is_ok()
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        self.container.vfio_dma_unmap(iova, len).map_err(|refusal| {
            HostError::vfio(format!("unmap {len} bytes at IOVA {iova:#x}"), refusal).into()
        })
    }

    fn enable_interrupts(&self) -> Result<()> {
        let eventfds = self.vectors.iter().map(as_vmm_eventfd);
        let eventfds = eventfds
            .collect::<io::Result<Vec<_>>>()
            .map_err(|cause| self.failed("route the interrupts".into(), cause))?;
        let refusal = HostError::NoMsix {
            address: self.address,
            vectors: VECTORS,
        };
        // A reset behind the kernel's back empties the MSI-X table, and only enabling it afresh
        // fills it again. Disabling fails, harmlessly, if it was not enabled.
        let _ = self.device.disable_msix();
        let enabled = self.device.enable_msix(eventfds.iter().collect());
        enabled.map_err(|_| refusal.into())
    }

    fn wait(&self, vector: usize, timeout: Duration) -> bool {
        self.vectors[vector].wait(timeout)
    }

    fn wake(&self, vector: usize) {
        self.vectors[vector].fire();
    }
}

impl Drop for VfioFunction {
    fn drop(&mut self) {
        // Closing the file would do it too, but a `MappedBar` may keep that open.
        let _ = self.device.disable_msix();
    }
}

/// The same eventfd, in the type that vfio-ioctls asks for.
fn as_vmm_eventfd(vector: &Vector) -> io::Result<EventFd> {
    let eventfd = vector.as_fd().try_clone_to_owned()?;
    // SAFETY: the descriptor is an open eventfd, and `into_raw_fd` gives up its ownership.
    Ok(unsafe { EventFd::from_raw_fd(eventfd.into_raw_fd()) })
}
