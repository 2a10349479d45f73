//! Scatter/gather lists: the mapping of a buffer for one transfer.
//!
//! A list has an element for each page, which is the most that Windows can give.

use std::{
    collections::{BTreeMap, VecDeque},
    ptr,
    rc::Rc,
    time::Duration,
};

use ribs_wdk_abi::{constants, layout};

use super::{DmaMode, dma::Adapter, domain::Direction};
use crate::{ImageId, Kernel, abi::*, loader::Origin, mm::pages_spanned};

constants! {
    pub(super) u32: DMA_SYNCHRONOUS_CALLBACK, DMA_FAIL_ON_BOUNCE, DeallocateObjectKeepRegisters;
    u32: DMA_ZERO_BUFFERS, DMA_TRANSFER_INFO_VERSION1, DeallocateObject;
    usize: DMA_TRANSFER_CONTEXT_SIZE_V1;
    NTSTATUS: STATUS_CANCELLED;
}

/// The pages that an adapter can have bounced at one time.
const BOUNCE_PAGES: usize = 2048;
/// What Windows keeps for itself in a list's buffer.
const PRIVATE_BYTES: usize = 64;
/// How late a list may be although there is room for it.
const LATENESS: Duration = Duration::from_micros(20);
const STALE: u8 = 0xbd;

const LIST: &str = "scatter/gather list";

// The states of a transfer context, kept in its first word.
const READY: u64 = u64::from_le_bytes(*b"DmaReady");
const PENDING: u64 = u64::from_le_bytes(*b"DmaWaits");
const GRANTED: u64 = u64::from_le_bytes(*b"DmaGiven");
const CANCELLED: u64 = u64::from_le_bytes(*b"DmaAbort");

pub(super) type ListControl =
    unsafe extern "win64" fn(usize, usize, *mut SCATTER_GATHER_LIST, usize);

#[derive(Default)]
pub(super) struct Transfers {
    /// By the address of the list.
    mapped: BTreeMap<usize, Transfer>,
    waiting: VecDeque<Transfer>,
    /// The list whose owner keeps the adapter until `FreeAdapterObject`.
    holder: Option<*mut SCATTER_GATHER_LIST>,
}

impl Transfers {
    pub fn len(&self) -> usize {
        self.mapped.len() + self.waiting.len()
    }

    pub fn cite_first(&self, k: &Kernel) {
        let first = self.mapped.values().chain(&self.waiting).next();
        first.inspect(|transfer| k.cite("mapped at", &transfer.origin));
    }

    fn has_room(&self, mode: DmaMode, transfer: &Transfer) -> bool {
        let pages =
            || self.mapped.values().chain([transfer]).map(|t| t.pieces.len()).sum::<usize>();
        self.holder.is_none() && (mode == DmaMode::Remapped || pages() <= BOUNCE_PAGES)
    }
}

/// What all four routines that make a list ask for.
#[derive(Clone, Copy)]
struct Request {
    device_object: usize,
    transfer_context: *mut u64,
    flags: u32,
    routine: Option<ListControl>,
    context: usize,
    to_device: bool,
    /// The caller's memory for the list, and its size.
    buffer: Option<(*mut SCATTER_GATHER_LIST, u32)>,
    result: *mut *mut SCATTER_GATHER_LIST,
}

struct Transfer {
    request: Request,
    list: *mut SCATTER_GATHER_LIST,
    pieces: Vec<Piece>,
    origin: Origin,
}

impl Transfer {
    fn mdls(&self) -> impl Iterator<Item = *mut MDL> {
        self.pieces.chunk_by(|a, b| a.mdl == b.mdl).map(|pieces| pieces[0].mdl)
    }
}

/// The part of a buffer that is in one page.
struct Piece {
    mdl: *mut MDL,
    memory: *mut u8,
    length: usize,
    bus_address: u64,
    /// What the device reaches: `memory`, or a copy.
    reached: *mut u8,
}

