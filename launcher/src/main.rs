//! The `sirtaki` command.

mod group;
mod output;
mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Starts Sirtaki jobs.
#[derive(Parser)]
#[command(name = "sirtaki", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a command as every rank of a job on this host
    #[command(override_usage = "sirtaki run -np <N> [--] <COMMAND>...")]
    Run(run::Options),
    #[command(name = group::GUARD_COMMAND, hide = true)]
    Guard,
}

/// Spells mpirun's `-np` so that clap can read it. Only the first such flag is ours; a later one is the command's.
fn with_long_np(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let is_count =
        |argument: &&mut OsString| argument.to_str().is_some_and(|it| it.starts_with("-n") || it.starts_with("--n"));
    if let Some(flag) = arguments.iter_mut().take_while(|argument| *argument != "--").find(is_count)
        && let Some(value) = flag.to_str().and_then(|flag| flag.strip_prefix("-np"))
    {
        *flag = if value.is_empty() { "--np".into() } else { format!("--np={}", value.trim_start_matches('=')).into() };
    }
    arguments
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse_from(with_long_np(std::env::args_os().collect())).command {
        Command::Run(options) => run::run(&options),
        Command::Guard => group::guard(),
    };
    outcome.unwrap_or_else(|error| {
        output::say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
