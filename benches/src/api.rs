//! One step of a collective over some tensors, through either API.

use sirtaki::{Buffer, Communicator, DType, Op, Pending, Reduction, Result, Tensor, Topology, World};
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

    pub fn shared_tensor(&self, dtype: DType, len: usize) -> Result<Tensor> {
        match self {
            Self::Communicator(comm) => comm.shared_tensor(dtype, &[len]),
            Self::Coordinator(world) => world.shared_tensor(dtype, &[len]),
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

    /// Works on `buffers` in place, or else writes into `outputs`.
    pub fn step<B: Buffer + Send + 'static>(
        &mut self,
        op: Collective,
        reduction: Reduction,
        tensors: &[Entry],
        buffers: &mut Vec<B>,
        outputs: &mut Vec<B>,
    ) -> Result<()> {
        let world = match self {
            Self::Coordinator(world) => world,
            Self::Communicator(comm) => {
                return buffers.iter_mut().enumerate().try_for_each(|(index, buffer)| match op {
                    Collective::Allreduce => comm.allreduce(buffer, reduction),
                    Collective::Broadcast => comm.broadcast(buffer, 0),
                    Collective::Allgather => comm.allgather_into(buffer, &mut outputs[index], None),
                    Collective::Reducescatter => comm.reducescatter_into(buffer, &mut outputs[index], reduction),
                    Collective::Alltoall => comm.alltoall_into(buffer, &mut outputs[index], None),
                });
            }
        };
        let inputs = tensors.iter().map(|(name, _)| name).zip(buffers.drain(..));
        *buffers = match op {
            Collective::Allreduce => wait_all(inputs.map(|(name, input)| world.allreduce(name, input, reduction)))?,
            Collective::Broadcast => wait_all(inputs.map(|(name, input)| world.broadcast(name, input, 0)))?,
            _ => {
                let started = inputs.zip(outputs.drain(..)).map(|((name, input), output)| match op {
                    Collective::Allgather => world.allgather_into(name, input, output, None),
                    Collective::Reducescatter => world.reducescatter_into(name, input, output, reduction),
                    _ => world.alltoall_into(name, input, output, None),
                });
                let inputs;
                (inputs, *outputs) = wait_all(started)?.into_iter().unzip();
                inputs
            }
        };
        Ok(())
    }
}

/// Submits everything before it waits for anything, as a backward pass would.
fn wait_all<T>(submissions: impl Iterator<Item = Result<Pending<T>>>) -> Result<Vec<T>> {
    submissions.collect::<Result<Vec<_>>>()?.into_iter().map(Pending::wait).collect()
}
