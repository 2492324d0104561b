//! `sirtaki run`

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use sirtaki::Config;
use sirtaki::internals::Limits;

use super::hostfile::Wait;
use super::shared::{count, print};
use crate::backoff::Backoff;
use crate::hostfile::{self, Host};
use crate::pods::{Address, Query, Selector};
use crate::quantity::duration;
use crate::run::elastic::{self, Elasticity, Serving, Source};
use crate::run::mpirun::Mpirun;
use crate::run::shell::Shell;
use crate::run::{
    CHECKPOINT_VARIABLE, MAX_LOCAL_RANKS, Plan, RESERVED_VARIABLES, Variables, parse_variable, reach, supervisor,
    terminal, torchrun,
};
use crate::server_options::ServerOptions;

/// Variables that start like this go to every host.
const PASSED_ON: [&str; 6] = ["SIRTAKI_", "HOROVOD_", "NCCL_", "GLOO_", "UCX_", "FI_"];
/// These go to hosts that are reached by ssh, which are taken to be set up like this one.
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("where").args(["hosts", "hostfile", "job", "selector", "part", "host_discovery_script"])))]
#[command(group(clap::ArgGroup::new("elastic").multiple(true).args(["min_np", "max_np", "host_discovery_script", "servers"])))]
pub struct Options {
    /// The number of ranks, or of an elastic job's first workers; also written -np [default: all slots of the hosts]
    #[arg(short, long, visible_alias = "num-proc", value_name = "N", value_parser = count)]
    #[arg(required_unless_present_any = ["hosts", "hostfile", "job", "selector", "min_np", "max_np", "host_discovery_script"])]
    np: Option<usize>,
    /// A variable for every rank; without a value, this shell's
    #[arg(short = 'x', long, value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| parse_variable(&text)))]
    env: Vec<(OsString, OsString)>,
    /// Also keep each rank's output, in DIR/rank.N/stdout and stderr
    #[arg(long, value_name = "DIR", conflicts_with = "mpi")]
    output_dir: Option<PathBuf>,
    /// Start each line of output with the time
    #[arg(long, conflicts_with = "mpi")]
    timestamps: bool,
    /// Give this rank the terminal, as for breakpoint() or gdb; no timeout then ends the job
    #[arg(long, value_name = "RANK", conflicts_with_all = ["mpi", "elastic", "part"])]
    interactive: Option<usize>,
    /// Where the program keeps its checkpoints; sets SIRTAKI_CHECKPOINT_DIR
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// Have PyTorch use Sirtaki wherever the program asks for this back end; sets SIRTAKI_REPLACE
    #[arg(long, value_name = "BACKEND", value_parser = ["gloo"], ignore_case = true)]
    replace: Option<String>,
    /// For `sirtaki.run`: every worker of an elastic job reads all of standard input
    #[arg(long, hide = true)]
    input_to_all: bool,
    /// For horovodrun
    #[arg(long, hide = true)]
    like_horovod: bool,
    /// Print the commands, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    /// Hosts and their slots, such as a:4,b:4
    #[arg(short = 'H', long, help_heading = "Hosts")]
    hosts: Option<String>,
    /// A hostfile of Open MPI, MPICH, Intel MPI or Horovod
    #[arg(long, value_name = "FILE", help_heading = "Hosts")]
    hostfile: Option<PathBuf>,
    /// The slots of every host, whatever it says itself; with a discovery script, of those that say nothing
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Hosts")]
    slots: Option<usize>,
    /// The interface or CIDR block between hosts [default: by route]
    #[arg(long, value_name = "NAME|CIDR", help_heading = "Hosts")]
    interface: Option<String>,
    /// How to reach the hosts [default: kubectl for --job and -l, else ssh]
    #[arg(long, value_enum, help_heading = "Hosts")]
    via: Option<Via>,
    /// The port of sshd
    #[arg(short = 'p', long, value_name = "PORT", help_heading = "Hosts")]
    ssh_port: Option<u16>,
    /// The private key for ssh
    #[arg(short = 'i', long, value_name = "FILE", help_heading = "Hosts")]
    ssh_identity: Option<PathBuf>,
    /// As for `ssh -o`
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Hosts")]
    ssh_option: Vec<OsString>,
    /// Start only the I-th of N equal parts of the ranks, here, where a scheduler starts one launcher on each host
    #[arg(long, value_name = "I/N", value_parser = part, conflicts_with_all = ["mpi", "elastic"], help_heading = "Hosts")]
    part: Option<(usize, usize)>,

