use std::{env, io, process::ExitCode};

fn main() -> ExitCode {
    let (system, arguments) = (ribs_user::system::native(), env::args_os().skip(1));
    ribs_tool::run(system, arguments, &mut io::stdout(), &mut io::stderr()).into()
}
