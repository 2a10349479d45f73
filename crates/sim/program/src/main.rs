//! The `ribs-sim` program.

use std::process::ExitCode;

fn main() -> ExitCode {
    cfg_select! {
        all(target_os = "linux", target_arch = "x86_64") => ribs_sim::cli::main(),
        _ => {
            eprintln!("error: ribs-sim runs on x86-64 Linux only");
            ExitCode::from(2)
        }
    }
}
