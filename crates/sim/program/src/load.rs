//! `ribs-sim load`: anyone's WDM driver, alone or installed on the running stack.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use ribs_package::{CERTIFICATE_FILE, Certificate, Package, inf};
use ribs_sim_fabric::Topology;
use ribs_sim_hca::Model;
use ribs_sim_kernel::{
    BlankCard, DeviceError, DeviceInfo, DeviceState, Machine, Problem, RegistryValue, Task,
};

use crate::{
    Card, MachineId, Options, World,
    cli::{Setup, say},
    demo::{MACHINES, connected_adapter},
};

const SIZE_LIMIT: u64 = 256 << 20;
/// How the hardware IDs of ibbus's children start.
const ENUMERATOR: &str = r"RIBS\";

#[derive(Args)]
pub(crate) struct Arguments {
    /// A .sys file, which need not be signed, or the .inf file of a signed package; a PDB beside a
    /// driver gives stacks their source lines
    file: PathBuf,
    /// The certificate that signed the package [default: ribs-test.cer, beside the INF or else in
    /// the folder of --packages]
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// How long the package's devices run before they are stopped, in virtual seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=86_400))]
    time: u64,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) struct Load {
    world: World,
    subject: Subject,
}

enum Subject {
    Image(Task<Result<(), Problem>>),
    Package(Box<Installation>),
}

impl Load {
    /// An error is a fault of the input.
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let file = &arguments.file;
        let size = file.metadata().with_context(|| unreadable(file))?.len();
        ensure!(size <= SIZE_LIMIT, "{} is larger than {} MiB", file.display(), SIZE_LIMIT >> 20);
        match file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("sys") => Self::image(arguments),
            Some("inf") => Self::package(arguments),
            _ => bail!("{}: only a .sys file or an .inf file can be loaded", file.display()),
        }
    }

    fn image(Arguments { file, setup, .. }: &Arguments) -> Result<Self> {
        let image = fs::read(file).with_context(|| unreadable(file))?;
        let options = Options { seed: setup.seed, manager: None, ..Options::default() };
        let mut world = World::new(Topology::one_switch(&[])?, options);
        let machine = world.add_machine("alpha", &[]);
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        scrutinize(&world[machine], &name);
        let task = world[machine].run_driver(&name, image, Some(file.with_extension("pdb")));
        Ok(Self { world, subject: Subject::Image(task) })
    }

    fn package(Arguments { file, cert, time, setup }: &Arguments) -> Result<Self> {
        let folder = file.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
        let beside = Some(folder.join(CERTIFICATE_FILE)).filter(|cert| cert.exists());
        let cert = cert.clone().or(beside).unwrap_or(setup.packages.join(CERTIFICATE_FILE));
        let trusted = Certificate::load(&cert)?;
        // A fault of the INF itself has nothing to do with signing.
        inf::Inf::parse(file, &fs::read(file).with_context(|| unreadable(file))?)?;
        let package = Package::open(folder, &trusted).with_context(|| {
            let (file, cert) = (file.display(), cert.display());
            format!("{file} is no whole package signed by {cert} (see `cargo xtask sign`)")
        })?;

        let (mut world, machines) =
            setup.world_with(Some(package.clone()), machines_for(&package), &[])?;
        let services = package.inf.models.iter().flat_map(|model| &model.install.services);
        for service in services {
            machines.iter().for_each(|&machine| scrutinize(&world[machine], &service.binary));
        }
        let cards = (0..).zip(machines).map(|(ca, machine)| world.plug(machine, ca, |_| ()));
        let cards = cards.collect::<Result<_>>()?;
        setup.start_capture(&mut world)?;
        let installation =
            Installation { package, machines, cards, time: Duration::from_secs(*time) };
        Ok(Self { world, subject: Subject::Package(Box::new(installation)) })
    }

    pub fn run(self) -> Result<()> {
        let Self { mut world, subject } = self;
        world.watch(|entry| say(entry));
        let outcome = match subject {
            Subject::Image(task) => return Ok(world.finish(&task)??),
            Subject::Package(installation) => installation.run(&mut world),
        };
        world.finish_capture(outcome)
    }
}

