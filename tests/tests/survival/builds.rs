//! Debug and release drivers together.

use std::fs;

use anyhow::{Context, Result};
use ribs_package::{Package, rules};
use ribs_sim_kernel::Machine;
use ribs_tests::{debug_packages, packages};

use crate::rig::*;

/// The packages, with debug builds of the files named. Each file's version resource says which it is.
fn mixed(debug: &[Package], debug_files: &[&str]) -> Result<Vec<Package>> {
    let mix = |(release, debug): (&Package, &Package)| {
        let mut files = Vec::new();
        for name in release.inf.files() {
            let is_debug = debug_files.contains(&name);
            let source = if is_debug { debug } else { release };
            let image = source.file(name).unwrap();
            let symbols = fs::read(source.folder.join(name).with_extension("pdb"))?;
            rules::check(name, image, &symbols, is_debug)?;
            files.push((name.into(), image.into()));
        }
        Ok(Package::unsigned(&release.inf_name, release.file(&release.inf_name).unwrap(), files)?)
    };
    packages().iter().zip(debug).map(mix).collect()
}

#[test]
fn r4_every_mix_of_debug_and_release_drivers_works() -> Result<()> {
    let debug = debug_packages();
    for (kind, hca) in [(Kind::Lx, "mthca.sys"), (Kind::Soft, "ibsoft.sys")] {
        for mix in 0..8 {
            let stack = (0..).zip([hca, "ibbus.sys", "ipoib.sys"]);
            let files: Vec<_> =
                stack.filter(|(bit, _)| mix >> bit & 1 == 1).map(|it| it.1).collect();
            let run = || {
                let mut rig = Rig::with(&mixed(&debug, &files)?, kind, mix, &["CmEnabled=1"])?;
                rig.start()?;
                rig.run(Machine::sleep)??;
                rig.run(Machine::wake)?;
                rig.check()?;
                rig.world.unload()
            };
            run().with_context(|| format!("with debug builds of {files:?}"))?;
        }
    }
    Ok(())
}
