//! Compiles `guard.c`. It includes no header, so it needs no WDK.

use std::error::Error;

const SOURCE: &str = "src/user/guard.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut build = cc::Build::new();
    // Debug information would name this machine's folders.
    build.file(SOURCE).debug(false).opt_level(2);
    if cfg!(windows) {
        // A section for each function, so that a driver keeps only what it calls, and no C library.
        build.flag("/Gy").flag("/Zl");
    } else {
        build.compiler("clang").flag("-ffunction-sections");
    }
    // The linker takes the object as it is, as no librarian is common to all hosts.
    for object in build.try_compile_intermediates()? {
        let (folder, name) = object.parent().zip(object.file_name()).ok_or("it has no folder")?;
        println!("cargo::rustc-link-search=native={}", folder.display());
        println!("cargo::rustc-link-lib=static:-bundle,+verbatim={}", name.display());
    }
    Ok(())
}
