"""Trains the Fashion-MNIST MLP (784-256-128-10, SGD 0.05 with momentum 0.9, 128 samples a step on all ranks together).

    mpirun -np 2 python torch_training.py horovod.torch
    torchrun --nproc-per-node 2 torch_training.py gloo

The argument is `gloo`, for DistributedDataParallel, or the name of any module with Horovod's PyTorch interface.
Prints "mlp<TAB>microseconds", the mean step of the second of two epochs on Debian's copy of the data set.
"""

import gzip
import importlib
import sys
import time
from pathlib import Path

import torch
from torch import nn

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128


def read(name: str, header_bytes: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(gzip.decompress((DATA / name).read_bytes())), dtype=torch.uint8)[header_bytes:]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 784) / 255
    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    model: nn.Module = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if sys.argv[1] == "gloo":
        torch.distributed.init_process_group("gloo")
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        model = nn.parallel.DistributedDataParallel(model)
    else:
        hvd = importlib.import_module(sys.argv[1])
        hvd.init()
        rank, size = hvd.rank(), hvd.size()
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    for _ in range(2):
        batches = torch.split(torch.randperm(len(labels)), BATCH)[:-1]
        start = time.perf_counter()
        for batch in batches:
            own = batch[rank::size]
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[own]), labels[own]))
            optimizer.step()
        seconds = time.perf_counter() - start
    with torch.no_grad():
        if (model(images[:5000]).argmax(1) == labels[:5000]).float().mean() < 0.8:
            sys.exit("the model has not learned")
    if rank == 0:
        print(f"mlp\t{seconds / len(batches) * 1e6:.2f}", flush=True)
    # Otherwise gloo sometimes aborts when the process exits.
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
