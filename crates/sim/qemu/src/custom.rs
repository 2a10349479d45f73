//! A machine that the user describes with QEMU's own arguments.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use ribs_sim_base::pci::Function;

use crate::{Qemu, launch::Device, vm::Vm};

/// QEMU's, for a PC.
const DEFAULT_MEMORY: u64 = 128 << 20;
/// QEMU rounds a machine's memory up to a multiple of this, and a backend's must match.
const MEMORY_GRANULE: u64 = 8192;
/// Options that cannot work, and why.
const REFUSED: &[(&str, &str)] = &[
    ("daemonize", "QEMU must end with the simulation"),
    ("readconfig", "the machine's memory must be described in the arguments"),
    ("mem-path", "use -object memory-backend-file with share=on, and -machine memory-backend="),
];

/// The user's machine, checked but not yet started. [`crate::Live::host`] runs it.
pub struct Custom {
    qemu: Qemu,
    arguments: Vec<OsString>,
    /// The size of the shared memory to add, unless the arguments have their own.
    memory: Option<u64>,
}

impl Custom {
    /// Refuses a machine in which the function cannot work. Other mistakes are left to QEMU.
    pub fn new(qemu: Qemu, arguments: &[OsString]) -> Result<Self> {
        let memory = Options::parse(arguments).check(qemu.device)?;
        Ok(Self { qemu, arguments: arguments.into(), memory })
    }

    pub(crate) fn start(self, function: Box<dyn Function>) -> Result<Vm> {
        let mut line = self.qemu.command_line(0, "TERM");
        // They come first, so that the user's devices keep their slots.
        line.command.args(self.arguments);
        if let Some(bytes) = self.memory {
            line.share_memory(bytes);
        }
        Vm::start(line, "QEMU's machine".into(), None, function)
    }
}

/// QEMU's options in order, by their names without dashes.
struct Options(Vec<(String, Properties)>);

/// An option's value, as keys and values. A first item without a key has the empty one.
struct Properties(Vec<(String, String)>);

impl Properties {
    fn parse(value: &str) -> Self {
        // Doubled commas are text, and JSON that is flat says the same as a list.
        let mut list = value.replace(",,", "");
        if list.starts_with('{') {
            list = list.replace(['{', '}', '"', '\'', ' ', '\t', '\r', '\n'], "").replace(':', "=");
        }
        let property = |(index, item): (usize, &str)| match item.split_once('=') {
            Some((key, value)) => (key.replace('_', "-"), value.into()),
            None if index == 0 => (String::new(), item.into()),
            None => (item.into(), "on".into()),
        };
        Self(list.split(',').enumerate().map(property).collect())
    }

    /// The last value that has one of these keys.
    fn get(&self, keys: &[&str]) -> Option<&str> {
        self.0.iter().rev().find(|(key, _)| keys.contains(&&**key)).map(|(_, value)| &**value)
    }
}

