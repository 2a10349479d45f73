//! The System event log, as Event Viewer would show it.

use std::time::Duration;

use anyhow::Result;
use object::{LittleEndian as LE, pe, read::pe::PeFile64};
use ribs_infinihost::query::FirmwareVersion;
use ribs_package::inf::Value;
use ribs_sim::Options;
use ribs_sim_fabric::Link;
use ribs_sim_hca::Model;
use ribs_sim_kernel::{EventLogEntry, Machine};
use ribs_tests::{Pair, packages, world};
use ribs_wire::{LinkSpeed, LinkWidth};

use crate::{alpha, printed, provoke_warnings};

/// The image that the INFs register as the message file of `source`.
fn message_file(source: &str) -> Option<&'static [u8]> {
    packages().iter().find_map(|package| {
        let mut services = package.inf.models.iter().flat_map(|model| &model.install.services);
        let key = &services.find(|service| service.name == source)?.event_log;
        let value = |name| key.iter().find(|entry| entry.name == name)?.value.clone();
        assert_eq!(value("TypesSupported"), Some(Value::Dword(7)), "{source}");
        let Value::ExpandString(path) = value("EventMessageFile")? else { return None };
        package.file(path.strip_prefix(r"%13%\")?)
    })
}

/// Looks `code` up in an image's message table.
fn message(image: &[u8], code: u32) -> Option<String> {
    let file = PeFile64::parse(image).ok()?;
    let sections = file.section_table();
    let resources = file.data_directories().resource_directory(image, &sections).ok()??;
    let mut kinds = resources.root().ok()?.entries.iter();
    let mut node = kinds.find(|kind| kind.name_or_id().id() == Some(pe::RT_MESSAGETABLE))?;
    for _name_then_language in 0..2 {
        node = node.data(resources).ok()?.table()?.entries.first()?;
    }
    let table =
        sections.pe_data_at(image, node.data(resources).ok()?.data()?.offset_to_data.get(LE))?;
    let half = |at: usize| u16::from_le_bytes([table[at], table[at + 1]]);
    let word = |at: usize| u32::from(half(at)) | u32::from(half(at + 2)) << 16;
    let mut blocks = (4..).step_by(12).take(word(0) as usize);
    let block = blocks.find(|&block| (word(block)..=word(block + 4)).contains(&code))?;
    let next = |entry: usize, _| entry + usize::from(half(entry));
    let entry = (word(block)..code).fold(word(block + 8) as usize, next);
    assert_eq!(half(entry + 2), 1, "the text is UTF-16");
    let units = (entry + 4..next(entry, 0)).step_by(2).map(half).take_while(|&unit| unit != 0);
    String::from_utf16(&units.collect::<Vec<_>>()).ok()
}

/// The level and the text of each entry from `source`.
fn shown(machine: &Machine, source: &str) -> Vec<(&'static str, String)> {
    let show = |entry: EventLogEntry| {
        let template = message(message_file(source).unwrap(), entry.code).unwrap();
        let insert = |text: String, (string, at)| text.replace(&format!("%{at}"), string);
        let text = entry.strings.iter().map(String::as_str).zip(2..).fold(template, insert);
        let level = ["Success", "Information", "Warning", "Error"][entry.code as usize >> 30];
        (level, text.trim_end().to_owned())
    };
    machine.event_log().into_iter().filter(|entry| entry.source == source).map(show).collect()
}

#[test]
fn every_service_has_its_messages_registered() {
    let models = packages().iter().flat_map(|package| &package.inf.models);
    for service in models.flat_map(|model| &model.install.services) {
        let image = message_file(&service.name).unwrap_or_else(|| panic!("{}", service.name));
        assert!(message(image, 0xe000_0001).is_some() && message(image, 0xa000_0002).is_some());
    }
}

#[test]
fn a_card_that_does_not_start_is_an_error_in_words() -> Result<()> {
    let mut world = world(&[Model::Lx], Options::default());
    let machine = world.add_machine("alpha", packages());
    let card = world.plug(machine, 0, |card| card.firmware = FirmwareVersion(1, 0, 700))?;
    world.finish(&card.started)?;
    let text =
        "cannot start the card: firmware 1.0.700 is too old: this card needs 1.0.800 or later";
    assert_eq!(shown(&world[machine], "RibsMthca"), [("Error", text.into())]);
    world.unload()
}

#[test]
fn a_long_warning_goes_on_in_the_next_entry() -> Result<()> {
    let mut pair = Pair::connected(Options::default())?;
    assert_eq!(alpha(&pair).event_log(), []);
    let slow = Link { width: LinkWidth::X1, speed: LinkSpeed::SDR };
    pair.world.fabric.set_link_limit(pair.cards[0].guid, 1, slow);
    pair.world.run_for(Duration::from_secs(30))?;

    let line = printed(&pair, "ipoib").into_iter().find(|line| line.contains("2.5 Gb/s")).unwrap();
    let entries = shown(alpha(&pair), "RibsIpoib");
    // The link goes down to train again, which is the first entry.
    let [_, ("Warning", first), ("Warning", second)] = &entries[..] else { panic!("{entries:?}") };
    assert!(first.ends_with(" …"), "{first}");
    assert_eq!(format!("{first}{second}").replace("……", ""), line);
    Ok(())
}

#[test]
fn a_flood_is_cut_off_and_counted() -> Result<()> {
    let mut pair = Pair::connected(Options::default())?;
    let texts = |pair: &Pair| shown(alpha(pair), "RibsBus").into_iter().map(|(_, text)| text);
    provoke_warnings(&mut pair, 100..200)?;
    assert_eq!(texts(&pair).count(), 20);

    pair.world.run_for(Duration::from_secs(60))?;
    provoke_warnings(&mut pair, 200..204)?;
    pair.world.unload()?;
    let later: Vec<_> = texts(&pair).skip(20).collect();
    let [before, admitted, at_unload] = &later[..] else { panic!("{later:?}") };
    assert_eq!(before, "warnings that were left out of this log: 80");
    assert!(admitted.contains("version 200"), "{admitted}");
    assert_eq!(at_unload, "warnings that were left out of this log: 3");
    Ok(())
}

#[test]
fn an_entry_without_memory_is_counted() -> Result<()> {
    let mut pair = Pair::connected(Options::default())?;
    alpha(&pair).fail_allocation(0);
    provoke_warnings(&mut pair, 100..102)?;
    let entries = shown(alpha(&pair), "RibsBus");
    assert_eq!(entries[0].1, "warnings that were left out of this log: 1");
    assert!(entries.len() == 2 && entries[1].1.contains("version 101"), "{entries:?}");
    Ok(())
}
