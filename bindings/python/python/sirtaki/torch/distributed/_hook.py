"""DDP's gradients on Sirtaki, where the process group has another back end.

DDP compares the annotations of a hook's bucket and result with its own types, so those cannot be strings here.
"""

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from sirtaki._exchange import exchange_in
from sirtaki.torch.distributed import _collectives
from sirtaki.torch.distributed._group import Group

_groups: "WeakKeyDictionary[dist.ProcessGroup, Group]" = WeakKeyDictionary()


def allreduce_hook(
    process_group: "dist.ProcessGroup | None", bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages DDP's gradients with Sirtaki: `model.register_comm_hook(None, allreduce_hook)`, from PyTorch 2.1 on.

    In place of None, give the model's process group if that is not the default one.
    """
    members = process_group or dist.distributed_c10d._get_default_group()
    if members not in _groups:
        store = dist.PrefixStore("hook", dist.distributed_c10d._world.pg_map[members][1])
        rank, size = members.rank(), members.size()
        origins = [] if members is dist.group.WORLD else dist.get_process_group_ranks(members)
        _groups[members] = Group("sirtaki", exchange_in(store, rank, size, store.timeout), rank, size, origins)
    gradients = [bucket.buffer()]
    average = dist.ReduceOp(dist.ReduceOp.AVG)
    work = _groups[members].submit("all_reduce", _collectives.all_reduce, (gradients[0], average), gradients, gradients)
    return work.get_future().then(lambda done: done.value()[0])
