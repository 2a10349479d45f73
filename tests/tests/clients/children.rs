//! ibbus's children, from the settings in the HCA's hardware key.

use std::time::Duration;

use anyhow::Result;
use ribs_package::Package;
use ribs_sim::{MachineId, Options, World};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{DeviceState, RegistryValue as Value};
use ribs_tests::packages;

struct Bus {
    world: World,
    machine: MachineId,
    hca: String,
}

impl Bus {
    fn start(model: Model, packages: &[Package], settings: &[&str]) -> Result<Self> {
        let mut world = ribs_tests::world(&[model], Options::default());
        let machine = world.add_machine("alpha", packages);
        for setting in settings {
            world[machine].set(&setting.parse()?)?;
        }
        let card = world.plug(machine, 0, |_| ())?;
        let hca = world.finish(&card.started)?;
        // For the link, whose coming would pass for a complaint.
        world.run_for(Duration::from_secs(1))?;
        Ok(Self { world, machine, hca })
    }

    /// One port, and no driver for any child.
    fn bare() -> Result<Self> {
        Self::start(Model::Lx, &packages()[..1], &[])
    }

    /// Gives the complaints that the rescan causes.
    fn edit(&mut self, name: &str, value: Value) -> Result<Vec<String>> {
        let seen = self.world.trace.since(0).len();
        self.world[self.machine].edit_hardware_key(&self.hca, name, value);
        let scan = self.world[self.machine].rescan(&self.hca);
        self.world.finish(&scan)??;
        let lines = self.world.trace.since(seen).into_iter();
        let complaint = |text: &str| Some(text.strip_prefix("ibbus: ")?.to_owned());
        Ok(lines.filter_map(|line| complaint(&line.text)).collect())
    }

    fn paths(&self) -> Vec<String> {
        let devices = self.world[self.machine].devices().0.into_iter();
        devices.filter(|device| device.depth == 1).map(|device| device.instance_path).collect()
    }

