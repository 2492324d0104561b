"""Sirtaki under `torch.distributed`. Its back end, `init_process_group("sirtaki")`, needs no import."""

from sirtaki.torch.distributed._hook import allreduce_hook

__all__ = ["allreduce_hook"]
