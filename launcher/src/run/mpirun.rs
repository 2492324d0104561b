//! Hands a job to mpirun, with the flags that its MPI needs.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::io::{self, IsTerminal, Write};
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use crossbeam::channel::unbounded;
use rustix::process::Signal;
use sirtaki::Rendezvous;
use tempfile::TempPath;

use super::agent::allow_open_files;
use super::console::say;
use super::group::{ENDING, Ending, Group};
use super::protocol::{Failure, exit_code};
use super::shell::quote;
use super::signals::{self, TIME_TO_EXIT};
use super::{Plan, RESERVED_VARIABLES, UNBUFFERED, Variables, network, reach, torchrun};
use crate::hostfile::{Host, split_port};

/// The settings with which mpirun reaches the hosts in a way of the user's own.
const WAYS_TO_HOSTS: [&str; 8] = [
    "plm",
    "plm_rsh_agent",
    "plm_ssh_agent",
    "orte_rsh_agent",
    "launcher",
    "launcher-exec",
    "bootstrap",
    "bootstrap-exec",
];

/// The variables that say the same, and those of schedulers through which it starts its daemons.
const VARIABLES_OF_WAYS: [&str; 12] = [
    "OMPI_MCA_plm",
    "OMPI_MCA_plm_rsh_agent",
    "OMPI_MCA_orte_rsh_agent",
    "PRTE_MCA_plm_ssh_agent",
    "HYDRA_LAUNCHER",
    "HYDRA_LAUNCHER_EXEC",
    "I_MPI_HYDRA_BOOTSTRAP",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC",
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "PE_HOSTFILE",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    OpenMpi,
    Mpich,
    Intel,
}

impl Flavor {
    /// Also gives the MPI's name and version.
    pub fn of(mpirun: &OsStr) -> Result<(Self, String)> {
        let output = Command::new(mpirun).arg("--version").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("could not start {}", mpirun.display()))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let first_line = text.lines().next().unwrap_or_default();
        let version = text.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        let (flavor, name) = match first_line {
            line if ["Open MPI", "OpenRTE", "Spectrum MPI"].iter().any(|it| line.contains(it)) => {
                (Self::OpenMpi, "Open MPI")
            }
            line if line.contains("Intel(R) MPI") => (Self::Intel, "Intel MPI"),
            line if line.contains("HYDRA") => (Self::Mpich, "MPICH"),
            line => bail!("{} is not that of Open MPI, MPICH or Intel MPI; it says {line:?}", mpirun.display()),
        };
        Ok((flavor, format!("{name} {}", version.unwrap_or_default())))
    }
}

pub struct Mpirun<'a> {
    pub program: &'a OsStr,
    /// The user's own flags.
    pub flags: &'a [OsString],
    /// An address of one of the hosts, if their names do not resolve.
    pub near: Option<IpAddr>,
}