fn list_size(elements: usize) -> usize {
    size_of::<SCATTER_GATHER_LIST>()
        + elements * size_of::<SCATTER_GATHER_ELEMENT>()
        + PRIVATE_BYTES
}

impl Kernel {
    /// Splits part of an MDL chain into pages. `None` if the chain is too short.
    fn pieces(&self, mut mdl: *mut MDL, offset: u64, length: u32) -> Option<Vec<Piece>> {
        let (mut skip, mut left, mut pieces) = (offset as usize, length as usize, Vec::new());
        while left != 0 && !mdl.is_null() {
            let header = self.built_mdl("a DMA routine", mdl);
            let size = header.ByteCount as usize;
            while left != 0 && skip < size {
                let memory = header.virtual_address().wrapping_add(skip);
                let length = left.min(size - skip).min(PAGE_SIZE - memory.addr() % PAGE_SIZE);
                self.probe(memory.addr(), length);
                pieces.push(Piece { mdl, memory, length, bus_address: 0, reached: memory });
                (skip, left) = (skip + length, left - length);
            }
            (skip, mdl) = (skip.saturating_sub(size), header.Next);
        }
        (left == 0).then_some(pieces)
    }

    /// The offset that the older routines express as an address in the first MDL.
    fn offset_in(&self, mdl: *mut MDL, address: usize) -> u64 {
        let header = self.read(mdl);
        let offset = address.wrapping_sub(header.virtual_address().addr()) as u64;
        if offset >= header.ByteCount.into() {
            self.dma_violation("a transfer starts outside its MDL");
        }
        offset
    }

    fn request_list(
        &self,
        adapter: *mut DMA_ADAPTER,
        (mdl, offset, length): (*mut MDL, u64, u32),
        request: Request,
    ) -> NTSTATUS {
        let adapter = self.adapter(adapter);
        let Some(pieces) = self.pieces(mdl, offset, length).filter(|pieces| !pieces.is_empty())
        else {
            self.dma_violation("a transfer is empty, or ends outside its MDLs")
        };
        let has = |flag| request.flags & flag != 0;
        let (synchronous, bounced) =
            (has(DMA_SYNCHRONOUS_CALLBACK), self.hal.dma == DmaMode::Bounced);
        if request.routine.is_none() && (!synchronous || request.result.is_null()) {
            return STATUS_INVALID_PARAMETER;
        }
        if !request.transfer_context.is_null() {
            match self.read(request.transfer_context) {
                READY | GRANTED => {}
                CANCELLED => return STATUS_CANCELLED,
                _ => self.dma_violation("a DMA transfer context is in use, or not initialized"),
            }
        }
        if bounced && has(DMA_FAIL_ON_BOUNCE) {
            return STATUS_NOT_SUPPORTED;
        }
        let size = list_size(pieces.len());
        let mut transfer =
            Transfer { request, list: ptr::null_mut(), pieces, origin: self.origin() };
        let at_once = {
            let transfers = adapter.transfers.borrow();
            transfers.waiting.is_empty() && transfers.has_room(self.hal.dma, &transfer)
        };
        if transfer.pieces.len() > adapter.map_registers || (synchronous && !at_once) {
            return STATUS_INSUFFICIENT_RESOURCES;
        }
        transfer.list = match request.buffer {
            Some((_, room)) if (room as usize) < size => return STATUS_BUFFER_TOO_SMALL,
            _ if self.allocation_fails() => return STATUS_INSUFFICIENT_RESOURCES,
            Some((list, room)) => self.claim_list_buffer(list, room as usize),
            None => self.allocate(LIST, size, self.caller()).cast(),
        };
        self.pin_transfer(&transfer);

        let late = bounced && !synchronous && self.random(0..4) == 0;
        if at_once && !late {
            self.write_optional(request.result, transfer.list);
            self.at_irql(DISPATCH_LEVEL, || self.grant(&adapter, transfer));
        } else {
            self.write_optional(request.transfer_context, PENDING);
            self.pin(request.transfer_context.addr(), "the context of a pending DMA transfer");
            adapter.transfers.borrow_mut().waiting.push_back(transfer);
            self.serve_waiting(adapter);
        }
        STATUS_SUCCESS
    }

