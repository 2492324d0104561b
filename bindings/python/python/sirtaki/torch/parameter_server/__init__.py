"""Parameter-server training for PyTorch.

    import sirtaki.torch.parameter_server as ps

    optimizer = ps.DistributedOptimizer(torch.optim.Adam(model.parameters()), model, ps.Data(len(labels), 64))
    for batch in optimizer.job.batches():
        optimizer.zero_grad()
        loss_of(model(images[batch]), labels[batch]).backward()
        optimizer.step()

`sirtaki run --servers 1 -np 2 -- python train.py` starts it.
"""

from sirtaki._job import Data, Job, local_rank
from sirtaki.torch.parameter_server._embedding import Embedding
from sirtaki.torch.parameter_server._optimizer import DistributedOptimizer

__all__ = ["Data", "DistributedOptimizer", "Embedding", "Job", "local_rank"]
