//! The log as TraceLogging events.

use log::{Level, Record};
use tracelogging::{Provider, define_provider, write_event};

// A provider's name must be a literal, so `driver!` cannot make it. Its GUID is the name's hash.
define_provider!(BUS, "Ribs.Bus");
define_provider!(IOU, "Ribs.Iou");
define_provider!(IPOIB, "Ribs.Ipoib");
define_provider!(MTHCA, "Ribs.Mthca");
define_provider!(SOFT, "Ribs.Soft");
define_provider!(SRP, "Ribs.Srp");
define_provider!(OTHER, "Ribs.Other");

pub const fn provider(driver: &str) -> &'static Provider {
    match driver.as_bytes() {
        b"ibbus" => &BUS,
        b"ipoib" => &IPOIB,
        b"mthca" => &MTHCA,
        b"ibsoft" => &SOFT,
        b"ibiou" => &IOU,
        b"ibsrp" => &SRP,
        _ => &OTHER,
    }
}

pub fn write(provider: &'static Provider, record: &Record, text: &str) {
    let (file, line) = (record.file().unwrap_or(""), record.line().unwrap_or(0));
    // An event's level is part of its constant description.
    macro_rules! event {
        ($level:ident) => {
            write_event!(
                provider,
                "Log",
                level($level),
                str8("Message", text),
                str8("File", file),
                u32("Line", &line),
            )
        };
    }
    // A session that has no room counts the event as lost.
    let _ = match record.level() {
        Level::Error => event!(Error),
        Level::Warn => event!(Warning),
        Level::Info => event!(Informational),
        Level::Debug | Level::Trace => event!(Verbose),
    };
}
