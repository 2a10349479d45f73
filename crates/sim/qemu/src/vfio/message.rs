//! The messages of the vfio-user protocol, version 0.0. They are in the host's byte order.

use zerocopy::{FromBytes, Immutable, IntoBytes};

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

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub id: u16,
    pub command: u16,
    /// With the header's own.
    pub size: u32,
    pub flags: u32,
    pub error: u32,
}

impl Header {
    pub const REPLY: u32 = 1;
    pub const NO_REPLY: u32 = 1 << 4;
    pub const ERROR: u32 = 1 << 5;

    pub fn body_size(&self) -> u64 {
        self.size.wrapping_sub(size_of::<Self>() as u32).into()
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DmaMap {
    pub argsz: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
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
    pub address: u64,
    pub size: u64,
}

impl DmaUnmap {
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
    /// It can be reset, and has PCI's regions and kinds of interrupt.
    pub const PCI: Self = Self { argsz: size_of::<Self>() as u32, flags: 3, regions: 9, irqs: 5 };
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionInfo {
    pub argsz: u32,
    pub flags: u32,
    /// A BAR's, or [`Self::CONFIG`].
    pub index: u32,
    pub capability_offset: u32,
    pub size: u64,
    pub offset: u64,
}

impl RegionInfo {
    pub const CONFIG: u32 = 7;
    pub const READ_WRITE: u32 = 3;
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
    pub const INTX: u32 = 0;
    pub const MSI: u32 = 1;
    pub const MSI_X: u32 = 2;
    pub const ERROR: u32 = 3;

    pub const EVENTFD: u32 = 1;
    pub const MASKABLE: u32 = 1 << 1;
    pub const AUTOMASKED: u32 = 1 << 2;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SetIrqs {
    pub argsz: u32,
    pub flags: u32,
    pub index: u32,
    pub start: u32,
    pub count: u32,
}

impl SetIrqs {
    // Each is an action, and the kind of data that comes with it.
    pub const MASK: u32 = 1 << 3 | 1;
    pub const UNMASK: u32 = 1 << 4 | 1;
    pub const DISABLE: u32 = 1 << 5 | 1;
    pub const CONNECT: u32 = 1 << 5 | 1 << 2;
}

/// Data follows in a write, and in the reply to a read.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionAccess {
    pub offset: u64,
    pub region: u32,
    pub count: u32,
}
