//! DMA adapters and common buffers.

use std::{cell::RefCell, collections::BTreeMap, ptr, rc::Rc};

use ribs_wdk_abi::{constants, layout};

use super::{Slot, domain::Direction, scatter::*};
use crate::{Export, Kernel, abi::*, mm::pages_spanned};

pub(super) const EXPORTS: &[Export] = exports![IoGetDmaAdapter];

constants! { pub(crate) u32: DEVICE_DESCRIPTION_VERSION3; }

/// The most pages in one transfer, whatever the driver asks for.
const MAX_MAP_REGISTERS: usize = 512;

const ADAPTER: &str = "DMA adapter";
const COMMON_BUFFER: &str = "common buffer";

/// How the device reaches the buffer of a scatter/gather list. It always reaches common buffers
/// directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DmaMode {
    /// Through an IOMMU. A list is built at once.
    #[default]
    Remapped,
    /// Through a copy, as under Driver Verifier. The copy is made when the list is built, or
    /// brought back when it is put. Map registers can run out, and a list may come late.
    Bounced,
}

pub(super) struct Adapter {
    pub slot: Rc<Slot>,
    /// The bits of address that the device drives.
    pub width: u32,
    /// The most pages in one transfer.
    pub map_registers: usize,
    /// Each one's bus address and length, by virtual address.
    common_buffers: RefCell<BTreeMap<usize, (u64, u32)>>,
    pub transfers: RefCell<Transfers>,
}

/// Pairs the offsets of members of `DMA_OPERATIONS` with the functions of the same names.
macro_rules! operations {
    ($($name:ident: $irql:expr,)+) => {
        [$((
            const { layout(concat!("DMA_OPERATIONS.", stringify!($name))).offset },
            entry_point!($name: $irql),
        )),+]
    };
}

impl Kernel {
    pub(super) fn adapter(&self, adapter: *mut DMA_ADAPTER) -> Rc<Adapter> {
        let found = self.hal.adapters.borrow().get(&adapter.addr()).cloned();
        found.unwrap_or_else(|| self.dma_violation("a DMA adapter was used that does not exist"))
    }

    pub(super) fn dma_violation(&self, rule: impl std::fmt::Display) -> ! {
        self.bug_check(DRIVER_VERIFIER_DMA_VIOLATION, rule)
    }

    /// Fills in a `DMA_OPERATIONS` of `size` bytes.
    fn write_operations(&self, table: *mut u8, size: usize) {
        let operations = operations! {
            PutDmaAdapter: PASSIVE_LEVEL..=DISPATCH_LEVEL,
            AllocateCommonBuffer: PASSIVE_LEVEL..=PASSIVE_LEVEL,
            AllocateCommonBufferEx: PASSIVE_LEVEL..=PASSIVE_LEVEL,
            FreeCommonBuffer: PASSIVE_LEVEL..=PASSIVE_LEVEL,
            CalculateScatterGatherList: PASSIVE_LEVEL..=HIGH_LEVEL,
            GetDmaTransferInfo: PASSIVE_LEVEL..=DISPATCH_LEVEL,
            InitializeDmaTransferContext: PASSIVE_LEVEL..=DISPATCH_LEVEL,
            GetScatterGatherList: DISPATCH_LEVEL..=DISPATCH_LEVEL,
            GetScatterGatherListEx: PASSIVE_LEVEL..=DISPATCH_LEVEL,
            BuildScatterGatherList: DISPATCH_LEVEL..=DISPATCH_LEVEL,
            BuildScatterGatherListEx: DISPATCH_LEVEL..=DISPATCH_LEVEL,
            PutScatterGatherList: DISPATCH_LEVEL..=DISPATCH_LEVEL,
            CancelAdapterChannel: PASSIVE_LEVEL..=DISPATCH_LEVEL,
            FreeAdapterObject: PASSIVE_LEVEL..=DISPATCH_LEVEL,
        };
        self.write(table.cast(), size as u32);
        for offset in (size_of::<usize>()..size).step_by(size_of::<usize>()) {
            let operation = operations.iter().find(|&&(member, _)| member == offset);
            let address = operation.map_or(entry_point!(other_operation), |&(_, address)| address);
            self.write(table.wrapping_add(offset).cast(), address);
        }
    }
}

fn other_operation(k: &Kernel) {
    k.violation("the simulated kernel does not provide this member of DMA_OPERATIONS");
}

