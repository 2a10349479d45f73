//! A child's lists of hardware IDs and compatible IDs.

use alloc::vec::Vec;
use core::fmt::{self, Write};

use super::Child;
use crate::{Passive, Result, irp::Irp, nt, pool};

ribs_wdk_abi::constants! { i32: BusQueryHardwareIDs, BusQueryCompatibleIDs; }

/// Which list of IDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdKind {
    /// Those that name the very device.
    Hardware,
    /// Those that name what it works like.
    Compatible,
}

/// A `REG_MULTI_SZ` in the making.
pub struct Ids(Vec<u16>);

impl Ids {
    /// `id` is printable ASCII without spaces or commas.
    pub fn add(&mut self, id: fmt::Arguments) -> Result {
        write!(self, "{id}\0").map_err(|_| nt::NO_MEMORY)
    }

    /// Answers a query for a list, unless it is for something else or the list is empty.
    #[inline(never)]
    pub(super) fn reply(
        passive: &Passive,
        irp: &mut Irp,
        id_type: i32,
        hardware_id: &str,
        child: &dyn Child,
    ) -> Option<Result> {
        let mut ids = Self(Vec::new());
        let listed = if id_type == BusQueryHardwareIDs {
            ids.add(format_args!("{hardware_id}"))
                .and_then(|()| child.more_ids(IdKind::Hardware, &mut ids))
        } else if id_type == BusQueryCompatibleIDs {
            child.more_ids(IdKind::Compatible, &mut ids)
        } else {
            return None;
        };
        if listed.is_ok() && ids.0.is_empty() {
            return None;
        }
        Some(listed.and_then(|()| {
            let reply = pool::reply::<u16>(passive, 2 * (ids.0.len() + 1))?;
            // SAFETY: the block is zeroed, and has room for the list and its last NUL.
            unsafe { reply.as_ptr().copy_from_nonoverlapping(ids.0.as_ptr(), ids.0.len()) };
            irp.io_status().Information = reply.as_ptr() as usize;
            Ok(())
        }))
    }
}

impl Write for Ids {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.try_reserve(text.len()).map_err(|_| fmt::Error)?;
        self.0.extend(text.encode_utf16());
        Ok(())
    }
}
