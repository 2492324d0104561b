"""DDP on gloo with its gradients on Sirtaki, which is all that an older PyTorch allows."""

import copy

import torch
import torch.distributed as dist

import sirtaki
from sirtaki.torch.distributed import allreduce_hook


def test_the_hook_gives_the_gradients_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rank, size = sirtaki.rank(), sirtaki.size()
    store = sirtaki.broadcast_object(tmp_path / "store")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    try:
        alone = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1e-4)
        model.register_comm_hook(None, allreduce_hook)
        for inputs in torch.randn(3, 6, 4):
            model(inputs[rank::size]).mean().backward()
            alone(inputs).mean().backward()
        torch.testing.assert_close([it.grad for it in model.parameters()], [it.grad for it in alone.parameters()])
    finally:
        dist.destroy_process_group()
