//! The two APIs behind one blocking face.

use std::time::Duration;

use crate::job::Oversight;
use crate::{Buffer, Communicator, Pending, Place, ProcessSet, Received, Reduction, Result, Tensor};

type BothSplits<'a> = Option<(&'a [usize], &'a [usize])>;

pub(super) trait Api {
    fn allreduce(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor>;
    /// `root` is a position in the set.
    fn broadcast(&mut self, tensor: Tensor, root: usize) -> Result<Tensor>;
    fn allgather(&mut self, tensor: Tensor) -> Result<Received>;
    fn reducescatter(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor>;
    fn alltoall(&mut self, tensor: Tensor, splits: Option<&[usize]>) -> Result<Received>;
    fn barrier(&mut self) -> Result<()>;
    fn allgather_into(&mut self, input: Tensor, output: Tensor, splits: Option<&[usize]>) -> Result<Tensor>;
    fn reducescatter_into(&mut self, input: Tensor, output: Tensor, reduction: Reduction) -> Result<Tensor>;
    fn alltoall_into(&mut self, input: Tensor, output: Tensor, splits: BothSplits) -> Result<Tensor>;
    fn reduce(&mut self, tensor: Tensor, root: usize, reduction: Reduction) -> Result<Tensor>;
    fn gather(&mut self, tensor: Tensor, root: usize) -> Result<Received>;
    fn scatter(&mut self, tensor: Tensor, root: usize, splits: Option<&[usize]>) -> Result<Tensor>;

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

    fn allgather_into(&mut self, input: Tensor, mut output: Tensor, splits: Option<&[usize]>) -> Result<Tensor> {
        Communicator::allgather_into(self, &input, &mut output, splits).map(|()| output)
    }

    fn reducescatter_into(&mut self, input: Tensor, mut output: Tensor, reduction: Reduction) -> Result<Tensor> {
        Communicator::reducescatter_into(self, &input, &mut output, reduction).map(|()| output)
    }

    fn alltoall_into(&mut self, input: Tensor, mut output: Tensor, splits: BothSplits) -> Result<Tensor> {
        Communicator::alltoall_into(self, &input, &mut output, splits).map(|()| output)
    }

    fn reduce(&mut self, mut tensor: Tensor, root: usize, reduction: Reduction) -> Result<Tensor> {
        Communicator::reduce(self, &mut tensor, root, reduction).map(|()| tensor)
    }

    fn gather(&mut self, tensor: Tensor, root: usize) -> Result<Received> {
        Communicator::gather(self, &tensor, root)
    }

    fn scatter(&mut self, tensor: Tensor, root: usize, splits: Option<&[usize]>) -> Result<Tensor> {
        Communicator::scatter(self, &tensor, root, splits)
    }

    fn barrier(&mut self) -> Result<()> {
        Communicator::barrier(self)
    }
}

/// A process set, and the slices in which it waits. Short ones end within a batch, which is then paused.
pub(super) struct Coordinated {
    pub set: ProcessSet,
    pub slice: Option<Duration>,
}

impl Coordinated {
    fn wait<T>(&self, pending: Result<Pending<T>>) -> Result<T> {
        let mut pending = pending?;
        // The slices grow, so that ranks that share a processor do not keep each other from it.
        let mut slices = std::iter::successors(self.slice, |slice| Some(*slice + *slice / 4));
        while slices.next().is_some_and(|slice| !pending.wait_timeout(slice)) {}
        pending.wait()
    }
}

impl Api for Coordinated {
    fn allreduce(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        self.wait(self.set.allreduce("t", tensor, reduction))
    }

    fn broadcast(&mut self, tensor: Tensor, root: usize) -> Result<Tensor> {
        self.wait(self.set.broadcast("t", tensor, self.set.ranks().nth(root).unwrap()))
    }

    fn allgather(&mut self, tensor: Tensor) -> Result<Received> {
        self.wait(self.set.allgather("t", tensor))
    }

    fn reducescatter(&mut self, tensor: Tensor, reduction: Reduction) -> Result<Tensor> {
        self.wait(self.set.reducescatter("t", tensor, reduction))
    }

    fn alltoall(&mut self, tensor: Tensor, splits: Option<&[usize]>) -> Result<Received> {
        self.wait(self.set.alltoall("t", tensor, splits))
    }

    fn allgather_into(&mut self, input: Tensor, output: Tensor, splits: Option<&[usize]>) -> Result<Tensor> {
        Ok(self.wait(self.set.allgather_into("t", input, output, splits))?.1)
    }

    fn reducescatter_into(&mut self, input: Tensor, output: Tensor, reduction: Reduction) -> Result<Tensor> {
        Ok(self.wait(self.set.reducescatter_into("t", input, output, reduction))?.1)
    }

    fn alltoall_into(&mut self, input: Tensor, output: Tensor, splits: BothSplits) -> Result<Tensor> {
        Ok(self.wait(self.set.alltoall_into("t", input, output, splits))?.1)
    }

    fn reduce(&mut self, tensor: Tensor, root: usize, reduction: Reduction) -> Result<Tensor> {
        self.wait(self.set.reduce("t", tensor, self.set.ranks().nth(root).unwrap(), reduction))
    }

    fn gather(&mut self, tensor: Tensor, root: usize) -> Result<Received> {
        self.wait(self.set.gather("t", tensor, self.set.ranks().nth(root).unwrap()))
    }

    fn scatter(&mut self, tensor: Tensor, root: usize, splits: Option<&[usize]>) -> Result<Tensor> {
        self.wait(self.set.scatter("t", tensor, self.set.ranks().nth(root).unwrap(), splits))
    }

    fn barrier(&mut self) -> Result<()> {
        self.wait(self.set.start_barrier())
    }

    fn allreduce_many(&mut self, tensors: Vec<Tensor>, reduction: Reduction) -> Result<Vec<Tensor>> {
        self.wait(self.set.grouped_allreduce("", tensors, reduction))
    }
}

/// Takes tensors to their place before each call, and brings the results back from there.
pub(super) struct Placed<'a> {
    pub api: &'a mut dyn Api,
    pub is_on_device: bool,
    /// The job whose shared memory they go to.
    pub sharing: Option<Oversight>,
}

impl Placed<'_> {
    fn there(&self, tensor: Tensor) -> Tensor {
        let Some(job) = &self.sharing else { return there(tensor, self.is_on_device) };
        let mut shared = job.shared_tensor(tensor.dtype(), tensor.shape()).unwrap();
        shared.view_mut().unwrap().write(super::reference::bytes(&tensor)).unwrap();
        shared
    }

