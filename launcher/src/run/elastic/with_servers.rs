//! Directs a job with parameter servers. It has no master: a worker that is killed is replaced, one that exits with an
//! error ends the job, and the job is done when the rest have exited well.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::{Result, anyhow};
use humantime::format_duration;
use sirtaki::internals::{Exit, Limits, Observer};
use sirtaki::training::parameter_server;

use super::servers::{Servers, Serving};
use super::workers::{News, Workers};
use super::{Elasticity, refill};
use crate::run::Plan;
use crate::run::console::{Stream, say, show};
use crate::run::fleet::Event;
use crate::shortage::Shortage;

/// The servers' log lines start with a worker's name.
const NAME_PREFIX: &str = "worker ";

/// From the observer's thread.
enum Alarm {
    /// The heartbeats of the worker with this name have stopped, for this reason.
    Silent(String, String),
    OutputFailed(anyhow::Error),
}

struct Supervisor<'a> {
    workers: Workers<'a, Alarm>,
    servers: Servers<'a>,
    limits: Limits,
    /// Whether some worker has run the program to its end.
    has_finisher: bool,
    /// The names of the worker that is to save the model, and of those that were killed.
    chief: Arc<OnceLock<String>>,
    killed: Vec<String>,
}

/// Returns the exit code.
pub fn run(plan: &Plan, elasticity: Elasticity, serving: Serving) -> Result<u8> {
    let (limits, cooldown) = (elasticity.limits, elasticity.cooldown.clone());
    let workers = Workers::new(plan, elasticity)?;
    let servers = Servers::new(plan, serving, workers.bound, &cooldown)?;
    let mut supervisor =
        Supervisor { workers, servers, limits, has_finisher: false, chief: Arc::default(), killed: Vec::new() };
    let observer = supervisor.train()?;

    if !supervisor.workers.fleet.is_ending() {
        observer.map(Observer::finish);
        if let Some(chief) = supervisor.chief.get().filter(|chief| supervisor.killed.contains(chief)) {
            supervisor
                .workers
                .fail(&anyhow!("{chief}, the chief, was lost after training and did not finish the program"));
        }
    }
    if supervisor.servers.are_saved() {
        supervisor.stop_servers()?;
    }
    supervisor.workers.finish()
}

impl Supervisor<'_> {
    /// Runs until no worker does, and none will.
    fn train(&mut self) -> Result<Option<Observer>> {
        let (mut observer, mut shortage) = (None, Shortage::new(self.limits.timeout, Instant::now()));
        loop {
            let (now, is_ending, mut deadlines) = (Instant::now(), self.workers.fleet.is_ending(), Vec::new());
            if !is_ending {
                deadlines.extend(self.servers.tend(&mut self.workers.fleet, now)?);
            }
            if self.servers.are_seated() {
                observer = Some(observer.map_or_else(|| self.observe(), Ok)?);
                self.workers.tend(now, |worker, slot, here| {
                    let own =
                        [("SIRTAKI_WORKER", format!("{NAME_PREFIX}{worker}")), ("SIRTAKI_SLOT", slot.to_string())];
                    self.servers.variables(here).into_iter().chain(own).collect()
                })?;
            }
            if !self.workers.are_running() && (self.has_finisher || is_ending) {
                return Ok(observer);
            }
            let (members, Limits { min, timeout, .. }) = (self.workers.pool.members(), self.limits);
            deadlines.extend(shortage.update(members < min && !self.has_finisher && !is_ending, now).inspect(|&end| {
                if end <= now {
                    let timeout = format_duration(timeout);
                    self.workers.fail(&anyhow!("it has waited {timeout} for {min} workers, and has {members}"));
                }
            }));
            let news = self.workers.next(now, deadlines.into_iter().min())?;
            self.heed(news, is_ending);
        }
    }

    fn observe(&self) -> Result<Observer> {
        let (send, chief) = (self.workers.sender(), self.chief.clone());
        Ok(Observer::start(&self.servers.config()?, move |event| match event {
            parameter_server::Event::Evaluation(_) => {
                _ = show(Stream::Out, format!("{event}\n").as_bytes())
                    .map_err(|error| send(Alarm::OutputFailed(error)));
            }
            parameter_server::Event::Lost { worker, cause, .. } => send(Alarm::Silent(worker, cause)),
            parameter_server::Event::Chief { worker, .. } => _ = chief.set(worker),
            _ => say(event),
        })?)
    }

    /// Each writes a last checkpoint.
    fn stop_servers(&mut self) -> Result<()> {
        self.workers.fleet.terminate();
        while self.servers.are_running() {
            let news = self.workers.next(Instant::now(), None)?;
            self.heed(news, true);
        }
        Ok(())
    }

    fn heed(&mut self, news: Option<News<Alarm>>, is_ending: bool) {
        let Self { workers, servers, .. } = self;
        let outcome = match news {
            // Its slot stays taken.
            Some(News::Exited(_, Exit::Success)) => return self.has_finisher = true,
            Some(News::Exited(worker, Exit::Failure)) => Err(anyhow!("worker {worker} has exited with an error")),
            Some(News::Exited(worker, _)) => {
                self.killed.push(format!("{NAME_PREFIX}{worker}"));
                let wait = workers.pool.lost(worker, Instant::now());
                return wait.into_iter().for_each(|_| say(format_args!("worker {worker} is lost{}", refill(wait))));
            }
            Some(News::Unwanted(worker)) => {
                say(format_args!("worker {worker} is dismissed"));
                return workers.kill(worker);
            }
            Some(News::Other(Event::Own(Alarm::Silent(worker, cause)))) => {
                say(format_args!("{worker} is silent: {cause}"));
                return worker
                    .trim_start_matches(NAME_PREFIX)
                    .parse()
                    .into_iter()
                    .for_each(|worker| workers.kill(worker));
            }
            Some(News::Other(Event::Own(Alarm::OutputFailed(error)))) => Err(error),
            Some(News::Other(Event::Report(link, report))) => servers.heed(link, report, &workers.fleet, is_ending),
            Some(News::Other(Event::Closed(link, cause))) => servers.lose(link, &cause, &workers.fleet, is_ending),
            None => Ok(()),
        };
        _ = outcome.map_err(|error| workers.fail(&error));
    }
}