    /// Run on the ready worker pods of this Kubernetes job
    #[arg(long, value_name = "NAME", help_heading = "Pods")]
    job: Option<String>,
    /// Run on the ready worker pods with these labels
    #[arg(short = 'l', long, help_heading = "Pods")]
    selector: Option<Selector>,
    /// The Kubernetes namespace [default: that of the current context, or of this pod]
    #[arg(long, help_heading = "Pods")]
    namespace: Option<String>,
    /// The container for `kubectl exec`
    #[arg(long, value_name = "NAME", help_heading = "Pods")]
    container: Option<String>,
    #[command(flatten, next_help_heading = "Pods")]
    wait: Wait,

    /// Make the job elastic: it goes on while it has this many workers [default: -np, or else 1]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Elastic jobs")]
    min_np: Option<usize>,
    /// The most workers [default: all slots of the hosts]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Elastic jobs")]
    max_np: Option<usize>,
    /// A program or shell command that prints the hosts, as NAME or NAME:SLOTS on each line; run every second
    #[arg(long, value_name = "SCRIPT", help_heading = "Elastic jobs")]
    host_discovery_script: Option<OsString>,
    /// How long to wait with too few workers [default: 10min]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "elastic", help_heading = "Elastic jobs")]
    elastic_timeout: Option<Duration>,
    /// How often the workers may form a new generation [default: no limit]
    #[arg(long, value_name = "N", requires = "elastic", conflicts_with = "servers", help_heading = "Elastic jobs")]
    reset_limit: Option<u64>,
    /// The shortest and longest wait before a slot that keeps failing is refilled [default: 1s 1min]
    #[arg(long, num_args = 2, value_names = ["MIN", "MAX"], value_parser = duration, action = clap::ArgAction::Set)]
    #[arg(requires = "elastic", help_heading = "Elastic jobs")]
    cooldown: Vec<Duration>,

    /// Start this many parameter servers beside the workers
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Parameter servers")]
    servers: Option<usize>,
    #[command(flatten, next_help_heading = "Parameter servers")]
    training: ServerOptions,

    /// Start the ranks through mpirun
    #[arg(long, conflicts_with = "elastic", help_heading = "MPI")]
    mpi: bool,
    /// First wait until every host lets ssh in, for up to SIRTAKI_START_TIMEOUT
    #[arg(long, requires = "mpi", help_heading = "MPI")]
    await_hosts: bool,
    /// Which mpirun
    #[arg(long, value_name = "PATH", default_value = "mpirun", requires = "mpi", help_heading = "MPI")]
    mpirun: OsString,
    /// More flags for mpirun, split as a shell would
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, requires = "mpi", help_heading = "MPI")]
    mpi_args: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Via {
    Ssh,
    /// `kubectl exec`, for which the hosts are names of pods
    Kubectl,
}

pub(super) fn part(text: &str) -> Result<(usize, usize)> {
    let numbers = text.split_once('/').and_then(|(index, all)| index.parse().ok().zip(all.parse().ok()));
    numbers.filter(|(index, all)| index < all).context("not I/N, with I from 0 to N - 1")
}

impl Options {
    pub fn run(self, program: &Path) -> Result<u8> {
        let mut config = Config::from_env()?;
        config.interface = self.interface.clone().or(config.interface);
        ensure!(self.is_for_pods() || self.wait.wait.is_none(), "--wait is for pods; give --job or -l");
        ensure!(
            self.is_for_pods() || self.via() == Via::Kubectl || self.namespace.is_none(),
            "--namespace is for pods"
        );
        ensure!(self.via() == Via::Kubectl || self.container.is_none(), "--container is for `kubectl exec`");
        if let Some(flag) = self.training.arguments().first().filter(|_| self.servers.is_none()) {
            bail!("{} is for parameter servers; give --servers", flag.split('=').next().unwrap_or(flag));
        } else if self.min_np.or(self.max_np).or(self.servers).is_some() || self.host_discovery_script.is_some() {
            return self.run_elastic(program, config);
        }
        let (hosts, near) = self.hosts()?;
        let size = self.np.unwrap_or_else(|| hosts.iter().map(|host| host.slots).sum());
        let hosts = fill(hosts, self.part.map_or(size, |(_, parts)| size / parts))?;
        if let Some(rank) = self.interactive.filter(|&rank| rank >= size) {
            bail!("--interactive is {rank}, but the ranks are 0 to {}", size - 1);
        }
        let plan = self.plan(program, config, hosts, size)?;
        let flags =
            self.mpi_args.iter().map(|it| shlex::split(it).context("--mpi-args has a quote that is not closed"));
        let flags: Vec<_> = flags.collect::<Result<Vec<_>>>()?.concat().into_iter().map(OsString::from).collect();
        let mpirun = Mpirun { program: &self.mpirun, flags: &flags, near };
        let lines = match (self.mpi, self.dry_run) {
            (true, false) if self.await_hosts => return reach::await_hosts(&plan).and_then(|()| mpirun.run(&plan)),
            (true, false) => return mpirun.run(&plan),
            (false, false) => return supervisor::run(&plan),
            (true, true) => vec![mpirun.describe(&plan)?],
            (false, true) => supervisor::describe(&plan),
        };
        print_all(&lines)
    }

