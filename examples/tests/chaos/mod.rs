//! Trains the example under `sirtaki run`, and does things to its workers at random moments.
//!
//! The workers' journal is a small pipe, so the job is never more than a few steps ahead of what has been read. That
//! keeps it from finishing before the faults do, however slow the machine.

mod journal;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use rand::prelude::*;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tempfile::TempDir;

use self::journal::Line;

const SAMPLES: u64 = 60_000;
const MAX_WORKERS: usize = 4;
const PEER_TIMEOUT: Duration = Duration::from_secs(1);
const EVALUATE_EVERY: u64 = 400;
/// A job that shows nothing for this long hangs.
const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillRank0,
    /// And another while the survivors are recovering.
    KillTwice,
    /// The job must resume from its checkpoint.
    KillAll,
    Freeze,
    /// For about the peer timeout, so that it comes back just before or just after it counts as lost.
    FreezeAndThaw,
    Terminate,
    Remove,
    Add,
    DownToOneAndUp,
}

impl Fault {
    pub const ALL: [Self; 10] = {
        use Fault::*;
        [Kill, KillRank0, KillTwice, KillAll, Freeze, FreezeAndThaw, Terminate, Remove, Add, DownToOneAndUp]
    };
}

#[derive(Debug)]
pub struct Outcome {
    pub accuracy: f64,
    pub generations: u64,
    pub repeated_steps: usize,
    /// For each `Kill` and `KillRank0`: from the signal until the survivors had finished a step.
    pub recoveries: Vec<Duration>,
}

/// Runs a job through `faults` in an order that `seed` picks, and panics unless it ends well and its journal is right.
pub fn run(program: &str, epochs: u64, mut faults: Vec<Fault>, seed: u64) -> Outcome {
    let (mut job, mut recoveries) = (Job::start(program, epochs, seed), Vec::new());
    faults.shuffle(&mut job.random);
    for fault in faults {
        // Otherwise the fault may strike while newcomers are on their way in. A change of slots then might change nothing.
        let is_resizing = matches!(fault, Fault::Add | Fault::Remove);
        if is_resizing || job.lines.is_empty() || job.last().size < 2 || job.random.random_bool(0.7) {
            job.wait_until_full();
        }
        if fault == Fault::Add && job.slots == MAX_WORKERS {
            job.resize(MAX_WORKERS - 1);
        }
        let (steps, delay) = (job.random.random_range(1..10), job.random.random_range(0..5000));
        job.take_steps(steps);
        std::thread::sleep(Duration::from_micros(delay));
        recoveries.extend(job.suffer(fault));
    }
    job.finish(epochs, recoveries)
}

struct Job {
    launcher: Child,
    folder: TempDir,
    journal: Receiver<Line>,
    lines: Vec<Line>,
    /// The line of the latest step in the latest generation.
    latest: usize,
    /// Unlike its number, a process's descriptor cannot come to mean another process.
    processes: BTreeMap<i32, Option<OwnedFd>>,
    slots: usize,
    fault: Option<Fault>,
    random: StdRng,
    /// Keeps the pipe open between workers.
    writer: Option<File>,
}

