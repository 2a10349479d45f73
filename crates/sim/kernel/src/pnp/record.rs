//! C structures as bytes, for those whose unions and trailing arrays no Rust type mirrors. Each
//! member lies where the figures put it.

use ribs_wdk_abi::Layout;

use crate::{
    ImageId, Kernel,
    mm::{Block, POOL},
};

/// A zeroed structure with the given members set.
macro_rules! record {
    ($ty:literal { $($member:literal: $value:expr),* $(,)? }) => {{
        let mut bytes = vec![0_u8; const { ribs_wdk_abi::layout($ty).size }];
        $($crate::pnp::record::put(&mut bytes, figure!($ty, $member), $value as u64);)*
        bytes
    }};
}

/// Reads a member of the structure at the start of `bytes`; `None` if they end too soon.
macro_rules! member {
    ($bytes:expr, $ty:literal, $member:literal) => {
        $crate::pnp::record::get($bytes, figure!($ty, $member))
    };
}

macro_rules! figure {
    ($ty:literal, $member:literal) => {
        const { ribs_wdk_abi::layout(concat!($ty, ".", $member)) }
    };
}

pub(super) fn put(bytes: &mut [u8], member: Layout, value: u64) {
    bytes[member.offset..][..member.size].copy_from_slice(&value.to_le_bytes()[..member.size]);
}

pub(super) fn get(bytes: &[u8], member: Layout) -> Option<u64> {
    let bytes = bytes.get(member.offset..)?.get(..member.size)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// Puts `tail` in place of the array that ends `head`.
pub(super) fn with_array(mut head: Vec<u8>, array: Layout, tail: &[u8]) -> Vec<u8> {
    head.truncate(array.offset);
    head.extend(tail);
    head
}

/// Copies `bytes` to pool that its receiver frees.
pub(super) fn give(k: &Kernel, bytes: &[u8]) -> *mut u8 {
    let block = k.allocate_pool(bytes.len(), *b"Pnp ", ImageId::KERNEL);
    k.write_bytes(block, bytes);
    block
}

/// The contents of a pool block that was handed over, which is freed. `None` for null.
pub(super) fn take(k: &Kernel, address: usize) -> Option<Vec<u8>> {
    let block = Some(address as *mut u8).filter(|block| !block.is_null())?;
    let Block { size, .. } = k.expect_block(POOL, block);
    let bytes = k.read_bytes(block, size);
    k.free_pool(block);
    Some(bytes)
}
