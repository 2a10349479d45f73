#[cfg(windows)]
mod quick_edit;

use std::{env, io, process::ExitCode};

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    #[cfg(windows)]
    let _suspended = matches!(ribs_tool::Role::of(&arguments), ribs_tool::Role::Manager { .. })
        .then(quick_edit::suspend);
    let system = ribs_user::system::native();
    ribs_tool::run(system, arguments, &mut io::stdout(), &mut io::stderr()).into()
}