impl Job {
    fn start(program: &str, epochs: u64, seed: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("hosts"), "localhost:3").unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path("journal"), 0o600.into()).unwrap();
        let writer = File::options().read(true).write(true).open(path("journal")).unwrap();
        rustix::pipe::fcntl_setpipe_size(&writer, 4096).unwrap();
        let (reader, (sender, journal)) = (BufReader::new(File::open(path("journal")).unwrap()), sync_channel(0));
        std::thread::spawn(move || reader.lines().try_for_each(|line| sender.send(Line::parse(&line.unwrap()))));

        let flags =
            format!("run --min-np 1 --max-np {MAX_WORKERS} --cooldown 0 0 --interface lo --checkpoint-dir checkpoints");
        let arguments =
            format!("--epochs {epochs} --evaluate-every {EVALUATE_EVERY} --checkpoint-every 20 --journal journal");
        let mut launcher = Command::new(Path::new(program).with_file_name("sirtaki"));
        launcher
            .args(flags.split(' '))
            .args(["--host-discovery-script", "cat hosts", program])
            .args(arguments.split(' '));
        launcher.current_dir(&folder).env("SIRTAKI_PEER_TIMEOUT", format!("{PEER_TIMEOUT:?}")).stdin(Stdio::null());
        launcher.stdout(File::create(path("output")).unwrap()).stderr(File::create(path("log")).unwrap());
        let (launcher, random) = (launcher.spawn().unwrap(), StdRng::seed_from_u64(seed));
        let (lines, processes) = Default::default();
        Self {
            launcher,
            folder,
            journal,
            lines,
            latest: 0,
            processes,
            slots: 3,
            fault: None,
            random,
            writer: Some(writer),
        }
    }

    fn suffer(&mut self, fault: Fault) -> Option<Duration> {
        self.fault = Some(fault);
        let (workers, generation, start) = (self.workers(), self.last().generation, Instant::now());
        let victim = if fault == Fault::KillRank0 { workers[0] } else { *workers.choose(&mut self.random).unwrap() };
        match fault {
            Fault::Kill | Fault::KillRank0 => self.signal(victim, Signal::KILL),
            Fault::KillTwice => {
                self.signal(victim, Signal::KILL);
                std::thread::sleep(Duration::from_micros(self.random.random_range(0..10_000)));
                let second = workers.iter().find(|&&other| other != victim);
                second.into_iter().for_each(|&other| self.signal(other, Signal::KILL));
            }
            Fault::KillAll => workers.iter().for_each(|&worker| self.signal(worker, Signal::KILL)),
            Fault::Freeze => self.signal(victim, Signal::STOP),
            Fault::FreezeAndThaw => {
                self.signal(victim, Signal::STOP);
                std::thread::sleep(PEER_TIMEOUT.mul_f64(self.random.random_range(0.7..1.1)));
                self.signal(victim, Signal::CONT);
                self.take_steps(10);
                return None;
            }
            Fault::Terminate => self.signal(victim, Signal::TERM),
            Fault::Remove => self.resize(if self.slots > 2 { self.slots - 1 } else { 1 }),
            Fault::Add => self.resize(self.slots + 1),
            Fault::DownToOneAndUp => {
                self.set_slots(1);
                workers.iter().filter(|&&other| other != victim).for_each(|&other| self.signal(other, Signal::KILL));
                self.wait_until_full();
                self.take_steps(3);
                self.resize(MAX_WORKERS);
            }
        }
        while self.last().generation == generation {
            self.read();
        }
        self.take_steps(1);
        let took = start.elapsed();
        if self.slots == 1 {
            self.resize(3);
        }
        (matches!(fault, Fault::Kill | Fault::KillRank0) && workers.len() > 1).then_some(took)
    }

    fn finish(mut self, epochs: u64, recoveries: Vec<Duration>) -> Outcome {
        // Between the last worker of one generation and the first of the next, the pipe would seem to have ended.
        let mut heard = Instant::now();
        while self.launcher.try_wait().unwrap().is_none() {
            if let Ok(line) = self.journal.recv_timeout(Duration::from_millis(20)) {
                heard = Instant::now();
                self.lines.push(line);
            }
            assert!(heard.elapsed() < DEADLINE, "the job hangs");
        }
        self.writer = None;
        self.lines.extend(self.journal.iter());
        assert!(self.launcher.wait().unwrap().success(), "the job has failed");
        let repeated_steps = journal::check(&self.lines, epochs, SAMPLES);

        let (output, last) = (self.file("output"), self.lines.last().unwrap());
        let steps = (1..=last.step / EVALUATE_EVERY).map(|index| format!("step {}:", index * EVALUATE_EVERY));
        for subject in steps.chain((1..=epochs).map(|epoch| format!("epoch {epoch}:"))) {
            assert_eq!(output.matches(&subject).count(), 1, "{subject} in {output}");
        }
        let accuracy =
            output.split_once("test accuracy: ").and_then(|(_, it)| it.trim().strip_suffix('%')?.parse().ok());
        Outcome { accuracy: accuracy.expect(&output), generations: last.generation + 1, repeated_steps, recoveries }
    }

    fn read(&mut self) {
        let line = self.journal.recv_timeout(DEADLINE).expect("the job hangs, or has ended before its faults");
        let open = || pidfd_open(Pid::from_raw(line.process)?, PidfdFlags::empty()).ok();
        self.processes.entry(line.process).or_insert_with(open);
        if self.lines.get(self.latest).is_some_and(|it| (it.generation, it.step) < (line.generation, line.step)) {
            self.latest = self.lines.len();
        }
        self.lines.push(line);
    }

    fn last(&self) -> &Line {
        &self.lines[self.latest]
    }

    /// Returns once a generation has finished `count` steps from now on.
    fn take_steps(&mut self, count: u64) {
        let mut from = (self.last().generation, self.last().step);
        while self.last().step < from.1 + count || self.last().generation != from.0 {
            from = if self.last().generation == from.0 { from } else { (self.last().generation, self.last().step) };
            self.read();
        }
    }

    /// The processes of the latest generation, by rank. It has finished a step, so all of them have written a line.
    fn workers(&self) -> Vec<i32> {
        let own = self.lines.iter().rev().filter(|line| line.generation == self.last().generation);
        let by_rank: BTreeMap<_, _> = own.take(8 * MAX_WORKERS).map(|line| (line.rank, line.process)).collect();
        by_rank.into_values().collect()
    }

    fn signal(&self, process: i32, signal: Signal) {
        _ = self.processes[&process].as_ref().map(|process| pidfd_send_signal(process, signal));
    }

    fn set_slots(&mut self, slots: usize) {
        self.slots = slots;
        fs::write(self.folder.path().join("next"), format!("localhost:{slots}")).unwrap();
        fs::rename(self.folder.path().join("next"), self.folder.path().join("hosts")).unwrap();
    }

    fn resize(&mut self, slots: usize) {
        self.set_slots(slots);
        self.wait_until_full();
    }

    /// Reads slowly, and in the end ever more so, so that waiting for a process to start uses up few steps.
    fn wait_until_full(&mut self) {
        let start = Instant::now();
        while self.lines.is_empty() || self.last().size != self.slots {
            assert!(start.elapsed() < DEADLINE, "the job does not come to have {} workers", self.slots);
            std::thread::sleep(start.elapsed().saturating_sub(Duration::from_secs(2)) / 40 + Duration::from_millis(2));
            self.read();
        }
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        _ = (self.launcher.kill(), self.launcher.wait());
        if std::thread::panicking() {
            eprintln!("{}\nthe last fault was {:?}", self.file("log"), self.fault);
        }
    }
}
