//! Under mpirun, the ranks find their rendezvous over MPI.

use std::io;
use std::time::{Duration, Instant};

use super::admission::Directions;
use super::launch::Launch;
use super::rendezvous::{Invitation, Rendezvous};
use crate::config::{Config, Token};
use crate::error::{Context, Error, Result};
use crate::net::time_left;
use crate::transport::mpi::{Buffers, Comm, Request};

/// Like [`Directions::plan`], and also returns the job's own MPI communicator.
pub(crate) fn plan(
    launch: &Launch,
    config: &Config,
    deadline: Instant,
) -> Result<(Directions, Option<Rendezvous>, Comm)> {
    const ACTION: &str = "meet the other ranks over MPI";
    let comm = Comm::world(|request| finish(request, deadline)).or_could_not(ACTION)?;
    if (comm.rank, comm.size) != (launch.rank().index(), launch.size) {
        return Err(Error::config(format!(
            "{} gives {} of {}, but MPI gives rank {} of {}; use the mpirun of the MPI that the program was built with",
            launch.launcher,
            launch.rank(),
            launch.size,
            comm.rank,
            comm.size
        )));
    }
    if launch.is_given {
        return Directions::plan(launch, config).map(|(directions, service)| (directions, service, comm));
    }

    let allgather = |own: &[u8]| {
        let request = comm.allgather(Buffers::with_input(own.to_vec()), &vec![own.len(); comm.size])?;
        io::Result::Ok(finish(request, deadline)?.output.chunks(own.len()).map(Vec::from).collect())
    };
    let service = Rendezvous::through(comm.rank, comm.size, config, allgather)?;
    let Invitation { address, token } = service.invitation();
    let directions = Directions::Address {
        address: address.to_string(),
        token: Token::new(token),
        may_be_remote: !address.ip().is_loopback(),
        is_hosted: false,
    };
    Ok((directions, Some(service), comm))
}

fn finish(mut request: Request, deadline: Instant) -> io::Result<Buffers> {
    loop {
        if let Some(buffers) = request.test()? {
            return Ok(buffers);
        }
        std::thread::sleep(time_left(deadline)?.min(Duration::from_micros(100)));
    }
}
