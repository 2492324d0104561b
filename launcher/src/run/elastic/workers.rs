//! Carries out the pool's decisions through the agents, and tells it what they and the discovery report.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use sirtaki::internals::Exit;

use super::pool::{Action, Pool};
use super::{Elasticity, after};
use crate::hostfile::Host;
use crate::run::agent::allow_open_files;
use crate::run::console::{CHUNK_BYTES, Errors, say};
use crate::run::fleet::{Fleet, FleetEvent};
use crate::run::network::way_here;
use crate::run::protocol::{Failure, Input, Order, Report, Start};
use crate::run::signals::TIME_TO_LEAVE;
use crate::run::{MAX_LOCAL_RANKS, Plan};

/// What the launcher's own threads send.
pub enum Message<T> {
    Hosts(Result<Vec<Host>>),
    Own(T),
}

/// What the owner of the workers has to act on.
pub enum News<T> {
    /// A worker's process has ended, or its host is lost. Its slot stays taken until the pool has been told why.
    Exited(usize, Exit),
    /// A worker's slot is no longer on offer.
    Unwanted(usize),
    /// Of the owner's own links and threads.
    Other(FleetEvent<T>),
}

struct HostLink {
    number: usize,
    /// Where its workers reach this host, once it has answered.
    way_here: Option<IpAddr>,
    /// Why it is being closed.
    problem: Option<String>,
}

pub struct Workers<'a, T> {
    plan: &'a Plan,
    pub fleet: Fleet<'a, Message<T>>,
    pub pool: Pool,
    /// Where the master or the servers of this host listen.
    pub bound: IpAddr,
    max: usize,
    input: Option<Vec<u8>>,
    /// By the host's name.
    links: HashMap<String, HostLink>,
    /// The last finding of the discovery, or its error, so that only changes are told.
    finding: Option<Result<Vec<Host>, String>>,
    news: VecDeque<News<T>>,
    /// Those of the workers that run.
    errors: HashMap<usize, Arc<Mutex<Errors>>>,
    /// The last worker that exited with an error before the job began to end, with the time.
    last_failed: Option<(usize, Instant, Arc<Mutex<Errors>>)>,
}