/// Adds the checks that are too slow for every driver.
fn scrutinize(machine: &Machine, file: &str) {
    machine.count_instructions(file);
    machine.fence_pool(file);
}

/// Both machines get the same InfiniHost if the package names that one alone.
fn machines_for(package: &Package) -> [(&'static str, Model); 2] {
    let is_named = |model: Model| {
        let own = format!(r"PCI\VEN_15B3&DEV_{:04X}", model.device_id());
        let mut ids = package.inf.models.iter().flat_map(|model| &model.ids);
        ids.any(|id| id.to_ascii_uppercase().starts_with(&own))
    };
    let named = MACHINES.into_iter().map(|(_, model)| model).find(|&model| is_named(model));
    MACHINES.map(|(name, own)| (name, named.filter(|_| !is_named(own)).unwrap_or(own)))
}

fn unreadable(file: &Path) -> String {
    format!("cannot read {}", file.display())
}

/// A package in the driver stores of two machines, each with a card.
struct Installation {
    package: Package,
    machines: [MachineId; 2],
    cards: Vec<Card>,
    time: Duration,
}

impl Installation {
    fn run(self, world: &mut World) -> Result<()> {
        say("== Starting both machines (times are virtual seconds)");
        let hcas = self.cards.iter().map(|card| world.finish(&card.started));
        let hcas = hcas.collect::<Result<Vec<_>>>()?;
        self.add_children(world, &hcas)?;
        self.add_card(world)?;
        self.add_root_device(world)?;

        say("\n== Device trees");
        for machine in self.machines {
            say(format_args!("{}\n{}", world[machine].name(), world[machine].devices()));
        }
        self.check(world)?;
        say(format_args!("== Running for {:?}", self.time));
        world.run_for(self.time)?;
        self.check(world)?;

        self.exercise(world)?;

        say("\n== Removing the devices");
        world.unload()?;
        say("\nEvery driver has unloaded, and nothing leaked.");
        Ok(())
    }

    /// Puts the first machine's first device through all that Windows may do to it.
    fn exercise(&self, world: &mut World) -> Result<()> {
        type Step = fn(&Machine, &str) -> Task<Result<(), DeviceError>>;
        let machine = self.machines[0];
        let device = self.devices(&world[machine]).swap_remove(0).instance_path;
        // A driver may refuse.
        let ask = |world: &mut World, title: &str, step: Step| {
            say(format_args!("\n== {title}"));
            match world.finish(&step(&world[machine], &device))? {
                Err(veto @ DeviceError::Vetoed { .. }) => say(printable(&veto.to_string())),
                outcome => outcome?,
            }
            anyhow::Ok(())
        };
        ask(world, "Stopping and restarting", Machine::restart)?;
        ask(world, "Cancelling a stop", Machine::query_stop_and_cancel)?;
        ask(world, "Cancelling a removal", Machine::query_remove_and_cancel)?;
        ask(world, "Sleeping", |machine, _| machine.sleep())?;
        world.finish(&world[machine].wake())?;
        ask(world, "Disabling", Machine::disable)?;
        ask(world, "Enabling", Machine::enable)?;
        self.check(world)?;
        ask(world, "Removing by surprise", Machine::surprise_remove)
    }

    fn ids(&self) -> impl Iterator<Item = &str> {
        self.package.inf.models.iter().flat_map(|model| &model.ids).map(String::as_str)
    }

    fn runs_on(&self, device: &DeviceInfo) -> bool {
        let mut services = self.package.inf.models.iter().flat_map(|model| &model.install.services);
        services.any(|ours| device.stack[1..].iter().any(|it| it.eq_ignore_ascii_case(&ours.name)))
    }

    /// Those that the INF names, or that run its services.
    fn devices(&self, machine: &Machine) -> Vec<DeviceInfo> {
        // A card's hardware IDs say more than an INF has to.
        let is_named = |own: &String| {
            let own = own.to_ascii_uppercase() + "&";
            self.ids().any(|id| own.starts_with(&(id.to_ascii_uppercase() + "&")))
        };
        let mut devices = machine.devices().0;
        devices.retain(|device| device.hardware_ids.iter().any(is_named) || self.runs_on(device));
        devices
    }

    fn has_device(&self, machine: &Machine) -> bool {
        !self.devices(machine).is_empty()
    }

    /// Gives a PCI driver the InfiniHost if it names that, and otherwise a blank card.
    fn add_card(&self, world: &mut World) -> Result<()> {
        let is_card = |device: &DeviceInfo| device.instance_path.starts_with(r"PCI\");
        for machine in self.machines {
            let card = |world: &World| self.devices(&world[machine]).into_iter().find(is_card);
            if card(world).is_none()
                && let Some(blank) = self.ids().find_map(BlankCard::named)
            {
                world.finish(&world[machine].plug(Box::new(blank)))?;
            }
            if let Some(card) = card(world).filter(|card| !self.runs_on(card)) {
                let forced = world[machine].update(self.package.clone(), &card.hardware_ids[0]);
                world.finish(&forced)??;
            }
        }
        Ok(())
    }

    /// Does what an administrator would, unless `--set StaticChild` or a card has given the package
    /// a device already.
    fn add_children(&self, world: &mut World, hcas: &[String]) -> Result<()> {
        let children = self.ids().filter(|id| id.to_ascii_uppercase().starts_with(ENUMERATOR));
        let children = children.collect::<Vec<_>>().join(" ");
        if children.is_empty() || self.has_device(&world[self.machines[0]]) {
            return Ok(());
        }
        for machine in self.machines {
            connected_adapter(world, machine)?;
        }
        say(format_args!("\n== Setting StaticChild to {} and rescanning", printable(&children)));
        let scans = self.machines.iter().zip(hcas).map(|(&machine, hca)| {
            world[machine].edit_hardware_key(hca, "StaticChild", RegistryValue::string(&children));
            world[machine].rescan(hca)
        });
        scans.collect::<Vec<_>>().iter().try_for_each(|scan| Ok(world.finish(scan)??))
    }

    /// Does what `devcon install` would, for a package that has no other device.
    fn add_root_device(&self, world: &mut World) -> Result<()> {
        let id = self.ids().find(|id| id.to_ascii_uppercase().starts_with(r"ROOT\"));
        let Some(id) = id.filter(|_| !self.has_device(&world[self.machines[0]])) else {
            return Ok(());
        };
        let tasks = self.machines.map(|machine| world[machine].add_device(id));
        tasks.iter().try_for_each(|task| Ok(world.finish(task)?.map(drop)?))
    }

    /// Fails unless the package's drivers run on every device that it names, and there is one.
    fn check(&self, world: &World) -> Result<()> {
        for machine in self.machines.map(|machine| &world[machine]) {
            ensure!(
                self.has_device(machine),
                "no device has an ID that the INF names ({}). A client of ibbus names {ENUMERATOR}NAME, \
                 where NAME is a legal entry of StaticChild",
                printable(&self.ids().collect::<Vec<_>>().join(", "))
            );
            for device in self.devices(machine) {
                let (name, path) = (machine.name(), &device.instance_path);
                let state = printable(&device.state.to_string());
                ensure!(device.state == DeviceState::Started, "{name}: {path}: {state}");
                ensure!(
                    self.runs_on(&device),
                    "{name}: {path} runs none of the INF's services: another package matches it \
                     better, or has a later DriverVer"
                );
            }
        }
        Ok(())
    }
}

/// Text from an INF, which must not drive the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
