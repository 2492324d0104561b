//! Directs the agents of all hosts, from the first connection to the last line of output.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use crossbeam::channel::{Receiver, Sender, unbounded};
use rustix::process::Signal;

use super::agent::{Agent, Reporter, allow_open_files};
use super::console::{CHUNK_BYTES, Console, Stream, say};
use super::group::{ENDING, Ending, Group};
use super::protocol::{Failure, Input, Order, Report, Start};
use super::shell::quote;
use super::signals::{self, TIME_TO_EXIT};
use super::{Plan, network, remote};

/// After one rank fails, how long the others get to report what they saw and exit by themselves.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);

/// As ssh gives it.
const LOST_HOST_CODE: u8 = 255;

enum Event {
    /// From the host at this index.
    Report(usize, Report),
    Closed(usize, String),
    Input(Vec<u8>),
    OutputFailed(anyhow::Error),
    Signal(Signal),
}

enum Link {
    Local(Box<Agent>),
    Remote(Sender<Order>),
    Closed,
}

struct Host<'a> {
    name: &'a str,
    ranks: Range<usize>,
    link: Link,
    address: Option<IpAddr>,
}

impl Host<'_> {
    fn send(&mut self, order: Order) {
        match &mut self.link {
            Link::Local(agent) => agent.obey(order),
            // Fails only if the connection has ended, which an event says.
            Link::Remote(orders) => _ = orders.send(order),
            Link::Closed => {}
        }
    }
}

struct Supervisor<'a> {
    plan: &'a Plan,
    hosts: Vec<Host<'a>>,
    events: Sender<Event>,
    inbox: Receiver<Event>,
    console: Arc<Console>,
    running: BTreeSet<usize>,
    /// The hosts that have yet to answer `Hello`, and those that have yet to answer `SIGTSTP`.
    connecting: usize,
    suspending: BTreeSet<usize>,
    has_started: bool,
    is_ending: bool,
    /// That of the first failure.
    code: Option<u8>,
    /// The signals that are due unless the ranks exit first.
    escalation: VecDeque<(Instant, Signal)>,
}

/// Returns the exit code.
pub fn run(plan: &Plan) -> Result<u8> {
    let (events, inbox) = unbounded();
    let from_signals = events.clone();
    signals::catch(move |signal| _ = from_signals.send(Event::Signal(signal)))?;
    let running: BTreeSet<_> = plan.shares().flat_map(|(_, ranks)| ranks).collect();
    allow_open_files(5 * plan.hosts.len() + plan.output_folder.as_ref().map_or(0, |_| 2 * running.len()));
    let console = Arc::new(Console::new(plan)?);

    // The shells are not in the terminal's process group, or Ctrl-C would cut the hosts off before it reached the ranks.
    let shells = plan.remote_hosts().next().map(|_| Group::new(&plan.program, Ending::Kill)).transpose()?;
    let mut hosts = Vec::new();
    for (index, (host, ranks)) in plan.shares().enumerate() {
        let (report, events) = (reporter(index, &console, &events), events.clone());
        let link = match shells.as_ref().filter(|_| !plan.is_local(host)) {
            None => Link::Local(Box::new(Agent::new(&plan.program, report)?)),
            Some(shells) => {
                let closed = move |cause| _ = events.send(Event::Closed(index, cause));
                Link::Remote(remote::connect(plan, &host.name, shells, report, closed)?)
            }
        };
        let mut host = Host { name: &host.name, ranks, link, address: None };
        host.send(Order::Hello { patience: plan.config.peer_timeout });
        hosts.push(host);
    }
    let (connecting, suspending, escalation) = (hosts.len(), BTreeSet::new(), VecDeque::new());
    let (has_started, is_ending, code) = (false, false, None);
    Supervisor {
        plan,
        hosts,
        events,
        inbox,
        console,
        running,
        connecting,
        suspending,
        has_started,
        is_ending,
        code,
        escalation,
    }
    .supervise()
}

