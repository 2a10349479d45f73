//! The resources that a device asks for and is given.

use core::{ffi::c_void, ptr::NonNull, slice};

use ribs_wdk_abi::{assert_layout, constants, layout};

use crate::pnp::Resources;

constants! {
    u8: CmResourceTypeInterrupt, CmResourceTypeMemory, IO_RESOURCE_ALTERNATIVE;
    u16: CM_RESOURCE_INTERRUPT_MESSAGE;
}

#[repr(C)]
struct CmResourceList {
    Count: u32,
    List: CmFullDescriptor,
}
assert_layout!(CmResourceList as "CM_RESOURCE_LIST" { Count, List });

#[repr(C)]
struct CmFullDescriptor {
    _bus: [u32; 2],
    PartialResourceList: CmPartialList,
}
assert_layout!(CmFullDescriptor as "CM_FULL_RESOURCE_DESCRIPTOR" { PartialResourceList });

#[repr(C)]
struct CmPartialList {
    _version: u32,
    Count: u32,
    PartialDescriptors: CmDescriptor,
}
assert_layout!(CmPartialList as "CM_PARTIAL_RESOURCE_LIST" { Count, PartialDescriptors });

#[repr(C)]
struct CmDescriptor {
    Type: u8,
    Flags: u16,
    Start: [u32; 2],
    Length: u32,
    _rest: u32,
}
assert_layout!(CmDescriptor as "CM_PARTIAL_RESOURCE_DESCRIPTOR" {
    Type, Flags, Start as "u.Memory.Start", Length as "u.Memory.Length"
});

/// Registers that were assigned to the device, as the processor addresses them.
#[derive(Clone, Copy)]
pub struct MemoryRange {
    pub(super) start: u64,
    pub(super) length: u64,
}

impl MemoryRange {
    /// Its physical addresses.
    pub fn addresses(self) -> core::ops::Range<u64> {
        self.start..self.start + self.length
    }
}

/// What a PCI device was given.
#[derive(Clone, Copy, Default)]
pub struct Assigned {
    /// Its memory BARs under 4 GiB in size, in their order.
    pub memory: [Option<MemoryRange>; 6],
    /// How many MSI-X messages; zero if it has to use its line.
    pub messages: u32,
}

impl Assigned {
    /// Reads the translated resources of a start request.
    pub fn of(resources: &Resources) -> Self {
        let list = resources.translated.cast::<CmResourceList>();
        let mut assigned = Self::default();
        // SAFETY: the list is null or the PnP manager's, which has as many descriptors as it says.
        let descriptors = unsafe {
            if list.is_null() || (*list).Count == 0 {
                return assigned;
            }
            let partial = &raw const (*list).List.PartialResourceList;
            slice::from_raw_parts(
                &raw const (*partial).PartialDescriptors,
                (*partial).Count as usize,
            )
        };
        let memory = descriptors.iter().filter(|found| found.Type == CmResourceTypeMemory);
        for (range, found) in assigned.memory.iter_mut().zip(memory) {
            let [low, high] = found.Start.map(u64::from);
            *range = Some(MemoryRange { start: high << 32 | low, length: found.Length.into() });
        }
        let messages = descriptors.iter().filter(|found| is_message(found.Type, found.Flags));
        assigned.messages = messages.count() as u32;
        assigned
    }
}

fn is_message(kind: u8, flags: u16) -> bool {
    kind == CmResourceTypeInterrupt && flags & CM_RESOURCE_INTERRUPT_MESSAGE != 0
}

#[repr(C)]
struct Requirements {
    ListSize: u32,
    _bus: [u32; 6],
    AlternativeLists: u32,
}
assert_layout!(Requirements as "IO_RESOURCE_REQUIREMENTS_LIST" { ListSize, AlternativeLists, .. });
const _: () =
    assert!(size_of::<Requirements>() == layout("IO_RESOURCE_REQUIREMENTS_LIST.List").offset);

#[repr(C)]
#[derive(Clone, Copy)]
struct Alternative {
    _version: u32,
    Count: u32,
}
assert_layout!(Alternative as "IO_RESOURCE_LIST" { Count, .. });
const _: () = assert!(size_of::<Alternative>() == layout("IO_RESOURCE_LIST.Descriptors").offset);

#[repr(C)]
#[derive(Clone, Copy)]
struct Requirement {
    Option: u8,
    Type: u8,
    _share: u16,
    Flags: u16,
    _details: [u64; 3],
}
assert_layout!(Requirement as "IO_RESOURCE_DESCRIPTOR" { Option, Type, Flags });

/// Makes a device ask for its line interrupt alone. An alternative that has no line is removed,
/// and if none has one, the list is left as it is and the result is false.
///
/// # Safety
/// `list` is the `IO_RESOURCE_REQUIREMENTS_LIST` of a request that is being filtered.
pub unsafe fn remove_message_interrupts(list: NonNull<c_void>) -> bool {
    let is_line = |asked: &Requirement| {
        asked.Type == CmResourceTypeInterrupt && !is_message(asked.Type, asked.Flags)
    };
    let list = list.cast::<Requirements>().as_ptr();
    // SAFETY: the alternatives follow the header and each other, each with as many descriptors as
    // it says. Whatever is kept moves down, over what has been read already.
    unsafe {
        let (mut from, mut to) =
            (list.add(1).cast::<Alternative>(), list.add(1).cast::<Alternative>());
        let mut alternatives = 0;
        for _ in 0..(*list).AlternativeLists {
            let (header, asked) = (from.read(), from.add(1).cast::<Requirement>());
            let count = header.Count as usize;
            from = asked.add(count).cast();
            let Some(line) = slice::from_raw_parts(asked, count).iter().position(is_line) else {
                continue;
            };
            (*asked.add(line)).Option &= !IO_RESOURCE_ALTERNATIVE;
            let (kept, mut length) = (to.add(1).cast::<Requirement>(), 0);
            for requirement in (0..count).map(|index| asked.add(index).read()) {
                if !is_message(requirement.Type, requirement.Flags) {
                    kept.add(length).write(requirement);
                    length += 1;
                }
            }
            to.write(Alternative { Count: length as u32, ..header });
            to = kept.add(length).cast();
            alternatives += 1;
        }
        if alternatives > 0 {
            (*list).AlternativeLists = alternatives;
            (*list).ListSize = to.byte_offset_from_unsigned(list) as u32;
        }
        alternatives > 0
    }
}
