//! The messages of vfio-user 0.0 (`docs/interop/vfio-user.rst` in QEMU), in the host's byte order.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::socket::MAX_DESCRIPTORS;

/// The most bytes that one region access may move.
pub const MAX_TRANSFER: usize = 4096;
/// The longest body that is read at all.
pub const MAX_BODY: usize = size_of::<RegionAccess>() + MAX_TRANSFER;

/// What follows [`Version`] in our reply.
///
/// `write_multiple` is left out: QEMU merges writes only once a thousand are queued, so it would
/// not shorten a doorbell.
pub fn capabilities() -> String {
    let limits = format!(r#""max_msg_fds":{MAX_DESCRIPTORS},"max_data_xfer_size":{MAX_TRANSFER}"#);
    format!("{{\"capabilities\":{{{limits}}}}}\0")
}

pub mod command {
    pub const VERSION: u16 = 1;
    pub const DMA_MAP: u16 = 2;
    pub const DMA_UNMAP: u16 = 3;
    pub const DEVICE_GET_INFO: u16 = 4;
    pub const DEVICE_GET_REGION_INFO: u16 = 5;
    pub const DEVICE_GET_IRQ_INFO: u16 = 7;
    pub const DEVICE_SET_IRQS: u16 = 8;
    pub const REGION_READ: u16 = 9;
    pub const REGION_WRITE: u16 = 10;
    pub const DEVICE_RESET: u16 = 13;
}

/// Region indices, as `vfio-pci` numbers them. The ROM and VGA regions are empty.
pub mod region {
    pub const BAR0: u32 = 0;
    pub const BAR5: u32 = 5;
    pub const CONFIG: u32 = 7;
    pub const COUNT: u32 = 9;
}

/// Interrupt indices, as `vfio-pci` numbers them. MSI and the release request have no vectors.
pub mod irq {
    pub const INTX: u32 = 0;
    pub const MSIX: u32 = 2;
    pub const ERROR: u32 = 3;
    pub const COUNT: u32 = 5;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub id: u16,
    pub command: u16,
    /// Of the whole message, this header included.
    pub size: u32,
    pub flags: u32,
    pub errno: u32,
}

impl Header {
    pub const TYPE: u32 = 0xf;
    pub const TYPE_COMMAND: u32 = 0;
    pub const TYPE_REPLY: u32 = 1;
    pub const NO_REPLY: u32 = 1 << 4;
    pub const ERROR: u32 = 1 << 5;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Version {
    pub major: u16,
    pub minor: u16,
}

impl Version {
    pub const OURS: Self = Self { major: 0, minor: 0 };
}

#[derive(FromBytes)]
#[repr(C)]
pub struct DmaMap {
    _argsz: u32,
    pub flags: u32,
    /// Into the file that comes with the message.
    pub offset: u64,
    pub iova: u64,
    pub size: u64,
}

impl DmaMap {
    pub const WRITE: u32 = 1 << 1;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DmaUnmap {
    pub argsz: u32,
    pub flags: u32,
    pub iova: u64,
    pub size: u64,
}

impl DmaUnmap {
    pub const RANGE: u32 = 0;
    pub const ALL: u32 = 1 << 1;
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct DeviceInfo {
    pub argsz: u32,
    pub flags: u32,
    pub regions: u32,
    pub irqs: u32,
}

impl DeviceInfo {
    pub const RESET: u32 = 1 << 0;
    pub const PCI: u32 = 1 << 1;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionInfo {
    pub argsz: u32,
    pub flags: u32,
    pub index: u32,
    pub capability_offset: u32,
    pub size: u64,
    pub mmap_offset: u64,
}

impl RegionInfo {
    pub const READ: u32 = 1 << 0;
    pub const WRITE: u32 = 1 << 1;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IrqInfo {
    pub argsz: u32,
    pub flags: u32,
    pub index: u32,
    pub count: u32,
}

impl IrqInfo {
    pub const EVENTFD: u32 = 1 << 0;
}

#[derive(FromBytes)]
#[repr(C)]
pub struct SetIrqs {
    _argsz: u32,
    pub flags: u32,
    pub index: u32,
    pub start: u32,
    pub count: u32,
}

impl SetIrqs {
    const DATA_NONE: u32 = 1 << 0;
    const DATA_EVENTFD: u32 = 1 << 2;
    const ACTION_TRIGGER: u32 = 1 << 5;

    /// Gives the vectors the message's eventfds, or takes theirs away if it carries none.
    pub const ASSIGN: u32 = Self::ACTION_TRIGGER | Self::DATA_EVENTFD;
    /// Raises the vectors, or with a count of 0 disables them all.
    pub const TRIGGER: u32 = Self::ACTION_TRIGGER | Self::DATA_NONE;
}

/// Starts a read or a write, and its reply. The data follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionAccess {
    pub offset: u64,
    pub region: u32,
    pub count: u32,
}
