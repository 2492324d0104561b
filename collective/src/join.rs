//! Makes this process a rank: in the job that its launcher started, or in the next generation of an elastic one.

use std::sync::Arc;
use std::time::Instant;

use crate::config::{Algorithm, Config, TransportKind, Vars};
use crate::error::{Error, Result};
use crate::job::start::admission::{Admission, Directions, meet};
use crate::job::start::launch::Launch;
use crate::job::{Job, Member};
use crate::master::MasterLink;
use crate::net::Interrupt;
use crate::rank::Rank;

/// Waits for the other ranks, unless `should_give_up` says otherwise meanwhile.
pub(crate) fn join(mut config: Config, should_give_up: &mut dyn FnMut() -> bool) -> Result<Arc<Job>> {
    config.validate()?;
    if let Some(link) = MasterLink::new(&config)? {
        return link.join(should_give_up, Ok).inspect(|job| _ = job.master_link.set(link.clone()));
    }
    let interrupt = &mut Interrupt::new(should_give_up);
    let launch = Launch::detect(&config, &Vars::of_process())?;
    let _span = tracing::info_span!("start", launcher = launch.launcher, rank = launch.rank().0).entered();
    let member = Member::this_process(launch.rank(), &config)?;
    let deadline = Instant::now() + config.start_timeout;
    let origins = std::mem::take(&mut config.origins);
    let start = |mut admission: Admission, config: Config, mpi| {
        for (member, &origin) in admission.roster.members.iter_mut().zip(&origins) {
            member.origin = Rank::new(origin);
        }
        let is_whole = !config.is_auxiliary && origins.is_empty();
        Job::start(admission, launch.rank(), config, mpi, is_whole)
    };
    let needs_mpi = config.transport == TransportKind::Mpi || config.algorithm == Algorithm::Mpi;
    let lacks_mpi = |why: &str| Error::config(format!("SIRTAKI_TRANSPORT or SIRTAKI_ALGORITHM is mpi, but {why}"));
    if needs_mpi && !cfg!(feature = "mpi") {
        return Err(lacks_mpi("this program was built without the `mpi` feature"));
    } else if launch.size == 1 {
        return start(Admission::alone(member), config, None);
    } else if needs_mpi && !launch.has_mpi {
        return Err(lacks_mpi("mpirun did not start this job"));
    }

    #[cfg(feature = "mpi")]
    if launch.has_mpi {
        let (directions, _service, comm) = crate::job::start::mpi::plan(&launch, &config, deadline)?;
        if needs_mpi && !comm.allows_threads {
            return Err(lacks_mpi("the program started MPI without MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE"));
        }
        let member = Member { mpi: comm.allows_threads.then(|| comm.fresh_endpoint()), ..member };
        let admission = meet(&directions, &member, launch.size, &config, deadline, interrupt)?;
        let mpi = admission.roster.members.iter().all(|member| member.mpi.is_some()).then(|| Arc::new(comm));
        return start(admission, config, mpi);
    }
    let (directions, _service) = Directions::plan(&launch, &config)?;
    let admission = meet(&directions, &member, launch.size, &config, deadline, interrupt)?;
    start(admission, config, None)
}