    fn run_elastic(&self, program: &Path, config: Config) -> Result<u8> {
        // With servers the job is whole with any number of workers, and -np is that number as in a job of a fixed size.
        let (np_as_min, np_as_max) = match self.servers {
            None => (self.np, None),
            Some(_) => (None, self.np.filter(|_| self.host_discovery_script.is_none())),
        };
        let mut limits =
            Limits::new(self.min_np.or(np_as_min).unwrap_or(1), self.max_np.or(np_as_max).unwrap_or(usize::MAX));
        (limits.timeout, limits.resets) = (self.elastic_timeout.unwrap_or(limits.timeout), self.reset_limit);
        let (size, flag) = self.np.map_or((limits.min, "--min-np"), |np| (np, "-np"));
        ensure!(limits.min <= size, "--min-np is {}, which is more than the {size} of -np", limits.min);
        ensure!(size <= limits.max, "{flag} is {size}, which is more than the {} of --max-np", limits.max);
        let cooldown = match self.cooldown[..] {
            [min, max] if min > max => bail!("--cooldown takes the shorter time first"),
            [min, max] => Backoff::new(min, max),
            _ => Backoff::default(),
        };

        let serving = self.servers.map(|count| Serving { count, flags: self.training.arguments() });
        ensure!(self.servers <= Some(MAX_LOCAL_RANKS), "--servers is over the limit of {MAX_LOCAL_RANKS}");
        let source = self.source()?;
        let hosts = if source.is_some() { Vec::new() } else { self.hosts()?.0 };
        let slots: usize = hosts.iter().map(|host| host.slots).sum();
        ensure!(source.is_some() || size <= slots, "{flag} is {size}, but the hosts have {slots} slots");
        let mut input = self.input_to_all.then(Vec::new);
        input.iter_mut().try_for_each(|input| io::stdin().read_to_end(input).map(drop))?;
        let (plan, elasticity) =
            (self.plan(program, config, hosts, size)?, Elasticity { limits, cooldown, source, input });
        match serving {
            _ if self.dry_run => print_all(&elastic::describe(&plan, &elasticity, serving.as_ref())),
            Some(serving) => elastic::with_servers::run(&plan, elasticity, serving),
            None => elastic::with_master::run(&plan, elasticity),
        }
    }

    fn source(&self) -> Result<Option<Source>> {
        // Servers need pods that stay.
        if !self.is_for_pods() || self.servers.is_some() {
            let slots = self.slots.unwrap_or(1);
            return Ok(self.host_discovery_script.clone().map(|script| Source::Script { script, slots }));
        }
        if self.wait.wait.is_some() {
            self.wait.for_workers(self.namespace.as_deref(), &self.query())?;
        }
        let address = if self.via() == Via::Ssh { Address::Ip } else { Address::Name };
        Ok(Some(Source::Pods { namespace: self.namespace.clone(), query: self.query(), address, slots: self.slots }))
    }

    fn plan(&self, program: &Path, config: Config, hosts: Vec<Host>, size: usize) -> Result<Plan> {
        hosts.iter().try_for_each(|host| self.shell().check(&host.name))?;
        Ok(Plan {
            program: program.to_owned(),
            command: self.command.clone(),
            variables: self.variables()?,
            config,
            hosts,
            shell: self.shell(),
            size,
            part_from: self.part.map(|(index, parts)| index * size / parts),
            interactive: self.interactive,
            output_folder: self.output_dir.clone(),
            has_timestamps: self.timestamps,
            is_like_horovod: self.like_horovod,
        })
    }

    fn query(&self) -> Query {
        Query { namespace: None, job: self.job.clone(), selector: self.selector.clone() }
    }

    fn is_for_pods(&self) -> bool {
        self.job.is_some() || self.selector.is_some()
    }

    fn via(&self) -> Via {
        self.via.unwrap_or(if self.is_for_pods() { Via::Kubectl } else { Via::Ssh })
    }

