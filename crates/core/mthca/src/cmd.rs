//! Firmware commands, one at a time.

use core::time::Duration;

use ibbus::{Passive, Status};
use ribs_infinihost::{
    cmd::{self, Hcr, MAILBOX_SIZE, Opcode, POLL_TOKEN},
    regs::HCR,
};
use triomphe::Arc;
use zerocopy::FromBytes;

use crate::{
    Error, Platform, Result,
    chip::{Chip, wait_until},
    eq::Events,
    memory::Memory,
    registers::Registers,
};

/// The commands of start-up get far longer than they should need.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Later a client may be waiting to pause or to give a packet back, for which NDIS allows 10 s.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a command waits before it makes sure that the card still works, and between checks.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

const OUT_PARAM: u64 = HCR + 0x0c;
const LAST_WORD: u64 = HCR + Hcr::SIZE as u64 - 4;

/// A command, without its mailboxes.
#[derive(Clone, Copy)]
pub struct Command {
    pub opcode: Opcode,
    pub op_modifier: u8,
    pub in_modifier: u32,
    pub in_param: u64,
    /// Whether the firmware needs an output mailbox.
    pub writes_output: bool,
}

impl Command {
    pub fn new(opcode: Opcode, in_modifier: u32) -> Self {
        Self { opcode, op_modifier: 0, in_modifier, in_param: 0, writes_output: false }
    }

    pub fn op_modifier(self, op_modifier: u8) -> Self {
        Self { op_modifier, ..self }
    }

    pub fn in_param(self, in_param: u64) -> Self {
        Self { in_param, ..self }
    }

    pub fn with_output(self) -> Self {
        Self { writes_output: true, ..self }
    }
}

/// The command register. A command that fails other than by being refused halts the card, and
/// gives [`Status::LOST`].
pub struct Commands<P: Platform> {
    pub chip: Arc<Chip<P>>,
    pub registers: Registers<P>,
    pub events: Option<Arc<Events<P>>>,
    /// Whether commands complete by event rather than by polling.
    pub by_event: bool,
    inbox: Memory<P>,
    outbox: Memory<P>,
    token: u16,
}

impl<P: Platform> Commands<P> {
    pub fn new(chip: Arc<Chip<P>>, registers: Registers<P>, passive: &Passive) -> Result<Self> {
        let mailbox = || Memory::new(&*chip.platform, passive, MAILBOX_SIZE);
        let (inbox, outbox) = (mailbox()?, mailbox()?);
        Ok(Self { chip, registers, events: None, by_event: false, inbox, outbox, token: 0 })
    }

    /// Runs a command that takes `input` in a mailbox.
    pub fn send(&mut self, passive: &Passive, command: Command, input: &[u8]) -> Result<u64> {
        self.inbox.write(0, input)?;
        self.run(passive, command.in_param(self.inbox.addresses().device))
    }

    /// What the last command left in its output mailbox.
    pub fn output<T: FromBytes>(&self) -> Result<T> {
        self.outbox.read(0)
    }

    /// Returns the command's immediate result.
    pub fn run(&mut self, passive: &Passive, command: Command) -> Result<u64> {
        let Command { opcode, .. } = command;
        match self.execute(passive, command).map_err(|cause| self.fail(cause))? {
            (cmd::Status::OK, result) => Ok(result),
            (status, _) => Err(Error::Refused { opcode, status }),
        }
    }

    /// Halts the card, and returns what a verb should.
    pub fn fail(&self, cause: Error) -> Error {
        self.chip.fail(cause);
        Status::LOST.into()
    }

    /// Fails if the card has, or no longer interrupts. This may take seconds.
    pub fn check(&self, passive: &Passive) -> Result {
        self.last_word()?;
        self.registers.check()?;
        self.events.iter().try_for_each(|events| events.chase(passive))
    }

    fn execute(&mut self, passive: &Passive, command: Command) -> Result<(cmd::Status, u64)> {
        self.await_idle(passive, command.opcode)?;
        self.token = (self.token + 1) % POLL_TOKEN;
        let hcr = Hcr::ZERO
            .with_in_param(command.in_param)
            .with_in_modifier(command.in_modifier)
            .with_out_param(if command.writes_output { self.outbox.addresses().device } else { 0 })
            .with_token(if self.by_event { self.token } else { POLL_TOKEN })
            .with_go(true)
            .with_event(self.by_event)
            .with_op_modifier(command.op_modifier)
            .with_opcode(command.opcode);
        if self.by_event {
            self.chip.expect_reply(self.token);
        }
        for (address, word) in (HCR..).step_by(4).zip(hcr.0.as_chunks().0) {
            self.registers.write(address, u32::from_be_bytes(*word));
        }
        if self.by_event {
            return self.await_event(passive, command.opcode);
        }
        let status = self.await_idle(passive, command.opcode)?;
        let [high, low] =
            [OUT_PARAM, OUT_PARAM + 4].map(|word| u64::from(self.registers.read(word)));
        Ok((status, high << 32 | low))
    }

    /// The register's last word, with its status and go bit.
    fn last_word(&self) -> Result<Hcr> {
        self.chip.is_wanted()?;
        let word = self.registers.read(LAST_WORD);
        if word == u32::MAX {
            return Err(Error::Gone);
        }
        Ok(zerocopy::transmute!([0, 0, 0, 0, 0, 0, word.to_be()]))
    }

    fn await_idle(&self, passive: &Passive, opcode: Opcode) -> Result<cmd::Status> {
        self.wait(passive, opcode, || {
            let mut last = Ok(Hcr::ZERO);
            let idle = wait_until(&*self.chip.platform, passive, CHECK_INTERVAL, || {
                last = self.last_word();
                !last.is_ok_and(|hcr| hcr.go())
            });
            last.map(|hcr| idle.then_some(hcr.status()))
        })
    }

    fn await_event(&self, passive: &Passive, opcode: Opcode) -> Result<(cmd::Status, u64)> {
        let event =
            self.wait(passive, opcode, || Ok(self.chip.await_reply(passive, CHECK_INTERVAL)))?;
        Ok((event.status(), event.out_param()))
    }

    /// Repeats `attempt`, which waits for a while, until it has a result.
    fn wait<T>(
        &self,
        passive: &Passive,
        opcode: Opcode,
        attempt: impl Fn() -> Result<Option<T>>,
    ) -> Result<T> {
        let timeout = if self.chip.is_in_service() { TIMEOUT } else { START_TIMEOUT };
        let deadline = self.chip.platform.now().saturating_add(timeout);
        loop {
            if let Some(result) = attempt()? {
                return Ok(result);
            } else if self.chip.platform.now() >= deadline {
                return Err(Error::Timeout(opcode));
            }
            self.check(passive)?;
        }
    }
}