    fn claim_list_buffer<T>(&self, list: *mut T, size: usize) -> *mut T {
        self.probe_nonpaged("a scatter/gather list", list.addr(), size);
        if let Some(what) = self.pinned(list.addr()..list.addr() + size) {
            self.dma_violation(format_args!("the buffer for a scatter/gather list holds {what}"));
        }
        list
    }

    fn pin_transfer(&self, transfer: &Transfer) {
        self.pin(transfer.list.addr(), "a scatter/gather list that has not been put");
        for mdl in transfer.mdls() {
            if !transfer.request.to_device {
                self.require_locked_for_writing(mdl);
            }
            self.pin(mdl.addr(), "the description of a DMA transfer");
        }
        for piece in &transfer.pieces {
            self.pin(piece.memory.addr(), "memory that is mapped for DMA");
        }
    }

    fn end_transfer(&self, transfer: Transfer) {
        self.unpin(transfer.list.addr());
        transfer.mdls().for_each(|mdl| self.unpin(mdl.addr()));
        transfer.pieces.iter().for_each(|piece| self.unpin(piece.memory.addr()));
        if transfer.request.buffer.is_none() {
            self.free(LIST, transfer.list);
        }
    }

    /// Grants waiting requests, in order, from a later DPC.
    fn serve_waiting(&self, adapter: Rc<Adapter>) {
        if adapter.transfers.borrow().waiting.is_empty() {
            return;
        }
        self.set_timer("DMA map registers", LATENESS, move |k| {
            let next = || {
                let mut transfers = adapter.transfers.borrow_mut();
                let room = transfers.has_room(k.hal.dma, transfers.waiting.front()?);
                transfers.waiting.pop_front_if(|_| room)
            };
            while let Some(transfer) = next() {
                k.unpin(transfer.request.transfer_context.addr());
                k.grant(&adapter, transfer);
            }
        });
    }

    /// Maps a transfer, writes its list, and tells the driver.
    fn grant(&self, adapter: &Adapter, mut transfer: Transfer) {
        let Transfer { request, list, .. } = transfer;
        let NumberOfElements = transfer.pieces.len() as u32;
        self.write(list, SCATTER_GATHER_LIST { NumberOfElements, ..Default::default() });
        for (index, piece) in transfer.pieces.iter_mut().enumerate() {
            self.map_piece(adapter, piece, &request, transfer.origin.clone());
            let (Address, Length) = (piece.bus_address, piece.length as u32);
            let element = list.wrapping_add(1).cast::<SCATTER_GATHER_ELEMENT>().wrapping_add(index);
            self.write(element, SCATTER_GATHER_ELEMENT { Address, Length, Reserved: 0 });
        }
        self.write_optional(request.transfer_context, GRANTED);
        adapter.transfers.borrow_mut().mapped.insert(list.addr(), transfer);
        match request.routine {
            // SAFETY: the driver gave this routine with this context.
            Some(routine) => self.call("AdapterListControl", routine as usize, || unsafe {
                routine(request.device_object, 0, list, request.context);
            }),
            None => adapter.transfers.borrow_mut().holder = Some(list),
        }
    }

    fn map_piece(&self, adapter: &Adapter, piece: &mut Piece, request: &Request, origin: Origin) {
        if self.hal.dma == DmaMode::Bounced {
            piece.reached = self.allocate("bounce buffer", piece.length, ImageId::KERNEL);
            if request.to_device {
                self.copy(piece.reached, piece.memory, piece.length);
            } else if request.flags & DMA_ZERO_BUFFERS == 0 {
                self.write_bytes(piece.reached, &[STALE; PAGE_SIZE][..piece.length]);
            }
        }
        let direction = if request.to_device { Direction::ToDevice } else { Direction::FromDevice };
        let (mut domain, offset) =
            (adapter.slot.domain.borrow_mut(), piece.memory.addr() % PAGE_SIZE);
        // SAFETY: the buffer is pinned, and a copy is kept, until `put_list` has unmapped it.
        piece.bus_address = unsafe {
            domain.map(piece.reached, piece.length, offset, direction, adapter.width, origin)
        };
    }

