//! The first rank of a host makes a channel's shared memory and passes it to the others over a Unix socket.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFd;

use crate::error::{Context, Result};
use crate::job::{ChannelId, Job};
use crate::net::{Framed, Gate, Socket, local_address, time_left};
use crate::os::{self, readable};
use crate::tensor::Arena;
use crate::transport::shm::{Geometry, Loans, Region};

/// How soon to look again at what gives no signal: a socket that does not exist yet, or room in one.
const RETRY: Duration = Duration::from_millis(1);

pub(super) fn share(job: &Job, id: ChannelId, geometry: Geometry) -> Result<(Arc<Region>, Option<Loans>)> {
    let (leader, seat) = (job.roster.neighbours(job.rank)[0], job.roster.seat(job.rank));
    let name = [&job.roster.id[..], &[id as u8], &leader.0.to_le_bytes()].concat();
    let arenas = if id == ChannelId::Data { geometry.seats } else { 0 };
    let sharing = Sharing { job, name, arenas, deadline: Instant::now() + job.config.start_timeout };
    let fds = match seat {
        0 => sharing.give(geometry),
        _ => match sharing.take(geometry) {
            Err(cause) if !os::lacks_descriptors(&cause) => return Err(job.explain(leader, 0, cause)),
            fds => fds,
        },
    };
    let shared = fds.and_then(|mut fds| {
        let (files, region) = (fds.split_off(fds.len() - arenas), Region::map(fds, geometry, seat)?);
        let loans = (arenas > 0).then(|| Loans::new(&region, files)).transpose()?;
        Ok((region, loans))
    });
    shared.or_could_not("share memory with the ranks of its host").map_err(|error| job.fail_here(error))
}

struct Sharing<'a> {
    job: &'a Job,
    name: Vec<u8>,
    /// How many files for shared tensors follow the region's descriptors.
    arenas: usize,
    deadline: Instant,
}

impl Sharing<'_> {
    fn give(&self, geometry: Geometry) -> io::Result<Vec<OwnedFd>> {
        let mut fds = Region::allocate(geometry)?;
        for _ in 0..self.arenas {
            fds.push(Arena::new_file()?);
        }
        let mut gate = Gate::new(Socket::listen(&local_address(&self.name))?, self.job.pass.clone());
        let mut served = 1;
        while served < geometry.seats {
            self.pause(gate.wakers().collect())?;
            if gate.is_starved() {
                return Err(rustix::io::Errno::MFILE.into());
            }
            for (_, socket) in gate.admit() {
                for fd in &fds {
                    while !socket.send_fd(fd.as_fd())? {
                        self.pause(Vec::new())?;
                    }
                }
                served += 1;
            }
        }
        Ok(fds)
    }

    fn take(&self, geometry: Geometry) -> io::Result<Vec<OwnedFd>> {
        let mut dial = loop {
            match Framed::dial(local_address(&self.name), &self.job.pass, 0) {
                Ok(dial) => break dial,
                Err(cause) if os::lacks_descriptors(&cause) => return Err(cause),
                Err(_) => self.pause(Vec::new())?,
            }
        };
        while !dial.connect()? {
            self.pause(vec![dial.waker()])?;
        }
        let (socket, mut fds) = (dial.socket, Vec::new());
        while fds.len() <= geometry.seats + self.arenas {
            match socket.recv_fd()? {
                Some(fd) => fds.push(fd),
                None => self.pause(vec![readable(&socket)])?,
            }
        }
        Ok(fds)
    }

    fn pause(&self, mut wakers: Vec<PollFd<'_>>) -> io::Result<()> {
        self.job.check().map_err(io::Error::other)?;
        os::poll(&mut wakers, Some(time_left(self.deadline)?.min(RETRY)));
        Ok(())
    }
}
