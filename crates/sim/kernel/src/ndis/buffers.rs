//! NET_BUFFER_LISTs and MDLs that a miniport allocates, and the reading of any NET_BUFFER.

use ribs_sim_base::buffers;

use super::{abi::*, broken, read_object, require};
use crate::{Export, Kernel, abi::MDL, mm::COPY_STEP};

pub(super) const EXPORTS: &[Export] = exports![
    NdisAllocateMdl,
    NdisAllocateNetBufferAndNetBufferList,
    NdisAllocateNetBufferListPool,
    NdisFreeMdl,
    NdisFreeNetBufferList,
    NdisFreeNetBufferListPool,
];

const POOL: &str = "NET_BUFFER_LIST pool";
const LIST: &str = "NET_BUFFER_LIST";

/// What `NdisAllocateNetBufferAndNetBufferList` makes.
#[repr(C)]
struct ListAndBuffer(NET_BUFFER_LIST, NET_BUFFER);

/// The MDL that holds byte `offset` of a chain, and the offset within it.
fn seek(k: &Kernel, mut mdl: *mut MDL, mut offset: u32) -> (*mut MDL, u32) {
    while !mdl.is_null() {
        let MDL { Next, ByteCount, .. } = k.read(mdl);
        if offset < ByteCount || Next.is_null() {
            break;
        }
        (mdl, offset) = (Next, offset - ByteCount);
    }
    (mdl, offset)
}

pub(super) fn net_buffer(
    k: &Kernel,
    MdlChain: *mut MDL,
    DataOffset: u32,
    DataLength: u32,
) -> NET_BUFFER {
    let (CurrentMdl, CurrentMdlOffset) = seek(k, MdlChain, DataOffset);
    NET_BUFFER {
        CurrentMdl,
        CurrentMdlOffset,
        DataLength,
        MdlChain,
        DataOffset,
        ..Default::default()
    }
}

/// Shows `look` each piece of the data of a NET_BUFFER, whose members must agree with each other.
fn each_piece(k: &Kernel, buffer: &NET_BUFFER, mut look: impl FnMut(&[u8])) {
    let (mut mdl, mut offset) = (buffer.CurrentMdl, buffer.CurrentMdlOffset);
    let agree = seek(k, buffer.MdlChain, buffer.DataOffset) == seek(k, mdl, offset);
    require(k, agree, "a NET_BUFFER's DataOffset and CurrentMdlOffset disagree");
    let mut missing = buffer.DataLength as usize;
    while missing > 0 {
        require(k, !mdl.is_null(), "a NET_BUFFER is longer than its MDLs");
        let header = k.read(mdl);
        let length = (header.ByteCount.saturating_sub(offset) as usize).min(missing);
        k.with_bytes(header.virtual_address().wrapping_add(offset as usize), length, &mut look);
        missing -= length;
        (mdl, offset) = (header.Next, offset.saturating_sub(header.ByteCount));
    }
}

pub(super) fn data(k: &Kernel, buffer: &NET_BUFFER) -> Vec<u8> {
    // The length has not been checked yet.
    let mut bytes = buffers::take((buffer.DataLength as usize).min(buffers::CAPACITY));
    each_piece(k, buffer, |piece| {
        piece.chunks(COPY_STEP).for_each(|part| bytes.extend_from_slice(part));
    });
    bytes
}

pub(super) fn holds(k: &Kernel, buffer: &NET_BUFFER, bytes: &[u8]) -> bool {
    let mut rest = Some(bytes);
    each_piece(k, buffer, |piece| rest = rest.and_then(|rest| rest.strip_prefix(piece)));
    rest.is_some_and(<[u8]>::is_empty)
}

/// The lists of a chain, which must not be empty or lead back into itself.
pub(super) fn chain(k: &Kernel, first: *mut NET_BUFFER_LIST) -> Vec<*mut NET_BUFFER_LIST> {
    const LONGEST: usize = 1 << 16;
    let next =
        |&list: &*mut NET_BUFFER_LIST| Some(k.read(list).Next).filter(|next| !next.is_null());
    let lists: Vec<_> = std::iter::successors(Some(first), next).take(LONGEST).collect();
    require(k, lists.len() < LONGEST, "a chain of NET_BUFFER_LISTs has no end");
    lists
}

