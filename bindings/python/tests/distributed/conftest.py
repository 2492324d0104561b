"""The ranks of these tests are forked, so whatever is imported here is imported once."""

import torch._dynamo  # noqa: F401 - DDP and the optimizers do.

import sirtaki.torch.distributed._backend  # noqa: F401
