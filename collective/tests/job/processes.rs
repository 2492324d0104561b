//! Runs a job whose ranks are processes: copies of this program that run the calling test again.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, kill_process};
use sirtaki::Rendezvous;

use super::threads::DEADLINE;

const ROLE: &str = "SIRTAKI_TEST_ROLE";
const MARK: &str = "rank says: ";

/// In a rank, the role that its test gave it.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

pub fn say(line: impl std::fmt::Display) {
    println!("{MARK}{line}");
}

/// The calling test, run by `launcher` if that is not empty.
pub fn command(launcher: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).arg(std::env::current_exe().unwrap()).env(ROLE, role);
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
    command
}

/// Dropping it kills it.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let (mut child, (sender, lines)) =
            (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), channel());
        let output = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        std::thread::spawn(move || {
            output.filter_map(|line| Some(line.split_once(MARK)?.1.to_owned())).try_for_each(|it| sender.send(it))
        });
        Self { child, lines }
    }

    /// The next thing that it says.
    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(DEADLINE).expect("a rank has ended or hangs")
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends its [`wait_for_test`].
    pub fn release(&mut self) {
        self.child.stdin.take();
    }

    /// Waits for it to exit, and tells whether it succeeded.
    pub fn succeeds(&mut self) -> bool {
        let start = std::time::Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < DEADLINE, "a rank does not exit");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        self.child.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn wait_for_test() {
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).unwrap();
}

/// Starts ranks as `sirtaki run` does, two to a host.
pub fn launch(size: usize, role: &str, variables: &[(&str, &str)]) -> (Rendezvous, Vec<Process>) {
    let rendezvous = Rendezvous::bind(([127, 0, 0, 1], 0).into(), size).unwrap();
    let start = |rank: usize| {
        let mut command = command(&[], role);
        Process::start(
            command
                .envs(rendezvous.variables(rank))
                .env("SIRTAKI_HOST_ID", (rank / 2).to_string())
                .envs(variables.iter().copied()),
        )
    };
    let ranks = (0..size).map(start).collect();
    (rendezvous, ranks)
}
