//! `ribs.exe` itself, under Wine, and `ribs-sim tool`.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
};

use object::{pe, read::pe::PeFile64};
use ribs_package::{CERTIFICATE_FILE, Certificate};
use ribs_tests::release;
use tempfile::TempDir;

use crate::rig::Ran;

fn run(command: &mut Command) -> Ran {
    let output = command.stdin(Stdio::null()).output().expect("`cargo xtask setup` installs it");
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    println!("{command:?}: {}\n{out}{err}", output.status);
    Ran { code: output.status.code().unwrap() as u8, out, err }
}

/// A prefix of its own, whose processes end with it.
struct Wine(TempDir);

impl Wine {
    /// Debian's smallest package puts nothing on the path.
    fn command(&self, [own, usual]: [&str; 2]) -> Command {
        let own = Path::new("/usr/lib/wine").join(own);
        let mut command = Command::new(if own.exists() { own.as_os_str() } else { usual.as_ref() });
        command.env_clear().env("PATH", "/usr/bin:/bin").env("WINEDEBUG", "-all");
        command.env("HOME", self.0.path()).env("WINEPREFIX", self.0.path());
        // Filling the prefix would copy 700 MB, start services, and offer downloads. It stays empty,
        // and Wine loads its DLLs from where they are installed.
        command.env("WINEDLLOVERRIDES", "wineboot.exe=").env("WINEBOOTSTRAPMODE", "1");
        command
    }

    fn run(&self, program: &Path, line: &str) -> Ran {
        run(self.command(["wine64", "wine"]).arg(program).args(line.split(' ')))
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        for option in ["--kill", "--wait"] {
            _ = self.command(["wineserver64", "wineserver"]).arg(option).status();
        }
    }
}

#[test]
fn the_zips_program_is_signed_and_runs_under_wine() {
    let folder = TempDir::new().unwrap();
    let zip = File::open(release().join("ribs.zip")).unwrap();
    zip::ZipArchive::new(zip).unwrap().extract(&folder).unwrap();
    let (folder, program) = (folder.path(), folder.path().join("ribs.exe"));
    let trusted = Certificate::load(&folder.join(CERTIFICATE_FILE)).unwrap();
    fs::write(folder.join("trusted.pem"), trusted.to_pem()).unwrap();
    let verify = "verify -CAfile trusted.pem -in ribs.exe".split(' ');
    run(Command::new("osslsigncode").current_dir(folder).args(verify)).output(0);
    assert!(folder.join("ribs.pdb").is_file() && folder.join("sdk/lib/user/src/lib.rs").is_file());

    let bytes = fs::read(&program).unwrap();
    let image = PeFile64::parse(&*bytes).unwrap();
    let directory = image.data_directory(pe::IMAGE_DIRECTORY_ENTRY_LOAD_CONFIG).unwrap();
    let config = directory.data(&*bytes, &image.section_table()).unwrap();
    // DependentLoadFlags is LOAD_LIBRARY_SEARCH_SYSTEM32.
    let flags = std::mem::offset_of!(pe::ImageLoadConfigDirectory64, dependent_load_flags);
    assert_eq!(config[flags..][..2], 0x800u16.to_le_bytes());

    let wine = Wine(TempDir::new().unwrap());
    let help = wine.run(&program, "--help").output(0);
    assert!(help.contains("selftest") && help.contains("Exit codes:"));
    wine.run(&program, "stat").fails(3, "error: there is no InfiniBand adapter");
    assert_eq!(wine.run(&program, "doctor --json").json(3)["exit_code"], 3);
    wine.run(&program, "partition add xyz").fails(2, "a P_Key is a hexadecimal number");
}

#[test]
fn the_simulator_passes_on_output_and_status_and_stages_the_other_side() {
    let sim = |line: &str| {
        let mut sim = Command::new(env!("CARGO_BIN_EXE_sim"));
        run(sim.args(["tool", "--packages"]).arg(release()).args(line.split(' ')))
    };
    assert_eq!(sim("-- stat --json").json(0)["adapters"][0]["ports"][0]["state"], "Active");
    sim("--unprivileged -- fabric").fails(4, "only an administrator");
    sim("--set Partitions=8001 -- doctor").output(1);
    sim("-- nonsense").fails(2, "nonsense");
    assert!(sim("-- sm").output(0).contains("the subnet is up (switches: 1, CA ports: 3)"));
    assert!(sim("--sm builtin -- sm --time 1").output(0).contains("standing back"));
    let client = sim("-- perf 0x0002c90200000201 --count 4");
    assert!(client.err.contains("nothing about any hardware"));
    assert!(client.output(0).ends_with("Every byte was verified.\n"));
    assert!(sim("-- perf").output(0).starts_with("Served port 0x0002c90200000201"));
}
