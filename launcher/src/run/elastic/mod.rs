//! Directs a job whose size may change.
//!
//! The library's [`Master`] says who is in the job and what an exit means, [`discovery`] which hosts there are, and the
//! [`pool`] what to start and to end. This module carries their words to each other and to the agents.

mod discovery;
mod pool;

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use humantime::format_duration;
use sirtaki::training::{self, Exit, Limits, Master};

pub use self::discovery::Source;
use self::pool::{Action, Pool};
use super::agent::allow_open_files;
use super::console::{CHUNK_BYTES, Stream, say, show};
use super::fleet::{Event, Fleet};
use super::protocol::{Failure, Input, Order, Report, Start};
use super::shell::quote;
use super::{MAX_LOCAL_RANKS, Plan, Variables, network};
use crate::backoff::Backoff;
use crate::hostfile::Host;

/// After `SIGTERM`, how long workers get to reach a commit and write a checkpoint.
const TIME_TO_LEAVE: Duration = Duration::from_secs(300);

/// What an elastic job has beyond its [`Plan`], whose size is the number of slots that the first workers wait for.
pub struct Elasticity {
    pub limits: Limits,
    pub cooldown: Backoff,
    /// Without one, the plan's hosts are all that there will be.
    pub source: Option<Source>,
    /// What every worker reads.
    pub input: Option<Vec<u8>>,
}

enum News {
    Master(training::Event),
    Hosts(Result<Vec<Host>>),
}

struct Link {
    number: usize,
    /// Where its workers reach this host, once it has answered.
    way_here: Option<IpAddr>,
    /// Why it is being closed.
    problem: Option<String>,
}

struct Supervisor<'a> {
    plan: &'a Plan,
    limits: Limits,
    input: Option<Vec<u8>>,
    fleet: Fleet<'a, News>,
    master: Master,
    pool: Pool,
    /// By the host's name.
    links: HashMap<String, Link>,
    /// The last finding of the discovery, or its error, so that only changes are told.
    finding: Option<Result<Vec<Host>, String>>,
    /// Workers that ended well before any generation formed. The program may not be one that joins a job, and must not
    /// be run again and again, so their slots stay taken until one does.
    abstainers: Vec<usize>,
    has_ended_well: bool,
}

/// Returns the exit code.
pub fn run(plan: &Plan, Elasticity { limits, cooldown, source, input }: Elasticity) -> Result<u8> {
    let fleet = Fleet::new(plan, TIME_TO_LEAVE)?;
    let ip = match source.is_none() && plan.remote_hosts().next().is_none() {
        true => plan.config.interface_address().map(|_| Ipv4Addr::LOCALHOST.into())?,
        false => plan.config.interface_address()?.unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
    };
    let send = fleet.sender();
    let master = Master::bind((ip, 0).into(), limits, &plan.config, move |event| send(News::Master(event)))?;
    let send = fleet.sender();
    match source {
        Some(source) => {
            source.follow(plan.program.clone(), plan.config.start_timeout, move |it| send(News::Hosts(it)))?
        }
        None => send(News::Hosts(Ok(plan.hosts.clone()))),
    }
    let (pool, links) = (Pool::new(plan.size, limits.max, cooldown), HashMap::new());
    Supervisor {
        plan,
        limits,
        input,
        fleet,
        master,
        pool,
        links,
        finding: None,
        abstainers: Vec::new(),
        has_ended_well: false,
    }
    .supervise()
}

/// What [`run`] would do, as lines for a shell.
pub fn describe(plan: &Plan, Elasticity { limits, source, .. }: &Elasticity) -> Vec<OsString> {
    let most = if limits.max == usize::MAX { "or more".into() } else { format!("to {}", limits.max) };
    let mut lines = vec![format!("# {} {most} workers, once there are {} slots", limits.min, plan.size).into()];
    for Host { name, slots } in &plan.hosts {
        lines.push(format!("# slots on {name}: {slots}").into());
        lines.extend((!plan.is_local(name)).then(|| quote(plan.shell.start_agent(name, &plan.program))));
    }
    match source {
        Some(Source::Script { script, .. }) => lines.extend(["# the hosts come from".into(), script.clone()]),
        Some(Source::Pods { .. }) => lines.push("# the hosts are the pods that are ready".into()),
        None => {}
    }
    lines.into_iter().chain(["# every worker runs".into(), quote(&plan.command)]).collect()
}