    /// `NAME PORT PKEY` for each child, as its ID and its upper edge have them, in sorted order.
    fn children(&mut self) -> Result<Vec<String>> {
        let paths = self.paths();
        let task = self.world[self.machine].spawn("client", move |k| {
            let describe = |path: &String| {
                let edge = crate::upper_edge(k, path)?;
                let name = path.strip_prefix(r"RIBS\").and_then(|rest| rest.split('\\').next());
                Ok(format!("{} {} {:x}", name.unwrap_or(path), edge.port(), edge.pkey()))
            };
            paths.iter().map(describe).collect::<Result<Vec<_>>>()
        });
        let mut children = self.world.finish(&task)??;
        children.sort();
        Ok(children)
    }

    /// The same, without the child that the one port always has.
    fn added(&mut self) -> Result<Vec<String>> {
        let mut children = self.children()?;
        let usual = children.iter().position(|child| child == "IPoIB 1 ffff");
        children.remove(usual.expect("the default partition has a child"));
        Ok(children)
    }
}

fn lines(texts: &[&str]) -> Value {
    Value::strings(&texts.iter().map(|&text| text.into()).collect::<Vec<_>>())
}

#[test]
fn each_port_has_each_child_under_a_stable_id() -> Result<()> {
    let settings = ["Partitions=8001", "StaticChild=Acme"];
    let mut bus = Bus::start(Model::Ex, &packages()[..1], &settings)?;
    let expected = [
        "Acme 1 ffff",
        "Acme 2 ffff",
        "IPoIB 1 8001",
        "IPoIB 1 ffff",
        "IPoIB 2 8001",
        "IPoIB 2 ffff",
    ];
    assert_eq!(bus.children()?, expected);
    let paths = bus.paths();
    let ends: Vec<_> = paths.iter().filter_map(|path| path.rsplit("&0&").next()).collect();
    assert_eq!(ends, ["Port1", "Port2", "Port1&Pkey8001", "Port2&Pkey8001", "Port1", "Port2"]);

    let settings = ["Partitions=0x0002 1", "StaticChild=Other,RIBS\\Acme"];
    let respelt = Bus::start(Model::Ex, &packages()[..1], &settings)?.paths();
    assert!(paths.iter().all(|path| respelt.contains(path)), "{respelt:#?}");

    for step in [ribs_sim_kernel::Machine::disable, ribs_sim_kernel::Machine::enable] {
        let task = step(&bus.world[bus.machine], &bus.hca);
        bus.world.finish(&task)??;
    }
    assert_eq!(bus.paths(), paths);
    bus.world.unload()
}

#[test]
fn partitions_are_read_as_people_type_them() -> Result<()> {
    let mut bus = Bus::bare()?;
    let unterminated = Value { data: b"a\0b\0".into(), ..Value::string("") };
    for (value, keys) in [
        (Value::string("8001"), &["8001"][..]),
        (Value::string(" 0x8001,0X00aB ; 2\t\"3\",,"), &["8001", "8002", "8003", "80ab"]),
        (Value::string("1 8001 0x0001 FFFF 7fff"), &["8001"]),
        (lines(&["0x8004", "5, 6"]), &["8004", "8005", "8006"]),
        (Value::dword(0x8007), &["8007"]),
        (Value::dword(16), &["8010"]),
        (unterminated, &["80ab"]),
        (Value::string(""), &[]),
    ] {
        assert_eq!(bus.edit("Partitions", value)?, [""; 0]);
        let expected: Vec<_> = keys.iter().map(|key| format!("IPoIB 1 {key}")).collect();
        assert_eq!(bus.added()?, expected);
    }
    bus.world.unload()
}

#[test]
fn static_children_are_read_as_people_type_them() -> Result<()> {
    let mut bus = Bus::bare()?;
    let longest = "N".repeat(32);
    for (value, expected) in [
        (Value::string(r"Acme, ribs\ACME acme:7fff"), &["Acme 1 ffff"][..]),
        (lines(&["IPoIB", "Acme : 0x1", "ipoib:2"]), &["Acme 1 8001", "IPoIB 1 8002"]),
        (Value::string("VEN_1&DEV-2.3"), &["VEN_1&DEV-2.3 1 ffff"]),
        (Value::string(&format!("{longest}:1")), &[&format!("{longest} 1 8001")]),
    ] {
        assert_eq!(bus.edit("StaticChild", value)?, [""; 0]);
        assert_eq!(bus.added()?, expected);
    }
    bus.edit("StaticChild", Value::string("IPoIB:3"))?;
    bus.edit("Partitions", Value::string("3"))?;
    assert_eq!(bus.added()?, ["IPoIB 1 8003"]);
    bus.world.unload()
}

#[test]
fn a_bad_entry_is_logged_once_and_the_rest_work() -> Result<()> {
    let mut bus = Bus::bare()?;
    let (number, name) = ("a hexadecimal number up to FFFF", "a name starts with a letter");
    for (setting, entry, cause) in [
        ("Partitions", "32769", number),
        ("Partitions", "blue", number),
        ("Partitions", "0x", number),
        ("Partitions", "-1", number),
        ("Partitions", "0x8000", "name no partition"),
        ("Partitions", "0", "name no partition"),
        ("StaticChild", r"PCI\VEN_8086", r"starts with RIBS\"),
        ("StaticChild", r"RIBS\a\b", name),
        ("StaticChild", "Café", name),
        ("StaticChild", "a%s%n", name),
        ("StaticChild", "8001", name),
        ("StaticChild", &"N".repeat(33), name),
        ("StaticChild", "Acme:z", number),
    ] {
        let value = Value::string(&format!("a {entry},b"));
        let complaints = bus.edit(setting, value.clone())?;
        let start = format!("{setting}: \"{entry}\" is ignored: ");
        assert!(
            matches!(&complaints[..], [only] if only.starts_with(&start) && only.contains(cause)),
            "{complaints:?}"
        );
        assert_eq!(bus.added()?.len(), 2);
        assert_eq!(bus.edit(setting, value)?, [""; 0]);
        bus.edit(setting, Value::string(""))?;
    }
    bus.world.unload()
}

#[test]
fn the_limits_hold() -> Result<()> {
    let mut bus = Bus::bare()?;
    let keys: Vec<_> = (1..=17).map(|key| format!("{key:x}")).collect();
    let complaints = bus.edit("Partitions", Value::strings(&keys))?;
    assert_eq!(complaints, ["Partitions: \"11\" is ignored: the limit is 16 entries"]);
    assert_eq!(bus.added()?.len(), 16);

    let padded = |characters: usize| Value::string(&format!("{:characters$}", "1"));
    assert_eq!(bus.edit("Partitions", padded(1023))?, [""; 0]);
    assert_eq!(bus.added()?.len(), 1);
    let binary = Value { kind: ribs_wdk_abi::constant("REG_BINARY") as u32, data: vec![1, 0x80] };
    for (value, cause) in [(padded(1024), "more than 2048 bytes"), (binary, "must be a REG_SZ")] {
        let complaints = bus.edit("Partitions", value)?;
        assert!(matches!(&complaints[..], [only] if only.contains(cause)), "{complaints:?}");
        assert_eq!(bus.added()?, [""; 0]);
    }
    bus.world.unload()
}

#[test]
fn a_rescan_adds_and_removes_adapters_and_leaves_the_others_running() -> Result<()> {
    let mut bus = Bus::start(Model::Lx, packages(), &[])?;
    let machine = bus.machine;
    let is_up = |world: &World| world[machine].adapter("ib0").is_some_and(|it| it.link().connected);
    bus.world.wait_for("the link", Duration::from_secs(60), |world| is_up(world))?;
    for (value, count) in [("1 2", 3), ("2", 2), ("0x8002 1", 3), ("", 1)] {
        bus.edit("Partitions", Value::string(value))?;
        let devices = bus.world[machine].devices();
        let started = devices.with_id(r"RIBS\IPoIB").filter(|it| it.state == DeviceState::Started);
        assert_eq!((started.count(), devices.0.len()), (count, count + 1), "{devices}");
        assert!(is_up(&bus.world));
    }
    let removals = bus.world.trace.since(0).into_iter();
    let removals = removals.filter(|entry| entry.text.starts_with("REMOVE sent to"));
    let removed: Vec<_> =
        removals.map(|entry| entry.text[entry.text.len() - 4..].to_owned()).collect();
    assert_eq!(removed, ["8001", "8002", "8001"]);
    bus.world.unload()
}
