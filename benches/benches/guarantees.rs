//! Measures the promises that are not about speed, on real processes, and prints each figure beside its target.
//!
//! Arguments choose among `killed`, `frozen`, `idle`, `memory` and `huge`; the last needs 9 GB of memory.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use sirtaki::{Communicator, Compression, Op, Rendezvous};

const ROLE: &str = "GUARANTEES_ROLE";
const RANKS: usize = 4;
const IDLE_TIME: Duration = Duration::from_secs(10);

/// Ranks that are copies of this program, on two hosts.
struct Job {
    ranks: Vec<(Child, Lines<BufReader<ChildStdout>>)>,
    _rendezvous: Rendezvous,
}

impl Job {
    fn start(role: &str, size: usize, hosts: usize) -> Result<Self> {
        let rendezvous = Rendezvous::bind(([127, 0, 0, 1], 0).into(), size)?;
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe()?);
            command.envs(rendezvous.variables(rank)).env("SIRTAKI_HOST_ID", (rank * hosts / size).to_string());
            let mut child = command.env(ROLE, role).stdout(Stdio::piped()).spawn()?;
            let lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
            anyhow::Ok((child, lines))
        };
        Ok(Self { ranks: (0..size).map(start).collect::<Result<_>>()?, _rendezvous: rendezvous })
    }

    /// The next line of each rank but `except`.
    fn lines(&mut self, except: Option<usize>) -> Result<Vec<String>> {
        let ranks = self.ranks.iter_mut().enumerate().filter(|(rank, _)| Some(*rank) != except);
        ranks.map(|(rank, (_, lines))| Ok(lines.next().with_context(|| format!("rank {rank} has ended"))??)).collect()
    }

    fn greatest_number(&mut self) -> Result<f64> {
        self.lines(None)?.iter().try_fold(0.0, |most: f64, line| Ok(most.max(line.parse()?)))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.ranks.iter_mut().for_each(|(child, _)| _ = child.kill());
        self.ranks.iter_mut().for_each(|(child, _)| _ = child.wait());
    }
}

/// The time from `signal` to the error on the last survivor.
fn time_to_error(signal: Signal, victim: usize) -> Result<Duration> {
    let mut job = Job::start("busy", RANKS, 2)?;
    job.lines(None)?;
    let start = Instant::now();
    kill_process(Pid::from_child(&job.ranks[victim].0), signal)?;
    let errors = job.lines(Some(victim))?;
    ensure!(errors.iter().all(|error| error.contains(&format!("failed: rank {victim} "))), "{errors:?}");
    Ok(start.elapsed())
}

fn main() -> Result<()> {
    if let Ok(role) = std::env::var(ROLE) {
        return rank(&role);
    }
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wants = |name: &str| chosen.is_empty() || chosen.iter().any(|it| it == name);
    if wants("killed") {
        let times = (0..5 * RANKS).map(|run| time_to_error(Signal::KILL, run % RANKS)).collect::<Result<Vec<_>>>()?;
        println!(
            "killed rank to error, worst of {}: {:.1?} (target: 1 s)",
            times.len(),
            times.iter().max().context("no runs")?
        );
    }
    if wants("frozen") {
        println!("frozen rank to error: {:.2?} (target: 31 s)", time_to_error(Signal::STOP, 2)?);
    }
    if wants("idle") {
        println!(
            "idle, busiest rank: {:.3}% of a core (target: 0.5%)",
            Job::start("idle", RANKS, 2)?.greatest_number()?
        );
    }
    if wants("memory") {
        println!(
            "peak memory beyond the tensors: {:.1} MiB (target: 32 MiB)",
            Job::start("memory", RANKS, 2)?.greatest_number()?
        );
    }
    for hosts in [1, 2].into_iter().filter(|_| wants("huge")) {
        let seconds = Job::start("huge", 2, hosts)?.greatest_number()?;
        println!("2^31 + 2^20 + 1 elements of u16 on {hosts} host(s), all checked: {seconds:.1} s");
    }
    Ok(())
}

fn rank(role: &str) -> Result<()> {
    match role {
        "busy" => {
            let world = sirtaki::init()?;
            let step = || world.allreduce("gradient", vec![1f32; 1 << 20], Op::Sum)?.wait();
            step()?;
            println!("running");
            println!("{}", std::iter::repeat_with(step).find_map(Result::err).context("no error")?);
        }
        "idle" => {
            let world = sirtaki::init()?;
            world.barrier()?;
            let before = processor_time()?;
            std::thread::sleep(IDLE_TIME);
            println!("{}", 100.0 * (processor_time()? - before).div_duration_f64(IDLE_TIME));
        }
        "memory" => {
            let mut values = vec![1f32; 1 << 27];
            let before = peak_mebibytes()?;
            let world = sirtaki::init()?;
            for reduction in [Op::Sum.into(), Op::Average.compression(Compression::F16)] {
                values = world.allreduce("gradient", values, reduction)?.wait()?;
            }
            values = world.broadcast("weights", values, 0)?.wait()?;
            // The others reduce as much again while rank 0 has joined.
            let _kept =
                if world.rank() == 0 { values } else { world.allreduce("gradient", values, Op::Sum)?.wait()? };
            world.join()?;
            println!("{}", peak_mebibytes()? - before);
        }
        _ => {
            let mut comm = Communicator::from_env()?;
            let element = |rank: usize, index: usize| (index % 30_011 + rank) as u16;
            let mut values: Vec<_> = (0..(1 << 31) + (1 << 20) + 1).map(|index| element(comm.rank(), index)).collect();
            comm.barrier()?;
            let start = Instant::now();
            comm.allreduce(&mut values, Op::Sum)?;
            let seconds = start.elapsed().as_secs_f64();
            ensure!(
                values.iter().enumerate().all(|(index, &sum)| sum == element(0, index) + element(1, index)),
                "a wrong sum"
            );
            println!("{seconds}");
        }
    }
    Ok(())
}

/// Of all threads of this process.
fn processor_time() -> Result<Duration> {
    Ok(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into()?)
}

/// Resident memory, shared memory included.
fn peak_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).context("no VmHWM")?;
    Ok(peak.trim().parse::<f64>()? / 1024.0)
}
