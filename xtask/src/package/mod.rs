//! Turns the drivers and `inf/` into signed packages.

mod extras;
pub mod foreign;
mod identity;
mod tool;

use std::{
    collections::BTreeSet,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{Cursor, Write},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result};
use ribs_package::{
    CERTIFICATE_FILE, Package, Signer, WdkTools,
    inf::{DriverVer, Inf},
    rules,
};
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    host::{self, Run, step},
    kit::{self, Kit, TARGET, paths},
};

const ZIP_FILE: &str = "ribs.zip";
const WITHOUT_TOOLS: &str = "cannot sign with the WDK's tools (--no-wdk-tools does without them)";

/// The name and contents of a file.
type File = (String, Vec<u8>);

#[derive(clap::Args, Debug, Default, PartialEq)]
pub struct Options {
    /// Build with debug assertions and overflow checks, and little optimisation
    #[arg(long)]
    debug: bool,
    /// Sign with this certificate (PEM or DER) in place of the test one; issuers may follow it
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its unencrypted RSA key (PEM), if the certificate's file does not hold it
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Write the catalogs and signatures without Inf2Cat and signtool, even if the WDK has them
    #[arg(long)]
    no_wdk_tools: bool,
}

impl Options {
    fn signer(&self) -> Result<Signer> {
        match &self.cert {
            Some(cert) => Ok(Signer::load(cert, self.key.as_ref().unwrap_or(cert))?),
            None => identity::test_signer(&identity::folder()?),
        }
    }

    fn wdk_tools(&self) -> Result<Option<WdkTools>> {
        let wdk = kit::real_wdk().filter(|_| !self.no_wdk_tools);
        wdk.map(|root| WdkTools::find(&root).context(WITHOUT_TOOLS)).transpose()
    }
}

/// How the packages in a folder were made.
#[derive(Debug, Default, PartialEq)]
struct Record {
    fingerprint: String,
    options: Options,
}

impl Record {
    fn file(folder: &Path) -> PathBuf {
        records().join(folder.file_name().unwrap_or_default())
    }

    /// A line each for the fingerprint, the profile, the certificate, the key and the tools.
    fn text(&self) -> Result<String> {
        let Options { debug, cert, key, no_wdk_tools } = &self.options;
        let path = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        let [cert, key] = [path(cert)?, path(key)?].map(Option::unwrap_or_default);
        let (cert, key) = (cert.display(), key.display());
        Ok(format!("{}\n{debug}\n{cert}\n{key}\n{no_wdk_tools}\n", self.fingerprint))
    }

    fn parse(text: &str) -> Option<Self> {
        let [fingerprint, debug, cert, key, tools] = text.lines().collect::<Vec<_>>()[..] else {
            return None;
        };
        let [cert, key] = [cert, key].map(|path| (!path.is_empty()).then(|| path.into()));
        let options =
            Options { debug: debug.parse().ok()?, cert, key, no_wdk_tools: tools.parse().ok()? };
        Some(Self { fingerprint: fingerprint.into(), options })
    }

    /// `None` if the packages are gone, or were not made here.
    fn of(folder: &Path) -> Option<Self> {
        let text = fs::read_to_string(Self::file(folder)).ok()?;
        Self::parse(&text).filter(|_| folder.join(ZIP_FILE).exists())
    }
}

pub fn dist() -> PathBuf {
    host::root().join("dist")
}

/// Writes `dist/` anew, with a higher version than any before.
pub fn run(options: Options) -> Result<()> {
    update(&dist(), Record { fingerprint: String::new(), options })
}

/// Writes `dist/` again, with the options that it was last written with, if its sources have changed.
pub fn refresh_dist() -> Result<()> {
    update(&dist(), Record::of(&dist()).unwrap_or_default())
}

/// Brings the packages that tests and benchmarks run up to date. They are kept out of `dist/`, which
/// is the user's.
pub fn refresh_for_tests(debug: bool) -> Result<()> {
    let folder = host::target().join("packages").join(if debug { "debug" } else { "release" });
    let Record { fingerprint, .. } = Record::of(&folder).unwrap_or_default();
    update(&folder, Record { fingerprint, options: Options { debug, ..Options::default() } })
}

/// Builds as `last` says, and writes the packages unless they would have its fingerprint.
fn update(folder: &Path, last: Record) -> Result<()> {
    let signer = last.options.signer()?;
    let _lock = host::lock(&records())?;
    let sources = build(last.options.debug)?;
    let (tool, pdb) = tool::build()?;
    let mut extras = extras::gather()?;
    extras.push(pdb);
    let fingerprint = fingerprint((&sources, &tool, &extras), &signer)?;
    if fingerprint != last.fingerprint {
        // Packages that are half written must not pass for current ones.
        host::write(&Record::file(folder), "")?;
        extras.push((tool::IMAGE.into(), ribs_package::sign_image(tool::IMAGE, &tool, &signer)?));
        write(&sources, extras, &signer, last.options.wdk_tools()?, folder)?;
        host::write(&Record::file(folder), Record { fingerprint, ..last }.text()?)?;
    }
    Ok(())
}

/// All that goes into one package.
#[derive(Hash)]
struct Source {
    /// Of the INF without its extension, and of the package's folder.
    name: String,
    inf: String,
    images: Vec<File>,
    pdbs: Vec<File>,
}

