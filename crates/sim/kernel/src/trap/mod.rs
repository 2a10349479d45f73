//! Instructions that fault in a Linux process: those that work in a Windows kernel are emulated,
//! and the rest stop the machine.

mod signal;
#[cfg(test)]
mod tests;
mod user;

use std::{slice, time::Duration};

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
pub(crate) use signal::{HANDLER_STACK, publish, single_step};

use crate::{
    Kernel,
    abi::*,
    sched::{Frame, Site},
};

const MAX_INSTRUCTION: usize = 15;
const EMULATION_TIME: Duration = Duration::from_nanos(20);
/// The interrupt that `__fastfail` raises.
const FAST_FAIL: u8 = 0x29;

#[derive(Clone, Copy, Debug)]
#[repr(u64)]
enum Cause {
    /// A page fault or a privileged instruction.
    Fault,
    /// A jump to where there is no code.
    Fetch,
    Breakpoint,
    Arithmetic,
    StackOverflow,
    Watchdog,
    /// A single step took a DPC or an interrupt past its limit.
    Overtime,
}

#[derive(Clone, Copy)]
enum Access {
    Call,
    Data,
}

/// The interrupted state, which `signal::trampoline` restores in this order.
#[repr(C)]
struct Trap {
    /// By their numbers in instructions: RAX, RCX, RDX, RBX, RSP and so on.
    registers: [u64; 16],
    cause: Cause,
    flags: u64,
    rip: u64,
}

impl Trap {
    /// Where `register` is in [`Self::registers`]: an index, a shift and a mask.
    fn locate(register: Register) -> (usize, u32, u64) {
        let high_byte = (Register::AH..=Register::BH).contains(&register);
        let mask = u64::MAX >> (64 - 8 * register.size());
        (register.full_register().number(), if high_byte { 8 } else { 0 }, mask)
    }

    fn get(&self, register: Register) -> u64 {
        let (index, shift, mask) = Self::locate(register);
        self.registers[index] >> shift & mask
    }

    fn set(&mut self, register: Register, value: u64) {
        let (index, shift, mask) = Self::locate(register);
        // A 32-bit result clears the upper half.
        let kept = if register.size() < 4 { self.registers[index] & !(mask << shift) } else { 0 };
        self.registers[index] = kept | (value & mask) << shift;
    }

    fn instruction(&self) -> Instruction {
        // SAFETY: the processor fetched from here, and code is followed by readable sections.
        let bytes = unsafe { slice::from_raw_parts(self.rip as *const u8, MAX_INSTRUCTION) };
        Decoder::with_ip(64, bytes, self.rip, DecoderOptions::NONE).decode()
    }

    /// What a `mov` to memory writes.
    fn stored(&self, instruction: &Instruction) -> [u8; 8] {
        let immediate = instruction.try_immediate(1);
        immediate.unwrap_or_else(|_| self.get(instruction.op1_register())).to_le_bytes()
    }

    /// The address of the instruction's memory operand.
    fn address(&self, instruction: &Instruction) -> Option<u64> {
        let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory)?;
        let value = |register: Register, _, _| match register {
            Register::FS | Register::GS => None,
            segment if segment.is_segment_register() => Some(0),
            register => register.is_gpr().then(|| self.get(register)),
        };
        instruction.virtual_address(operand as u32, 0, value)
    }
}

impl Kernel {
    /// Runs on the thread that trapped, which goes on from `trap` if this returns.
    fn handle(&self, trap: &mut Trap) {
        if let Some(program) = self.thread().user.program() {
            return self.handle_in_program(program, trap);
        }
        let (rip, rsp, rbp) = (trap.rip, trap.get(Register::RSP), trap.get(Register::RBP));
        let site = Site { rip: rip as usize, rsp: rsp as usize, rbp: rbp as usize };
        if let Cause::Fetch = trap.cause {
            self.wild_jump(site);
        }
        let in_kernel = matches!(self.thread().frames.borrow().last(), Some(Frame::Export { .. }));
        self.thread().push(Frame::Trap(site));
        match trap.cause {
            Cause::Fault | Cause::Fetch if in_kernel => {
                let rule = "a kernel routine was given a pointer to memory that it cannot use";
                self.bug_check(PAGE_FAULT_IN_NONPAGED_AREA, rule)
            }
            Cause::Fault | Cause::Fetch => self.emulate(trap),
            Cause::Breakpoint => self.bug_check(KMODE_EXCEPTION_NOT_HANDLED, "a breakpoint"),
            Cause::Arithmetic => self.bug_check(KMODE_EXCEPTION_NOT_HANDLED, "a failed division"),
            Cause::StackOverflow => self.bug_check(UNEXPECTED_KERNEL_MODE_TRAP, "a stack overflow"),
            Cause::Overtime => self.overtime(),
            Cause::Watchdog => {
                let raised = self.irql() >= DISPATCH_LEVEL;
                let code = if raised { DPC_WATCHDOG_VIOLATION } else { CLOCK_WATCHDOG_TIMEOUT };
                self.bug_check(code, "a driver spins without a kernel call or a register access")
            }
        }
        self.thread().pop();
    }

