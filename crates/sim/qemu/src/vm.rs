//! One QEMU process, and the function that is plugged into it.

use std::{
    fs,
    path::PathBuf,
    process::Child,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use ribs_sim_base::pci::Function;
use rustix::process::{Pid, Signal};

use crate::{launch::CommandLine, transport::Transport};

/// How long QEMU gets to write out its disks and restore the terminal.
const GRACE: Duration = Duration::from_secs(10);

/// Dropping it ends QEMU.
pub(crate) struct Vm {
    /// What errors call it.
    name: String,
    /// The file that takes QEMU's output, unless the user sees that.
    console: Option<PathBuf>,
    pub process: Child,
    pub transport: Box<dyn Transport>,
    function: Box<dyn Function>,
}

impl Vm {
    pub fn start(
        line: CommandLine,
        name: String,
        console: Option<PathBuf>,
        function: Box<dyn Function>,
    ) -> Result<Self> {
        let (process, transport) = line.spawn()?;
        Ok(Self { name, console, process, transport, function })
    }

    pub fn serve(&mut self) -> Result<()> {
        self.transport.serve(&mut *self.function)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.function.deadline()
    }

    pub fn advance(&mut self) -> Result<()> {
        Ok(self.function.advance(&mut *self.transport)?)
    }

    pub fn console(&self) -> String {
        let bytes = self.console.as_ref().and_then(|path| fs::read(path).ok()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', "")
    }

    /// The context of an error.
    pub fn describe(&self) -> String {
        match self.console().trim() {
            "" => format!("in {}", self.name),
            console => format!("in {}, whose console shows:\n{console}\n", self.name),
        }
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // These calls fail only if QEMU has ended already.
        if self.is_running() {
            let _ = rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM);
            // It may be waiting for a reply.
            let _ = rustix::net::shutdown(self.transport.socket(), rustix::net::Shutdown::Both);
        }
        let start = Instant::now();
        while self.is_running() && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(10));
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