/// Builds the drivers that the INFs copy, and holds each to the rules.
fn build(debug: bool) -> Result<Vec<Source>> {
    let folder = host::root().join("inf");
    let mut infs = Vec::new();
    for file in host::files(&folder)? {
        let Some(name) = file.to_str().and_then(|name| name.strip_suffix(".inf")) else { continue };
        let path = folder.join(&file);
        // Windows reads an INF as ANSI or UTF-16, and does not skip UTF-8's byte-order mark.
        let text = host::read(&path)?.trim_start_matches('\u{feff}').to_owned();
        let inf = Inf::parse_strictly(&path, text.as_bytes())?;
        let drivers: Vec<_> = inf.files().iter().map(|file| file.replace(".sys", "")).collect();
        infs.push((name.to_owned(), text, drivers));
    }

    let profile = if debug { "driver-debug" } else { "driver" };
    let drivers = infs.iter().flat_map(|(_, _, drivers)| drivers);
    let packages = drivers.map(|driver| format!("--package={driver}-driver"));
    let mut cargo = Kit::prepare()?.cargo("build");
    step("Building", format_args!("the drivers (profile {profile}); the first time takes minutes"));
    cargo.args(["--profile", profile]).args(packages).run()?;

    let built = host::target().join(TARGET).join(profile);
    let source = |(name, inf, drivers): (_, _, Vec<String>)| {
        let mut source = Source { name, inf, images: Vec::new(), pdbs: Vec::new() };
        for driver in drivers {
            let read = |kind| host::read_bytes(&built.join(format!("{driver}_driver.{kind}")));
            let (name, image, mut pdb) = (format!("{driver}.sys"), read("dll")?, read("pdb")?);
            paths::blank(&mut pdb)?;
            rules::check(&name, &image, &pdb, debug)?;
            source.images.push((name, image));
            source.pdbs.push((format!("{driver}.pdb"), pdb));
        }
        Ok(source)
    };
    infs.into_iter().map(source).collect()
}

fn write(
    sources: &[Source],
    extras: Vec<File>,
    signer: &Signer,
    tools: Option<WdkTools>,
    folder: &Path,
) -> Result<()> {
    let version = identity::next_version(&identity::folder()?, UNIX_EPOCH.elapsed()?)?;
    let mut files = vec![(CERTIFICATE_FILE.to_owned(), signer.certificate().to_der())];
    files.extend(extras);
    for Source { name, inf, images, pdbs } in sources {
        step("Signing", format_args!("{name} {version}"));
        let inf = stamp(inf, version);
        let package = Package::unsigned(&format!("{name}.inf"), inf.as_bytes(), images.clone())?;
        let signed = match &tools {
            Some(tools) => tools.sign(&package, signer).context(WITHOUT_TOOLS)?,
            None => package.sign(signer)?,
        };
        let contents = signed.into_iter().chain(pdbs.clone());
        files.extend(contents.map(|(file, bytes)| (format!("{name}/{file}"), bytes)));
    }
    files.push((ZIP_FILE.into(), zip(&files, version)?));

    let subfolders: BTreeSet<_> =
        files.iter().filter_map(|(name, _)| Some(folder.join(name.split_once('/')?.0))).collect();
    for old in subfolders.into_iter().filter(|old| old.exists()) {
        fs::remove_dir_all(&old).with_context(|| format!("cannot remove {}", old.display()))?;
    }
    for (name, bytes) in &files {
        host::write(&folder.join(name), bytes)?;
    }
    for source in sources {
        Package::open(&folder.join(&source.name), signer.certificate())?;
    }
    step("Packaged", folder.display());
    Ok(())
}

/// The INF as it ships: with `version`, and with Windows' line ends.
fn stamp(inf: &str, version: DriverVer) -> String {
    let line = |line: &str| match line.split_once('=') {
        Some((key, _)) if key.trim().eq_ignore_ascii_case("DriverVer") => {
            format!("{key}= {version}\r\n")
        }
        _ => format!("{line}\r\n"),
    };
    inf.lines().map(line).collect()
}

fn zip(files: &[File], version: DriverVer) -> Result<Vec<u8>> {
    let date =
        zip::DateTime::from_date_and_time(version.year, version.month, version.day, 0, 0, 0)?;
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(name, SimpleFileOptions::default().last_modified_time(date))?;
        zip.write_all(bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}

fn records() -> PathBuf {
    host::target().join("packaged")
}

/// Changes when anything that packages are made from does.
fn fingerprint(sources: impl Hash, signer: &Signer) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    (sources, signer.certificate().to_der()).hash(&mut hasher);
    std::env::current_exe()?.metadata()?.modified()?.hash(&mut hasher);
    Ok(format!("{:016x}", hasher.finish()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_the_users_options() {
        let cert = Some(std::path::absolute("my keys/mine.pem").unwrap());
        for options in
            [Options::default(), Options { debug: true, cert, key: None, no_wdk_tools: true }]
        {
            let record = Record { fingerprint: "00ff".into(), options };
            assert_eq!(Record::parse(&record.text().unwrap()), Some(record));
        }
        assert_eq!(Record::parse(""), None);
    }

    #[test]
    fn stamping_changes_only_the_version_and_the_line_ends() {
        let version = DriverVer { year: 2031, month: 2, day: 3, version: [1, 2, 3, 4] };
        let stamped = stamp("; DriverVer = x\r\ndriverver = 01/01/2000,1\nA = B", version);
        assert_eq!(stamped, "; DriverVer = x\r\ndriverver = 02/03/2031,1.2.3.4\r\nA = B\r\n");
    }
}
