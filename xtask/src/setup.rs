//! The system packages that each command needs, and their installation.

use std::{
    collections::BTreeSet,
    env,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    host::{Run, step},
    kit, tools,
};

/// What a package is needed for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Build,
    Test,
    /// Linux guests, which use the host's tools.
    Linux,
    /// OpenSM on the simulated fabric.
    OpenSm,
    Bench,
    /// Not in [`Self::ALL`], as the tests do not compile libFuzzer.
    Fuzz,
}

impl Purpose {
    pub const ALL: &[Self] = &[Self::Build, Self::Test, Self::Linux, Self::OpenSm, Self::Bench];
}

/// Something that a command needs, and the package that holds it under each package manager. An
/// empty package name means that the system does not need it.
struct Need {
    name: &'static str,
    purpose: Purpose,
    probe: Probe,
    apt: &'static str,
    dnf: &'static str,
    winget: &'static str,
}

/// How to tell that a need is met.
enum Probe {
    /// A program of the need's name is on the path.
    Program,
    /// This file exists.
    File(&'static str),
    /// The function finds it.
    Found(fn() -> Option<PathBuf>),
}

#[rustfmt::skip]
const NEEDS: &[Need] = {
    use {Probe::*, Purpose::*};
    &[
        Need { name: "clang", purpose: Build, probe: Program, apt: "clang", dnf: "clang", winget: "" },
        Need { name: "libclang", purpose: Build, probe: Found(kit::libclang), apt: "libclang-dev", dnf: "clang-devel", winget: "LLVM.LLVM" },
        Need { name: "mingw-w64 headers", purpose: Build, probe: Found(kit::mingw_headers), apt: "mingw-w64-x86-64-dev", dnf: "mingw64-headers mingw64-crt", winget: "" },
        Need { name: "Windows Driver Kit", purpose: Build, probe: Found(kit::real_wdk), apt: "", dnf: "", winget: "Microsoft.WindowsSDK.10.0.26100 Microsoft.WindowsWDK.10.0.26100" },
        Need { name: "osslsigncode", purpose: Test, probe: Program, apt: "osslsigncode", dnf: "osslsigncode", winget: "" },
        Need { name: "openssl", purpose: Test, probe: Program, apt: "openssl", dnf: "openssl", winget: "" },
        Need { name: "tshark", purpose: Test, probe: Program, apt: "tshark", dnf: "wireshark-cli", winget: "" },
        Need { name: "dot", purpose: Test, probe: Program, apt: "graphviz", dnf: "graphviz", winget: "" },
        Need { name: "Wine", purpose: Test, probe: Found(wine), apt: "wine64", dnf: "wine-core", winget: "" },
        Need { name: "opensm", purpose: OpenSm, probe: File("/usr/sbin/opensm"), apt: "opensm", dnf: "opensm", winget: "" },
        Need { name: "ibnetdiscover", purpose: Test, probe: File("/usr/sbin/ibnetdiscover"), apt: "infiniband-diags", dnf: "infiniband-diags", winget: "" },
        Need { name: "libumad2sim", purpose: OpenSm, probe: Found(umad2sim), apt: "libumad2sim0", dnf: "ibsim", winget: "" },
        Need { name: "cppcheck", purpose: Test, probe: Program, apt: "cppcheck", dnf: "cppcheck", winget: "" },
        Need { name: "shellcheck", purpose: Test, probe: Program, apt: "shellcheck", dnf: "ShellCheck", winget: "" },
        Need { name: "valgrind", purpose: Bench, probe: Program, apt: "valgrind", dnf: "valgrind valgrind-devel", winget: "" },
        Need { name: "gcc", purpose: Bench, probe: Program, apt: "gcc", dnf: "gcc", winget: "" },
        Need { name: "libibverbs", purpose: Bench, probe: File("/usr/include/infiniband/verbs.h"), apt: "libibverbs-dev", dnf: "rdma-core-devel", winget: "" },
        Need { name: "iperf3", purpose: Bench, probe: Program, apt: "iperf3", dnf: "iperf3", winget: "" },
        Need { name: "ss", purpose: Bench, probe: Program, apt: "iproute2", dnf: "iproute", winget: "" },
        Need { name: "ping", purpose: Bench, probe: Program, apt: "iputils-ping", dnf: "iputils", winget: "" },
        Need { name: "c++", purpose: Fuzz, probe: Program, apt: "g++", dnf: "gcc-c++", winget: "" },
        Need { name: "lsmod", purpose: Linux, probe: Program, apt: "kmod", dnf: "", winget: "" },
        Need { name: "xz", purpose: Linux, probe: Program, apt: "xz-utils", dnf: "", winget: "" },
        Need { name: "ip", purpose: Linux, probe: Program, apt: "iproute2", dnf: "", winget: "" },
        Need { name: "ping", purpose: Linux, probe: Program, apt: "iputils-ping", dnf: "", winget: "" },
        Need { name: "iperf3", purpose: Linux, probe: Program, apt: "iperf3", dnf: "", winget: "" },
        Need { name: "socat", purpose: Linux, probe: Program, apt: "socat", dnf: "", winget: "" },
        Need { name: "dnsmasq", purpose: Linux, probe: File("/usr/sbin/dnsmasq"), apt: "dnsmasq-base", dnf: "", winget: "" },
        Need { name: "ibv_devinfo", purpose: Linux, probe: Program, apt: "ibverbs-utils", dnf: "", winget: "" },
        Need { name: "rping", purpose: Linux, probe: Program, apt: "rdmacm-utils", dnf: "", winget: "" },
        Need { name: "ib_send_bw", purpose: Linux, probe: Program, apt: "perftest", dnf: "", winget: "" },
        Need { name: "libmthca", purpose: Linux, probe: File("/etc/libibverbs.d/mthca.driver"), apt: "ibverbs-providers", dnf: "", winget: "" },
        Need { name: "smpquery", purpose: Linux, probe: File("/usr/sbin/smpquery"), apt: "infiniband-diags", dnf: "", winget: "" },
    ]
};

#[derive(Clone, Copy, PartialEq)]
enum Manager {
    Apt,
    Dnf,
    Winget,
}

impl Manager {
    /// This system's, or apt where there is none that we know, for the sake of its package names.
    fn detect() -> Self {
        if cfg!(windows) {
            Self::Winget
        } else if on_path("dnf") && !on_path("apt-get") {
            Self::Dnf
        } else {
            Self::Apt
        }
    }

