//! Builds the drivers.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use ribs_tests::checkout;
use ribs_wdk_abi::routines;

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// An empty folder.
pub fn folder(name: &str) -> Result<PathBuf> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verifier").join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

fn linker(folder: &Path) -> Result<Command> {
    let libraries = output(Command::new("rustc").arg("--print=target-libdir"))?;
    let mut linker = Command::new(Path::new(libraries.trim()).with_file_name("bin/rust-lld"));
    linker.args(["-flavor", "link"]).current_dir(folder);
    Ok(linker)
}

fn import_library() -> Result<PathBuf> {
    let folder = folder("imports")?;
    for module in ["ntoskrnl.exe", "hal.dll", "ndis.sys", "storport.sys"] {
        let names = routines().filter(|(_, it)| it.exported && it.module == module);
        let names = names.map(|(name, _)| name).collect::<Vec<_>>().join("\n");
        fs::write(
            folder.join(format!("{module}.def")),
            format!("NAME {module}\nEXPORTS\n{names}"),
        )?;
        let options = [format!("/def:{module}.def"), format!("/out:{module}.lib")];
        output(linker(&folder)?.arg("/machine:x64").args(options))?;
    }
    Ok(folder)
}

/// Links the objects and libraries in `folder` into `image` and its PDB.
pub fn link(folder: &Path, image: &Path, options: &[&str]) -> Result<()> {
    static IMPORTS: LazyLock<PathBuf> = LazyLock::new(|| import_library().unwrap());
    let mut inputs = files(folder, "o")?;
    inputs.extend(files(folder, "a")?.into_iter().chain(files(&IMPORTS, "lib")?));
    let mut linker = linker(folder)?;
    linker.args(["/driver", "/subsystem:native", "/entry:DriverEntry", "/nodefaultlib", "/debug"]);
    output(
        linker.args(["/opt:ref", &format!("/out:{}", image.display())]).args(inputs).args(options),
    )
    .map(drop)
}

pub fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|it| it == extension));
    paths.sort();
    Ok(paths)
}

/// Builds `NAME.sys` in a new folder of that name, and gives its path.
pub fn from_c(name: &str, sources: &[PathBuf], options: &[&str]) -> Result<PathBuf> {
    let folder = folder(name)?;
    let mut clang = Command::new("clang");
    clang.args(["--target=x86_64-w64-mingw32", "-c", "-g", "-gcodeview", "-mno-stack-arg-probe"]);
    output(clang.args(options).args(sources).current_dir(&folder))?;
    let image = folder.join(name).with_extension("sys");
    link(&folder, &image, &[]).map(|()| image)
}

/// `faulty.sys`. It is not optimised, so that each fault stays as it is written.
pub fn faulty() -> &'static Path {
    static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        from_c("faulty", &[checkout("tests/c/faulty/faulty.c")], &["-O0", "-fms-extensions"])
            .unwrap()
    });
    &IMAGE
}

/// `miniport.sys`, built likewise.
pub fn miniport() -> &'static Path {
    static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        from_c("miniport", &[checkout("tests/c/miniport/miniport.c")], &["-O0"]).unwrap()
    });
    &IMAGE
}

/// `virtual.sys`, built likewise.
pub fn storport_miniport() -> &'static Path {
    static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        from_c("virtual", &[checkout("tests/c/virtual/virtual.c")], &["-O0"]).unwrap()
    });
    &IMAGE
}

/// `sample.sys`, which needs no device.
pub fn sample() -> &'static Path {
    static IMAGE: LazyLock<PathBuf> =
        LazyLock::new(|| from_c("sample", &[checkout("tests/c/sample.c")], &["-O1"]).unwrap());
    &IMAGE
}