    fn put_list(&self, adapter: Rc<Adapter>, list: usize, to_device: Option<bool>) {
        let transfer = adapter.transfers.borrow_mut().mapped.remove(&list);
        let Some(transfer) = transfer else {
            self.dma_violation("a scatter/gather list was put that is not mapped")
        };
        if to_device.is_some_and(|to_device| to_device != transfer.request.to_device) {
            self.dma_violation("a scatter/gather list was put with the wrong direction");
        }
        let origin = self.origin();
        for piece in &transfer.pieces {
            adapter.slot.domain.borrow_mut().unmap(piece.bus_address, origin.clone());
            if piece.reached != piece.memory {
                if !transfer.request.to_device {
                    self.copy(piece.memory, piece.reached, piece.length);
                }
                self.free("bounce buffer", piece.reached);
            }
        }
        self.end_transfer(transfer);
        self.serve_waiting(adapter);
    }
}

pub(super) fn CalculateScatterGatherList(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    mdl: *mut MDL,
    address: usize,
    length: u32,
    size: *mut u32,
    map_registers: *mut u32,
) -> NTSTATUS {
    let pages = match mdl.is_null() {
        true => Some(pages_spanned(address, length as usize)),
        false => k.pieces(mdl, k.offset_in(mdl, address), length).map(|pieces| pieces.len()),
    };
    let Some(pages) = pages else { return STATUS_BUFFER_TOO_SMALL };
    if pages > k.adapter(adapter).map_registers {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    k.write(size, list_size(pages) as u32);
    k.write_optional(map_registers, pages as u32);
    STATUS_SUCCESS
}

pub(super) fn GetDmaTransferInfo(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    mdl: *mut MDL,
    offset: u64,
    length: u32,
    _write_only: BOOLEAN,
    info: *mut u32,
) -> NTSTATUS {
    k.adapter(adapter);
    if k.read(info) != DMA_TRANSFER_INFO_VERSION1 {
        return STATUS_NOT_SUPPORTED;
    }
    let Some(pieces) = k.pieces(mdl, offset, length) else { return STATUS_INVALID_PARAMETER };
    let v1 = DMA_TRANSFER_INFO_V1 {
        MapRegisterCount: pieces.len() as u32,
        ScatterGatherElementCount: pieces.len() as u32,
        ScatterGatherListSize: list_size(pieces.len()) as u32,
    };
    k.write(info.wrapping_byte_add(const { layout("DMA_TRANSFER_INFO.V1").offset }).cast(), v1);
    STATUS_SUCCESS
}

pub(super) fn InitializeDmaTransferContext(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    context: *mut u64,
) -> NTSTATUS {
    k.adapter(adapter);
    k.release_range(context.addr()..context.addr() + 1, "memory that is being initialized");
    k.write(context.cast(), [0_u8; DMA_TRANSFER_CONTEXT_SIZE_V1]);
    k.write(context, READY);
    STATUS_SUCCESS
}

pub(super) fn GetScatterGatherList(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    device_object: usize,
    mdl: *mut MDL,
    address: usize,
    length: u32,
    routine: Option<ListControl>,
    context: usize,
    to_device: BOOLEAN,
) -> NTSTATUS {
    let request = Request::new(device_object, routine, context, to_device);
    k.request_list(adapter, (mdl, k.offset_in(mdl, address), length), request)
}

pub(super) fn BuildScatterGatherList(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    device_object: usize,
    mdl: *mut MDL,
    address: usize,
    length: u32,
    routine: Option<ListControl>,
    context: usize,
    to_device: BOOLEAN,
    list: *mut SCATTER_GATHER_LIST,
    size: u32,
) -> NTSTATUS {
    let request = Request::new(device_object, routine, context, to_device);
    let request = Request { buffer: Some((list, size)), ..request };
    k.request_list(adapter, (mdl, k.offset_in(mdl, address), length), request)
}

pub(super) fn GetScatterGatherListEx(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    device_object: usize,
    transfer_context: *mut u64,
    mdl: *mut MDL,
    offset: u64,
    length: u32,
    flags: u32,
    routine: Option<ListControl>,
    context: usize,
    to_device: BOOLEAN,
    _completion: usize,
    _completion_context: usize,
    result: *mut *mut SCATTER_GATHER_LIST,
) -> NTSTATUS {
    k.probe(transfer_context.addr(), DMA_TRANSFER_CONTEXT_SIZE_V1);
    let request = Request::new(device_object, routine, context, to_device);
    let request = Request { transfer_context, flags, result, ..request };
    k.request_list(adapter, (mdl, offset, length), request)
}

pub(super) fn BuildScatterGatherListEx(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    device_object: usize,
    transfer_context: *mut u64,
    mdl: *mut MDL,
    offset: u64,
    length: u32,
    flags: u32,
    routine: Option<ListControl>,
    context: usize,
    to_device: BOOLEAN,
    list: *mut SCATTER_GATHER_LIST,
    size: u32,
    _completion: usize,
    _completion_context: usize,
    result: *mut *mut SCATTER_GATHER_LIST,
) -> NTSTATUS {
    k.probe(transfer_context.addr(), DMA_TRANSFER_CONTEXT_SIZE_V1);
    let request = Request::new(device_object, routine, context, to_device);
    let request =
        Request { transfer_context, flags, result, buffer: Some((list, size)), ..request };
    k.request_list(adapter, (mdl, offset, length), request)
}

pub(super) fn PutScatterGatherList(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    list: *mut SCATTER_GATHER_LIST,
    to_device: BOOLEAN,
) {
    k.put_list(k.adapter(adapter), list.addr(), Some(to_device != 0));
}

pub(super) fn CancelAdapterChannel(
    k: &Kernel,
    adapter: *mut DMA_ADAPTER,
    _device_object: usize,
    context: *mut u64,
) -> BOOLEAN {
    let adapter = k.adapter(adapter);
    if k.read(context) == GRANTED {
        return false.into();
    }
    k.write(context, CANCELLED);
    let transfer = {
        let waiting = &mut adapter.transfers.borrow_mut().waiting;
        let index =
            waiting.iter().position(|transfer| transfer.request.transfer_context == context);
        index.and_then(|index| waiting.remove(index))
    };
    if let Some(transfer) = transfer {
        k.unpin(context.addr());
        k.end_transfer(transfer);
        k.serve_waiting(adapter);
    }
    true.into()
}

pub(super) fn FreeAdapterObject(k: &Kernel, adapter: *mut DMA_ADAPTER, action: u32) {
    if action != DeallocateObject && action != DeallocateObjectKeepRegisters {
        return;
    }
    let adapter = k.adapter(adapter);
    let holder = adapter.transfers.borrow_mut().holder.take();
    match holder {
        None => k.dma_violation("an adapter object was freed that was not allocated"),
        Some(list) if action == DeallocateObject => k.put_list(adapter, list.addr(), None),
        Some(_) => k.serve_waiting(adapter),
    }
}

impl Request {
    fn new(
        device_object: usize,
        routine: Option<ListControl>,
        context: usize,
        to_device: BOOLEAN,
    ) -> Self {
        Self {
            device_object,
            transfer_context: ptr::null_mut(),
            flags: 0,
            routine,
            context,
            to_device: to_device != 0,
            buffer: None,
            result: ptr::null_mut(),
        }
    }
}
