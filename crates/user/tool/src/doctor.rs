//! `ribs doctor`.

use ribs_user::{
    Adapter, Error, Status,
    ibbus::{upper::GroupRequest, user::LocalAttribute},
};
use ribs_wire::{
    Gid, LinkSpeed, LinkWidth, Rate,
    perf::PortCounters,
    pkey,
    smp::{PhysicalState, PortInfo, PortState},
};
use serde_json::json;

use crate::{
    adapters::{Adapters, Chosen, PATIENCE, Port},
    console::Console,
    failure::{Context, Exit, Result},
    spelling, text,
};

/// The last release for each PCI device ID.
const LAST_FIRMWARE: [(u16, [u16; 3]); 2] = [(0x6282, [5, 3, 0]), (0x6274, [1, 2, 0])];

#[derive(clap::Args)]
pub struct Arguments {
    /// Check this partition too, besides the default one and those of `ribs partition`
    #[arg(long = "pkey", value_name = "PKEY", value_parser = spelling::pkey)]
    pkeys: Vec<u16>,
}

struct Finding {
    /// For scripts.
    cause: &'static str,
    /// If not, it is a note: it may be as intended.
    is_problem: bool,
    message: String,
    remedy: String,
}

impl Finding {
    fn new(cause: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause, is_problem: true, message: message.into(), remedy: remedy.into() }
    }

    fn note(self) -> Self {
        Self { is_problem: false, ..self }
    }
}

pub fn run(arguments: &Arguments, adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    let (mut values, mut text, mut problems) = (Vec::new(), String::new(), 0);
    let is_alone = Adapter::list_on(&*adapters.system).len() == 1;
    for Chosen { adapter, ports } in adapters.all(console)? {
        let mut pkeys = [&[pkey::DEFAULT], &adapter.partitions()?[..], &arguments.pkeys].concat();
        pkeys.sort_by(|a, b| b.cmp(a));
        pkeys.dedup();
        let infos = ports.iter().map(Port::info).collect::<Result<Vec<_>>>()?;
        let has_a_link = infos.iter().any(|info| info.port_state() > PortState::DOWN);

        let version = text::firmware(adapter.attributes().firmware);
        let heading = format!("adapter {}: firmware {version}", adapter.number());
        let mut findings = Vec::from_iter(firmware(&ports[0])?);
        if is_alone && ports[0].is_software()? {
            findings.push(no_card());
        }
        let mut parts = vec![(None, heading, findings)];
        for (port, info) in ports.iter().zip(&infos) {
            let heading = format!("{port}: {}", text::state(info));
            parts.push(if info.port_state() == PortState::DOWN {
                (Some(port.number), heading, vec![no_link(info, has_a_link)])
            } else {
                let heading = format!("{heading}, {} {}", text::width(info), text::speed(info));
                (Some(port.number), heading, examine(port, info, &pkeys)?)
            });
        }

        for (port, heading, findings) in parts {
            text += &format!("{heading}\n");
            for Finding { cause, is_problem, message, remedy } in findings {
                let severity = if is_problem { "problem" } else { "note" };
                problems += usize::from(is_problem);
                text += &format!("  {severity}: {message}\n    {remedy}\n");
                values.push(json!({
                    "adapter": adapter.number(), "port": port, "cause": cause,
                    "severity": severity, "message": message, "remedy": remedy,
                }));
            }
        }
    }
    text += if problems == 0 { "No problem found." } else { "" };
    console.report(&json!({ "findings": values, "problems": problems }), text);
    Ok(Exit::failed_if(problems > 0))
}

fn no_card() -> Finding {
    let remedy = "If the machine has a card, it has not started. Device Manager and the System \
        event log have the cause, such as firmware that is too old.";
    Finding::new("no-card", "Only the software HCA was found.", remedy).note()
}

fn no_manager(port: &Port, message: impl Into<String>) -> Finding {
    let remedy = format!(
        "Run `ribs sm -a {}` on this machine, or start OpenSM or a switch's manager.",
        port.guid
    );
    Finding::new("no-subnet-manager", message, remedy)
}

fn firmware(port: &Port) -> Result<Option<Finding>> {
    let (device, found) = (port.node()?.device_id(), port.adapter.attributes().firmware);
    let newer = LAST_FIRMWARE.into_iter().find(|&(id, last)| id == device && last > found);
    Ok(newer.map(|(_, last)| {
        let [found, last] = [found, last].map(text::firmware);
        let psid = text::plain(&text::decode(&port.adapter.attributes().psid));
        Finding::new(
            "old-firmware",
            format!("Firmware {found} is old: the card's last is {last}."),
            format!("Burn the image for PSID {psid} with flint or mstflint."),
        )
    }))
}

