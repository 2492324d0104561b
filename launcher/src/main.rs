//! The `sirtaki` command.

use std::process::ExitCode;

fn main() -> std::io::Result<ExitCode> {
    Ok(sirtaki_launcher::commands::main(&std::env::current_exe()?, std::env::args_os().collect()).into())
}
