"""What PyTorch calls by itself. It stands outside the package, so that `import torch` loads nothing of that."""

from __future__ import annotations

import os
from typing import Any


def register(name: str = "sirtaki") -> None:
    """Makes Sirtaki the back end of this name. PyTorch calls it when a program first asks for "sirtaki"."""
    import torch.distributed as dist

    def create(options: object, _: object) -> Any:
        if not hasattr(dist, "BackendBase"):
            from torch import __version__

            raise RuntimeError(
                f"Sirtaki's back end needs PyTorch 2.16 or later, and this is {__version__}. Upgrade it, or keep gloo "
                "and give your DDP model sirtaki.torch.distributed.allreduce_hook."
            )
        from sirtaki.torch.distributed._backend import create

        return create(name, options)

    # It must not have gloo's `BackendType`, by which PyTorch's C++ takes a back end for an object of gloo's class.
    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])


def on_import() -> None:
    """PyTorch calls it at the end of `import torch`."""
    import torch.distributed as dist

    replaced = os.environ.get("SIRTAKI_REPLACE", "").strip().lower()
    if replaced not in ("", "gloo"):
        raise ValueError(f"SIRTAKI_REPLACE is {replaced!r}, and the only back end that Sirtaki can replace is gloo")
    if not dist.is_available():
        return
    if hasattr(dist, "BackendBase"):
        if replaced:
            register(replaced)
    elif replaced:
        raise ValueError("SIRTAKI_REPLACE needs PyTorch 2.16 or later")
    else:
        # It would only say that it knows no such back end.
        register()