impl Mpirun<'_> {
    /// Returns the exit code.
    pub fn run(&self, plan: &Plan) -> Result<u8> {
        let (flavor, here) = (Flavor::of(self.program)?.0, self.own_address(plan)?);
        let has_own_way = WAYS_TO_HOSTS.into_iter().any(|key| self.has_flag(key))
            || plan.shell.is_plain_ssh(&plan.hosts)
                && VARIABLES_OF_WAYS.iter().any(|it| std::env::var_os(it).is_some());
        // With a rendezvous of the launcher's, a program that was built without MPI runs on several hosts too.
        allow_open_files(plan.size);
        let rendezvous = Rendezvous::bind((here, 0).into(), plan.size)?;
        let meeting = rendezvous.variables(0).into_iter();
        let meeting = meeting.filter(|(name, _)| !["SIRTAKI_RANK", "SIRTAKI_SIZE"].contains(name));
        let mut variables = plan.variables.clone();
        variables.extend(meeting.map(|(name, value)| (name.into(), value.into())));
        let (_reservation, port) = network::reserve_port()?;
        variables.extend(match &plan.hosts[0] {
            first if plan.is_local(&first.name) => plan.torchrun_variables(&here.to_string(), port),
            // Nothing can be reserved there, so it is one below those that the kernel hands out.
            first => {
                let address = self.near.map_or_else(|| first.address(), |near| near.to_string());
                plan.torchrun_variables(&address, 20_000 + port % 10_000)
            }
        });
        // Open MPI gives its ranks a terminal to print to.
        if flavor != Flavor::OpenMpi && std::env::var_os(UNBUFFERED.0).is_none() {
            variables.entry(UNBUFFERED.0.into()).or_insert(UNBUFFERED.1.into());
        }
        // Hydra sends its whole environment to the hosts, whatever it is told to forward.
        let token = match plan.remote_hosts().next() {
            Some(_) if has_own_way => {
                say("mpirun has its own way to the hosts, and takes the job's token there unencrypted");
                None
            }
            Some(_) => variables.remove(OsStr::new("SIRTAKI_TOKEN")),
            None => None,
        };
        let files = Files::write(flavor, plan, token)?;
        let words = self.command_line(flavor, plan, &variables, &files, Some(here))?;
        // The mpirun of MPICH and Intel MPI waits for ever for a host that it could not reach. Flags of the user's own may
        // give it another way there, which this does not know.
        if flavor != Flavor::OpenMpi && self.flags.is_empty() {
            reach::try_hosts(plan)?;
        }

        let (events, inbox) = unbounded();
        let from_signals = events.clone();
        signals::catch(TIME_TO_EXIT, move |signal| _ = from_signals.send(Err(signal)))?;
        // mpirun gives its ranks process groups of their own, so only mpirun can end them.
        let group = Group::new(&plan.program, Ending::TerminateFirst)?;
        let mut command = Command::new(&words[0]);
        // Those of a job around this one.
        RESERVED_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        // Keeps ssh from asking on the terminal, where it would wait for ever.
        command.args(&words[1..]).envs(&variables).envs([("SSH_ASKPASS_REQUIRE", "force"), ("SSH_ASKPASS", "false")]);
        command.stdin(if io::stdin().is_terminal() { Stdio::null() } else { Stdio::inherit() });
        let mut mpirun = group.spawn(&mut command).with_context(|| format!("could not start {:?}", self.program))?;
        std::thread::Builder::new().spawn(move || events.send(Ok(mpirun.wait())))?;

        let mut deadline = None;
        loop {
            match deadline.map_or_else(|| inbox.recv().ok(), |deadline| inbox.recv_deadline(deadline).ok()) {
                Some(Ok(status)) => return Ok(Failure::of(status?).map_or(0, |failure| failure.code)),
                Some(Err(signal)) => {
                    group.signal(signal);
                    if ENDING.contains(&signal) {
                        deadline.get_or_insert(Instant::now() + TIME_TO_EXIT);
                    } else if signal == Signal::TSTP {
                        signals::suspend()?;
                    }
                }
                None => return Ok(exit_code(Signal::KILL.as_raw())),
            }
        }
    }

    /// What `run` would do, as a line for a shell. The launcher's rendezvous is no part of it.
    pub fn describe(&self, plan: &Plan) -> Result<OsString> {
        let (flavor, here) = (Flavor::of(self.program)?.0, self.own_address(plan).ok());
        let files = Files::write(flavor, plan, None)?;
        let mut words = self.command_line(flavor, plan, &plan.variables, &files, here)?;
        for file in files.script.into_iter().chain(files.hosts) {
            say(format_args!("{} is left for this command to use", file.keep()?.display()));
        }
        let new = plan.variables.iter().filter(|(name, value)| std::env::var_os(name).as_ref() != Some(value));
        let new: Vec<_> = new.map(|(name, value)| OsString::from_iter([name, OsStr::new("="), value])).collect();
        if !new.is_empty() {
            words.splice(..0, ["env".into()].into_iter().chain(new));
        }
        Ok(quote(words))
    }

    fn has_flag(&self, key: &str) -> bool {
        self.flags.iter().filter_map(|it| it.to_str()).any(|it| it.trim_start_matches('-') == key)
    }

    /// Where the hosts reach this one.
    fn own_address(&self, plan: &Plan) -> Result<IpAddr> {
        let Some(host) = plan.remote_hosts().next() else { return Ok(Ipv4Addr::LOCALHOST.into()) };
        if let Some(chosen) = plan.config.interface_address()? {
            return Ok(chosen);
        }
        let look_up = || (host.address(), 0).to_socket_addrs().ok()?.map(|it| it.ip()).min_by_key(IpAddr::is_ipv6);
        match self.near.or_else(look_up) {
            Some(peer) => network::address_toward(peer),
            None => network::own_address().context("this host has no address that others could reach"),
        }
    }

    /// It names `variables`, and mpirun takes their values from its environment.
    fn command_line(
        &self,
        flavor: Flavor,
        plan: &Plan,
        variables: &Variables,
        Files { script, hosts: hostfile, token }: &Files,
        here: Option<IpAddr>,
    ) -> Result<Vec<OsString>> {
        if let Some(Host { name, .. }) = plan.hosts.iter().find(|host| host.address().contains(':')) {
            bail!("mpirun cannot take the IPv6 address {name}; give that host a name, or leave out --mpi");
        }
        let hosts: Vec<_> = plan.hosts.iter().map(Host::with_colon).collect();
        let (size, hosts) = (plan.size.to_string(), hosts.join(","));
        let is_one_host = plan.remote_hosts().next().is_none();
        let mut words = vec![self.program.to_owned()];
        // mpirun refuses a setting that comes twice, so the user's replaces ours.
        let is_given = |key: &str| self.has_flag(key);
        check_ports(&plan.hosts, WAYS_TO_HOSTS.into_iter().find(|key| is_given(key)))?;
        let mut add = |flag: &[&str], value: &OsStr| {
            let key = flag[flag.len() - 1].trim_start_matches('-');
            let opposite = key.replace("include", "exclude");
            if key == "x" || !is_given(key) && !is_given(&opposite) {
                words.extend(flag.iter().map(OsString::from).chain(Some(value.into()).filter(|_| !value.is_empty())));
            }
        };
        add(&["-np"], size.as_ref());
        if plan.is_like_horovod {
            add(&[if flavor == Flavor::OpenMpi { "--tag-output" } else { "-l" }], "".as_ref());
        }
        if flavor == Flavor::OpenMpi {
            add(&["-H"], hosts.as_ref());
            if rustix::process::geteuid().is_root() {
                add(&["--allow-run-as-root"], "".as_ref());
            }
            // A rank has several threads, and its default binding is to one core.
            add(&["--bind-to"], "none".as_ref());
            add(&["--map-by"], "slot".as_ref());
            if !is_one_host {
                // Otherwise it cuts names at the first dot.
                add(&["--mca", "orte_keep_fqdn_hostnames"], "1".as_ref());
            }
            if hosts.contains('@') {
                // Its usual way of abbreviating the list refuses a user.
                add(&["--mca", "regx"], "naive".as_ref());
            }
            if let Some(script) = script {
                // Its daemons crash unless the first word is a program on their hosts too.
                add(&["--mca", "plm_rsh_agent"], &OsString::from_iter(["/bin/sh ".as_ref(), script.as_os_str()]));
                // Otherwise hosts start other hosts, and they have neither the script nor the right to.
                add(&["--mca", "plm_rsh_no_tree_spawn"], "1".as_ref());
                // Otherwise it waits for ever for a daemon that has failed to start.
                add(&["--leave-session-attached"], "".as_ref());
            }
            if let Some(interface) = plan.config.interface.as_ref().filter(|_| !is_one_host) {
                add(&["--mca", "oob_tcp_if_include"], interface.as_ref());
                add(&["--mca", "btl_tcp_if_include"], interface.as_ref());
            }
            variables.keys().for_each(|name| add(&["-x"], name));
        } else {
            match hostfile {
                Some(path) => add(&["-machinefile"], path.as_ref()),
                None => add(&["-hosts"], hosts.as_ref()),
            }
            if let Some(script) = script {
                let flag = if flavor == Flavor::Intel { "-bootstrap" } else { "-launcher" };
                add(&[flag], "rsh".as_ref());
                add(&[&format!("{flag}-exec")], script.as_ref());
            }
            // Otherwise the hosts call back by this one's name, which they may not know.
            if let Some(here) = here.filter(|_| !is_one_host) {
                add(&["-localhost"], here.to_string().as_ref());
            }
            // Otherwise it passes on the whole environment.
            let names: Vec<_> = variables.keys().map(OsString::as_os_str).collect();
            if !is_one_host {
                add(&[if names.is_empty() { "-genvnone" } else { "-genvlist" }], &names.join(OsStr::new(",")));
            }
        }
        // mpirun takes `:` for the start of another program and `--mca` for its own flag wherever they stand, and loses an
        // empty word. So the command goes to the shell as a single word.
        let mut script = token.as_deref().map(load_token).unwrap_or_default();
        script.push(torchrun::from_mpirun(plan.size, plan.shares().skip(1).map(|(_, it)| it.start)));
        // As `thread_limits` does. nproc would take the first of these variables for its answer.
        script.push("; n=$(($(OMP_NUM_THREADS= nproc) / LOCAL_WORLD_SIZE)); [ $n -gt 0 ] || n=1");
        script.push("; export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$n} RAYON_NUM_THREADS=${RAYON_NUM_THREADS:-$n}");
        script.extend(["; exec ".as_ref(), &*quote(&plan.command)]);
        Ok([words, self.flags.to_vec(), vec!["/bin/sh".into(), "-c".into(), script]].concat())
    }
}