    fn package(self, need: &Need) -> &'static str {
        match self {
            Self::Apt => need.apt,
            Self::Dnf => need.dnf,
            Self::Winget => need.winget,
        }
    }

    /// The command that installs `needs`, word by word.
    fn install(self, needs: &[&Need]) -> Vec<&'static str> {
        let command = match self {
            Self::Apt => "apt-get install -y --no-remove --no-install-recommends",
            Self::Dnf => "dnf install -y",
            Self::Winget => "winget install --exact",
        };
        let packages: BTreeSet<_> =
            needs.iter().flat_map(|need| self.package(need).split(' ')).collect();
        command.split(' ').chain(packages).collect()
    }

    fn missing(self, purposes: &[Purpose]) -> Vec<&'static Need> {
        let met = |need: &Need| match need.probe {
            Probe::Program => on_path(need.name),
            Probe::File(path) => Path::new(path).exists(),
            Probe::Found(find) => find().is_some(),
        };
        let wanted =
            |need: &Need| purposes.contains(&need.purpose) && !self.package(need).is_empty();
        NEEDS.iter().filter(|need| wanted(need) && !met(need)).collect()
    }

    /// Says what is missing and how to install it.
    fn advice(self, missing: &[&Need]) -> String {
        let sudo = if self == Self::Winget || is_root() { "" } else { "sudo " };
        let command = self.install(missing).join(" ");
        let update = if self == Self::Apt { &format!("{sudo}apt-get update; ") } else { "" };
        format!("missing {}. To install:\n    {update}{sudo}{command}", names(missing))
    }
}

