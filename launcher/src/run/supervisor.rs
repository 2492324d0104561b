//! Directs a job of a fixed size, from the first connection to the last line of output.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use anyhow::{Context, Result, bail};

use super::agent::allow_open_files;
use super::console::{CHUNK_BYTES, say};
use super::fleet::{Event, Fleet};
use super::protocol::{Failure, Input, Order, Report, Start};
use super::shell::quote;
use super::signals::TIME_TO_EXIT;
use super::{Plan, network};

/// As ssh gives it.
const LOST_HOST_CODE: u8 = 255;

struct Host<'a> {
    name: &'a str,
    ranks: Range<usize>,
    address: Option<IpAddr>,
}

struct Supervisor<'a> {
    plan: &'a Plan,
    /// Its own events are chunks of standard input.
    fleet: Fleet<'a, Vec<u8>>,
    /// By the number of their link.
    hosts: Vec<Host<'a>>,
    running: BTreeSet<usize>,
    /// The hosts that have yet to answer `Hello`.
    connecting: usize,
    has_started: bool,
}

/// Returns the exit code.
pub fn run(plan: &Plan) -> Result<u8> {
    let mut fleet = Fleet::new(plan, TIME_TO_EXIT)?;
    let running: BTreeSet<_> = plan.shares().flat_map(|(_, ranks)| ranks).collect();
    allow_open_files(5 * plan.hosts.len() + plan.output_folder.as_ref().map_or(0, |_| 2 * running.len()));
    let width = (plan.size - 1).to_string().len();
    running.iter().try_for_each(|&rank| fleet.console.open(rank, rank, &format!("rank.{rank:0width$}")))?;

    let hosts: Vec<_> = plan.shares().map(|(host, ranks)| Host { name: &host.name, ranks, address: None }).collect();
    hosts.iter().try_for_each(|host| fleet.connect(host.name).map(drop))?;
    Supervisor { plan, fleet, connecting: hosts.len(), hosts, running, has_started: false }.supervise()
}

/// What [`run`] would do, as lines for a shell.
pub fn describe(plan: &Plan) -> Vec<OsString> {
    let lines = plan.shares().flat_map(|(host, ranks)| {
        let (first, last) = (ranks.start, ranks.end - 1);
        let ranks = if first == last { format!("rank {first}") } else { format!("ranks {first}-{last}") };
        let agent = (!plan.is_local(&host.name)).then(|| quote(plan.shell.start_agent(&host.name, &plan.program)));
        [format!("# {ranks} on {}", host.name).into()].into_iter().chain(agent)
    });
    lines.chain(["# every rank runs".into(), quote(&plan.command)]).collect()
}

impl Supervisor<'_> {
    fn supervise(mut self) -> Result<u8> {
        while !self.running.is_empty() {
            match self.fleet.next(None)? {
                Some(Event::Report(host, report)) => self.heed(host, report)?,
                Some(Event::Closed(host, cause)) if !self.has_started => {
                    bail!("could not reach {}: {cause}", self.hosts[host].name)
                }
                Some(Event::Closed(host, cause)) => self.lose(host, &cause),
                Some(Event::Own(bytes)) => self.fleet.send(0, Order::Input(bytes)),
                None => {}
            }
            if let Some(code) = self.fleet.interruption().filter(|_| !self.has_started) {
                return Ok(code);
            }
        }
        Ok(self.fleet.finish()?.unwrap_or(0))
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
                    self.fleet.send(0, Order::Meet { size: plan.size, is_one_host, interface });
                }
            }
            Report::Meeting(address, mut variables) => {
                let ip = if address.ip().is_unspecified() { self.first_address()? } else { address.ip() };
                variables.push(("SIRTAKI_RENDEZVOUS".into(), SocketAddr::new(ip, address.port()).to_string()));
                self.start(variables);
            }
            Report::WantsInput => {
                let send = self.fleet.sender();
                std::thread::Builder::new().spawn(move || {
                    let mut chunk = vec![0; CHUNK_BYTES];
                    let count = io::stdin().read(&mut chunk).unwrap_or(0);
                    send(chunk[..count].to_vec());
                })?;
            }
            Report::Exited(rank, failure) => {
                self.forget(rank);
                if let Some(Failure { code, how }) = failure {
                    let is_elsewhere = self.hosts.len() > 1 || !plan.is_local(self.hosts[host].name);
                    let place = if is_elsewhere { format!(" ({})", self.hosts[host].name) } else { String::new() };
                    self.fleet.fail(code, format!("rank {rank}{place} {how}"));
                }
            }
            Report::Error(problem) => bail!("on {}: {problem}", self.hosts[host].name),
            Report::Output(..) | Report::Seat(_) | Report::Suspended | Report::Pulse => {}
        }
        Ok(())
    }

    /// Where the other hosts reach the first.
    fn first_address(&self) -> Result<IpAddr> {
        let remote = self.hosts.iter().position(|host| !self.plan.is_local(host.name)).unwrap_or(0);
        let Host { name, address, .. } = &self.hosts[remote];
        let address = address.with_context(|| format!("{name} has no address that others could reach"))?;
        if remote == 0 { Ok(address) } else { network::address_toward(address) }
    }

    fn start(&mut self, meeting: Vec<(String, String)>) {
        let meeting: Vec<_> = meeting.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        for (link, (host, ranks)) in self.hosts.iter().zip(self.plan.places()).enumerate() {
            // The ranks are not in the terminal's foreground group, so they could not read it.
            let input = match (io::stdin().is_terminal(), self.plan.is_local(host.name)) {
                (true, _) => Input::Nothing,
                (false, false) => Input::Sent,
                (false, true) => Input::Inherited,
            };
            let mut start = Start { input, ..self.plan.start(host.name, ranks) };
            start.variables.extend(meeting.clone());
            self.fleet.send(link, Order::Start(Box::new(start)));
        }
        self.has_started = true;
    }

    fn lose(&mut self, host: usize, cause: &str) {
        let lost: Vec<_> = self.running.range(self.hosts[host].ranks.clone()).copied().collect();
        for &rank in &lost {
            self.forget(rank);
            self.fleet.console.close(rank);
        }
        if !lost.is_empty() {
            // Said even after another failure, since a rank may notice the loss before the launcher does.
            say(format_args!("lost the host {}: {cause}", self.hosts[host].name));
            self.fleet.wind_down(LOST_HOST_CODE);
        }
    }

    fn forget(&mut self, rank: usize) {
        self.running.remove(&rank);
        self.fleet.send(0, Order::Gone(rank));
    }
}
