//! `ribs partition` and `ribs rescan`.

use ribs_user::{Error, Status};
use ribs_wire::{partitions::MAX_ENTRIES, pkey};
use serde_json::json;

use crate::{
    adapters::{Adapters, Chosen},
    console::Console,
    failure::{Context, Exit, Result},
    spelling, text,
};

#[derive(Clone, Copy, clap::Subcommand)]
pub enum Change {
    /// Show the partitions, and which ports are members (the default)
    List,
    /// Give each port an IPoIB adapter in a partition, from now on
    Add {
        /// Hexadecimal, with or without 0x and the membership bit
        #[arg(value_parser = added_pkey)]
        pkey: u16,
    },
    /// Remove a partition's IPoIB adapters
    Remove {
        /// Hexadecimal, with or without 0x and the membership bit
        #[arg(value_parser = added_pkey)]
        pkey: u16,
    },
}

fn added_pkey(text: &str) -> Result<u16, String> {
    match spelling::pkey(text)? {
        pkey::DEFAULT => Err("the default partition always has its adapters".into()),
        key => Ok(key),
    }
}

pub fn partition(
    change: Option<Change>,
    adapters: &Adapters,
    console: &mut Console,
) -> Result<Exit> {
    let chosen = adapters.all(console)?;
    match (change.unwrap_or(Change::List), &chosen[..]) {
        (Change::List, _) => {}
        (Change::Add { pkey }, [only]) => set(only, pkey, true)?,
        (Change::Remove { pkey }, [only]) => set(only, pkey, false)?,
        _ => {
            return Err(
                Exit::Usage.because("there are several adapters; choose one with --adapter")
            );
        }
    }

    let (mut values, mut text) = (Vec::new(), String::new());
    for Chosen { adapter, ports } in &chosen {
        for key in [pkey::DEFAULT].into_iter().chain(adapter.partitions()?) {
            for port in ports {
                let membership = match adapter.find_pkey(port.number, key) {
                    Err(Error::Status(Status::NOT_FOUND)) => "none",
                    found if found.clone()?.pkey == key => "full",
                    _ => "limited",
                };
                let note = match membership {
                    "none" if port.is_software()? => {
                        Some("the software HCA joins it once it is disabled and enabled")
                    }
                    "none" => Some("the subnet manager has to add the port"),
                    _ => None,
                };
                let (key, remark) = (text::pkey(key), note.map(|note| format!(" ({note})")));
                text += &format!(
                    "{port}  {key}  membership: {membership}{}\n",
                    remark.unwrap_or_default()
                );
                values.push(json!({
                    "adapter": adapter.number(), "port": port.number, "pkey": key,
                    "membership": membership, "note": note,
                }));
            }
        }
    }
    console.report(&json!({ "partitions": values }), text);
    Ok(Exit::Success)
}

fn set(Chosen { adapter, ports }: &Chosen, pkey: u16, present: bool) -> Result {
    let (number, name) = (adapter.number(), text::pkey(pkey));
    if ports.len() < adapter.attributes().ports.into() {
        return Err(Exit::Usage.because(format_args!(
            "a partition is changed for all of an adapter's ports; choose only `--adapter {number}`"
        )));
    }
    let refusal = match adapter.set_partition(pkey, present) {
        Err(Error::Status(Status::NOT_FOUND)) => {
            format!("adapter {number} has no partition {name}")
        }
        Err(Error::Status(Status::LIMIT_REACHED)) => {
            format!("adapter {number} has its {MAX_ENTRIES} partitions already")
        }
        outcome => return outcome.context(format_args!("cannot change partition {name}")),
    };
    Err(Exit::Failed.because(refusal))
}

pub fn rescan(adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    let (mut started, mut refusals) = (Vec::new(), Vec::new());
    for Chosen { adapter, ports } in adapters.all(console)? {
        let number = adapter.number();
        let outcome = match adapter.rescan() {
            Err(Error::Status(Status::INVALID_STATE)) => Err(Exit::Failed.because(format_args!(
                "adapter {number} never sweeps, as its IocPollInterval is 0"
            ))),
            outcome => outcome.context(format_args!("cannot sweep from adapter {number}")),
        };
        let active = || ports.iter().map(|port| port.active().map(drop)).reduce(Result::or);
        match outcome.and_then(|()| active().unwrap_or(Ok(()))) {
            Ok(()) => started.push(number),
            Err(failure) => refusals.push(failure),
        }
    }
    let last = refusals.pop_if(|_| started.is_empty());
    refusals.iter().for_each(|failure| console.pass_over(&failure.message));
    last.map_or(Ok(()), Err)?;
    let line = |number| format!("adapter {number}: a sweep for I/O units has started\n");
    console.report(&json!({ "started": started }), started.iter().map(line).collect::<String>());
    Ok(Exit::Success)
}