fn no_link(info: &PortInfo, another_has_one: bool) -> Finding {
    match info.physical_state() {
        PhysicalState::DISABLED => Finding::new(
            "port-disabled",
            "The port has been disabled.",
            "Disable and enable the adapter in Device Manager.",
        ),
        PhysicalState::TRAINING | PhysicalState::ERROR_RECOVERY => Finding::new(
            "link-training",
            "The port hears the other end, but the link is not trained.",
            "If this lasts, try another cable, or fix the other end at SDR.",
        ),
        _ => Finding {
            // Many two-port cards have one cable.
            is_problem: !another_has_one,
            ..Finding::new(
                "no-cable",
                "There is no cable, or nothing answers at its other end.",
                "Plug it in at both ends. The switch must be on, or the other card's driver loaded.",
            )
        },
    }
}

/// Of a port that has a link.
fn examine(port: &Port, info: &PortInfo, pkeys: &[u16]) -> Result<Vec<Finding>> {
    let mut findings = cable(info, &port.read(LocalAttribute::PORT_COUNTERS, 0)?);
    if info.port_state() != PortState::ACTIVE {
        let message = "The link is up, but no subnet manager has configured the port.";
        findings.push(no_manager(port, message));
        return Ok(findings);
    }
    for &pkey in pkeys {
        match partition(port, info, pkey) {
            Err(failure) if failure.status == Some(Status::TIMEOUT) => {
                let message = format!(
                    "The subnet manager at LID {} no longer answers, so nothing new can connect.",
                    info.master_sm_lid()
                );
                findings.push(no_manager(port, message));
                break;
            }
            found => findings.extend(found?),
        }
    }
    Ok(findings)
}

fn cable(info: &PortInfo, counters: &PortCounters) -> Vec<Finding> {
    let mut findings = Vec::new();
    if info.link_width_active() == LinkWidth::X1 && info.link_width_supported() > LinkWidth::X1 {
        findings.push(Finding::new(
            "narrow-link",
            "The link is 1x wide, though the port has more lanes.",
            "Reseat both ends of the cable, or replace it.",
        ));
    }
    if info.link_speed_active() == LinkSpeed::SDR && info.link_speed_supported() > LinkSpeed::SDR {
        let message = "The link runs at SDR, though the port can go faster.";
        let remedy = "Check that the cable and the other end are made for DDR.";
        findings.push(Finding::new("slow-link", message, remedy).note());
    }
    let (symbols, packets) = (counters.symbol_errors(), counters.rcv_errors());
    let recoveries = counters.link_error_recoveries();
    if (symbols, packets, recoveries) != (0, 0, 0) {
        let message = format!(
            "The port has counted {symbols} symbol errors, {packets} bad packets and {recoveries} \
             recoveries of the link."
        );
        let remedy = "If `ribs stat` shows them still rising, replace the cable. One that it marks \
            as saturated cannot rise: disable and enable the adapter to count from 0.";
        findings.push(Finding::new("link-errors", message, remedy).note());
    }
    findings
}

fn partition(port: &Port, info: &PortInfo, pkey: u16) -> Result<Vec<Finding>> {
    let name = text::pkey(pkey);
    if port.adapter.find_pkey(port.number, pkey) == Err(Status::NOT_FOUND.into()) {
        let remedy = if port.is_software()? {
            format!("After `ribs partition add {name}`, disable and enable the software HCA.")
        } else {
            format!(
                "Add port {} to it in OpenSM's partitions.conf, or run `ribs sm --pkey {name}`.",
                port.guid
            )
        };
        let message = format!("P_Key {name} is missing: the port is no member of that partition.");
        return Ok(vec![Finding::new("missing-pkey", message, remedy)]);
    }
    let mgid = Gid::ipoib_broadcast(pkey).0;
    let request =
        GroupRequest { port: port.number, pkey, mgid, patience: PATIENCE, ..Default::default() };
    let path = match port.adapter.query_group(&request) {
        Err(Error::Status(Status::NOT_FOUND)) => {
            return Ok(vec![Finding::new(
                "no-broadcast-group",
                format!("Partition {name} has no IPoIB broadcast group."),
                "Give the partition the flag `ipoib` in OpenSM's partitions.conf.",
            )]);
        }
        group => group.context(format_args!("{port}: cannot look up the group of {name}"))?.path,
    };

    let mut findings = Vec::new();
    let too_much = |what, group, own| {
        format!("The broadcast group of {name} has {what} of {group}, but the port only {own}.")
    };
    if let Some(rate) = info.rate()
        && let Some(mbps) = Rate::mbps(rate).filter(|&mbps| mbps < path.address.rate)
    {
        findings.push(Finding::new(
            "group-rate",
            too_much("a rate", text::rate(path.address.rate), text::rate(mbps)),
            format!(
                "Mend the link, or slow the group: `rate={}` in OpenSM's partitions.conf, or \
                 `ribs sm --rate {}`.",
                rate.0,
                f64::from(mbps) / 1000.0
            ),
        ));
    }
    let mtu = info.neighbor_mtu();
    if let Some(bytes) = mtu.bytes().filter(|&bytes| bytes < path.mtu) {
        findings.push(Finding::new(
            "group-mtu",
            too_much("an MTU", format!("{} bytes", path.mtu), bytes.to_string()),
            format!(
                "Set `mtu={}` in OpenSM's partitions.conf, or run `ribs sm --mtu {bytes}`.",
                mtu.0
            ),
        ));
    }
    Ok(findings)
}
