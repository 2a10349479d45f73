//! Faults of a program's own code.

use std::time::Duration;

use iced_x86::{Mnemonic, OpKind};

use super::{Cause, Trap, signal};
use crate::{Kernel, ps::Record};

/// What an exception takes to reach its handler, and a store to reach a register.
const FAULT_TIME: Duration = Duration::from_nanos(100);

impl Kernel {
    /// Unless this moves the trap on, its instruction is tried again.
    pub(super) fn handle_in_program(&self, program: &Record, trap: &mut Trap) {
        let address = signal::fault_address();
        if !matches!(trap.cause, Cause::Fault) {
            self.crash(program, format!("a trap of the kind {:?}", trap.cause));
        }
        let was_register = self.is_viewed_register(address);
        self.spend(FAULT_TIME);
        self.deliver_apcs();
        if !was_register {
            self.raise_in_program(program, address);
        } else if self.is_viewed_register(address) {
            self.access_view(program, trap, address);
            self.yield_now();
        }
    }

    fn raise_in_program(&self, program: &Record, address: usize) {
        if !program.fault_handler.get().is_some_and(|handler| handler(address)) {
            self.crash(program, format!("an access violation at {address:#x}"));
        }
    }

    fn access_view(&self, program: &Record, trap: &mut Trap, address: usize) {
        let instruction = trap.instruction();
        let (mut bytes, width) = ([0; 8], instruction.memory_size().size());
        match instruction.mnemonic() {
            Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory => {
                if !self.write_viewed_register(address, &trap.stored(&instruction)[..width]) {
                    return self.raise_in_program(program, address);
                }
            }
            Mnemonic::Mov | Mnemonic::Movzx => {
                self.read_viewed_register(address, &mut bytes[..width]);
                trap.set(instruction.op0_register(), u64::from_le_bytes(bytes));
            }
            other => self.crash(
                program,
                format!("{other:?} on a register, where only a plain load or store is simulated"),
            ),
        }
        trap.rip = instruction.next_ip();
    }
}
