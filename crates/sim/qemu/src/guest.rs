//! One QEMU process, and the shell commands that run in it.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io::{Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use command_fds::CommandFdExt;
use ribs_sim_base::pci::Function;
use tempfile::TempDir;

use crate::{Image, proxy::Proxy, transport::Transport};

const STREAMS: [&str; 2] = ["out", "err"];
const MEMORY: &str = "512M";
/// An emulated timer is too uneven for the kernel's checks.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests \
    no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1";

/// QEMU's command line, and the sockets that it inherits.
pub(crate) struct Qemu {
    command: Command,
    inherited: Vec<OwnedFd>,
}

impl Qemu {
    fn new() -> Self {
        // A guest that polls must not starve the simulation, nor outlive it.
        let mut command = Command::new("nice");
        command.args(["-n", "3", "setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"]);
        command.args(["-nodefaults", "-no-reboot"]);
        Self { command, inherited: Vec::new() }
    }

    pub fn option(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.command.arg(name).arg(value);
    }

    /// Our end of a connection, and the number of QEMU's.
    pub fn socket(&mut self) -> Result<(UnixStream, RawFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let number = theirs.as_raw_fd();
        self.inherited.push(theirs.into());
        Ok((ours, number))
    }

    fn share(&mut self, tag: &str, path: &Path, options: &str) {
        let path = path.display().to_string().replace(',', ",,");
        self.option(
            "-virtfs",
            format!(
                "local,path={path},mount_tag={tag},security_model=none,multidevs=remap{options}"
            ),
        );
    }
}

/// A command that was started in a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job(u32);

/// What a command has done so far.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// `None` while it runs.
    pub status: Option<u8>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// A virtual machine with one PCI function. Dropping it pulls the plug.
///
/// No driver is loaded for the function until a command runs `modprobe`.
pub struct Guest {
    pub(crate) name: String,
    process: Child,
    /// Holds the console's output, and the folder that is `/host` in the guest.
    folder: TempDir,
    /// Carries the numbers of new jobs in, and numbers with exit statuses out.
    control: UnixStream,
    /// The start of a line from `control`.
    heard: String,
    /// Jobs wait here until the guest listens, as its serial port would lose them.
    unsent: Option<Vec<Job>>,
    jobs: BTreeMap<Job, Option<u8>>,
    function: Box<dyn Function>,
    transport: Box<dyn Transport>,
}

impl Guest {
    /// Starts QEMU. The guest makes progress only while a [`crate::Live`] runs it.
    pub fn boot(image: &Image, name: &str, function: impl Function + 'static) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ribs-guest-").tempdir()?;
        let (shared, console) =
            (folder.path().join("host"), File::create(folder.path().join("console"))?);
        fs::create_dir(&shared)?;

        let mut qemu = Qemu::new();
        let (control, serial) = qemu.socket()?;
        qemu.option("-accel", "tcg");
        qemu.option("-machine", "q35,memory-backend=ram");
        qemu.option("-cpu", "max");
        qemu.option("-m", MEMORY);
        qemu.option("-object", format!("memory-backend-memfd,id=ram,share=on,size={MEMORY}"));
        qemu.option("-nic", "none");
        qemu.option("-display", "none");
        qemu.option("-serial", "stdio");
        qemu.option("-chardev", format!("socket,id=control,fd={serial}"));
        qemu.option("-serial", "chardev:control");
        qemu.option("-kernel", image.kernel());
        qemu.option("-initrd", image.initramfs());
        qemu.option("-append", KERNEL_ARGUMENTS);
        qemu.share("usr", Path::new("/usr"), ",readonly=on");
        qemu.share("host", &shared, "");
        let transport = Box::new(Proxy::attach(&mut qemu)?);

        let Qemu { mut command, inherited } = qemu;
        command
            .preserved_fds(inherited)
            .stdin(Stdio::null())
            .stdout(console.try_clone()?)
            .stderr(console);
        Ok(Self {
            name: name.into(),
            process: command.spawn().context("cannot start QEMU")?,
            folder,
            control,
            heard: String::new(),
            unsent: Some(Vec::new()),
            jobs: BTreeMap::new(),
            function: Box::new(function),
            transport,
        })
    }

    /// Starts a shell script as root, beside any that are running.
    pub fn start(&mut self, script: impl AsRef<[u8]>) -> Result<Job> {
        let job = Job(self.jobs.len() as u32);
        fs::write(self.file(job, "sh"), script)?;
        STREAMS.iter().try_for_each(|stream| fs::write(self.file(job, stream), ""))?;
        self.jobs.insert(job, None);
        match &mut self.unsent {
            Some(unsent) => unsent.push(job),
            None => self.send(job)?,
        }
        Ok(job)
    }

    pub fn status(&self, job: Job) -> Option<u8> {
        self.jobs.get(&job).copied().flatten()
    }

    /// A job's standard output and standard error, which grow as it runs.
    pub fn streams(&self, job: Job) -> Result<[File; 2]> {
        let [stdout, stderr] = STREAMS.map(|stream| File::open(self.file(job, stream)));
        Ok([stdout?, stderr?])
    }

    pub(crate) fn output(&self, job: Job) -> Result<Output> {
        let [stdout, stderr] = STREAMS.map(|stream| fs::read(self.file(job, stream)));
        Ok(Output { status: self.status(job), stdout: stdout?, stderr: stderr? })
    }

    /// The kernel's warnings and errors so far, and QEMU's own.
    pub fn console(&self) -> String {
        let bytes = fs::read(self.folder.path().join("console")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', "")
    }

    /// Readable when there is work for [`Self::serve`] and for [`Self::listen`], respectively.
    pub(crate) fn sockets(&self) -> [BorrowedFd<'_>; 2] {
        [self.transport.socket(), self.control.as_fd()]
    }

    pub(crate) fn serve(&mut self) -> Result<()> {
        self.transport.serve(&mut *self.function)
    }

    pub(crate) fn resume(&mut self) -> Result<()> {
        self.transport.resume()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.function.deadline()
    }

    pub(crate) fn advance(&mut self) -> Result<()> {
        Ok(self.function.advance(&mut *self.transport)?)
    }

    /// Takes what has come of the guest's reports. A line may come a byte at a time.
    pub(crate) fn listen(&mut self) -> Result<()> {
        let mut bytes = [0; 64];
        let length = self.control.read(&mut bytes)?;
        ensure!(length > 0, "QEMU has ended");
        self.heard.push_str(&String::from_utf8_lossy(&bytes[..length]));
        while let Some(end) = self.heard.find('\n') {
            let line: String = self.heard.drain(..=end).collect();
            if let Some((job, status)) = line.trim().split_once(' ') {
                self.jobs.insert(Job(job.parse()?), Some(status.parse()?));
            } else if line.trim() == "ready" {
                self.unsent.take().into_iter().flatten().try_for_each(|job| self.send(job))?;
            }
        }
        Ok(())
    }

    fn send(&mut self, job: Job) -> Result<()> {
        Ok(writeln!(self.control, "{}", job.0)?)
    }

    fn file(&self, job: Job, extension: &str) -> PathBuf {
        self.folder.path().join(format!("host/{}.{extension}", job.0))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
