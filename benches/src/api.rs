//! One step of a collective over some tensors, through either API.

use sirtaki::{Buffer, Communicator, Op, Pending, Received, Reduction, Result, Tensor, Topology, World};
use sirtaki_bench::workload::Entry;

use crate::Collective;

pub enum Api {
    Communicator(Box<Communicator>),
    Coordinator(World),
}

impl Api {
    pub fn topology(&self) -> Topology {
        match self {
            Self::Communicator(comm) => comm.topology(),
            Self::Coordinator(world) => world.topology(),
        }
    }

    pub fn barrier(&mut self) -> Result<()> {
        match self {
            Self::Communicator(comm) => comm.barrier(),
            Self::Coordinator(world) => world.barrier(),
        }
    }

    pub fn max(&mut self, mut values: Vec<f64>) -> Result<Vec<f64>> {
        match self {
            Self::Communicator(comm) => comm.allreduce(&mut values, Op::Max).map(|()| values),
            Self::Coordinator(world) => world.allreduce("max", values, Op::Max)?.wait(),
        }
    }

    /// Works on `buffers` in place, or returns new tensors. The coordinator keeps the inputs of those.
    pub fn step<B: Buffer + Send + 'static>(
        &mut self,
        op: Collective,
        reduction: Reduction,
        tensors: &[Entry],
        buffers: &mut Vec<B>,
    ) -> Result<Vec<Tensor>> {
        let world = match self {
            Self::Coordinator(world) => world,
            Self::Communicator(comm) => {
                let mut results = Vec::new();
                for buffer in buffers {
                    match op {
                        Collective::Allreduce => comm.allreduce(buffer, reduction)?,
                        Collective::Broadcast => comm.broadcast(buffer, 0)?,
                        Collective::Allgather => results.push(comm.allgather(buffer)?.tensor),
                        Collective::Reducescatter => results.push(comm.reducescatter(buffer, reduction)?),
                        Collective::Alltoall => results.push(comm.alltoall(buffer, None)?.tensor),
                    }
                }
                return Ok(results);
            }
        };
        let inputs = tensors.iter().map(|(name, _)| name).zip(buffers.drain(..));
        let unwrap = |all: Vec<Received>| all.into_iter().map(|received| received.tensor).collect();
        let in_place = match op {
            Collective::Allreduce => wait_all(inputs.map(|(name, input)| world.allreduce(name, input, reduction)))?,
            Collective::Broadcast => wait_all(inputs.map(|(name, input)| world.broadcast(name, input, 0)))?,
            Collective::Allgather => {
                return wait_all(inputs.map(|(name, input)| world.allgather(name, input))).map(unwrap);
            }
            Collective::Reducescatter => {
                return wait_all(inputs.map(|(name, input)| world.reducescatter(name, input, reduction)));
            }
            Collective::Alltoall => {
                return wait_all(inputs.map(|(name, input)| world.alltoall(name, input, None))).map(unwrap);
            }
        };
        *buffers = in_place;
        Ok(Vec::new())
    }
}

/// Submits everything before it waits for anything, as a backward pass would.
fn wait_all<T>(submissions: impl Iterator<Item = Result<Pending<T>>>) -> Result<Vec<T>> {
    submissions.collect::<Result<Vec<_>>>()?.into_iter().map(Pending::wait).collect()
}
