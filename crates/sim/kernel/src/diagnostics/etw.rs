//! Event Tracing for Windows, with one session that can enable every provider.

use std::{
    cell::{Cell, RefCell},
    ptr,
};

use ribs_wdk_abi::{assert_layout, constants};

use crate::{Export, Kernel, Machine, Task, abi::*};

pub(super) const EXPORTS: &[Export] =
    exports![EtwRegister, EtwSetInformation, EtwUnregister, EtwWriteTransfer];

constants! {
    pub(super) u32: EventProviderSetTraits, MAX_EVENT_DATA_DESCRIPTORS;
    u8: EVENT_DATA_DESCRIPTOR_TYPE_NONE, EVENT_DATA_DESCRIPTOR_TYPE_EVENT_METADATA,
        EVENT_DATA_DESCRIPTOR_TYPE_PROVIDER_METADATA;
    NTSTATUS: STATUS_INVALID_DEVICE_REQUEST;
}

const KIND: &str = "an ETW provider's registration";

/// With its headers, an event has to fit in 64 KiB.
const MAX_EVENT: usize = 0xffff - 80;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct EVENT_DESCRIPTOR {
    pub Id: u16,
    pub Version: u8,
    pub Channel: u8,
    pub Level: u8,
    pub Opcode: u8,
    pub Task: u16,
    pub Keyword: u64,
}
assert_layout!(EVENT_DESCRIPTOR { Id, Version, Channel, Level, Opcode, Task, Keyword });

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct EVENT_DATA_DESCRIPTOR {
    pub Ptr: *const u8,
    pub Size: u32,
    pub Type: u8,
}
assert_layout!(EVENT_DATA_DESCRIPTOR { Ptr, Size, Type });

/// An event, as a session records it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceEvent {
    /// The provider's GUID, as it lies in memory.
    pub provider: [u8; 16],
    pub channel: u8,
    pub level: u8,
    /// TraceLogging's description of the provider.
    pub traits: Vec<u8>,
    /// TraceLogging's description of the event.
    pub metadata: Vec<u8>,
    pub data: Vec<u8>,
}

#[derive(Default)]
pub(super) struct State {
    providers: RefCell<Vec<Provider>>,
    /// The most detailed level that the session takes, if it runs.
    level: Cell<Option<u8>>,
    events: RefCell<Vec<TraceEvent>>,
}

#[derive(Clone, Copy)]
struct Provider {
    handle: usize,
    guid: [u8; 16],
    callback: usize,
    context: usize,
    /// Until a provider has set its traits, ETW takes every descriptor for plain data.
    has_traits: bool,
}

impl Machine {
    /// Records the events of all providers, present and future, up to `level`; `None` stops that.
    pub fn trace_events(&self, level: Option<u8>) -> Task<()> {
        self.spawn("ETW controller", move |k| {
            k.diagnostics.etw.level.set(level);
            let providers = k.diagnostics.etw.providers.borrow().clone();
            providers.into_iter().for_each(|provider| notify(k, provider));
        })
    }

    /// What [`Self::trace_events`] has recorded.
    pub fn events(&self) -> Vec<TraceEvent> {
        self.kernel.diagnostics.etw.events.borrow().clone()
    }
}

/// Tells a provider what the session wants.
fn notify(k: &Kernel, provider: Provider) {
    type Callback = unsafe extern "win64" fn(&[u32; 4], u32, u8, u64, u64, *const u8, usize);
    let Provider { callback, context, .. } = provider;
    if callback == 0 || k.block(provider.handle).is_none() {
        return;
    }
    let level = k.diagnostics.etw.level.get();
    let (enable, keywords) = if level.is_some() { (1, u64::MAX) } else { (0, 0) };
    // SAFETY: the driver registered the routine with this signature.
    k.call("EtwEnableCallback", callback, || unsafe {
        let callback = std::mem::transmute::<usize, Callback>(callback);
        callback(&[0; 4], enable, level.unwrap_or(0), keywords, 0, ptr::null(), context);
    });
}

