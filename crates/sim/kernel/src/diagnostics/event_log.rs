//! The I/O manager's error log, which ends up in the System event log.

use std::{cell::RefCell, collections::BTreeMap, mem::offset_of, ptr, time::Duration};

use ribs_wdk_abi::{assert_layout, constants};

use crate::{
    Export, Kernel, Machine,
    abi::*,
    io::{Device, Driver},
};

pub(super) const EXPORTS: &[Export] = exports![
    IoAllocateErrorLogEntry,
    IoFreeErrorLogEntry: PASSIVE_LEVEL..=DISPATCH_LEVEL,
    IoWriteErrorLogEntry,
];

constants! { usize: ERROR_LOG_MAXIMUM_SIZE; }

const KIND: &str = "an error log entry";

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub(super) struct IO_ERROR_LOG_PACKET {
    _request: [u8; 2],
    pub DumpDataSize: u16,
    pub NumberOfStrings: u16,
    pub StringOffset: u16,
    _category: u16,
    pub ErrorCode: u32,
    _details: [u32; 6],
    DumpData: u32,
}
assert_layout!(IO_ERROR_LOG_PACKET {
    DumpDataSize,
    NumberOfStrings,
    StringOffset,
    ErrorCode,
    DumpData,
});

/// An entry of the System event log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventLogEntry {
    pub time: Duration,
    /// The driver's service.
    pub source: String,
    /// Selects a message of the source. Its top two bits are the severity.
    pub code: u32,
    /// What replaces `%2`, `%3` and so on in the message.
    pub strings: Vec<String>,
}

#[derive(Default)]
pub(super) struct State {
    /// The source of each packet that a driver holds.
    sources: RefCell<BTreeMap<usize, String>>,
    entries: RefCell<Vec<EventLogEntry>>,
}

impl Machine {
    /// The System event log, oldest entry first.
    pub fn event_log(&self) -> Vec<EventLogEntry> {
        self.kernel.diagnostics.event_log.entries.borrow().clone()
    }

    /// The source and text of each line in that log. A long line goes on in its source's next entry,
    /// with an ellipsis on both sides of the cut.
    pub fn logged_lines(&self) -> Vec<(String, String)> {
        let mut lines = Vec::<(String, String)>::new();
        for EventLogEntry { source, strings, .. } in self.event_log() {
            let text = strings.concat();
            match (lines.iter_mut().rfind(|(other, _)| *other == source), text.strip_prefix('…'))
            {
                (Some((_, line)), Some(rest)) if line.ends_with('…') => {
                    line.pop();
                    line.push_str(rest);
                }
                _ => lines.push((source, text)),
            }
        }
        lines
    }
}

pub(super) fn IoAllocateErrorLogEntry(k: &Kernel, object: usize, size: u8) -> *mut u8 {
    let driver = if Device(object).exists(k) { Device(object).driver(k) } else { Driver(object) };
    let (source, size) = (driver.service(k), usize::from(size));
    let sizes = size_of::<IO_ERROR_LOG_PACKET>()..=ERROR_LOG_MAXIMUM_SIZE;
    if !sizes.contains(&size) {
        k.violation(format_args!("{KIND} of {size} bytes is outside {sizes:?}"));
    }
    if k.allocation_fails() {
        return ptr::null_mut();
    }
    let packet = k.allocate(KIND, size, k.caller());
    k.diagnostics.event_log.sources.borrow_mut().insert(packet.addr(), source);
    packet
}

pub(super) fn IoFreeErrorLogEntry(k: &Kernel, packet: *mut u8) {
    k.free(KIND, packet);
    k.diagnostics.event_log.sources.borrow_mut().remove(&packet.addr());
}

pub(super) fn IoWriteErrorLogEntry(k: &Kernel, packet: *mut u8) {
    let bytes = k.read_bytes(packet, k.expect_block(KIND, packet).size);
    let header = k.read(packet.cast::<IO_ERROR_LOG_PACKET>());
    let dump_end = offset_of!(IO_ERROR_LOG_PACKET, DumpData) + usize::from(header.DumpDataSize);
    if !header.DumpDataSize.is_multiple_of(4) || dump_end > bytes.len() {
        k.violation(format_args!("the dump data of {KIND} is not whole words inside it"));
    }
    let Some(strings) = strings(&header, dump_end, &bytes) else {
        k.violation(format_args!("the strings of {KIND} do not lie between its data and its end"))
    };
    let log = &k.diagnostics.event_log;
    let source = log.sources.borrow()[&packet.addr()].clone();
    let entry = EventLogEntry { time: k.now(), source, code: header.ErrorCode, strings };
    log.entries.borrow_mut().push(entry);
    IoFreeErrorLogEntry(k, packet);
}

fn strings(header: &IO_ERROR_LOG_PACKET, dump_end: usize, bytes: &[u8]) -> Option<Vec<String>> {
    let (count, start) = (usize::from(header.NumberOfStrings), usize::from(header.StringOffset));
    if count != 0 && (start < dump_end || !start.is_multiple_of(2)) {
        return None;
    }
    let (pairs, _) = bytes.get(start..)?.as_chunks();
    let units: Vec<_> = pairs.iter().copied().map(u16::from_le_bytes).collect();
    let mut strings = units.split_inclusive(|&unit| unit == 0);
    (0..count).map(|_| String::from_utf16(strings.next()?.strip_suffix(&[0])?).ok()).collect()
}
