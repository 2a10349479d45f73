//! The packages as `cargo xtask` built them, with osslsigncode as the referee of their signatures.

mod images;
mod scripts;
mod wdk_tools;

use std::{fs, path::Path, process::Command};

use ribs_package::{CERTIFICATE_FILE, Certificate, Package, Signer, inf::Inf, rules};
use ribs_sim::Options;
use ribs_tests::{ADDRESSES, Pair, debug_packages, packages, release};
use tempfile::TempDir;

/// Whether osslsigncode, run in `folder`, succeeds.
fn osslsigncode(folder: &Path, args: &str) -> bool {
    let output = Command::new("osslsigncode").current_dir(folder).args(args.split(' ')).output();
    let output = output.expect("`cargo xtask setup` installs osslsigncode");
    println!("{args}\n{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    output.status.success()
}

/// A copy of the package's folder, with its certificate as `trusted.pem`.
fn copy(package: &Package) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(&package.folder).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    fs::write(folder.path().join("trusted.pem"), trusted().to_pem()).unwrap();
    folder
}

fn trusted() -> Certificate {
    Certificate::load(&release().join(CERTIFICATE_FILE)).unwrap()
}

fn change_middle_byte(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn pdb(package: &Package, image: &str) -> Vec<u8> {
    fs::read(package.folder.join(image).with_extension("pdb")).unwrap()
}

#[test]
fn each_inf_has_its_package_and_all_have_one_fresh_version() {
    let contents: Vec<_> = packages().iter().map(|it| (&*it.inf_name, it.inf.files())).collect();
    assert!(
        contents.contains(&("ribs-hca.inf", vec!["ibbus.sys", "ibsoft.sys", "mthca.sys"])),
        "{contents:?}"
    );
    assert!(contents.contains(&("ribs-ipoib.inf", vec!["ipoib.sys"])), "{contents:?}");
    assert!(contents.contains(&("ribs-iou.inf", vec!["ibiou.sys"])), "{contents:?}");
    assert!(contents.contains(&("ribs-srp.inf", vec!["ibsrp.sys"])), "{contents:?}");
    let version = packages()[0].inf.driver_ver;
    assert!(version.year > 2000 && packages().iter().all(|it| it.inf.driver_ver == version));
}

#[test]
fn osslsigncode_accepts_every_signature_until_a_byte_changes() {
    for package in packages() {
        let (folder, catalog) = (copy(package), &package.inf.catalog);
        let verify =
            |args: &str| osslsigncode(folder.path(), &format!("verify -CAfile trusted.pem {args}"));
        assert!(verify(&format!("-in {catalog}")));
        for image in package.inf.files() {
            let ways = [format!("-in {image}"), format!("-catalog {catalog} -in {image}")];
            assert!(ways.iter().all(|args| verify(args)));
            change_middle_byte(&folder.path().join(image));
            assert!(!ways.iter().any(|args| verify(args)));
        }
    }
}

#[test]
fn an_image_that_osslsigncode_signed_is_accepted() {
    let package = &packages()[0];
    let (copy, image) = (copy(package), package.inf.files()[0]);
    let (folder, key) = (copy.path(), copy.path().join("key.pem"));
    fs::write(&key, Signer::generate_pem()).unwrap();
    let signer = Signer::load(&key, &key).unwrap();
    for (name, bytes) in package.sign(&signer).unwrap() {
        fs::write(folder.join(name), bytes).unwrap();
    }
    assert!(osslsigncode(folder, &format!("remove-signature -in {image} -out bare")));
    fs::remove_file(folder.join(image)).unwrap();
    let sign = format!("sign -certs key.pem -key key.pem -h sha256 -in bare -out {image}");
    assert!(osslsigncode(folder, &sign));
    Package::open(folder, signer.certificate()).unwrap();
}

#[test]
fn a_changed_or_missing_file_is_refused_by_name() {
    for package in packages() {
        for name in [package.inf.files(), vec![&package.inf_name, &package.inf.catalog]].concat() {
            let folder = copy(package);
            let refusal = || Package::open(folder.path(), &trusted()).expect_err(name).to_string();
            change_middle_byte(&folder.path().join(name));
            assert!(refusal().contains(name), "{}", refusal());
            fs::remove_file(folder.path().join(name)).unwrap();
            let cause = if name == package.inf_name { "no INF file" } else { "it is missing" };
            assert!(refusal().contains(cause), "{}", refusal());
        }
    }
}

#[test]
fn signed_images_keep_the_rules_and_only_debug_builds_are_marked() {
    let debug_packages = debug_packages();
    for (packages, debug) in [(packages(), false), (&debug_packages, true)] {
        for package in packages {
            for name in package.inf.files() {
                let check = |debug| {
                    rules::check(name, package.file(name).unwrap(), &pdb(package, name), debug)
                };
                check(debug).unwrap();
                assert!(check(!debug).unwrap_err().cause.contains("debug flag"));
            }
        }
    }
}

#[test]
fn each_rule_catches_its_breach() {
    let (package, name) = (&packages()[0], "ibbus.sys");
    let (image, symbols) = (package.file(name).unwrap(), pdb(package, name));
    let find =
        |bytes: &[u8]| image.windows(bytes.len()).position(|window| window == bytes).unwrap();
    let optional_header = find(b"PE\0\0") + 24;
    for (at, flip, cause) in [
        (optional_header - 20, 0x01, "not for x64"),
        (optional_header + 32, 0x01, "not aligned to pages (HVCI: section alignment)"),
        (optional_header + 64, 0x01, "checksum is wrong"),
        (optional_header + 68, 0x02, "not native"),
        (optional_header + 70, 0x40, "not relocatable"),
        (optional_header + 71, 0x01, "not marked NX-compatible (HVCI: NX by default)"),
        (optional_header + 113, 0x10, "has exports"),
        (find(b".text\0") + 12, 0x10, ".text does not start a page (HVCI: section alignment)"),
        (find(b".text\0") + 39, 0x80, ".text is writable code (HVCI: execute-write section)"),
        (find(b".rdata\0") + 39, 0x20, "holds the IAT (HVCI: IAT in executable section)"),
        (find(b"\0IofCallDriver\0") + 3, 0x20, "imports ntoskrnl.exe!IoFCallDriver"),
        (find(b"ntoskrnl.exe\0"), 0x01, "imports otoskrnl.exe!"),
        (find(b"RSDS") + 4, 0x01, "PDB does not match"),
        (find(b"ibbus.pdb\0"), 0x01, "does not name its PDB"),
        (find(&0xfeef_04bd_u32.to_le_bytes()), 0x01, "no version resource"),
    ] {
        let mut image = image.to_vec();
        image[at] ^= flip;
        let error = rules::check(name, &image, &symbols, false).expect_err(cause);
        assert!(error.file.ends_with(name) && error.cause.contains(cause), "{error}");
    }
    for routine in [
        "MmAllocateContiguousMemory",
        "MmAllocateContiguousMemorySpecifyCache",
        "MmAllocateContiguousMemorySpecifyCacheNode",
        "MmMapIoSpace",
        "MmMapLockedPages",
    ] {
        // The name runs over those of later imports, which are not reached.
        let (mut image, import) = (image.to_vec(), format!("{routine}\0"));
        let at = find(b"\0IoAttachDeviceToDeviceStack") + 1;
        image[at..][..import.len()].copy_from_slice(import.as_bytes());
        let error = rules::check(name, &image, &symbols, false).expect_err(routine).to_string();
        assert!(error.starts_with(&format!("{name}: it imports {routine}; call ")), "{error}");
        assert!(error.ends_with("(HVCI: executable memory)"), "{error}");
    }
}

#[test]
fn r3_each_package_is_self_contained_and_installs_without_a_reboot() -> anyhow::Result<()> {
    const DEMAND_START: u32 = 3;
    for package in packages() {
        let (name, files) = (Path::new(&package.inf_name), package.inf.files());
        let text = String::from_utf8(package.file(&package.inf_name).unwrap().into())?;
        let parse = |text: &str| Inf::parse_strictly(name, text.as_bytes());
        for model in parse(&text)?.models {
            for service in &model.install.services {
                assert_eq!(service.start_type, DEMAND_START, "{}", service.name);
                assert!(model.install.files.contains(&service.binary), "{}", service.name);
            }
        }
        assert!(
            files.iter().all(|file| file.ends_with(".sys") && package.folder.join(file).is_file())
        );

        let services = text.lines().find(|line| line.trim_end().ends_with(".Services]")).unwrap();
        let with_installer = format!("{text}\n{}\n", services.replace("Services", "CoInstallers"));
        let refusal = parse(&with_installer).unwrap_err().to_string();
        assert!(refusal.to_lowercase().replace('-', "").contains("coinstaller"), "{refusal}");
    }

    // The devices are there first, as when a user adds the drivers to a running machine.
    let mut pair = Pair::started(Options::default(), &[], |_, _| ())?;
    for machine in pair.machines {
        for package in packages() {
            pair.world.finish(&pair.world[machine].install(package.clone()))??;
        }
    }
    pair.wait_for_links()?;
    let [stack, _] = pair.bind();
    assert!(pair.world.ping(stack, ADDRESSES[1], 8000)?.is_some());
    pair.world.unload()
}