fn index(k: &Kernel, handle: usize) -> usize {
    let found = k.diagnostics.etw.providers.borrow().iter().position(|it| it.handle == handle);
    found.unwrap_or_else(|| k.violation("the handle is not that of a registered ETW provider"))
}

pub(super) fn EtwRegister(
    k: &Kernel,
    guid: *const [u8; 16],
    callback: usize,
    context: usize,
    registration: *mut usize,
) -> NTSTATUS {
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let handle = k.allocate(KIND, size_of::<usize>(), k.caller()).addr();
    let provider = Provider { handle, guid: k.read(guid), callback, context, has_traits: false };
    k.diagnostics.etw.providers.borrow_mut().push(provider);
    k.write(registration, handle);
    if k.diagnostics.etw.level.get().is_some() {
        notify(k, provider);
    }
    STATUS_SUCCESS
}

pub(super) fn EtwUnregister(k: &Kernel, handle: usize) -> NTSTATUS {
    let index = index(k, handle);
    k.diagnostics.etw.providers.borrow_mut().remove(index);
    k.free(KIND, handle as *mut u8);
    STATUS_SUCCESS
}

pub(super) fn EtwSetInformation(
    k: &Kernel,
    handle: usize,
    class: u32,
    information: *const u8,
    length: u32,
) -> NTSTATUS {
    let index = index(k, handle);
    if class != EventProviderSetTraits {
        return STATUS_INVALID_DEVICE_REQUEST;
    }
    match &k.read_bytes(information, length as usize)[..] {
        [low, high, name @ ..]
            if u32::from(u16::from_le_bytes([*low, *high])) == length && name.contains(&0) => {}
        _ => k.violation("a provider's traits do not start with their size and a name"),
    }
    k.diagnostics.etw.providers.borrow_mut()[index].has_traits = true;
    STATUS_SUCCESS
}

pub(super) fn EtwWriteTransfer(
    k: &Kernel,
    handle: usize,
    descriptor: *const EVENT_DESCRIPTOR,
    _activity: usize,
    _related_activity: usize,
    count: u32,
    parts: *const EVENT_DATA_DESCRIPTOR,
) -> NTSTATUS {
    let (etw, index) = (&k.diagnostics.etw, index(k, handle));
    let provider = etw.providers.borrow()[index];
    let EVENT_DESCRIPTOR { Channel: channel, Level: level, .. } = k.read(descriptor);
    if count > MAX_EVENT_DATA_DESCRIPTORS {
        k.violation(format_args!("an event has {count} parts, over {MAX_EVENT_DATA_DESCRIPTORS}"));
    }
    let parts: Vec<_> = (0..count as usize).map(|at| k.read(parts.wrapping_add(at))).collect();
    if parts.iter().map(|part| part.Size as usize).sum::<usize>() > MAX_EVENT {
        k.violation("an event is larger than 64 KiB");
    }
    let mut event = TraceEvent { provider: provider.guid, channel, level, ..Default::default() };
    for part in parts {
        let kind = if provider.has_traits { part.Type } else { EVENT_DATA_DESCRIPTOR_TYPE_NONE };
        let bytes = match kind {
            EVENT_DATA_DESCRIPTOR_TYPE_NONE => &mut event.data,
            EVENT_DATA_DESCRIPTOR_TYPE_EVENT_METADATA => &mut event.metadata,
            EVENT_DATA_DESCRIPTOR_TYPE_PROVIDER_METADATA => &mut event.traits,
            _ => k.violation(format_args!("a part of an event has the unknown type {kind}")),
        };
        bytes.extend(k.read_bytes(part.Ptr, part.Size as usize));
    }
    if etw.level.get().is_some_and(|wanted| level <= wanted) {
        etw.events.borrow_mut().push(event);
    }
    STATUS_SUCCESS
}