impl Options {
    fn parse(arguments: &[OsString]) -> Self {
        let mut words = arguments.iter().map(|word| word.to_string_lossy()).peekable();
        let mut options = Vec::new();
        while let Some(word) = words.next() {
            let Some(name) = word.strip_prefix("--").or(word.strip_prefix('-')) else { continue };
            // Only free text is expected to begin with a dash.
            let value =
                words.next_if(|it| matches!(name, "append" | "name") || !it.starts_with('-'));
            let name = if name == "M" { "machine" } else { name };
            options.push((name.into(), Properties::parse(&value.unwrap_or_default())));
        }
        Self(options)
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &Properties> {
        self.0.iter().filter(move |(it, _)| it == name).map(|(_, properties)| properties)
    }

    fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    /// A property of an option whose repetitions QEMU merges.
    fn get(&self, name: &str, keys: &[&str]) -> Option<&str> {
        self.all(name).filter_map(|properties| properties.get(keys)).last()
    }

    /// Gives the size of the shared memory to add.
    fn check(&self, device: Device) -> Result<Option<u64>> {
        if let Some((name, why)) = REFUSED.iter().find(|(name, _)| self.has(name)) {
            bail!("-{name} cannot be used: {why}");
        }
        let mut drivers = self.all("device").filter_map(|device| device.get(&["", "driver"]));
        if let Some(iommu) = drivers.find(|driver| driver.contains("iommu")) {
            bail!("-device {iommu} cannot be used: the card does not work behind an IOMMU");
        }
        if device == Device::Proxy {
            self.check_for_proxy().context("this QEMU lacks vfio-user, which came with 10.1")?;
        }
        if self.has("numa") || self.get("machine", &["memory-backend"]).is_some() {
            return self.check_backends().map(|()| None);
        }
        let size = match (self.get("m", &["", "size"]), self.get("machine", &["memory.size"])) {
            (Some(size), _) => bytes(size, 1 << 20)?,
            (None, Some(size)) => bytes(size, 1)?,
            (None, None) => 0,
        };
        Ok(Some(if size == 0 { DEFAULT_MEMORY } else { size }))
    }

    fn check_backends(&self) -> Result<()> {
        let kind = |object| Properties::get(object, &["", "qom-type"]).unwrap_or_default();
        let backends: Vec<_> =
            self.all("object").filter(|it| kind(it).starts_with("memory-backend-")).collect();
        let is_shared = |backend| {
            let share = Properties::get(backend, &["share"]);
            let share = share.map(|it| matches!(it, "on" | "yes" | "true" | "y"));
            match kind(backend) {
                "memory-backend-memfd" | "memory-backend-shm" => share.unwrap_or(true),
                "memory-backend-file" => share.unwrap_or(false),
                _ => false,
            }
        };
        ensure!(
            !backends.is_empty() && backends.into_iter().all(is_shared),
            "the card cannot reach the machine's memory: with -numa or memory-backend=, all of it \
             must be in memory-backend-memfd or memory-backend-file objects with share=on"
        );
        Ok(())
    }

    fn check_for_proxy(&self) -> Result<()> {
        let machine = self.get("machine", &["", "type"]).unwrap_or_default();
        ensure!(machine.contains("q35"), "its proxy device needs -machine q35");
        let accelerators = self.all("accel").filter_map(|accel| accel.get(&["", "accel"]));
        let mut accelerators = accelerators.chain(self.get("machine", &["accel"]));
        ensure!(
            !self.has("enable-kvm") && accelerators.all(|name| name == "tcg"),
            "its proxy device needs -accel tcg, and no other accelerator"
        );
        let counts = self.all("smp").flat_map(|smp| &smp.0);
        let in_machine = self.all("machine").flat_map(|machine| &machine.0);
        let mut counts = counts.chain(in_machine.filter(|(key, _)| key.starts_with("smp.")));
        ensure!(
            counts.all(|(_, count)| count == "1")
                || self.get("accel", &["thread"]) == Some("single"),
            "its proxy device needs one vCPU thread: use -smp 1, or -accel tcg,thread=single"
        );
        Ok(())
    }
}

/// A size such as `512`, `4G` or `1.5g`, which counts in `unit` unless it has a suffix.
fn bytes(size: &str, unit: u64) -> Result<u64> {
    let suffix = size.chars().last().and_then(|it| "BKMGTPE".find(it.to_ascii_uppercase()));
    let (number, unit) = match suffix {
        Some(power) => (&size[..size.len() - 1], 1 << (10 * power)),
        None => (size, unit),
    };
    let number = number.parse().ok().filter(|number: &f64| *number >= 0.0);
    let bytes = number.map(|number| (number * unit as f64).round() as u64);
    bytes
        .and_then(|bytes| bytes.checked_next_multiple_of(MEMORY_GRANULE))
        .with_context(|| format!("{size:?} is not a size of memory, as 512M and 4G are"))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn check(device: Device, line: &str) -> Result<Option<u64>, String> {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        Options::parse(&arguments).check(device).map_err(|error| format!("{error:#}"))
    }

    const PARTS: &[&str] = &[
        " -m ",
        " -M ",
        " --smp ",
        " -object ",
        " -accel ",
        " ",
        "-",
        ",",
        "=",
        "{",
        "\"",
        ":",
        "size",
        "q35",
        "memory-backend",
        "9",
        "0",
        ".",
        "G",
        "E",
        "é",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_line_is_refused_or_gets_whole_granules(parts in vec(select(PARTS), 0..12)) {
            for device in [Device::Proxy, Device::VfioUser] {
                let size = check(device, &parts.concat()).ok().flatten();
                prop_assert!(size.is_none_or(|size| size != 0 && size % MEMORY_GRANULE == 0));
            }
        }
    }

    #[test]
    fn memory_is_sized_as_qemu_sizes_it() {
        for (line, kilobytes) in [
            ("disk.img", 128 << 10),
            ("-m 0", 128 << 10),
            ("-m 512", 512 << 10),
            ("-snapshot --m 4G disk.img", 4 << 20),
            ("-m 1.5g", 1536 << 10),
            ("-m 100001k", 100_008),
            ("-m 268435456B", 256 << 10),
            ("-m slots=2,size=300,maxmem=4G", 300 << 10),
            ("-m 1G -m 2G -m slots=2,maxmem=4G", 2 << 20),
            ("-M q35,memory.size=1G", 1 << 20),
            ("-m 1G -append -m -name -daemonize", 1 << 20),
            ("-m 1G -object memory-backend-ram,id=dimm,size=1G", 1 << 20),
        ] {
            assert_eq!(check(Device::VfioUser, line), Ok(Some(kilobytes << 10)), "{line}");
        }
    }

    #[test]
    fn memory_that_is_shared_already_is_left_alone() {
        for line in [
            "-object memory-backend-memfd,id=m,size=1G -machine memory-backend=m",
            "-object memory-backend-file,id=m,mem-path=a,,share=off,share=on -numa node,memdev=m",
            r#"-object {"qom-type":"memory-backend-file","share":true} -M memory-backend=m"#,
        ] {
            assert_eq!(check(Device::VfioUser, line), Ok(None), "{line}");
        }
    }

    #[test]
    fn what_cannot_work_is_refused_with_its_cause() {
        for (line, cause) in [
            ("-m lots", "\"lots\" is not a size"),
            ("-m 99999E", "not a size"),
            ("-m", "not a size"),
            ("-daemonize", "must end with"),
            ("-mem-path /dev/hugepages", "memory-backend-file"),
            ("-device intel-iommu,intremap=on", "IOMMU"),
            ("-numa node", "share=on"),
            ("-object memory-backend-ram,id=m,share=on -M memory-backend=m", "share=on"),
            ("-object memory-backend-file,id=m -M memory-backend=m", "share=on"),
            ("-object memory-backend-memfd,id=m,share=off -M memory-backend=m", "share=on"),
        ] {
            assert!(check(Device::VfioUser, line).unwrap_err().contains(cause), "{line}");
        }
    }

    #[test]
    fn only_the_proxy_limits_the_machine() {
        for (line, cause) in [
            ("-m 1G", "-machine q35"),
            ("-M q35 -machine type=pc", "-machine q35"),
            ("-M q35 -enable-kvm", "-accel tcg"),
            ("-M q35,accel=kvm:tcg", "-accel tcg"),
            ("-M q35 -accel kvm -accel tcg", "-accel tcg"),
            ("-M q35 -smp 2", "one vCPU thread"),
            ("-M q35 -smp sockets=1,cores=4 -accel tcg,thread=multi", "one vCPU thread"),
            ("-M q35,smp.cpus=2", "one vCPU thread"),
        ] {
            assert!(check(Device::Proxy, line).unwrap_err().contains(cause), "{line}");
            assert!(check(Device::VfioUser, line).is_ok(), "{line}");
        }
        for line in ["-M pc-q35-7.2 -smp 1", "-M q35 -smp 4 -accel tcg,thread=single"] {
            assert!(check(Device::Proxy, line).is_ok(), "{line}");
        }
    }
}
