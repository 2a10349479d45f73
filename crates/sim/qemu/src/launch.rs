//! Which QEMU to run, what it offers, and its command line.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
};

use anyhow::{Context, Result, bail, ensure};
use command_fds::CommandFdExt;

use crate::{
    debian::{self, run},
    proxy::Proxy,
    transport::Transport,
    vfio::VfioUser,
};

const PROGRAM: &str = "qemu-system-x86_64";
const PACKAGE: &str = "qemu-system-x86";
/// The proxy device crashes QEMU 10.0 and 11.1.
const FIRST_BROKEN_PROXY: u32 = 10;

/// The device through which QEMU reaches a function in another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Device {
    VfioUser,
    Proxy,
}

impl Device {
    /// Takes what QEMU prints for `-version` and for `-device help`.
    fn choose(version: &str, devices: &str) -> Result<Self> {
        let has = |name| devices.contains(&format!("name \"{name}\""));
        let number = version.split_whitespace().skip_while(|&word| word != "version").nth(1);
        let major = number.and_then(|number| number.split('.').next()?.parse::<u32>().ok());
        let (number, major) = number.zip(major).context("it does not give a version of QEMU")?;
        if has("vfio-user-pci") {
            return Ok(Self::VfioUser);
        }
        if !has("x-pci-proxy-dev") {
            bail!("QEMU {number} has neither vfio-user-pci nor x-pci-proxy-dev; use 10.1 or later");
        }
        ensure!(
            major < FIRST_BROKEN_PROXY,
            "QEMU {number} has no vfio-user-pci, and its x-pci-proxy-dev crashes; use 10.1 or later"
        );
        Ok(Self::Proxy)
    }
}

/// A QEMU that can take a simulated function.
pub struct Qemu {
    /// The words that start it.
    words: Vec<OsString>,
    pub(crate) device: Device,
}

impl Qemu {
    /// `program`, or else the one on the path, or else Debian's in the user's cache folder. If that
    /// is not there yet, calls `on_unpack` and unpacks it, as installing it can remove other packages.
    pub fn find(program: Option<&Path>, on_unpack: impl FnOnce()) -> Result<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path =
            || env::split_paths(&path).map(|folder| folder.join(PROGRAM)).find(|it| it.is_file());
        let program = program.map(PathBuf::from).or_else(on_path);
        let words = match &program {
            Some(program) => vec![program.into()],
            None => unpacked(on_unpack)?,
        };
        let ask = |question: &[&str]| run(Command::new(&words[0]).args(&words[1..]).args(question));
        let choose = || Device::choose(&ask(&["-version"])?, &ask(&["-device", "help"])?);
        let name = program.as_deref().unwrap_or(Path::new(PACKAGE)).display();
        let device = choose().with_context(|| format!("cannot use {name}"))?;
        Ok(Self { words, device })
    }

    /// A command line that runs QEMU at this niceness, and sends it `signal` when this thread ends.
    pub(crate) fn command_line(&self, niceness: u8, signal: &str) -> CommandLine {
        let mut command = Command::new("nice");
        command.args(["-n", &niceness.to_string(), "setpriv", "--pdeathsig", signal, "--"]);
        command.args(&self.words);
        CommandLine { command, inherited: Vec::new(), device: self.device }
    }
}

/// The words that start the private copy of Debian's QEMU.
fn unpacked(on_unpack: impl FnOnce()) -> Result<Vec<OsString>> {
    let root = debian::cached(PACKAGE, |work| {
        on_unpack();
        let packages = debian::missing_for(PACKAGE);
        packages.and_then(|packages| debian::unpack(work, &packages)).with_context(|| {
            format!("{PROGRAM} is not on the path, and Debian's {PACKAGE} cannot be unpacked")
        })
    })?;
    let variable = |name: &str, folders: &[&str]| -> Result<OsString> {
        let folders = env::join_paths(folders.iter().map(|folder| root.join(folder)))?;
        Ok([name.as_ref(), &*folders].join(OsStr::new("=")))
    };
    let mut words = vec![
        "env".into(),
        variable("LD_LIBRARY_PATH", &["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"])?,
        variable("QEMU_MODULE_DIR", &["usr/lib/x86_64-linux-gnu/qemu"])?,
        root.join("usr/bin").join(PROGRAM).into(),
    ];
    // A firmware package that the system has already was not unpacked.
    for folder in ["usr/share/qemu", "usr/share/seabios", "usr/lib/ipxe/qemu"] {
        for root in [&root, Path::new("/")] {
            words.extend(["-L".into(), root.join(folder).into()]);
        }
    }
    Ok(words)
}

/// QEMU's command line, and the sockets that it inherits.
pub(crate) struct CommandLine {
    pub command: Command,
    inherited: Vec<OwnedFd>,
    device: Device,
}

impl CommandLine {
    pub fn option(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.command.arg(name).arg(value);
    }

    /// Our end of a connection, and the number of QEMU's.
    pub fn socket(&mut self) -> Result<(UnixStream, RawFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let number = theirs.as_raw_fd();
        self.inherited.push(theirs.into());
        Ok((ours, number))
    }

    /// Puts the machine's memory in a file, where the function can reach it.
    pub fn share_memory(&mut self, bytes: u64) {
        self.option("-object", format!("memory-backend-memfd,id=ribs-ram,share=on,size={bytes}"));
        self.option("-machine", "memory-backend=ribs-ram");
    }

    /// Adds the device, and starts QEMU.
    pub fn spawn(mut self) -> Result<(Child, Box<dyn Transport>)> {
        let transport: Box<dyn Transport> = match self.device {
            Device::VfioUser => Box::new(VfioUser::attach(&mut self)?),
            Device::Proxy => Box::new(Proxy::attach(&mut self)?),
        };
        let process = self.command.preserved_fds(self.inherited).spawn();
        Ok((process.context("cannot start QEMU")?, transport))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROXY: &str = "name \"x-pci-proxy-dev\", bus PCI\n";
    const VFIO: &str = "name \"vfio-pci\", bus PCI, desc \"VFIO-based PCI device assignment\"\n";
    const VFIO_USER: &str = "name \"vfio-user-pci\", bus PCI\n";

    fn choose(version: &str, devices: &[&str]) -> Result<Device, String> {
        let version = format!("QEMU emulator version {version} (Debian 1:{version}+ds-1)\n");
        Device::choose(&version, &devices.concat()).map_err(|error| error.to_string())
    }

    #[test]
    fn vfio_user_is_preferred_and_a_broken_proxy_is_refused() {
        assert_eq!(choose("11.1.4", &[PROXY, VFIO, VFIO_USER]), Ok(Device::VfioUser));
        assert_eq!(choose("7.2.22", &[PROXY, VFIO]), Ok(Device::Proxy));
        assert!(choose("10.0.2", &[PROXY, VFIO]).unwrap_err().contains("crashes"));
        assert!(choose("5.2.0", &[VFIO]).unwrap_err().contains("5.2.0 has neither"));
        assert!(choose("unknown", &[PROXY]).unwrap_err().contains("version"));
    }
}
