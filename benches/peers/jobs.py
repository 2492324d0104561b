"""What one run measures, and the times that runs have given."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, fields
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKLOADS = {path.stem: path for path in sorted((HERE.parent / "workloads").glob("*.tsv"))}
# Workloads of this many small tensors, made when they are needed.
GENERATED = {"10,000 tensors": 10_000, "100,000 tensors": 100_000}
OTHER_SUITES = ("mlp", "connections", "timeline", "collectives", "steps", "recovery")
KIB, MIB = 1 << 10, 1 << 20
SIZES = tuple(KIB << 2 * step for step in range(9))

# By the name of the job, each round's microseconds by case.
Times = dict[str, list[dict[str, float]]]


@dataclass(frozen=True)
class Layout:
    """Where the ranks run. With no `link` they are plain processes, and otherwise each host is a network namespace."""

    hosts: int = 1
    ranks_per_host: int = 2
    link: str | None = None  # `unshaped`, or a rate as tc writes it
    cores: int | None = None  # fewer than the ranks, so MPIs are set to yield

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host

    @property
    def bus_factor(self) -> float:
        """How many times over each rank sends its buffer in an allreduce."""
        return 2 * (self.ranks - 1) / self.ranks

    def __str__(self) -> str:
        if self.link:
            return f"{self.hosts} x {self.ranks_per_host} ranks, {self.link}"
        return f"{self.ranks} ranks" + (f" on {self.cores} cores" if self.cores else "")


@dataclass(frozen=True)
class Job:
    """One run of one program. Equal jobs are run once in each round, however many rows need them."""

    contender: str
    suite: str = "sizes"  # or a workload, or one of OTHER_SUITES
    layout: Layout = Layout()
    op: str = "allreduce"
    sizes: tuple[int, ...] = SIZES  # in bytes of f32, whatever the type
    timed_rounds: int | None = None
    # These are Sirtaki's alone.
    dtype: str = "f32"
    compression: str = "none"
    algorithm: str = "auto"
    encryption: str = "on"
    memory: str = "heap"

    def described(self, *names: str) -> str:
        """The contender, and those of the named fields that do not have their defaults."""
        plain = Job(self.contender)
        changed = (name for name in names if getattr(self, name) != getattr(plain, name))
        return " ".join([self.contender, *(f"{name}={getattr(self, name)}" for name in changed)])

    def __str__(self) -> str:
        return self.described(*(field.name for field in fields(self)))


def typical(times: Times, job: Job) -> dict[str, float]:
    """The median round of each case. Horovod's spinning threads make it vary several times over, so it gets its best."""
    rounds = times.get(str(job), [])
    pick = min if job.contender == "horovod" else statistics.median
    return {case: pick([each[case] for each in rounds]) for first in rounds[:1] for case in first}


def case_label(case: str) -> str:
    if not case.isdigit():
        return case
    return f"{int(case) // MIB} MiB" if int(case) >= MIB else f"{int(case) // KIB} KiB"
