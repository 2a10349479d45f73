//! Signs a package around a tiny image, and damages it in every way that must be noticed.

use std::{fs, path::Path, sync::LazyLock};

use object::{
    pe,
    write::pe::{NtHeaders, Writer},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed, TestRunner},
};
use ribs_package::{CERTIFICATE_FILE, Certificate, Error, Package, Signer};
use tempfile::TempDir;

const INF: &str = include_str!("../../../inf/ribs-ipoib.inf");
static KEYS: [LazyLock<String>; 2] = [const { LazyLock::new(Signer::generate_pem) }; 2];

fn load(certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<Signer, Error> {
    let folder = TempDir::new().unwrap();
    let [certificate_file, key_file] = ["cert", "key"].map(|name| folder.path().join(name));
    fs::write(&certificate_file, certificate).unwrap();
    fs::write(&key_file, key).unwrap();
    Signer::load(&certificate_file, &key_file)
}

fn signer(index: usize) -> Signer {
    load(&*KEYS[index], &*KEYS[index]).unwrap()
}

/// Headers and one section, in a file whose length signing has to pad.
fn image(code: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(true, 4096, 4, &mut bytes);
    writer.reserve_dos_header();
    writer.reserve_nt_headers(16);
    writer.reserve_section_headers(1);
    let text = writer.reserve_text_section(code.len() as u32);
    writer.write_empty_dos_header().unwrap();
    writer.write_nt_headers(NtHeaders {
        machine: pe::IMAGE_FILE_MACHINE_AMD64,
        time_date_stamp: 0,
        characteristics: pe::IMAGE_FILE_EXECUTABLE_IMAGE,
        major_linker_version: 0,
        minor_linker_version: 0,
        address_of_entry_point: text.virtual_address,
        image_base: 0x1_4000_0000,
        major_operating_system_version: 10,
        minor_operating_system_version: 0,
        major_image_version: 0,
        minor_image_version: 0,
        major_subsystem_version: 10,
        minor_subsystem_version: 0,
        subsystem: pe::IMAGE_SUBSYSTEM_NATIVE,
        dll_characteristics: Default::default(),
        size_of_stack_reserve: 0,
        size_of_stack_commit: 0,
        size_of_heap_reserve: 0,
        size_of_heap_commit: 0,
    });
    writer.write_section_headers();
    writer.write_section(text.file_offset, code);
    bytes
}

fn signed(image: Vec<u8>, signer: &Signer) -> TempDir {
    let folder = TempDir::new().unwrap();
    let package =
        Package::unsigned("ribs-ipoib.inf", INF.as_bytes(), [("ipoib.sys".into(), image)]);
    for (name, bytes) in package.unwrap().sign(signer).unwrap() {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, file: impl AsRef<Path>, cause: &str) {
    let error = result.err().expect(cause);
    assert!(error.file.ends_with(file) && error.cause.contains(cause), "{error}");
}

#[test]
fn an_intact_package_gives_the_bytes_on_disk_in_any_case() {
    let signer = signer(0);
    let folder = signed(image(b"code"), &signer);
    let renamed = folder.path().join("IPOIB.SYS");
    fs::rename(folder.path().join("ipoib.sys"), &renamed).unwrap();
    let package = Package::open(folder.path(), signer.certificate()).unwrap();
    assert_eq!(package.file("IPoIB.sys").unwrap(), fs::read(renamed).unwrap());
    assert_eq!(package.file("other.sys"), None);
}

fn every_changed_byte_is_refused(name: &str) {
    let signer = signer(0);
    let folder = signed(image(b"code"), &signer);
    let path = folder.path().join(name);
    let original = fs::read(&path).unwrap();
    let flipped = (0..original.len()).map(|at| {
        let mut bytes = original.clone();
        bytes[at] ^= 1 << (at % 8);
        bytes
    });
    let resized =
        [[&original[..], &[0]].concat(), original[..original.len() - 1].into(), Vec::new()];
    for (case, bytes) in flipped.chain(resized).enumerate() {
        fs::write(&path, bytes).unwrap();
        let error = Package::open(folder.path(), signer.certificate()).err();
        let error = error.unwrap_or_else(|| panic!("change {case} of {name} was accepted"));
        assert!(error.to_string().contains(name), "change {case} of {name}: {error}");
    }
}

#[test]
fn every_changed_byte_of_the_inf_is_refused() {
    every_changed_byte_is_refused("ribs-ipoib.inf");
}

#[test]
fn every_changed_byte_of_the_image_is_refused() {
    every_changed_byte_is_refused("ipoib.sys");
}

#[test]
fn every_changed_byte_of_the_catalog_is_refused() {
    every_changed_byte_is_refused("ribs-ipoib.cat");
}

#[test]
fn missing_and_surplus_files_are_named() {
    let signer = signer(0);
    let open = |folder: &Path| Package::open(folder, signer.certificate());
    for name in ["ipoib.sys", "ribs-ipoib.cat"] {
        let folder = signed(image(b"code"), &signer);
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_refused(open(folder.path()), name, "it is missing, and ribs-ipoib.inf names it");
        fs::create_dir(folder.path().join(name)).unwrap();
        assert_refused(open(folder.path()), name, "not a regular file");
    }
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    assert_refused(open(&folder.join("absent")), "absent", "it is missing");
    assert_refused(open(folder), folder, "no INF file");
    assert_refused(Package::open_all(folder), folder, "no package's folder");
    fs::File::create(folder.join("a.inf")).unwrap().set_len(65 << 20).unwrap();
    assert_refused(open(folder), "a.inf", "larger than");
    fs::write(folder.join("b.INF"), INF).unwrap();
    assert_refused(open(folder), folder, "more than one INF");
    fs::create_dir(folder.join("package")).unwrap();
    assert_refused(Package::open_all(folder), folder, "no package's folder");
    fs::write(folder.join("package/a.inf"), INF).unwrap();
    assert_refused(Package::open_all(folder), CERTIFICATE_FILE, "it is missing");
}

#[test]
fn an_image_must_be_the_signed_one_of_this_build() {
    let (ours, theirs) = (signer(0), signer(1));
    let folder = signed(image(b"code"), &ours);
    let signed_image =
        |code, signer| fs::read(signed(image(code), signer).path().join("ipoib.sys"));
    for (bytes, cause) in [
        (image(b"code"), "it is not signed"),
        (signed_image(b"code", &theirs).unwrap(), "not by the trusted certificate"),
        (signed_image(b"else", &ours).unwrap(), "its hash is not in ribs-ipoib.cat"),
    ] {
        fs::write(folder.path().join("ipoib.sys"), bytes).unwrap();
        assert_refused(Package::open(folder.path(), ours.certificate()), "ipoib.sys", cause);
    }
}

#[test]
fn signing_again_replaces_the_signature() {
    let (first, second) = (signer(0), signer(1));
    let once = fs::read(signed(image(b"code"), &first).path().join("ipoib.sys")).unwrap();
    let twice = signed(once, &second);
    Package::open(twice.path(), second.certificate()).unwrap();
    let refused = Package::open(twice.path(), first.certificate());
    assert_refused(refused, "ribs-ipoib.cat", "not by the trusted certificate");
}

#[test]
fn keys_load_as_people_save_them() {
    let der = signer(0).certificate().to_der();
    let exported = format!("\u{feff}Bag Attributes\n{}", *KEYS[0]).replace('\n', "\r\n");
    for certificate in [&der[..], exported.as_bytes()] {
        assert_eq!(load(certificate, &exported).unwrap().certificate().to_der(), der);
    }
    assert_refused(load(&der, &*KEYS[1]), "key", "it is not the key of");
    assert_refused(load(&der, &der), "key", "no unencrypted RSA key");
    assert_refused(load("text", &*KEYS[0]), "cert", "not a certificate");
    assert_refused(load(&KEYS[0][..100], &*KEYS[0]), "cert", "CERTIFICATE block is damaged");
    let empty = "-----BEGIN CERTIFICATE-----\n-----END CERTIFICATE-----";
    assert_refused(load(empty, &*KEYS[0]), "cert", "");
    assert_refused(Certificate::load("absent.cer".as_ref()), "absent.cer", "it is missing");
}

/// Replaces so many bytes at a place with others.
fn edits() -> impl Strategy<Value = Vec<(Index, usize, Vec<u8>)>> {
    // Lengths, tags and their long forms.
    let byte = prop_oneof![0..6u8, 0x30..0x32u8, 0x7f..0x86u8, any::<u8>()];
    vec((any::<Index>(), 0..4usize, vec(byte, 0..4)), 1..4)
}

fn edited(original: &[u8], edits: Vec<(Index, usize, Vec<u8>)>) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for (at, removed, inserted) in edits {
        let at = at.index(bytes.len());
        bytes.splice(at..bytes.len().min(at + removed), inserted);
    }
    bytes
}

fn seeded(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

#[test]
fn a_catalog_or_a_signed_image_opens_only_as_it_was_signed() {
    let signer = signer(0);
    let folder = signed(image(b"code"), &signer);
    for name in ["ipoib.sys", "ribs-ipoib.cat"] {
        let path = folder.path().join(name);
        let original = fs::read(&path).unwrap();
        let outcome = seeded(200).run(&edits(), |edits| {
            let bytes = edited(&original, edits);
            fs::write(&path, &bytes).unwrap();
            let opened = Package::open(folder.path(), signer.certificate());
            prop_assert_eq!(opened.is_ok(), bytes == original);
            Ok(())
        });
        outcome.unwrap();
        fs::write(&path, original).unwrap();
    }
}

#[test]
fn a_damaged_certificate_or_key_is_refused_or_still_signs() {
    let outcome = seeded(48).run(&edits(), |edits| {
        let pem = edited(KEYS[0].as_bytes(), edits);
        match load(&pem, &pem) {
            Ok(signer) => {
                let folder = signed(image(b"code"), &signer);
                prop_assert!(Package::open(folder.path(), signer.certificate()).is_ok());
            }
            Err(error) => prop_assert!(error.file.ends_with("cert") || error.file.ends_with("key")),
        }
        Ok(())
    });
    outcome.unwrap();
}