/// What mpirun cannot be told on its command line.
struct Files {
    /// Stands in for ssh.
    script: Option<TempPath>,
    /// Intel MPI ignores the slots in `-hosts`.
    hosts: Option<TempPath>,
    /// For the script, and for the ranks that mpirun starts on this host.
    token: Option<TempPath>,
}

/// Shell commands that take the token from `file`, unless ssh has brought it.
fn load_token(file: &Path) -> OsString {
    let before = r#"[ -n "$SIRTAKI_TOKEN" ] || read -r SIRTAKI_TOKEN <"#;
    OsString::from_iter([before.into(), quote([file]), "; export SIRTAKI_TOKEN; ".into()])
}

impl Files {
    fn write(flavor: Flavor, plan: &Plan, token: Option<OsString>) -> Result<Self> {
        let write = |text: OsString| {
            let file =
                tempfile::Builder::new().prefix("sirtaki-").permissions(Permissions::from_mode(0o700)).tempfile();
            let mut file = file.context("could not make a file for mpirun; set TMPDIR to a folder that is writable")?;
            file.write_all(text.as_encoded_bytes())?;
            let path = file.into_temp_path();
            let is_plain = !path.to_string_lossy().contains([' ', ':']);
            ensure!(is_plain, "mpirun cannot use {}; set TMPDIR to a path without spaces and colons", path.display());
            Ok(path)
        };
        let token = token.map(write).transpose()?;
        let needs_script =
            token.is_some() || plan.remote_hosts().next().is_some() && !plan.shell.is_plain_ssh(&plan.hosts);
        let first = token.as_deref().map(load_token).unwrap_or_default();
        let script = needs_script.then(|| plan.shell.as_script(&first, &plan.hosts));
        let lines = plan.hosts.iter().map(|host| OsString::from(host.with_colon() + "\n"));
        let hosts = (flavor == Flavor::Intel).then(|| lines.collect());
        Ok(Self { script: script.map(write).transpose()?, hosts: hosts.map(write).transpose()?, token })
    }
}

/// Ports reach ssh only through the script, which mpirun calls with the name of a host that is not its own, unless the
/// user has given it `another_way`.
fn check_ports(hosts: &[Host], another_way: Option<&str>) -> Result<()> {
    let hosts: Vec<_> = hosts.iter().map(|host| (host.address(), split_port(&host.name).1)).collect();
    let mut seen = BTreeSet::new();
    let repeated: BTreeSet<_> = hosts.iter().map(|(name, _)| name).filter(|name| !seen.insert(*name)).collect();
    for (name, port) in &hosts {
        let Some(port) = port else { continue };
        let why = match another_way {
            Some(flag) => format!("{flag} in --mpi-args replaces the launcher's ssh"),
            None if network::is_this_host(name) => "it starts this host's ranks without ssh".into(),
            None if repeated.contains(name) => "it takes all ports of an address for one host".into(),
            None => continue,
        };
        bail!("mpirun cannot use port={port} for {name}, since {why}; leave out that port, or --mpi");
    }
    Ok(())
}