    fn back(&self, tensor: Tensor) -> Tensor {
        back(tensor, self.is_on_device)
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

    fn allgather_into(&mut self, input: Tensor, output: Tensor, splits: Option<&[usize]>) -> Result<Tensor> {
        self.api.allgather_into(self.there(input), self.there(output), splits).map(|it| self.back(it))
    }

    fn reducescatter_into(&mut self, input: Tensor, output: Tensor, reduction: Reduction) -> Result<Tensor> {
        self.api.reducescatter_into(self.there(input), self.there(output), reduction).map(|it| self.back(it))
    }

    fn alltoall_into(&mut self, input: Tensor, output: Tensor, splits: BothSplits) -> Result<Tensor> {
        self.api.alltoall_into(self.there(input), self.there(output), splits).map(|it| self.back(it))
    }

    fn reduce(&mut self, tensor: Tensor, root: usize, reduction: Reduction) -> Result<Tensor> {
        self.api.reduce(self.there(tensor), root, reduction).map(|it| self.back(it))
    }

    fn gather(&mut self, tensor: Tensor, root: usize) -> Result<Received> {
        self.api.gather(self.there(tensor), root).map(|it| self.rows_back(it))
    }

    fn scatter(&mut self, tensor: Tensor, root: usize, splits: Option<&[usize]>) -> Result<Tensor> {
        self.api.scatter(self.there(tensor), root, splits).map(|it| self.back(it))
    }

    fn barrier(&mut self) -> Result<()> {
        self.api.barrier()
    }

    fn allreduce_many(&mut self, tensors: Vec<Tensor>, reduction: Reduction) -> Result<Vec<Tensor>> {
        let results = self.api.allreduce_many(tensors.into_iter().map(|it| self.there(it)).collect(), reduction)?;
        Ok(results.into_iter().map(|it| self.back(it)).collect())
    }
}

/// The GPU of this process, which is a rank.
#[cfg(feature = "gpu")]
pub(super) fn device() -> usize {
    super::processes::role().unwrap().parse().unwrap()
}

pub(super) fn there(tensor: Tensor, is_on_device: bool) -> Tensor {
    match is_on_device {
        #[cfg(feature = "gpu")]
        true => Tensor::copy_to_device(&tensor, device()).unwrap(),
        _ => tensor,
    }
}

pub(super) fn back(tensor: Tensor, is_on_device: bool) -> Tensor {
    assert_eq!(tensor.place() != Place::Host, is_on_device);
    #[cfg(feature = "gpu")]
    let tensor = Tensor::copy_to_host(&tensor).unwrap();
    tensor
}
