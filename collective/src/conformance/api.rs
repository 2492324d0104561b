//! The two APIs behind one blocking face.

use crate::{Communicator, Place, ProcessSet, Received, Reduction, Result, Tensor};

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

/// Takes tensors to their place before each call, and brings the results back from there.
pub(super) struct Placed<'a> {
    pub api: &'a mut dyn Api,
    pub is_on_device: bool,
}

impl Placed<'_> {
    fn there(&self, tensor: Tensor) -> Tensor {
        #[cfg(feature = "cuda")]
        if self.is_on_device {
            return Tensor::copy_to_device(&tensor, 0).unwrap();
        }
        tensor
    }

    fn back(&self, tensor: Tensor) -> Tensor {
        assert_eq!(tensor.place() != Place::Host, self.is_on_device);
        #[cfg(feature = "cuda")]
        let tensor = Tensor::copy_to_host(&tensor).unwrap();
        tensor
    }

    fn rows_back(&self, Received { tensor, splits }: Received) -> Received {
        Received { tensor: self.back(tensor), splits }
    }
}

impl Api for Placed<'_> {
    fn allreduce(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        self.api.allreduce(self.there(tensor), reduction).map(|it| self.back(it))
    }

    fn broadcast(&mut self, tensor: Tensor, root: usize) -> Result<Tensor> {
        self.api.broadcast(self.there(tensor), root).map(|it| self.back(it))
    }

    fn allgather(&mut self, tensor: Tensor) -> Result<Received> {
        self.api.allgather(self.there(tensor)).map(|it| self.rows_back(it))
    }

    fn reducescatter(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        self.api.reducescatter(self.there(tensor), reduction).map(|it| self.back(it))
    }

    fn alltoall(&mut self, tensor: Tensor, splits: Option<&[usize]>) -> Result<Received> {
        self.api.alltoall(self.there(tensor), splits).map(|it| self.rows_back(it))
    }

    fn barrier(&mut self) -> Result<()> {
        self.api.barrier()
    }

    fn allreduce_many(&mut self, tensors: Vec<Tensor>, reduction: Reduction) -> Result<Vec<Tensor>> {
        let results = self.api.allreduce_many(tensors.into_iter().map(|it| self.there(it)).collect(), reduction)?;
        Ok(results.into_iter().map(|it| self.back(it)).collect())
    }
}
