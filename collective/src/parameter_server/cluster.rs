//! Where a job's servers are, and how to call one.

use std::io;
use std::time::{Duration, Instant};

use super::message::{Caller, Hello};
use crate::config::{Config, Vars};
use crate::error::{Error, ErrorKind, Result};
use crate::job::start::TfConfig;
use crate::net::{Framed, Interrupt, Pass, Redial, SLICE, beat_interval, dial, port_of};

pub(super) const MAX_SERVERS: usize = 1024;

pub(super) const KEEP_STATE: &str = "give each server a --checkpoint-dir that outlives it";

#[derive(Clone)]
pub(super) struct Cluster {
    pub servers: Vec<String>,
    pub pass: Pass,
    pub start_timeout: Duration,
    pub peer_timeout: Duration,
}

impl Cluster {
    /// Also gives `TF_CONFIG` if that is what names the servers.
    pub fn find(config: &Config) -> Result<(Self, Option<TfConfig>)> {
        config.validate()?;
        let tf_config = if config.servers.is_empty() { TfConfig::read(&Vars::of_process())? } else { None };
        let servers = tf_config.as_ref().map_or(&config.servers[..], |it| it.addresses("ps")).to_vec();
        if servers.is_empty() {
            return Err(Error::config(
                "there are no parameter servers; start the job with `sirtaki run --servers N`, set SIRTAKI_SERVERS to \
                 HOST:PORT,..., or give TF_CONFIG ps tasks",
            ));
        } else if servers.len() > MAX_SERVERS {
            return Err(Error::config(format!("there are {} servers, and the limit is {MAX_SERVERS}", servers.len())));
        } else if let Some(address) = servers.iter().find(|address| port_of(address).is_none()) {
            return Err(Error::config(format!("the server address {address:?} is not HOST:PORT")));
        }
        let token = (config.token.as_ref())
            .ok_or_else(|| Error::config("set SIRTAKI_TOKEN to one long secret on all servers and workers"))?;
        let pass =
            Pass::for_job(token, blake3::hash(b"parameter servers").as_bytes(), 0, &[]).with_encryption_of(config);
        Ok((Self { servers, pass, start_timeout: config.start_timeout, peer_timeout: config.peer_timeout }, tf_config))
    }

    /// The time between heartbeats.
    pub fn beat(&self) -> Duration {
        beat_interval(self.peer_timeout)
    }

    /// One attempt.
    pub fn call(&self, server: usize, caller: Caller, should_give_up: &mut dyn FnMut() -> bool) -> io::Result<Framed> {
        let deadline = Instant::now() + self.peer_timeout;
        let pass =
            if matches!(caller, Caller::Worker(..)) { self.pass.clone().for_tensors() } else { self.pass.clone() };
        let mut link = dial(&self.servers[server], &pass, deadline, &mut Interrupt::new(should_give_up))?;
        link.send(&Hello { callee: (server, self.servers.len()), caller });
        Ok(link)
    }

    /// For a server that is out of reach from now on. Its pauses are short, since the whole job waits for each caller.
    pub fn redial(&self, kind: ErrorKind) -> Redial {
        let (since, start_timeout) = (Instant::now(), self.start_timeout);
        Redial { since, start_timeout, longest_pause: SLICE / 2, kind, is_for_good: false }
    }

    pub fn describe(&self, server: usize) -> String {
        format!("server {server} ({})", self.servers[server])
    }
}

/// An id that no other has.
pub(super) fn random_id() -> io::Result<u64> {
    getrandom::u64().map_err(io::Error::other)
}