pub(crate) fn IoGetDmaAdapter(
    k: &Kernel,
    device_object: usize,
    description: *const DEVICE_DESCRIPTION,
    map_registers: *mut u32,
) -> *mut DMA_ADAPTER {
    let Some(slot) = k.slot_of(device_object) else {
        k.dma_violation("IoGetDmaAdapter was not given the PDO of a PCI device")
    };
    // Older versions end before the address width.
    let version = k.read(description.cast::<u32>());
    let (known, table_size) = match version {
        ..DEVICE_DESCRIPTION_VERSION3 => (
            std::mem::offset_of!(DEVICE_DESCRIPTION, DmaAddressWidth),
            const { layout("DMA_OPERATIONS.GetDmaAdapterInfo").offset },
        ),
        DEVICE_DESCRIPTION_VERSION3 => {
            (size_of::<DEVICE_DESCRIPTION>(), const { layout("DMA_OPERATIONS").size })
        }
        _ => return ptr::null_mut(),
    };
    let mut device = DEVICE_DESCRIPTION::default();
    k.copy((&raw mut device).cast(), description.cast(), known);
    if device.Master == 0 || device.ScatterGather == 0 {
        k.dma_violation("the simulated kernel has adapters only for scatter/gather bus masters");
    }
    let width = match version {
        DEVICE_DESCRIPTION_VERSION3 => device.DmaAddressWidth,
        _ if device.Dma64BitAddresses != 0 => 64,
        _ => 32,
    };
    if !(32..=64).contains(&width) || device.Reserved1 != 0 || k.allocation_fails() {
        return ptr::null_mut();
    }

    let address = k.allocate(ADAPTER, size_of::<DMA_ADAPTER>() + table_size, k.caller());
    let DmaOperations = address.wrapping_add(size_of::<DMA_ADAPTER>());
    k.write_operations(DmaOperations, table_size);
    let (address, Size) = (address.cast(), size_of::<DMA_ADAPTER>() as u16);
    k.write(address, DMA_ADAPTER { Version: 1, Size, DmaOperations });
    let pages = pages_spanned(PAGE_SIZE - 1, device.MaximumLength as usize).min(MAX_MAP_REGISTERS);
    k.write(map_registers, pages as u32);
    let adapter = Adapter {
        slot,
        width,
        map_registers: pages,
        common_buffers: RefCell::default(),
        transfers: RefCell::default(),
    };
    k.hal.adapters.borrow_mut().insert(address.addr(), Rc::new(adapter));
    address
}

pub(super) fn PutDmaAdapter(k: &Kernel, address: *mut DMA_ADAPTER) {
    let adapter = k.adapter(address);
    let (buffers, lists) =
        (adapter.common_buffers.borrow().len(), adapter.transfers.borrow().len());
    if buffers + lists != 0 {
        adapter
            .common_buffers
            .borrow()
            .keys()
            .take(1)
            .for_each(|&buffer| k.cite_allocation(buffer));
        adapter.transfers.borrow().cite_first(k);
        k.dma_violation(format_args!(
            "a DMA adapter was put with {buffers} common buffers and {lists} scatter/gather lists"
        ));
    }
    k.hal.adapters.borrow_mut().remove(&address.addr());
    k.free(ADAPTER, address);
}

pub(super) fn AllocateCommonBuffer(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    length: u32,
    bus_address: *mut u64,
    cached: BOOLEAN,
) -> *mut u8 {
    AllocateCommonBufferEx(k, adapter, ptr::null(), length, bus_address, cached, 0)
}

pub(super) fn AllocateCommonBufferEx(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    highest: *const u64,
    length: u32,
    bus_address: *mut u64,
    _cached: BOOLEAN,
    _node: u32,
) -> *mut u8 {
    let adapter = k.adapter(adapter);
    if length == 0 {
        k.dma_violation("a common buffer of zero bytes");
    }
    let highest = if highest.is_null() { u64::MAX } else { k.read(highest) };
    let width =
        adapter.width.min(highest.trailing_ones().max(highest.checked_ilog2().unwrap_or(0)));
    if width < 32 {
        return ptr::null_mut();
    }
    let memory = k.try_allocate_pages(COMMON_BUFFER, length as usize);
    if !memory.is_null() {
        let domain = &adapter.slot.domain;
        // SAFETY: only `FreeCommonBuffer` frees this kind of block, after it has unmapped it.
        let bus = unsafe {
            domain.borrow_mut().map(memory, length as usize, 0, Direction::Both, width, k.origin())
        };
        adapter.common_buffers.borrow_mut().insert(memory.addr(), (bus, length));
        k.write(bus_address, bus);
    }
    memory
}

pub(super) fn FreeCommonBuffer(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    length: u32,
    bus_address: u64,
    memory: *mut u8,
    _cached: BOOLEAN,
) {
    let adapter = k.adapter(adapter);
    if adapter.common_buffers.borrow_mut().remove(&memory.addr()) != Some((bus_address, length)) {
        k.dma_violation(
            "FreeCommonBuffer was not given the addresses and length of a common buffer",
        );
    }
    adapter.slot.domain.borrow_mut().unmap(bus_address, k.origin());
    k.free(COMMON_BUFFER, memory);
}
