//! Builds a guest's kernel and initial file system from Debian's packages. It needs no privileges.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{Seek, SeekFrom},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::debian::{self, run};

const INIT: &str = include_str!("init.sh");
/// The parts of the kernel's module tree that a guest has.
const MODULES: &[&str] = &[
    "crypto/crct10dif_common.ko",
    "crypto/crct10dif_generic.ko",
    "drivers/infiniband/core",
    "drivers/infiniband/hw/mthca",
    "drivers/infiniband/ulp/ipoib",
    "drivers/infiniband/ulp/srpt",
    "drivers/scsi/scsi_common.ko",
    "drivers/target/target_core_file.ko",
    "drivers/target/target_core_mod.ko",
    "drivers/virtio",
    "fs/9p",
    "fs/configfs",
    "fs/fscache",
    "fs/netfs",
    "lib/crc-t10dif.ko",
    "net/9p",
];
/// The guest has its own OpenSM, so that the host needs none: Debian's starts on any real fabric.
const PACKAGES: &[&str] =
    &["busybox-static", "opensm", "libopensm9", "libosmcomp5", "libosmvendor5", "srptools"];
/// Where the guest has the files of those packages.
const FILES: &[(&str, &str)] = &[
    ("bin/busybox", "busybox"),
    ("usr/sbin", "opt/sbin"),
    ("usr/lib/x86_64-linux-gnu", "opt/lib"),
];
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";

pub struct Image {
    folder: PathBuf,
}

impl Image {
    /// The image in the user's cache folder. If it is not there, calls `on_build` and builds it,
    /// which downloads about 70 MB.
    pub fn cached(on_build: impl FnOnce()) -> Result<Self> {
        let mut recipe = DefaultHasher::new();
        (INIT, MODULES, PACKAGES, FILES).hash(&mut recipe);
        let folder = debian::cached(&format!("guest-{:016x}", recipe.finish()), |work| {
            on_build();
            let image = build(work);
            Ok(image
                .context("cannot build the Linux guest, which needs Debian 12's packages")?
                .folder)
        })?;
        Ok(Self { folder })
    }

    pub fn kernel(&self) -> PathBuf {
        self.folder.join("vmlinux")
    }

    pub fn initramfs(&self) -> PathBuf {
        self.folder.join("initramfs.cpio")
    }
}

fn build(work: &Path) -> Result<Image> {
    let image = Image { folder: work.join("image") };
    let root = work.join("root");
    fs::create_dir(&image.folder)?;

    let depends = run(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let package = depends.split_whitespace().skip(1).find(|word| word.starts_with("linux-image-"));
    let package = package.context("apt knows no kernel package; run `apt-get update`")?;
    let release = package.trim_start_matches("linux-image-");
    let unpacked = debian::unpack(work, &[&[package], PACKAGES].concat())?;
    decompress_kernel(&unpacked.join(format!("boot/vmlinuz-{release}")), &image.kernel())?;

    let take = |from: &str, to: &str| {
        let to = root.join(to);
        let moved = fs::create_dir_all(to.with_file_name(""))
            .and_then(|()| fs::rename(unpacked.join(from), to));
        moved.with_context(|| format!("the packages have no {from}"))
    };
    for part in MODULES.iter().map(|part| format!("lib/modules/{release}/kernel/{part}")) {
        take(&part, &part)?;
    }
    FILES.iter().try_for_each(|(from, to)| take(from, to))?;
    fs::write(root.join("init"), INIT)?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    run(Command::new("/sbin/depmod").arg("-b").arg(&root).arg(release))?;
    run(Command::new("sh")
        .args(["-c", "find . | ./busybox cpio -o -H newc"])
        .current_dir(&root)
        .stdout(File::create(image.initramfs())?))?;
    Ok(image)
}

/// Emulated, the kernel would take ten seconds to decompress itself.
fn decompress_kernel(compressed: &Path, kernel: &Path) -> Result<()> {
    let bytes =
        fs::read(compressed).with_context(|| format!("cannot read {}", compressed.display()))?;
    let start = bytes.windows(XZ_MAGIC.len()).position(|window| window == XZ_MAGIC);
    let mut input = File::open(compressed)?;
    input.seek(SeekFrom::Start(start.context("the kernel is not compressed with xz")? as u64))?;
    run(Command::new("xz")
        .args(["-dc", "--single-stream"])
        .stdin(input)
        .stdout(File::create(kernel)?))?;
    Ok(())
}
