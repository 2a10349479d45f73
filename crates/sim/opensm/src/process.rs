//! A program of the host's, with `libumad2sim` preloaded.

use std::{
    env,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};

/// Where Debian and Fedora keep it.
const LIBRARIES: [&str; 2] =
    ["/usr/lib/x86_64-linux-gnu/umad2sim/libumad2sim.so", "/usr/lib64/umad2sim/libumad2sim.so"];

/// How a program ended.
#[derive(Clone, Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Ends with this value, and with the thread that started it.
pub struct Process {
    child: Child,
    folder: PathBuf,
    /// Follows the standard output.
    reader: File,
    partial_line: Vec<u8>,
}

impl Process {
    /// Runs in `folder`, which it creates, and looks for the simulator at the sockets of `base`.
    pub fn spawn(folder: PathBuf, base: &str, program: &str, args: &[&str]) -> Result<Self> {
        let path = locate(program)?;
        let library = LIBRARIES.into_iter().find(|path| Path::new(path).exists());
        let library = library.context("libumad2sim is not installed (Debian: libumad2sim0)")?;
        fs::create_dir(&folder)?;
        let child = Command::new(locate("setpriv")?)
            .args(["--pdeathsig", "KILL"])
            // Only the program itself may load the library, which connects as it is loaded.
            .arg(locate("env")?)
            .arg(format!("LD_PRELOAD={library}"))
            .arg(path)
            .args(args)
            .current_dir(&folder)
            // Other variables could send the library to a server elsewhere.
            .env_clear()
            .envs([("IBSIM_SOCKNAME", base), ("SIM_HOST", "ribs")])
            .envs([("OSM_TMP_DIR", &folder), ("OSM_CACHE_DIR", &folder.join(".."))])
            .stdin(Stdio::null())
            .stdout(File::create(folder.join("stdout"))?)
            .stderr(File::create(folder.join("stderr"))?)
            .spawn()
            .with_context(|| format!("cannot start {program}"))?;
        let reader = File::open(folder.join("stdout"))?;
        Ok(Self { child, folder, reader, partial_line: Vec::new() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends SIGHUP.
    pub fn hang_up(&self) -> Result<()> {
        Ok(rustix::process::kill_process(Pid::from_child(&self.child), Signal::HUP)?)
    }

    /// The whole lines of standard output since the last call.
    pub fn new_lines(&mut self) -> Result<String> {
        self.reader.read_to_end(&mut self.partial_line)?;
        let end = self.partial_line.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        Ok(String::from_utf8_lossy(self.partial_line.drain(..end).as_slice()).into())
    }

    /// `None` while it runs.
    pub fn output(&mut self) -> Result<Option<Output>> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        let text =
            |name| fs::read(self.folder.join(name)).map(|it| String::from_utf8_lossy(&it).into());
        Ok(Some(Output { status, stdout: text("stdout")?, stderr: text("stderr")? }))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Neither fails for a child of ours, whether it has ended or not.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Looks in `/usr/sbin` too, which is not on an ordinary user's path.
fn locate(program: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = folders.map(|folder| folder.join(program)).find(|path| path.is_file());
    Ok(std::path::absolute(found.with_context(|| format!("{program} is not installed"))?)?)
}