/// Makes a chain of `lists`, and returns the first.
pub(super) fn link(k: &Kernel, lists: &[*mut NET_BUFFER_LIST]) -> *mut NET_BUFFER_LIST {
    lists.iter().rfold(std::ptr::null_mut(), |next, &list| {
        k.update(list, |list| list.Next = next);
        list
    })
}

fn NdisAllocateNetBufferListPool(
    k: &Kernel,
    owner: NDIS_HANDLE,
    parameters: *const NET_BUFFER_LIST_POOL_PARAMETERS,
) -> NDIS_HANDLE {
    let wanted = header!(
        NDIS_OBJECT_TYPE_DEFAULT,
        NET_BUFFER_LIST_POOL_PARAMETERS_REVISION_1,
        NDIS_SIZEOF_NET_BUFFER_LIST_POOL_PARAMETERS_REVISION_1
    );
    let parameters = read_object(k, parameters, wanted);
    let plain = parameters.fAllocateNetBuffer != 0 && parameters.DataSize == 0;
    require(k, plain, "only pools with fAllocateNetBuffer and no DataSize are simulated");
    if k.allocation_fails() {
        return 0;
    }
    let pool = k.allocate(POOL, size_of::<NDIS_HANDLE>(), k.caller()).addr();
    k.ndis.pools.borrow_mut().insert(pool, 0);
    k.ndis.holdings.borrow_mut().insert(pool, (POOL, owner));
    pool
}

fn NdisFreeNetBufferListPool(k: &Kernel, pool: *mut u8) {
    let lists = k.ndis.pools.borrow_mut().remove(&pool.addr());
    if let Some(lists @ 1..) = lists {
        broken(k, format!("a pool was freed before {lists} of its NET_BUFFER_LISTs"));
    }
    k.ndis.holdings.borrow_mut().remove(&pool.addr());
    k.free(POOL, pool);
}

fn NdisAllocateNetBufferAndNetBufferList(
    k: &Kernel,
    NdisPoolHandle: NDIS_HANDLE,
    context_size: u16,
    context_back_fill: u16,
    mdl: *mut MDL,
    offset: u32,
    length: usize,
) -> *mut NET_BUFFER_LIST {
    let known = k.ndis.pools.borrow().contains_key(&NdisPoolHandle);
    require(k, known, "the handle is not that of a NET_BUFFER_LIST pool");
    require(k, context_size | context_back_fill == 0, "list contexts are not simulated");
    if k.allocation_fails() {
        return std::ptr::null_mut();
    }
    k.ndis.pools.borrow_mut().entry(NdisPoolHandle).and_modify(|lists| *lists += 1);
    let buffer = NET_BUFFER { NdisPoolHandle, ..net_buffer(k, mdl, offset, length as u32) };
    let list = k.allocate(LIST, size_of::<ListAndBuffer>(), k.caller()).cast::<NET_BUFFER_LIST>();
    let FirstNetBuffer = list.wrapping_add(1).cast();
    let header = NET_BUFFER_LIST { FirstNetBuffer, NdisPoolHandle, ..Default::default() };
    k.write(list.cast(), ListAndBuffer(header, buffer));
    list
}

fn NdisFreeNetBufferList(k: &Kernel, list: *mut NET_BUFFER_LIST) {
    let pool = k.read(list).NdisPoolHandle;
    k.free(LIST, list);
    k.ndis.pools.borrow_mut().entry(pool).and_modify(|lists| *lists -= 1);
}

fn NdisAllocateMdl(k: &Kernel, owner: NDIS_HANDLE, address: *mut u8, length: u32) -> *mut MDL {
    if k.allocation_fails() {
        return std::ptr::null_mut();
    }
    let mdl = k.allocate_mdl(address, length, k.caller());
    k.ndis.holdings.borrow_mut().insert(mdl.addr(), ("MDL", owner));
    mdl
}

fn NdisFreeMdl(k: &Kernel, mdl: *mut MDL) {
    k.ndis.holdings.borrow_mut().remove(&mdl.addr());
    k.free_mdl(mdl);
}