    fn wild_jump(&self, site: Site) -> ! {
        // If it was a call, the return address is on top of the stack.
        let rip = self.read(site.rsp as *const usize);
        let caller = Site { rip, rsp: site.rsp + size_of::<usize>(), ..site };
        self.thread().push(Frame::Export { name: "(no code)", site: caller });
        self.access_violation(Access::Call, site.rip)
    }

    fn access_violation(&self, kind: Access, address: usize) -> ! {
        let (access, forbidden) = match kind {
            Access::Call => ("a call to", ATTEMPTED_EXECUTE_OF_NOEXECUTE_MEMORY),
            Access::Data => ("an access to", ATTEMPTED_WRITE_TO_READONLY_MEMORY),
        };
        self.check_unmapped_registers(address);
        if let Some(block) = self.nearest_block(address) {
            self.cite_block(&block);
            let offset = address.wrapping_sub(block.address).cast_signed();
            let (code, problem) = match kind {
                _ if block.freed => (DRIVER_PAGE_FAULT_IN_FREED_SPECIAL_POOL, " that was freed"),
                Access::Call => (forbidden, ", which is no code"),
                Access::Data => (DRIVER_PAGE_FAULT_BEYOND_END_OF_ALLOCATION, ", past its end"),
            };
            self.bug_check(code, format_args!("{access} offset {offset} of {block}{problem}"));
        }
        let id = self.image_at(address);
        let image = self.image(id);
        let (name, offset) = (&image.name, address - image.base());
        if self.is_unloaded(id) {
            let rule = format!("{access} {name}+{offset:#x}, which has been unloaded");
            self.bug_check(DRIVER_UNLOADED_WITHOUT_CANCELLING_PENDING_OPERATIONS, rule);
        }
        if image.size() != 0 {
            let rule = format!("{access} {name}+{offset:#x}, which its section forbids");
            self.bug_check(forbidden, rule);
        }
        let rule = match crate::mm::poison(address) {
            Some(origin) => format!("{access} {address:#x}, a pointer read from {origin} pool"),
            None => format!("{access} {address:#x}, where nothing is mapped"),
        };
        let raised = self.irql() >= DISPATCH_LEVEL;
        let code = if raised { DRIVER_IRQL_NOT_LESS_OR_EQUAL } else { PAGE_FAULT_IN_NONPAGED_AREA };
        self.bug_check(code, rule)
    }

    fn emulate(&self, trap: &mut Trap) {
        let instruction = trap.instruction();
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let is_string = instruction
            .op_kinds()
            .any(|kind| matches!(kind, OpKind::MemorySegRSI | OpKind::MemoryESRDI));
        match (instruction.code(), trap.address(&instruction)) {
            (Code::Mov_r64_cr, _) if second == Register::CR8 => trap.set(first, self.irql().into()),
            (Code::Mov_cr_r64, _) if first == Register::CR8 => {
                match u8::try_from(trap.get(second)).unwrap_or(u8::MAX) {
                    irql if irql < self.irql() => self.lower_irql(irql),
                    irql => _ = self.raise_irql(irql),
                }
                self.spend(EMULATION_TIME);
            }
            (Code::Int_imm8, _) if instruction.immediate8() == FAST_FAIL => {
                let rule = format!("the driver failed fast, with code {}", trap.get(Register::ECX));
                self.bug_check(KERNEL_SECURITY_CHECK_FAILURE, rule);
            }
            (_, Some(address)) => self.access(trap, &instruction, address as usize),
            (Code::Call_rm64 | Code::Jmp_rm64, None) if first.is_gpr() => {
                self.access_violation(Access::Call, trap.get(first) as usize)
            }
            (_, None) if is_string && !self.is_register(signal::fault_address()) => {
                self.access_violation(Access::Data, signal::fault_address())
            }
            (_, None) => {
                let rule = format!("the instruction {:?} faulted", instruction.mnemonic());
                self.bug_check(KMODE_EXCEPTION_NOT_HANDLED, rule);
            }
        }
        trap.rip = instruction.next_ip();
    }

    fn access(&self, trap: &mut Trap, instruction: &Instruction, address: usize) {
        let (mnemonic, width) = (instruction.mnemonic(), instruction.memory_size().size());
        let store = instruction.op0_kind() == OpKind::Memory;
        let clock = self.shared_data(address as u64).filter(|_| !store);
        if clock.is_none() && !self.is_register(address) {
            let indirect = matches!(mnemonic, Mnemonic::Call | Mnemonic::Jmp);
            match self.block(address).filter(|_| indirect) {
                Some(_) => self.access_violation(Access::Call, self.read(address as *const usize)),
                None => self.access_violation(Access::Data, address),
            }
        }
        let mut bytes = [0; 8];
        match mnemonic {
            Mnemonic::Mov if store => {
                self.write_register(address, &trap.stored(instruction)[..width]);
            }
            Mnemonic::Mov | Mnemonic::Movzx => {
                match clock {
                    Some(time) => {
                        bytes[..width].copy_from_slice(&time.to_le_bytes()[..width]);
                        self.spend(EMULATION_TIME);
                    }
                    None => self.read_register(address, &mut bytes[..width]),
                }
                trap.set(instruction.op0_register(), u64::from_le_bytes(bytes));
            }
            _ => self.violation(format_args!(
                "{mnemonic:?} was used on a device's register or the clock, where only a plain load \
                 or store is simulated"
            )),
        }
    }
}
