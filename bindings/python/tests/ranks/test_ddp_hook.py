"""The way into DDP for a PyTorch that takes no back end of ours. `make test-wheel` runs this on 2.1 too."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import sirtaki.torch as hvd
from sirtaki.torch.distributed import _hook, allreduce_hook


def test_ddp_on_gloo_gets_the_gradients_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = hvd.broadcast_object((tmp_path / "store").as_uri())
    dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 2))
    model.register_comm_hook(None, allreduce_hook)
    alone, inputs = copy.deepcopy(model.module), torch.arange(3.0 * hvd.size()).view(-1, 3)
    model(inputs[hvd.rank()]).square().mean().backward()
    alone(inputs).square().mean().backward()
    torch.testing.assert_close([it.grad for it in model.parameters()], [it.grad for it in alone.parameters()])
    # As at the program's end, where an error would only be printed.
    _hook._groups.pop(dist.group.WORLD).close()
    dist.destroy_process_group()