    /// With pods, also the address of the first.
    fn hosts(&self) -> Result<(Vec<Host>, Option<IpAddr>)> {
        let mut hosts = if self.is_for_pods() {
            let workers = self.wait.for_workers(self.namespace.as_deref(), &self.query())?;
            let by_ip = workers.hosts(Address::Ip, self.slots)?;
            let near = by_ip[0].name.parse().ok();
            return Ok((if self.via() == Via::Ssh { by_ip } else { workers.hosts(Address::Name, self.slots)? }, near));
        } else if let Some(list) = &self.hosts {
            hostfile::parse_list(list).context("-H")?
        } else if let Some(path) = &self.hostfile {
            hostfile::read(path)?
        } else {
            let size = self.np.or(self.max_np).or(self.min_np).unwrap_or(1);
            let parts = self.part.map_or(1, |(_, parts)| parts);
            ensure!(size.is_multiple_of(parts), "{size} ranks do not make {parts} equal parts");
            ensure!(self.via() == Via::Ssh, "--via kubectl needs pods: give --job, -l, -H or --hostfile");
            vec![Host::new("localhost", size / parts)]
        };
        hosts.iter_mut().for_each(|host| host.slots = self.slots.unwrap_or(host.slots));
        Ok((hosts, None))
    }

    fn shell(&self) -> Shell {
        let flag = |name: &str, value: &OsStr| [name.into(), value.to_owned()];
        if self.via() == Via::Kubectl {
            let namespace = self.namespace.iter().flat_map(|name| flag("--namespace", name.as_ref()));
            let container = self.container.iter().flat_map(|name| flag("--container", name.as_ref()));
            return Shell::Kubectl(namespace.chain(container).collect());
        }
        let port = self.ssh_port.iter().flat_map(|port| flag("-p", port.to_string().as_ref()));
        let identity = self.ssh_identity.iter().flat_map(|path| flag("-i", path.as_ref()));
        Shell::Ssh(port.chain(identity).chain(self.ssh_option.iter().flat_map(|it| flag("-o", it))).collect())
    }

    fn variables(&self) -> Result<Variables> {
        let is_reserved = |name: &OsString| RESERVED_VARIABLES.iter().chain(&torchrun::PLACE).any(|it| name == it);
        if let Some((name, _)) = self.env.iter().find(|(name, _)| is_reserved(name)) {
            bail!("{} is set by the launcher itself", name.display());
        }
        let is_passed_on = |name: &str| {
            PASSED_ON.iter().any(|start| name.starts_with(start)) && name != "SIRTAKI_HOST_ID"
                || self.via() == Via::Ssh && SEARCH_PATHS.contains(&name)
                || !self.mpi && terminal::VARIABLES.contains(&name)
        };
        let own = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed_on) && !is_reserved(name));
        let interface = self.interface.iter().map(|interface| ("SIRTAKI_INTERFACE".into(), interface.into()));
        let replaced = self.replace.iter().map(|backend| ("SIRTAKI_REPLACE".into(), backend.into()));
        // A pod's folders are not this host's.
        let absolute = |folder| if self.via() == Via::Ssh { std::path::absolute(folder) } else { Ok(folder) };
        let folder = self.checkpoint_dir.clone().map(absolute).transpose()?;
        let folder = folder.map(|folder| (CHECKPOINT_VARIABLE.into(), folder.into()));
        Ok(own.chain(self.env.clone()).chain(interface).chain(replaced).chain(folder).collect())
    }
}

fn print_all(lines: &[OsString]) -> Result<u8> {
    lines.iter().try_for_each(|line| print([line.as_encoded_bytes(), b"\n"].concat())).map(|()| 0)
}

/// Gives `size` ranks to the hosts in order, each all that it can take, and leaves out those that get none.
fn fill(mut hosts: Vec<Host>, size: usize) -> Result<Vec<Host>> {
    let slots: usize = hosts.iter().map(|host| host.slots).sum();
    ensure!(size <= slots, "-np is {size}, but the hosts have {slots} slots; a host with no count has one");
    let mut left = size;
    hosts.retain_mut(|host| {
        host.slots = host.slots.min(left);
        left -= host.slots;
        host.slots > 0
    });
    match hosts.iter().find(|host| host.slots > MAX_LOCAL_RANKS) {
        Some(Host { name, slots }) => {
            bail!("{slots} ranks on {name} are over the limit of {MAX_LOCAL_RANKS} for a host")
        }
        None => Ok(hosts),
    }
}
