//! The zip's SDK, used as its manual says, outside the checkout.

use std::{
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use ribs_package::{CERTIFICATE_FILE, Certificate, Package, inf::Inf};
use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_tests::{checkout, packages, release, traced};
use tempfile::TempDir;

/// The exit status and all that was printed.
pub fn outcome(command: &mut Command) -> Result<(Option<i32>, String)> {
    let output = command.output()?;
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

fn xtask(args: &[&dyn AsRef<OsStr>]) -> Result<()> {
    let mut command = Command::new(env!("CARGO"));
    let (status, printed) = outcome(command.arg("xtask").args(args).current_dir(checkout("")))?;
    ensure!(status == Some(0), "{command:?}: {printed}");
    Ok(())
}

pub fn compile(source: &Path, include: &Path) -> Result<()> {
    xtask(&[&"cc", &source, &"--", &"-Wall", &"-Wextra", &"-Werror", &"-I", &include])
}

/// The unpacked zip.
struct Download(TempDir);

impl Download {
    fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("my downloads").tempdir()?;
        zip::ZipArchive::new(File::open(release().join("ribs.zip"))?)?.extract(&folder)?;
        Ok(Self(folder))
    }

    fn sdk(&self, path: &str) -> PathBuf {
        self.0.path().join("sdk").join(path)
    }

    /// Builds the C sample against the header in `include`, and gives its INF.
    fn build_c(&self, include: &Path) -> Result<PathBuf> {
        compile(&self.sdk("samples/c/sample_c.c"), include)?;
        Ok(self.sdk("samples/c/sample_c.inf"))
    }

    fn load(&self, inf: &Path, options: &[&str]) -> Result<(Option<i32>, String)> {
        let mut sim = Command::new(env!("CARGO_BIN_EXE_sim"));
        outcome(sim.arg("load").arg(inf).arg("--packages").arg(self.0.path()).args(options))
    }

    /// Signs a sample, and has each of the three ports use its own buffer, and then one port's.
    fn moves_data(&self, inf: &Path) -> Result<()> {
        Inf::parse_strictly(inf, &fs::read(inf)?)?;
        xtask(&[&"sign", &inf])?;
        let transfers = |options: &[&str]| {
            let (status, printed) = self.load(inf, options)?;
            ensure!(status == Some(0) && printed.contains("nothing leaked"), "{printed}");
            let ends = |line: &str| {
                let line = line.strip_suffix(" and read them back")?.split_once(": port ")?.1;
                let (from, to) = line.split_once(" wrote 16384 bytes to port ")?;
                Some((from.to_owned(), to.to_owned()))
            };
            let found: Vec<_> = printed
                .lines()
                .take_while(|line| !line.starts_with("== Stopping"))
                .filter_map(ends)
                .collect();
            ensure!(found.len() == 3, "{printed}");
            Ok(found)
        };
        let alone = transfers(&[])?;
        assert!(alone.iter().all(|(from, to)| from == to), "{alone:?}");
        let peer = &alone[0].0;
        let together = transfers(&["--set", &format!("Peer={peer}"), "--seed", "1"])?;
        assert!(together.iter().all(|(_, to)| to == peer), "{together:?}");
        // Removal finds the samples at work.
        let (status, printed) = self.load(inf, &["--time", "0"])?;
        ensure!(status == Some(0), "{printed}");
        moves_data_without_a_card(inf)
    }
}

/// Runs a signed sample on both ports of the software HCA.
fn moves_data_without_a_card(inf: &Path) -> Result<()> {
    let trusted = Certificate::load(&inf.with_file_name(CERTIFICATE_FILE))?;
    let sample = Package::open(inf.parent().expect("a file lies in a folder"), &trusted)?;
    let setting = format!("StaticChild={}", sample.inf.models[0].ids[0]);
    let mut world = ribs_tests::world(&[Model::Lx], Options::default());
    let vm = world.add_machine("vm", &[packages()[0].clone(), sample]);
    world[vm].set(&setting.parse()?)?;
    world.add_soft_hca(vm)?;
    world.wait_for("both ports' transfers", Duration::from_secs(10), |world| {
        traced(world, "vm", &["and read them back"; 2])
    })?;
    world.unload()
}

#[test]
fn the_c_sample_moves_data() -> Result<()> {
    let download = Download::new()?;
    download.moves_data(&download.build_c(&download.sdk("include"))?)
}

#[test]
fn the_c_sample_still_works_with_the_first_header() -> Result<()> {
    let download = Download::new()?;
    download.moves_data(&download.build_c(&checkout("tests/c/version-1"))?)
}

#[test]
fn the_rust_sample_moves_data() -> Result<()> {
    let download = Download::new()?;
    xtask(&[&"cargo", &"build", &"--manifest-path", &download.sdk("Cargo.toml")])?;
    let built = checkout("target/x86_64-pc-windows-msvc/driver/sample_rust.dll");
    fs::copy(built, download.sdk("samples/rust/sample_rust.sys"))?;
    download.moves_data(&download.sdk("samples/rust/sample_rust.inf"))
}

#[test]
fn a_package_that_does_not_run_fails_with_the_cause() -> Result<()> {
    let download = Download::new()?;
    let (inf, source) =
        (download.sdk("samples/c/sample_c.inf"), download.sdk("samples/c/sample_c.c"));
    let fails = |status, cause: &str| {
        let (found, printed) = download.load(&inf, &[])?;
        let error = printed.lines().find(|line| line.starts_with("error:")).unwrap_or_default();
        ensure!(found == Some(status) && error.contains(cause), "{found:?}: {printed}");
        Ok(())
    };
    fails(2, "sample_c.sys: it is missing")?;
    let edit = |file: &Path, old: &str, new: &str| {
        fs::write(file, fs::read_to_string(file)?.replace(old, new))
    };
    edit(&source, "Version = IB_AL_INTERFACE_VERSION", "Version = 99")?;
    download.build_c(&download.sdk("include"))?;
    fails(2, "cargo xtask sign")?;
    xtask(&[&"sign", &inf])?;
    fails(1, "failed to start with 0xc00000a3")?;
    edit(&inf, r"RIBS\SampleC", r"ACME\Widget")?;
    fails(2, "it has changed since it was signed")?;
    xtask(&[&"sign", &inf])?;
    fails(1, r"no device has an ID that the INF names (ACME\Widget)")?;
    edit(&inf, r"ACME\Widget", r"root\widget")?;
    xtask(&[&"sign", &inf])?;
    fails(1, r"ROOT\")?;
    edit(&inf, r"root\widget", r"RIBS\IPoIB")?;
    xtask(&[&"sign", &inf])?;
    fails(1, "another package matches it better")
}