impl<'a, T: Send + 'static> Workers<'a, T> {
    pub fn new(plan: &'a Plan, elasticity: Elasticity) -> Result<Self> {
        let bound = elasticity.listening_address(plan)?;
        let Elasticity { limits, cooldown, source, input } = elasticity;
        let fleet = Fleet::new(plan, TIME_TO_LEAVE)?;
        let (send, program) = (fleet.sender(), plan.program.clone());
        match source {
            Some(source) => source.follow(program, plan.config.start_timeout, move |it| send(Message::Hosts(it)))?,
            None => send(Message::Hosts(Ok(plan.hosts.clone()))),
        }
        let (pool, links, news) = (Pool::new(plan.size, limits.max, cooldown), HashMap::new(), VecDeque::new());
        let (max, errors) = (limits.max, HashMap::new());
        Ok(Self { plan, fleet, pool, bound, max, input, links, finding: None, news, errors, last_failed: None })
    }

    /// A way to send [`FleetEvent::Own`], which never blocks.
    pub fn sender(&self) -> impl Fn(T) + Send + use<T> {
        let send = self.fleet.sender();
        move |own| send(Message::Own(own))
    }

    pub fn are_running(&self) -> bool {
        self.pool.running().next().is_some()
    }

    /// Does what is due. `introduce` gives the variables for a new worker's number and slot, and for the address at which
    /// its host reaches this one.
    pub fn tend(
        &mut self,
        now: Instant,
        introduce: impl Fn(usize, usize, IpAddr) -> Vec<(&'static str, String)>,
    ) -> Result<()> {
        if self.fleet.is_ending() {
            self.pool.close();
        }
        for action in self.pool.decide(now) {
            match action {
                Action::Connect(host) => {
                    allow_open_files(5 * self.links.len());
                    let number = self.fleet.connect(&host)?;
                    self.links.insert(host, HostLink { number, way_here: None, problem: None });
                }
                Action::Disconnect(host) => self.send(&host, Order::Finish),
                Action::Start { worker, host, slot, local_size } => {
                    let here =
                        self.links.get(&host).and_then(|link| link.way_here).context("a host has not answered")?;
                    let start = Start { local_size, ..self.start(worker, &host, introduce(worker, slot, here))? };
                    self.send(&host, Order::Start(Box::new(start)));
                }
                Action::Dismiss(worker) => self.news.push_back(News::Unwanted(worker)),
                Action::Kill(worker) => self.kill(worker),
            }
        }
        Ok(())
    }

    fn start(&mut self, worker: usize, host: &str, mut own: Vec<(&str, String)>) -> Result<Start> {
        allow_open_files(3 * self.pool.running().count());
        self.errors.insert(worker, self.fleet.console.open(worker, worker, &format!("worker.{worker}"))?);
        if self.plan.is_like_horovod {
            own.extend(self.pool.place_of(worker).map(|(name, value)| (name, value.to_string())));
            own.extend([("HOROVOD_HOSTNAME", Host::new(host, 1).address()), ("HOROVOD_ELASTIC", "1".into())]);
        }
        let own = own.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let input = if self.input.is_some() { Input::Kept } else { Input::Nothing };
        Ok(Start { input, ..self.plan.start(host, vec![(worker, own)]) })
    }

    fn send(&self, host: &str, order: Order) {
        if let Some(link) = self.links.get(host) {
            self.fleet.send(link.number, order);
        }
    }

    /// With all that it has started.
    pub fn kill(&self, worker: usize) {
        self.pool.host_of(worker).into_iter().for_each(|host| self.send(host, Order::Kill(worker)));
    }

    /// Waits for something to happen, at most until `deadline` or until more is due than was at `tended`.
    pub fn next(&mut self, tended: Instant, deadline: Option<Instant>) -> Result<Option<News<T>>> {
        if self.news.is_empty() {
            let event = self.fleet.next(self.pool.next_deadline(tended).into_iter().chain(deadline).min())?;
            let host_at = |link| self.links.iter().find(|(_, it)| it.number == link).map(|(host, _)| host.clone());
            match event {
                Some(FleetEvent::Report(link, report)) => match host_at(link) {
                    Some(host) => self.heed(&host, report),
                    None => self.news.push_back(News::Other(FleetEvent::Report(link, report))),
                },
                Some(FleetEvent::Closed(link, cause)) => match host_at(link) {
                    Some(host) => self.lose(&host, cause),
                    None => self.news.push_back(News::Other(FleetEvent::Closed(link, cause))),
                },
                Some(FleetEvent::Own(Message::Hosts(hosts))) => self.consider(hosts)?,
                Some(FleetEvent::Own(Message::Own(own))) => self.news.push_back(News::Other(FleetEvent::Own(own))),
                None => {}
            }
        }
        Ok(self.news.pop_front().inspect(|news| {
            if let &News::Exited(worker, exit) = news {
                self.pool.exited(worker);
                if let Some(errors) =
                    self.errors.remove(&worker).filter(|_| exit == Exit::Failure && !self.fleet.is_ending())
                {
                    self.last_failed = Some((worker, Instant::now(), errors));
                }
            }
        }))
    }

    fn heed(&mut self, host: &str, report: Report) {
        let Some(link) = self.links.get_mut(host) else { return };
        match report {
            Report::Ready(address) => match way_here(self.bound, self.plan.is_local(host), address) {
                Ok(ip) => {
                    link.way_here = Some(ip);
                    let chunks = self.input.iter().flat_map(|input| input.chunks(CHUNK_BYTES));
                    chunks.for_each(|chunk| self.fleet.send(link.number, Order::Keep(chunk.to_vec())));
                    self.pool.connected(host, Instant::now());
                }
                Err(problem) => self.heed(host, Report::Error(format!("{problem:#}"))),
            },
            Report::Error(problem) => {
                link.problem.get_or_insert(problem);
                self.send(host, Order::Finish);
            }
            Report::Exited(worker, failure) => {
                self.kill(worker);
                self.news.push_back(News::Exited(worker, Failure::exit(failure.as_ref())));
                if let Some(Failure { how, .. }) = failure.filter(|_| !self.fleet.is_ending()) {
                    say(format_args!("worker {worker} ({host}) {how}"));
                }
            }
            _ => {}
        }
    }

    fn lose(&mut self, host: &str, cause: String) {
        let cause = self.links.remove(host).and_then(|link| link.problem).unwrap_or(cause);
        if let Some(wait) = self.pool.disconnected(host, Instant::now()) {
            say(format_args!("cannot use the host {host}: {cause}; trying again {}", after(wait)));
        }
        for (worker, _) in self.pool.running().filter(|(_, own)| *own == host) {
            self.fleet.console.close(worker);
            self.news.push_back(News::Exited(worker, Exit::Killed));
        }
    }

    /// Only the first finding has to be good. After that, the job goes on with the hosts that it has.
    fn consider(&mut self, finding: Result<Vec<Host>>) -> Result<()> {
        let too_many = |host: &&Host| host.slots.min(self.max) > MAX_LOCAL_RANKS;
        let finding =
            finding.map_err(|error| format!("{error:#}")).and_then(|hosts| match hosts.iter().find(too_many) {
                Some(Host { name, slots }) => {
                    Err(format!("{slots} workers on {name} are over the limit of {MAX_LOCAL_RANKS} for a host"))
                }
                None => Ok(hosts),
            });
        match (&finding, self.finding.replace(finding.clone())) {
            (Err(error), None) => return Err(anyhow!("{error}")),
            (_, Some(last)) if last == finding => {}
            (Err(error), _) => say(format_args!("{error}; the hosts stay as they are")),
            (Ok(hosts), _) => {
                self.pool.offer(hosts);
                if let Some((offered, awaited)) = self.pool.shortfall() {
                    say(format_args!("waiting for {awaited} slots; the hosts have {offered}"));
                }
            }
        }
        Ok(())
    }

    /// Winds the job down.
    pub fn fail(&mut self, error: &anyhow::Error) {
        let shortfall = self.pool.shortfall().filter(|_| self.finding.is_some());
        let hint =
            shortfall.map(|(offered, awaited)| format!("; it needs {awaited} slots, and the hosts have {offered}"));
        self.fleet.fail(1, format_args!("the job has failed: {error:#}{}", hint.unwrap_or_default()));
    }

    /// Kills what is left, and returns the exit code.
    pub fn finish(mut self) -> Result<u8> {
        self.fleet.finish()?;
        if let Some((worker, at, errors)) = self.last_failed.filter(|_| self.fleet.has_failed()) {
            self.fleet.console.repeat(
                worker,
                &errors.lock().last_words(at),
                format_args!("the error of worker {worker} was:"),
            );
        }
        let code = self.fleet.conclude();
        Ok(self.fleet.interruption().or(code).unwrap_or(0))
    }
}