impl Supervisor<'_> {
    fn supervise(mut self) -> Result<u8> {
        while !self.has_ended_well && (!self.fleet.is_ending() || self.pool.running().next().is_some()) {
            if self.fleet.is_ending() {
                self.pool.close();
            }
            let now = Instant::now();
            self.pool.decide(now).into_iter().try_for_each(|action| self.act(action))?;
            match self.fleet.next(self.pool.next_deadline(now))? {
                Some(Event::Report(link, report)) => self.heed(link, report),
                Some(Event::Closed(link, cause)) => self.lose(link, cause),
                Some(Event::Own(News::Master(event))) => self.obey(event),
                Some(Event::Own(News::Hosts(hosts))) => self.consider(hosts)?,
                None => {}
            }
        }
        let interruption = self.fleet.interruption().filter(|_| !self.has_ended_well);
        Ok(interruption.or(self.fleet.finish()?).unwrap_or(0))
    }

    fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Connect(host) => {
                allow_open_files(5 * self.links.len());
                let number = self.fleet.connect(&host)?;
                self.links.insert(host, Link { number, way_here: None, problem: None });
            }
            Action::Disconnect(host) => self.send(&host, Order::Finish),
            Action::Start { worker, host, slot, local_size } => self.start(worker, &host, slot, local_size)?,
            Action::Dismiss(worker) => self.master.dismiss(&worker.to_string()),
            Action::Kill(worker) => self.kill(worker),
        }
        Ok(())
    }

    fn send(&self, host: &str, order: Order) {
        if let Some(link) = self.links.get(host) {
            self.fleet.send(link.number, order);
        }
    }

    fn kill(&self, worker: usize) {
        self.pool.host_of(worker).into_iter().for_each(|host| self.send(host, Order::Kill(worker)));
    }

    fn start(&mut self, worker: usize, host: &str, slot: usize, local_size: usize) -> Result<()> {
        allow_open_files(3 * self.pool.running().count());
        self.fleet.console.open(worker, worker, &format!("worker.{worker}"))?;
        let mut own = self.master.variables(&worker.to_string(), slot);
        let here = self.links.get(host).and_then(|link| link.way_here).context("a host has not answered")?;
        own.push(("SIRTAKI_MASTER", SocketAddr::new(here, self.master.address().port()).to_string()));
        if self.plan.is_like_horovod {
            let place = [("HOROVOD_HOSTNAME", host.to_owned()), ("HOROVOD_LOCAL_RANK", slot.to_string())];
            own.extend(place.into_iter().chain([("HOROVOD_ELASTIC", "1".into())]));
        }
        let own: Variables = own.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let input = if self.input.is_some() { Input::Kept } else { Input::Nothing };
        self.master.expect(&worker.to_string());
        let start = Start { local_size, input, ..self.plan.start(host, vec![(worker, own)]) };
        self.send(host, Order::Start(Box::new(start)));
        Ok(())
    }

    fn heed(&mut self, link: usize, report: Report) {
        let Some((host, link)) = self.links.iter_mut().find(|(_, it)| it.number == link) else { return };
        match report {
            Report::Ready(address) => match way_here(self.master.address().ip(), self.plan.is_local(host), address) {
                Ok(ip) => {
                    link.way_here = Some(ip);
                    let chunks = self.input.iter().flat_map(|input| input.chunks(CHUNK_BYTES));
                    chunks.for_each(|chunk| self.fleet.send(link.number, Order::Keep(chunk.to_vec())));
                    self.pool.connected(host, Instant::now());
                }
                Err(problem) => {
                    let number = link.number;
                    self.heed(number, Report::Error(format!("{problem:#}")));
                }
            },
            Report::Error(problem) => {
                link.problem.get_or_insert(problem);
                self.fleet.send(link.number, Order::Finish);
            }
            Report::Exited(worker, failure) => {
                let exit = match failure {
                    None => Exit::Success,
                    // Also if a shell around the worker has passed its death on.
                    Some(Failure { code: 129..=192, .. }) => Exit::Killed,
                    Some(_) => Exit::Failure,
                };
                match failure {
                    Some(Failure { how, .. }) if !self.fleet.is_ending() => {
                        say(format_args!("worker {worker} ({host}) {how}"));
                    }
                    None if self.master.status().generation.is_none() => self.abstainers.push(worker),
                    _ => {}
                }
                self.kill(worker);
                self.exited(worker, exit);
            }
            _ => {}
        }
    }

    fn exited(&mut self, worker: usize, exit: Exit) {
        self.pool.exited(worker);
        self.master.report_exit(&worker.to_string(), exit);
    }

    fn lose(&mut self, link: usize, cause: String) {
        let Some((host, link)) = self.links.extract_if(|_, it| it.number == link).next() else { return };
        if let Some(wait) = self.pool.disconnected(&host, Instant::now()) {
            let cause = link.problem.unwrap_or(cause);
            say(format_args!("cannot use the host {host}: {cause}; trying again {}", after(wait)));
        }
        let lost: Vec<_> = self.pool.running().filter(|(_, own)| *own == host).map(|(worker, _)| worker).collect();
        for worker in lost {
            self.fleet.console.close(worker);
            self.exited(worker, Exit::Killed);
        }
    }

    fn obey(&mut self, event: training::Event) {
        let (now, line) = (Instant::now(), event.to_string());
        let refill = |wait: Option<_>| wait.map_or(String::new(), |it| format!("; its slot is refilled {}", after(it)));
        match event {
            training::Event::Generation { .. } => {
                self.abstainers.drain(..).for_each(|worker| _ = self.pool.lost(worker, now));
                say(line);
            }
            training::Event::Lost { worker, .. } => {
                let worker = worker.parse().ok().filter(|worker| !self.abstainers.contains(worker));
                say(line + &refill(worker.and_then(|worker| self.pool.lost(worker, now))));
            }
            training::Event::Left { worker } => {
                say(line + &refill(worker.parse().ok().and_then(|worker| self.pool.left(worker, now))));
            }
            training::Event::Report(text) => {
                if let Err(error) = show(Stream::Out, format!("{text}\n").as_bytes()) {
                    self.fleet.fail(1, format_args!("{error:#}"));
                }
            }
            training::Event::Finishing => self.pool.close(),
            training::Event::Ended(outcome) => self.end(outcome.context("the job has failed")),
            training::Event::Waiting { .. } if self.fleet.is_ending() => {}
            _ => say(line),
        }
    }

    fn end(&mut self, outcome: Result<()>) {
        match (outcome, self.pool.shortfall()) {
            (Ok(()), _) => self.has_ended_well = !self.fleet.is_ending(),
            (Err(error), None) => self.fleet.fail(1, format_args!("{error:#}")),
            (Err(error), Some((offered, awaited))) => {
                self.fleet.fail(1, format_args!("{error:#}; it needs {awaited} slots, and the hosts have {offered}"));
            }
        }
    }

    /// Only the first finding has to be good. After that, the job goes on with the hosts that it has.
    fn consider(&mut self, finding: Result<Vec<Host>>) -> Result<()> {
        let too_many = |host: &&Host| host.slots.min(self.limits.max) > MAX_LOCAL_RANKS;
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
}

/// Where a host at `address` reaches a listener of this one that is `bound` to an address or to all.
fn way_here(bound: IpAddr, is_local: bool, address: Option<IpAddr>) -> Result<IpAddr> {
    match (bound.is_unspecified(), is_local) {
        (false, _) => Ok(bound),
        // This leads over loopback too, but unlike 127.0.0.1 it does not say that the job is on one host.
        (true, true) => Ok(Ipv4Addr::UNSPECIFIED.into()),
        (true, false) => network::address_toward(address.context("it has no address that others could reach")?),
    }
}

fn after(wait: Duration) -> String {
    if wait.is_zero() { "at once".into() } else { format!("in {}", format_duration(wait)) }
}
