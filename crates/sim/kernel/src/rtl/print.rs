//! Debug output, which goes to the trace whatever its component and level.

use ribs_sim_base::Topic;

use super::format::format;
use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![DbgPrint, DbgPrintEx, vDbgPrintEx];

/// Windows cuts one call's output off here.
const MAX_OUTPUT: usize = 512;

fn DbgPrint(k: &Kernel, template: *const u8) -> NTSTATUS {
    vDbgPrintEx(k, 0, 0, template, k.variadic_arguments(1))
}

fn DbgPrintEx(k: &Kernel, component: u32, level: u32, template: *const u8) -> NTSTATUS {
    vDbgPrintEx(k, component, level, template, k.variadic_arguments(3))
}

fn vDbgPrintEx(
    k: &Kernel,
    _component: u32,
    _level: u32,
    template: *const u8,
    arguments: *const u64,
) -> NTSTATUS {
    let text = format(k, &k.read_terminated(template, PAGE_SIZE), arguments);
    for line in String::from_utf8_lossy(&text[..text.len().min(MAX_OUTPUT)]).lines() {
        k.log(Topic::Driver, line);
    }
    STATUS_SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::run;

    #[test]
    fn arguments_come_from_registers_and_the_stack() {
        let lines = run(|k| {
            type Print = unsafe extern "win64" fn(u32, u32, *const u8, ...) -> NTSTATUS;
            // SAFETY: this is the routine's signature, and the arguments suit the template.
            unsafe {
                let print: Print = std::mem::transmute(entry_point!(DbgPrintEx));
                print(77, 0, c"%d %d %s\nand %x\n".as_ptr().cast(), 1, -2, c"three".as_ptr(), 0xf4);
            }
            k.trace.since(0).into_iter().map(|entry| entry.text).collect::<Vec<_>>()
        });
        assert_eq!(lines, ["1 -2 three", "and f4"]);
    }
}
