"""Trains a small GPT on the bytes of a text, with plain `torch.distributed`. Only the back end's name is Sirtaki's.

sirtaki run -np 2 -- python gpt.py --parallel fsdp
"""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

WIDTH, HEAD_WIDTH, LAYERS, CONTEXT, BYTES = 128, 16, 3, 64, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        # Under tensor parallelism, a rank has only some of the heads.
        heads = [
            it(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for it in (self.query, self.key, self.value)
        ]
        attended = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))  # type: ignore[no-any-return]


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(BYTES, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(text) + self.places))  # type: ignore[no-any-return]


def spread(model: Gpt, way: str, device: torch.device) -> nn.Module:
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    if way == "fsdp":
        for module in *model.blocks, model:
            fully_shard(module, mesh=mesh)
        return model
    for block in model.blocks:
        columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(block, mesh, {**columns, "mix": RowwiseParallel(), "down": RowwiseParallel()})
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT on the bytes of a text.")
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "tensor"], default="ddp", help="(default: ddp)")
    parser.add_argument("--backend", default="sirtaki", help="(default: sirtaki)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="(default: Python's own help)")
    parser.add_argument("--steps", type=int, default=300, metavar="N", help="(default: 300)")
    parser.add_argument("--batch-size", type=int, default=24, metavar="N", help="on all ranks together (default: 24)")
    options = parser.parse_args()
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= CONTEXT:
        parser.error(f"the text must have more than {CONTEXT} bytes")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    divided, what = (WIDTH // HEAD_WIDTH, "heads") if options.parallel == "tensor" else (options.batch_size, "samples")
    if divided < 1 or divided % size:
        parser.error(f"{divided} {what} do not divide among {size} ranks")

    torch.manual_seed(0)
    model = spread(Gpt().to(device), options.parallel, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, foreach=False)
    order, start = torch.Generator().manual_seed(0), time.monotonic()
    for step in range(1, options.steps + 1):
        batch = windows[torch.randint(len(windows), (options.batch_size,), generator=order)].to(device).long()
        batch = batch if options.parallel == "tensor" else batch[rank::size]
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        if step % 50 == 0 or step == options.steps:
            dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {loss:.3f}, {step / (time.monotonic() - start):.1f} steps/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
