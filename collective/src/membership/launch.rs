//! Reads rank, size and meeting place from the variables of whoever started the process.

use super::tf_config::TfConfig;
use crate::config::{Config, Vars};
use crate::error::{Error, Result};
use crate::rank::{MAX_RANKS, Rank};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Launch {
    /// Who started the job, for messages.
    pub launcher: &'static str,
    rank: usize,
    pub size: usize,
    /// `HOST:PORT` where rank 0 can listen.
    pub address: Option<String>,
    /// Set if all ranks are known to be on this machine. It tells their job from others here.
    pub local_key: Option<String>,
    /// Whether `MPI_Init` would find the other ranks.
    pub has_mpi: bool,
}

impl Launch {
    /// Where launchers are nested, the innermost one counts. With none, the job has one rank.
    pub fn detect(config: &Config, vars: &Vars) -> Result<Self> {
        let launchers = [explicit, torchrun, open_mpi, hydra, slurm, pytorch_job, tensorflow, indexed_job];
        let found = launchers.iter().find_map(|detect| detect(config, vars).transpose()).transpose()?;
        let mut launch = match found {
            Some(launch) => launch,
            None if config.size.is_some_and(|size| size != 1) => {
                return Err(Error::config("SIRTAKI_SIZE is set, but neither SIRTAKI_RANK nor a launcher gives a rank"));
            }
            None => Self { launcher: "no launcher", size: 1, ..Self::default() },
        };
        let Self { launcher, rank, size, .. } = launch;
        if size > MAX_RANKS {
            return Err(Error::config(format!("{launcher} gives {size} ranks, and the limit is {MAX_RANKS}")));
        } else if rank >= size {
            return Err(Error::config(format!("{launcher} gives rank {rank}, which is not in a job of {size} ranks")));
        }
        launch.address = config.rendezvous.clone().or(launch.address);
        if launch.local_key.is_none() {
            launch.local_key = launch.address.clone().filter(|address| is_loopback(address));
        }
        Ok(launch)
    }

    pub fn rank(&self) -> Rank {
        Rank::new(self.rank)
    }

    /// `size_from` names the variable that must go with the one that gave the rank.
    fn new(launcher: &'static str, rank: usize, size: Option<usize>, size_from: &str) -> Result<Self> {
        let size = size.ok_or_else(|| {
            Error::config(format!("{launcher} gives rank {rank}, but {size_from} is not set to the number of ranks"))
        })?;
        Ok(Self { launcher, rank, size, ..Self::default() })
    }

    fn from_vars(launcher: &'static str, vars: &Vars, [rank, size]: [&str; 2]) -> Result<Option<Self>> {
        vars.count(rank)?.map(|rank| Self::new(launcher, rank, vars.count(size)?, size)).transpose()
    }

    fn local_if(self, local_size: Option<usize>, key: impl std::fmt::Debug) -> Self {
        Self { local_key: (local_size == Some(self.size)).then(|| format!("{} {key:?}", self.launcher)), ..self }
    }
}

fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// Whether `address` plainly says that it is this machine. A name that merely resolves to it does not count.
pub(crate) fn is_loopback(address: &str) -> bool {
    let host = host_of(address);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// The launcher or its framework holds `port` itself, so ours is the next one.
fn port_after(source: &str, host: &str, port: &str) -> Result<String> {
    let port = port.parse::<u16>().ok().and_then(|port| port.checked_add(1)).ok_or_else(|| {
        Error::config(format!("{source}: {port:?} is not a port below 65535; Sirtaki listens on the next one"))
    })?;
    Ok(if host.contains(':') {
        format!("[{}]:{port}", host.trim_matches(['[', ']']))
    } else {
        format!("{host}:{port}")
    })
}

fn explicit(config: &Config, _: &Vars) -> Result<Option<Launch>> {
    config.rank.map(|rank| Launch::new("SIRTAKI_RANK", rank, config.size, "SIRTAKI_SIZE")).transpose()
}

fn torchrun(config: &Config, vars: &Vars) -> Result<Option<Launch>> {
    if vars.text("TORCHELASTIC_RUN_ID").is_some() { pytorch_job(config, vars) } else { Ok(None) }
}

/// torchrun's variables, which others set too. `RANK` alone is too common a name to mean a job.
fn pytorch_job(_: &Config, vars: &Vars) -> Result<Option<Launch>> {
    if vars.text("WORLD_SIZE").is_none() {
        return Ok(None);
    }
    let Some(launch) = Launch::from_vars("torchrun", vars, ["RANK", "WORLD_SIZE"])? else { return Ok(None) };
    let master = vars.text("MASTER_ADDR").zip(vars.text("MASTER_PORT"));
    let address = master.map(|(host, port)| port_after("MASTER_PORT", host, port)).transpose()?;
    Ok(Some(Launch { address, ..launch }.local_if(vars.count("LOCAL_WORLD_SIZE")?, master)))
}

fn open_mpi(_: &Config, vars: &Vars) -> Result<Option<Launch>> {
    let launch = Launch::from_vars("Open MPI", vars, ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"])?;
    let Some(launch) = launch else { return Ok(None) };
    let key = ["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"].map(|name| vars.text(name));
    Ok(Some(Launch { has_mpi: true, ..launch }.local_if(vars.count("OMPI_COMM_WORLD_LOCAL_SIZE")?, key)))
}

/// The mpirun of MPICH and of Intel MPI. It names no job, but one proxy process serves all the ranks of a host.
fn hydra(_: &Config, vars: &Vars) -> Result<Option<Launch>> {
    let local_size = vars.count("MPI_LOCALNRANKS")?;
    if local_size.is_none() && vars.text("SLURM_STEP_NUM_TASKS").is_some() {
        return Ok(None);
    }
    let Some(launch) = Launch::from_vars("mpirun", vars, ["PMI_RANK", "PMI_SIZE"])? else { return Ok(None) };
    let proxy = vars.text("PMI_FD").and_then(|fd| crate::os::peer_process(fd.parse().ok()?));
    let key = proxy.map_or_else(std::os::unix::process::parent_id, i32::cast_unsigned);
    Ok(Some(Launch { has_mpi: true, ..launch }.local_if(local_size, key)))
}

/// A step of srun. A batch script has `SLURM_PROCID` too, but is one process.
fn slurm(_: &Config, vars: &Vars) -> Result<Option<Launch>> {
    if vars.text("SLURM_STEP_NUM_TASKS").is_none() {
        return Ok(None);
    }
    let launch = Launch::from_vars("Slurm", vars, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"])?;
    let Some(launch) = launch else { return Ok(None) };
    let (job, step) = (vars.count("SLURM_JOB_ID")?.unwrap_or(0), vars.count("SLURM_STEP_ID")?.unwrap_or(0));
    let port = 20_000 + job.wrapping_mul(16).wrapping_add(step) % 10_000;
    let address = vars.text("SLURM_STEP_NODELIST").map(|nodes| format!("{}:{port}", first_slurm_node(nodes)));
    let has_mpi = vars.text("PMIX_RANK").or(vars.text("PMI_RANK")).is_some();
    let local_size = (vars.count("SLURM_STEP_NUM_NODES")? == Some(1)).then_some(launch.size);
    Ok(Some(Launch { address, has_mpi, ..launch }.local_if(local_size, (job, step))))
}

/// `rack[2-3]-gpu[07,09],login1` starts with `rack2-gpu07`.
fn first_slurm_node(mut nodes: &str) -> String {
    let mut name = String::new();
    loop {
        let (plain, rest) = nodes.split_at(nodes.find(['[', ',']).unwrap_or(nodes.len()));
        name.push_str(plain);
        let Some((choices, after)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) else { return name };
        name.extend(choices.split([',', '-']).next());
        nodes = after;
    }
}

/// The chief, if there is one, is rank 0, and the workers follow. An evaluator works alone.
fn tensorflow(_: &Config, vars: &Vars) -> Result<Option<Launch>> {
    let Some(tf_config) = TfConfig::read(vars)?.filter(|it| !it.is_evaluator()) else { return Ok(None) };
    let (rank, trainers) = (tf_config.rank()?, tf_config.trainers());
    let first = trainers[0];
    let address = port_after("TF_CONFIG", host_of(first), first.rsplit(':').next().unwrap_or_default())?;
    let local_size = trainers.iter().filter(|address| host_of(address) == host_of(first)).count();
    let launch =
        Launch { launcher: "TF_CONFIG", rank, size: trainers.len(), address: Some(address), ..Launch::default() };
    Ok(Some(launch.local_if(Some(local_size), first)))
}

fn indexed_job(config: &Config, vars: &Vars) -> Result<Option<Launch>> {
    match vars.count("JOB_COMPLETION_INDEX")? {
        Some(index) if config.size != Some(1) => {
            Launch::new("the Indexed Job", index, config.size, "SIRTAKI_SIZE").map(Some)
        }
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `NAME=VALUE` words in, and rank, size, address and whether the job is local out.
    fn detect(words: &str) -> Result<(usize, usize, String, bool)> {
        let vars: Vars = words.split_whitespace().map(|word| word.split_once('=').unwrap()).collect();
        let launch = Launch::detect(&Config::from_vars(&vars)?, &vars)?;
        Ok((launch.rank, launch.size, launch.address.unwrap_or_default(), launch.local_key.is_some()))
    }

    const TF_CLUSTER: &str = r#"{"cluster":{"worker":["w0:2222","w1:2222"],"ps":["p:1"],"chief":["c:2222"]}"#;

    #[test]
    fn each_launcher_is_understood() {
        let slurm = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=1 SLURM_STEP_ID=2 SLURM_STEP_NUM_NODES=2 \
                     SLURM_STEP_NODELIST=rack[2-3]-gpu[07,09],login1";
        let torch = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=fd00::1 MASTER_PORT=29500";
        for (words, rank, size, address, is_local) in [
            ("", 0, 1, "", false),
            ("RANK=captain", 0, 1, "", false),
            ("SIRTAKI_RANK=1 SIRTAKI_SIZE=2 SIRTAKI_RENDEZVOUS=localhost:9 PMI_RANK=5", 1, 2, "localhost:9", true),
            ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2", 1, 2, "", true),
            ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=2 SIRTAKI_RENDEZVOUS=a:1", 2, 4, "a:1", false),
            (slurm, 3, 8, "rack2-gpu07:20018", false),
            (&format!("{slurm} PMI_RANK=3 PMI_SIZE=8"), 3, 8, "rack2-gpu07:20018", false),
            ("SLURM_PROCID=0 SLURM_NTASKS=8", 0, 1, "", false),
            (torch, 1, 4, "[fd00::1]:29501", false),
            (&format!("{slurm} {torch} TORCHELASTIC_RUN_ID=x LOCAL_WORLD_SIZE=4"), 1, 4, "[fd00::1]:29501", true),
            (&format!(r#"TF_CONFIG={TF_CLUSTER},"task":{{"type":"worker","index":1}}}}"#), 2, 3, "c:2223", false),
            (&format!(r#"TF_CONFIG={TF_CLUSTER},"task":{{"type":"evaluator"}}}}"#), 0, 1, "", false),
            ("JOB_COMPLETION_INDEX=2 SIRTAKI_SIZE=3 SIRTAKI_RENDEZVOUS=job-0.job:9", 2, 3, "job-0.job:9", false),
            ("JOB_COMPLETION_INDEX=2 SIRTAKI_SIZE=1", 0, 1, "", false),
        ] {
            assert_eq!(detect(words), Ok((rank, size, address.to_owned(), is_local)), "{words}");
        }
    }

    #[test]
    fn an_incomplete_launch_says_what_is_wrong() {
        for (words, cause) in [
            ("SIRTAKI_RANK=1", "SIRTAKI_SIZE is not set"),
            ("SIRTAKI_SIZE=2", "SIRTAKI_RANK"),
            ("SIRTAKI_RANK=2 SIRTAKI_SIZE=2", "rank 2, which is not in a job of 2"),
            ("SIRTAKI_RANK=2 SIRTAKI_SIZE=99999999", "the limit is 65536"),
            ("JOB_COMPLETION_INDEX=0", "SIRTAKI_SIZE is not set"),
            ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE: \"two\""),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65535", "MASTER_PORT"),
            ("TF_CONFIG={", "TF_CONFIG: EOF"),
            (&format!(r#"TF_CONFIG={TF_CLUSTER},"task":{{"type":"worker","index":2}}}}"#), "worker 2 is not among"),
        ] {
            let message = detect(words).unwrap_err().to_string();
            assert!(message.contains(cause), "{words}: {message}");
        }
    }
}