/// What [`run`] would do, as lines for a shell.
pub fn describe(plan: &Plan) -> Vec<OsString> {
    let lines = plan.shares().flat_map(|(host, ranks)| {
        let (first, last) = (ranks.start, ranks.end - 1);
        let ranks = if first == last { format!("rank {first}") } else { format!("ranks {first}-{last}") };
        let agent = (!plan.is_local(host)).then(|| quote(plan.shell.start_agent(&host.name, &plan.program)));
        [format!("# {ranks} on {}", host.name).into()].into_iter().chain(agent)
    });
    lines.chain(["# every rank runs".into(), quote(&plan.command)]).collect()
}

/// Output is written on the thread that brings it, so a slow terminal holds the ranks back and nothing piles up.
fn reporter(host: usize, console: &Arc<Console>, events: &Sender<Event>) -> Reporter {
    let (console, events, has_failed) = (console.clone(), events.clone(), AtomicBool::new(false));
    Arc::new(move |report| match report {
        Report::Output(rank, stream, bytes) => {
            if let Err(error) = console.write(rank, stream, &bytes)
                && !has_failed.swap(true, Relaxed)
            {
                _ = events.send(Event::OutputFailed(error));
            }
        }
        Report::Pulse => {}
        report => _ = events.send(Event::Report(host, report)),
    })
}

