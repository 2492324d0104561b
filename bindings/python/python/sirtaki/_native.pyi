"""The compiled part. Tensors go in as DLPack capsules, which must be contiguous; an empty name makes no name."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar, final

from typing_extensions import TypeAlias

VERSION: str
HAS_MPI: bool
HAS_CUDA: bool

_T = TypeVar("_T")
# The op, the prescale, the postscale, and 0, 1 or 2 for no compression, f16 or bf16.
_Options: TypeAlias = tuple[int, float, float, int]
# Tensors, each with the number of its rows that came from each rank.
_Received: TypeAlias = list[tuple[Array, list[int]]]

def main(program: str, arguments: Sequence[str]) -> int: ...

@final
class Array:
    def capsule(self) -> Any: ...
    @property
    def is_bool_on_host(self) -> bool: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

@final
class Pending(Generic[_T]):
    def poll(self, seconds: float) -> bool: ...
    def wait(self) -> _T: ...

@final
class ProcessSet:
    def allreduce(self, name: str, capsules: Sequence[Any], stream: int, options: _Options) -> Pending[None]: ...
    def allreduce_at(
        self, name: str, owner: object, address: int, dtype: int, shape: tuple[int, ...], options: _Options
    ) -> Pending[None]:
        """Of contiguous elements in host memory, which `owner` keeps. `dtype` is 0 to 3: f32, f16, f64 or bf16."""

    def broadcast(self, name: str, capsules: Sequence[Any], stream: int, root: int) -> Pending[None]: ...
    def allgather(self, name: str, capsules: Sequence[Any], stream: int) -> Pending[_Received]: ...
    def reducescatter(
        self, name: str, capsules: Sequence[Any], stream: int, options: _Options
    ) -> Pending[list[Array]]: ...
    def alltoall(
        self, name: str, capsules: Sequence[Any], stream: int, splits: Sequence[int] | None
    ) -> Pending[_Received]: ...
    def barrier(self) -> Pending[None]: ...

@final
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    is_homogeneous: bool
    uses_mpi: bool
    def subset(self, ranks: Sequence[int]) -> World | None: ...
    def process_set(self, ranks: Sequence[int]) -> ProcessSet: ...
    def join(self) -> Pending[int]: ...