fn names(needs: &[&Need]) -> String {
    needs.iter().map(|need| need.name).collect::<Vec<_>>().join(", ")
}

pub fn on_path(program: &str) -> bool {
    let file = Path::new(program).with_extension(env::consts::EXE_EXTENSION);
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(&file).is_file())
}

fn umad2sim() -> Option<PathBuf> {
    let library = |folder| Path::new(folder).join("umad2sim/libumad2sim.so");
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"].map(library).into_iter().find(|path| path.exists())
}

/// Debian's smallest package puts nothing on the path.
fn wine() -> Option<PathBuf> {
    ["/usr/lib/wine/wine64", "/usr/bin/wine"].map(PathBuf::from).into_iter().find(|it| it.exists())
}

fn is_root() -> bool {
    Command::new("id").arg("-u").text().is_ok_and(|id| id == "0")
}

/// Fails, with the command to run, if anything is missing.
pub fn check() -> Result<()> {
    let manager = Manager::detect();
    let missing = manager.missing(Purpose::ALL);
    let packages = (!missing.is_empty()).then(|| manager.advice(&missing));
    let advice: Vec<_> = packages.into_iter().chain(tools::lacking()).collect();
    ensure!(advice.is_empty(), advice.join("\n"));
    println!("Nothing is missing.");
    Ok(())
}

/// Installs what `purposes` need.
pub fn install(purposes: &[Purpose]) -> Result<()> {
    install_packages(purposes)?;
    if purposes.contains(&Purpose::Test) { tools::install() } else { Ok(()) }
}

/// Installs the system's packages: directly as root, and otherwise after asking.
fn install_packages(purposes: &[Purpose]) -> Result<()> {
    let manager = Manager::detect();
    let missing = manager.missing(purposes);
    if missing.is_empty() {
        return Ok(());
    }
    let (advice, install) = (manager.advice(&missing), manager.install(&missing));
    ensure!(
        on_path(install[0]),
        "{advice}\nThis system has no {}; use its own packages.",
        install[0]
    );

    let mut prefix = Vec::new();
    if !is_root() {
        ask(&advice)?;
        prefix.extend((manager != Manager::Winget).then_some("sudo"));
    }
    if manager == Manager::Apt {
        prefix.extend(["env", "DEBIAN_FRONTEND=noninteractive"]);
    }
    // Standard output is kept for the results of the command that we install for.
    let command = |words: &[&str]| {
        let words = [&prefix, words].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).stdout(Stdio::from(io::stderr()));
        command
    };
    step("Installing", names(&missing));
    if manager == Manager::Apt && command(&["apt-get", "update"]).run().is_err() {
        step("Continuing", "with the package lists at hand");
    }
    command(&install).run().context(advice)?;

    let missing = manager.missing(purposes);
    ensure!(missing.is_empty(), "installed, but still cannot find {}", names(&missing));
    Ok(())
}

fn ask(advice: &str) -> Result<()> {
    if !io::stdin().is_terminal() {
        bail!("{advice}\nThere is no terminal to ask on, so run that yourself and try again.");
    }
    eprint!("This system is {advice}\nRun that now? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was installed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_names_the_need_and_each_systems_package() {
        let libclang = NEEDS.iter().find(|need| need.name == "libclang").unwrap();
        for (manager, command) in [
            (Manager::Apt, "apt-get install -y --no-remove --no-install-recommends libclang-dev"),
            (Manager::Dnf, "dnf install -y clang-devel"),
            (Manager::Winget, "\n    winget install --exact LLVM.LLVM"),
        ] {
            let advice = manager.advice(&[libclang]);
            assert!(
                advice.starts_with("missing libclang.") && advice.ends_with(command),
                "{advice}"
            );
        }
    }
}
