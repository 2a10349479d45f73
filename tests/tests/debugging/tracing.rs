//! TraceLogging events, decoded by the format that `TraceLoggingProvider.h` describes.

use std::{collections::BTreeMap, fs};

use anyhow::Result;
use ribs_sim::Options;
use ribs_sim_kernel::TraceEvent;
use ribs_tests::{Pair, checkout, packages};

use crate::{alpha, printed, provoke_warnings};

const ERROR: u8 = 2;
const WARNING: u8 = 3;
const VERBOSE: u8 = 5;

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Metadata starts with its own size.
    fn sized(bytes: &'a [u8]) -> Self {
        let mut reader = Self(bytes);
        assert_eq!(reader.number(2), bytes.len());
        reader
    }

    fn take(&mut self, length: usize) -> &'a [u8] {
        self.0.split_off(..length).expect("it is cut short")
    }

    fn number(&mut self, length: usize) -> usize {
        self.take(length).iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    }

    fn name(&mut self) -> &'a str {
        let length = self.0.iter().position(|&byte| byte == 0).expect("a name ends");
        str::from_utf8(&self.take(length + 1)[..length]).unwrap()
    }
}

/// The provider's name, and the event's fields as text.
fn decode(event: &TraceEvent) -> (&str, BTreeMap<&str, String>) {
    const TRACE_LOGGING_CHANNEL: u8 = 11;
    /// Set in a byte of the metadata that another follows.
    const CHAIN: usize = 0x80;
    const IN_UINT32: usize = 8;
    const IN_COUNTED_ANSI_STRING: usize = 23;
    const OUT_UTF8: usize = 35;

    assert_eq!(event.channel, TRACE_LOGGING_CHANNEL);
    let (mut metadata, mut data) = (Reader::sized(&event.metadata), Reader(&event.data));
    while metadata.number(1) & CHAIN != 0 {}
    assert_eq!(metadata.name(), "Log");
    let mut fields = BTreeMap::new();
    while !metadata.0.is_empty() {
        let (name, kind) = (metadata.name(), metadata.number(1));
        let value = match (kind & !CHAIN, (kind & CHAIN != 0).then(|| metadata.number(1))) {
            (IN_UINT32, None) => data.number(4).to_string(),
            (IN_COUNTED_ANSI_STRING, Some(OUT_UTF8)) => {
                let length = data.number(2);
                str::from_utf8(data.take(length)).unwrap().into()
            }
            other => panic!("{name} has the type {other:?}"),
        };
        fields.insert(name, value);
    }
    assert!(data.0.is_empty());
    (Reader::sized(&event.traits).name(), fields)
}

/// The GUID that Windows' tools make of a provider's name, as it lies in memory.
pub fn guid_of(provider: &str) -> [u8; 16] {
    let mut hash = sha1_smol::Sha1::from(0x482c2db2_c390_47c8_87f8_1a15bfc130fb_u128.to_be_bytes());
    provider.to_uppercase().encode_utf16().for_each(|unit| hash.update(&unit.to_be_bytes()));
    let mut guid = *hash.digest().bytes().first_chunk().unwrap();
    guid[7] = guid[7] & 0x0f | 0x50;
    guid
}

fn guid_text(guid: [u8; 16]) -> String {
    let groups: [&[usize]; 5] =
        [&[3, 2, 1, 0], &[5, 4], &[7, 6], &[8, 9], &[10, 11, 12, 13, 14, 15]];
    groups
        .map(|group| group.iter().map(|&at| format!("{:02x}", guid[at])).collect::<String>())
        .join("-")
}

#[test]
fn every_line_is_an_event_of_its_drivers_provider() -> Result<()> {
    let mut pair = Pair::started(Options::default(), packages(), |world, [alpha, _]| {
        world[alpha].trace_events(Some(VERBOSE));
    })?;
    pair.wait_for_links()?;
    pair.world.unload()?;

    let events = alpha(&pair).events();
    for (driver, provider) in
        [("ibbus", "Ribs.Bus"), ("mthca", "Ribs.Mthca"), ("ipoib", "Ribs.Ipoib")]
    {
        let mut messages = Vec::new();
        for event in events.iter().filter(|event| event.provider == guid_of(provider)) {
            let (name, fields) = decode(event);
            assert_eq!(name, provider);
            let call = ["error!(", "warn!(", "info!(", "debug!("][usize::from(event.level - ERROR)];
            let source = fs::read_to_string(checkout(&fields["File"]))?;
            let line = source.lines().nth(fields["Line"].parse::<usize>()? - 1).unwrap();
            assert!(line.contains(call), "{fields:?} is at {line}");
            messages.push(fields["Message"].clone());
        }
        // Two CPUs may reach the two destinations in different orders.
        let mut expected = printed(&pair, driver);
        [&mut messages, &mut expected].into_iter().for_each(|lines| lines.sort());
        assert!(!messages.is_empty());
        assert_eq!(messages, expected);
    }
    Ok(())
}

#[test]
fn a_session_gets_its_levels_while_it_runs() -> Result<()> {
    let mut pair = Pair::connected(Options::default())?;
    for (version, level) in [(100, Some(ERROR)), (101, Some(WARNING)), (102, None)] {
        let control = alpha(&pair).trace_events(level);
        pair.world.finish(&control)?;
        provoke_warnings(&mut pair, version..version + 1)?;
    }
    let [event] = &alpha(&pair).events()[..] else { panic!("{:?}", alpha(&pair).events()) };
    assert!(event.level == WARNING && decode(event).1["Message"].contains("version 101"));
    assert_eq!(alpha(&pair).statistics().calls["EtwWriteTransfer"], 1);
    Ok(())
}

#[test]
fn the_manual_has_each_providers_guid() -> Result<()> {
    let manual = fs::read_to_string(checkout("docs/debugging.md"))?;
    for provider in ["Ribs.Bus", "Ribs.Mthca", "Ribs.Soft", "Ribs.Ipoib", "Ribs.Iou", "Ribs.Srp"] {
        let cells = format!("`{provider}` | `{}`", guid_text(guid_of(provider)));
        assert!(manual.contains(&cells), "{cells}");
    }
    Ok(())
}
