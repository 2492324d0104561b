//! The two APIs behind one blocking face.

use crate::{Communicator, ProcessSet, Received, Reduction, Result, Tensor};

pub(super) trait Api {
    fn allreduce(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor>;
    /// `root` is a position in the set.
    fn broadcast(&mut self, tensor: Tensor, root: usize) -> Result<Tensor>;
    fn allgather(&mut self, tensor: Tensor) -> Result<Received>;
    fn reducescatter(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor>;
    fn alltoall(&mut self, tensor: Tensor, splits: Option<&[usize]>) -> Result<Received>;
    fn barrier(&mut self) -> Result<()>;

    /// All at once, if the API can.
    fn allreduce_many(&mut self, tensors: Vec<Tensor>, reduction: Reduction) -> Result<Vec<Tensor>> {
        tensors.into_iter().map(|tensor| self.allreduce(tensor, reduction)).collect()
    }
}

impl Api for Communicator {
    fn allreduce(&mut self, mut tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        Communicator::allreduce(self, &mut tensor, reduction).map(|()| tensor)
    }

    fn broadcast(&mut self, mut tensor: Tensor, root: usize) -> Result<Tensor> {
        Communicator::broadcast(self, &mut tensor, root).map(|()| tensor)
    }

    fn allgather(&mut self, tensor: Tensor) -> Result<Received> {
        Communicator::allgather(self, &tensor)
    }

    fn reducescatter(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        Communicator::reducescatter(self, &tensor, reduction)
    }

    fn alltoall(&mut self, tensor: Tensor, splits: Option<&[usize]>) -> Result<Received> {
        Communicator::alltoall(self, &tensor, splits)
    }

    fn barrier(&mut self) -> Result<()> {
        Communicator::barrier(self)
    }
}

impl Api for ProcessSet {
    fn allreduce(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        ProcessSet::allreduce(self, "t", tensor, reduction)?.wait()
    }

    fn broadcast(&mut self, tensor: Tensor, root: usize) -> Result<Tensor> {
        ProcessSet::broadcast(self, "t", tensor, self.ranks().nth(root).unwrap())?.wait()
    }

    fn allgather(&mut self, tensor: Tensor) -> Result<Received> {
        ProcessSet::allgather(self, "t", tensor)?.wait()
    }

    fn reducescatter(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        ProcessSet::reducescatter(self, "t", tensor, reduction)?.wait()
    }

    fn alltoall(&mut self, tensor: Tensor, splits: Option<&[usize]>) -> Result<Received> {
        ProcessSet::alltoall(self, "t", tensor, splits)?.wait()
    }

    fn barrier(&mut self) -> Result<()> {
        ProcessSet::barrier(self)
    }

    fn allreduce_many(&mut self, tensors: Vec<Tensor>, reduction: Reduction) -> Result<Vec<Tensor>> {
        self.grouped_allreduce("t", tensors, reduction)?.wait()
    }
}