impl Supervisor<'_> {
    fn supervise(mut self) -> Result<u8> {
        while !self.running.is_empty() {
            let event = match self.escalation.front() {
                Some((due, _)) => self.inbox.recv_deadline(*due).ok(),
                None => Some(self.inbox.recv()?),
            };
            match event {
                Some(Event::Signal(signal)) if ENDING.contains(&signal) && !self.has_started => {
                    return Ok(signals::exit_code(signal.as_raw()));
                }
                Some(event) => self.handle(event)?,
                None => self.escalation.pop_front().into_iter().for_each(|(_, signal)| self.signal(signal)),
            }
        }
        self.finish()?;
        Ok(self.code.unwrap_or(0))
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Report(host, report) => self.heed(host, report)?,
            Event::Closed(host, cause) if !self.has_started => {
                bail!("could not reach {}: {cause}", self.hosts[host].name)
            }
            Event::Closed(host, cause) => self.lose(host, &cause)?,
            Event::Input(bytes) => self.hosts[0].send(Order::Input(bytes)),
            Event::OutputFailed(error) => self.fail(1, format!("{error:#}")),
            Event::Signal(signal) if ENDING.contains(&signal) => {
                let is_repeated = std::mem::replace(&mut self.is_ending, true);
                self.signal(if is_repeated { Signal::KILL } else { signal });
                self.escalation = [(Instant::now() + TIME_TO_EXIT, Signal::KILL)].into();
            }
            Event::Signal(signal) => {
                if signal == Signal::TSTP {
                    self.suspending =
                        (0..self.hosts.len()).filter(|&it| !matches!(self.hosts[it].link, Link::Closed)).collect();
                }
                self.signal(signal);
            }
        }
        Ok(())
    }

    fn heed(&mut self, host: usize, report: Report) -> Result<()> {
        let plan = self.plan;
        match report {
            Report::Ready(address) => {
                self.hosts[host].address = address;
                self.connecting -= 1;
                if self.connecting == 0 && plan.part_from.is_some() {
                    self.start(Vec::new());
                } else if self.connecting == 0 {
                    let is_one_host = self.hosts.len() == 1 || plan.remote_hosts().next().is_none();
                    let interface = plan.config.interface.clone();
                    self.hosts[0].send(Order::Meet { size: plan.size, is_one_host, interface });
                }
            }
            Report::Meeting(address, mut variables) => {
                let ip = if address.ip().is_unspecified() { self.first_address()? } else { address.ip() };
                variables.push(("SIRTAKI_RENDEZVOUS".into(), SocketAddr::new(ip, address.port()).to_string()));
                self.start(variables);
            }
            Report::WantsInput => {
                let events = self.events.clone();
                std::thread::Builder::new().spawn(move || {
                    let mut chunk = vec![0; CHUNK_BYTES];
                    let count = io::stdin().read(&mut chunk).unwrap_or(0);
                    events.send(Event::Input(chunk[..count].to_vec()))
                })?;
            }
            Report::Suspended => self.count_as_suspended(host)?,
            Report::Exited(rank, failure) => {
                self.forget(rank);
                if let Some(Failure { code, how }) = failure {
                    let is_elsewhere = self.hosts.len() > 1 || matches!(self.hosts[host].link, Link::Remote(_));
                    let place = if is_elsewhere { format!(" ({})", self.hosts[host].name) } else { String::new() };
                    self.fail(code, format!("rank {rank}{place} {how}"));
                }
            }
            Report::Error(problem) => bail!("on {}: {problem}", self.hosts[host].name),
            Report::Output(..) | Report::Pulse => {}
        }
        Ok(())
    }

    /// Where the other hosts reach the first.
    fn first_address(&self) -> Result<IpAddr> {
        let remote = self.hosts.iter().position(|host| matches!(host.link, Link::Remote(_))).unwrap_or(0);
        let Host { name, address, .. } = &self.hosts[remote];
        let address = address.with_context(|| format!("{name} has no address that others could reach"))?;
        if remote == 0 { Ok(address) } else { network::address_toward(address) }
    }

    fn start(&mut self, meeting: Vec<(String, String)>) {
        let (plan, mut variables) = (self.plan, self.plan.variables.clone());
        variables.extend(meeting.into_iter().map(|(name, value)| (name.into(), value.into())));
        for (host, ranks) in self.hosts.iter_mut().zip(plan.places()) {
            let is_remote = matches!(host.link, Link::Remote(_));
            host.send(Order::Start(Box::new(Start {
                ranks,
                command: plan.command.clone(),
                variables: variables.clone(),
                interface: plan.config.interface.clone(),
                folder: std::env::current_dir().ok().filter(|_| is_remote && !plan.shell.is_for_pods()).map(Into::into),
                // The ranks are not in the terminal's foreground group, so they could not read it.
                input: match (io::stdin().is_terminal(), is_remote) {
                    (true, _) => Input::Nothing,
                    (false, true) => Input::Sent,
                    (false, false) => Input::Inherited,
                },
            })));
        }
        self.has_started = true;
    }

    fn lose(&mut self, host: usize, cause: &str) -> Result<()> {
        self.hosts[host].link = Link::Closed;
        let lost: Vec<_> = self.running.range(self.hosts[host].ranks.clone()).copied().collect();
        for &rank in &lost {
            self.forget(rank);
            _ = [Stream::Out, Stream::Err].map(|stream| self.console.write(rank, stream, b""));
        }
        if !lost.is_empty() {
            // Said even after another failure, since a rank may notice the loss before the launcher does.
            say(format_args!("lost the host {}: {cause}", self.hosts[host].name));
            self.wind_down(LOST_HOST_CODE);
        }
        self.count_as_suspended(host)
    }

    /// The launcher stops last, so that its order reaches every host.
    fn count_as_suspended(&mut self, host: usize) -> Result<()> {
        if self.suspending.remove(&host) && self.suspending.is_empty() {
            signals::suspend()?;
        }
        Ok(())
    }

    fn forget(&mut self, rank: usize) {
        self.running.remove(&rank);
        self.hosts[0].send(Order::Gone(rank));
    }

    fn fail(&mut self, code: u8, message: String) {
        if self.code.is_none() {
            say(message);
        }
        self.wind_down(code);
    }

    fn wind_down(&mut self, code: u8) {
        if self.code.is_none() && !self.is_ending {
            let due = Instant::now() + TIME_TO_REPORT;
            self.escalation = [(due, Signal::TERM), (due + TIME_TO_EXIT, Signal::KILL)].into();
        }
        self.code.get_or_insert(code);
    }

    fn signal(&mut self, signal: Signal) {
        self.hosts.iter_mut().for_each(|host| host.send(Order::Signal(signal.as_raw())));
    }

    /// Waits for the last output of every host.
    fn finish(&mut self) -> Result<()> {
        self.hosts.iter_mut().for_each(|host| host.send(Order::Finish));
        self.hosts.iter_mut().filter(|it| matches!(it.link, Link::Local(_))).for_each(|it| it.link = Link::Closed);
        while !self.inbox.is_empty() || self.hosts.iter().any(|host| matches!(host.link, Link::Remote(_))) {
            match self.inbox.recv()? {
                Event::Closed(host, _) => self.hosts[host].link = Link::Closed,
                Event::OutputFailed(error) => self.fail(1, format!("{error:#}")),
                Event::Signal(signal) if ENDING.contains(&signal) => break,
                _ => {}
            }
        }
        Ok(())
    }
}
