//! `sirtaki run`: starts the ranks of a job on this host, and ends them together.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam::channel::{Receiver, unbounded};
use rustix::process::Signal;
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;
use sirtaki::Rendezvous;

use crate::group::{ENDING, Group, PASSING};
use crate::output::{relay, say};

/// After one rank fails, how long the others get to report what they saw and exit by themselves.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);

/// How long ranks get to exit after a signal that asks them to.
const TIME_TO_EXIT: Duration = Duration::from_secs(10);

/// More than any host has processors for, and few enough that a slip of the finger does not take the host down.
const MAX_LOCAL_RANKS: i64 = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks; also written -np
    #[arg(short, long, visible_alias = "num-proc", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_LOCAL_RANKS))]
    np: u16,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

enum Event {
    Exited(usize, io::Result<ExitStatus>),
    Signal(Signal),
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let size = usize::from(options.np);
    let rendezvous = Rendezvous::bind((Ipv4Addr::LOCALHOST, 0).into(), size)?;
    let (events, inbox) = unbounded();
    let mut signals = Signals::new(ENDING.into_iter().chain(PASSING).map(Signal::as_raw))?;
    let from_signals = events.clone();
    std::thread::spawn(move || {
        signals
            .forever()
            .filter_map(Signal::from_named_raw)
            .try_for_each(|signal| from_signals.send(Event::Signal(signal)))
    });

    let (job_over, running) = io::pipe()?;
    std::thread::scope(|threads| {
        // Dropped in reverse: the group dies, and then the relays are told to finish.
        let (_running, group) = (running, Group::new()?);
        for rank in 0..size {
            let mut child = match group.spawn(&mut rank_command(options, &rendezvous, rank)) {
                Ok(child) => child,
                Err(error) => {
                    say(format_args!("could not start {:?} as rank {rank}: {error}", options.command[0]));
                    return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }));
                }
            };
            let (stdout, stderr, job_over, events) =
                (child.stdout.take(), child.stderr.take(), &job_over, events.clone());
            threads.spawn(move || stdout.map(|source| relay(rank, source, io::stdout(), job_over)));
            threads.spawn(move || stderr.map(|source| relay(rank, source, io::stderr(), job_over)));
            threads.spawn(move || events.send(Event::Exited(rank, child.wait())));
        }
        supervise(&group, &rendezvous, size, &inbox)
    })
}

fn rank_command(options: &Options, rendezvous: &Rendezvous, rank: usize) -> Command {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).envs(rendezvous.variables(rank)).stdout(Stdio::piped()).stderr(Stdio::piped());
    // The ranks are not in the terminal's foreground group, so they could not read it.
    command.stdin(if rank == 0 && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() });
    // Left alone, each rank's thread pools would take every processor.
    let threads = std::thread::available_parallelism().map_or(1, |all| (all.get() / usize::from(options.np)).max(1));
    for name in ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"].into_iter().filter(|name| std::env::var_os(name).is_none()) {
        command.env(name, threads.to_string());
    }
    command
}

/// Waits for all ranks, and returns the status of the first that failed.
fn supervise(group: &Group, rendezvous: &Rendezvous, mut running: usize, inbox: &Receiver<Event>) -> Result<ExitCode> {
    let (mut failure, mut is_ending) = (None, false);
    // The signals that are due unless the ranks exit first.
    let mut escalation = VecDeque::<(Instant, Signal)>::new();
    while running > 0 {
        let event = match escalation.front() {
            Some((due, _)) => inbox.recv_deadline(*due).ok(),
            None => Some(inbox.recv()?),
        };
        match event {
            Some(Event::Exited(rank, status)) => {
                running -= 1;
                rendezvous.report_exit(rank);
                if let (Some((code, how)), None) = (describe_failure(status?), failure) {
                    say(format_args!("rank {rank} {how}"));
                    failure = Some(code);
                    let due = Instant::now() + TIME_TO_REPORT;
                    escalation.extend(
                        [(due, Signal::TERM), (due + TIME_TO_EXIT, Signal::KILL)].into_iter().filter(|_| !is_ending),
                    );
                }
            }
            Some(Event::Signal(signal)) if ENDING.contains(&signal) => {
                let is_repeated = std::mem::replace(&mut is_ending, true);
                end_with(group, if is_repeated { Signal::KILL } else { signal });
                escalation = [(Instant::now() + TIME_TO_EXIT, Signal::KILL)].into();
            }
            Some(Event::Signal(signal)) => {
                group.signal(signal);
                if signal == Signal::TSTP {
                    signal_hook::low_level::raise(Signal::STOP.as_raw())?;
                }
            }
            None => escalation.pop_front().into_iter().for_each(|(_, signal)| end_with(group, signal)),
        }
    }
    Ok(failure.map_or(ExitCode::SUCCESS, ExitCode::from))
}

/// A stopped rank has to run again to act on a signal.
fn end_with(group: &Group, signal: Signal) {
    group.signal(signal);
    group.signal(Signal::CONT);
}

/// The exit code as a shell would give it, and the rest of a sentence about the rank.
fn describe_failure(status: ExitStatus) -> Option<(u8, String)> {
    match status.signal() {
        Some(signal) => {
            Some((128 + signal as u8, format!("was killed by {}", signal_name(signal).unwrap_or("a signal"))))
        }
        None => status.code().filter(|&code| code != 0).map(|code| (code as u8, format!("exited with status {code}"))),
    }
}
