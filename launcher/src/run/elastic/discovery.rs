//! Finds out which hosts an elastic job may use, on a thread that may block.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::Builder;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::cluster::Cluster;
use crate::hostfile::{self, Host};
use crate::pods::{Address, Query};
use crate::run::group::{Ending, Group};
use crate::run::protocol::Failure;

const PERIOD: Duration = Duration::from_secs(1);
const MAX_PATIENCE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_MIB: u64 = 16;

pub enum Source {
    /// A program's path, or else a command for the shell. A host that it gives no count has `slots`.
    Script {
        script: OsString,
        slots: usize,
    },
    Pods {
        namespace: Option<String>,
        query: Query,
        address: Address,
        slots: Option<usize>,
    },
}

impl Source {
    /// Calls `tell` with each finding, for the rest of the process's life. A script gets `patience` for each run,
    /// up to a minute.
    pub fn follow(
        self,
        program: PathBuf,
        patience: Duration,
        tell: impl Fn(Result<Vec<Host>>) + Send + 'static,
    ) -> Result<()> {
        match self {
            Self::Script { script, slots } => Builder::new().spawn(move || {
                let mut group = None;
                loop {
                    let next = Instant::now() + PERIOD;
                    let hosts = ask(&script, &program, &mut group, patience.min(MAX_PATIENCE))
                        .and_then(|text| hostfile::parse_discovered(&text, slots).context("in its output"));
                    tell(hosts.with_context(|| format!("the discovery script {script:?} failed")));
                    std::thread::sleep(next.saturating_duration_since(Instant::now()));
                }
            }),
            Self::Pods { namespace, query, address, slots } => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                Builder::new().spawn(move || {
                    runtime.block_on(async {
                        let see = |workers: crate::Result<crate::pods::Workers>| {
                            tell(workers.and_then(|workers| workers.hosts(address, slots)).map_err(Into::into));
                        };
                        match Cluster::connect(namespace.as_deref()).await {
                            Ok(cluster) => cluster.follow(&query, see).await,
                            Err(error) => see(Err(error)),
                        }
                    });
                })
            }
        }?;
        Ok(())
    }
}

/// Runs the script once, in a `group` that is kept from run to run and killed if one has to be cut short.
fn ask(script: &OsStr, program: &Path, group: &mut Option<Group>, patience: Duration) -> Result<String> {
    let mut shell = Command::new("/bin/sh");
    match Path::new(script).is_file() {
        true => shell.args(["-c", r#"exec "$0""#]).arg(Path::new(".").join(script)),
        false => shell.arg("-c").arg(script),
    };
    // Files and not pipes, which something that the script leaves running could hold open.
    let capture = || memfd_create("discovery", MemfdFlags::CLOEXEC).map(File::from);
    let (out, err) = (capture()?, capture()?);
    shell.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(err.try_clone()?);
    let own = group.take().map_or_else(|| Group::new(program, Ending::Kill), Ok)?;
    let (mut child, start) = (own.spawn(&mut shell)?, Instant::now());

    let status = loop {
        let status = child.try_wait()?;
        let is_too_long = out.metadata()?.len().max(err.metadata()?.len()) > MAX_OUTPUT_MIB << 20;
        match status {
            Some(status) if !is_too_long => break status,
            None if !is_too_long && start.elapsed() < patience => std::thread::sleep(Duration::from_millis(5)),
            _ => {
                drop(own);
                _ = (child.kill(), child.wait());
                ensure!(!is_too_long, "its output is larger than the limit of {MAX_OUTPUT_MIB} MiB");
                bail!("it has not ended after {}", humantime::format_duration(patience));
            }
        }
    };
    *group = Some(own);
    let Some(Failure { how, .. }) = Failure::of(status) else { return text_of(out) };
    match text_of(err)?.lines().rfind(|line| !line.trim().is_empty()) {
        Some(complaint) => bail!("it {how}: {}", complaint.trim()),
        None => bail!("it {how}"),
    }
}

fn text_of(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_MIB << 20).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
