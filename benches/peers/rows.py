"""The speed targets: which jobs each row compares, and what their ratios must be."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jobs import GENERATED, KIB, MIB, SIZES, WORKLOADS, Job, Layout, Times, typical

MPIS = ("openmpi4", "openmpi5", "mpich", "intelmpi")


@dataclass(frozen=True)
class Comparison:
    """In each case, how many times as fast `ours` is as the fastest of `rivals`, or for a cost how many times as slow.

    With no rivals, `ours` has measured that ratio itself.
    """

    title: str
    ours: list[Job]
    rivals: list[Job]
    mean: float | None = None  # the target for the geometric mean of the cases
    each: float | None = None  # the target for every case
    is_cost: bool = False
    factor: float = 1
    cases: tuple[str, str] | None = None  # only this one of ours, against that of the rivals

    def ratios(self, times: Times) -> dict[str, float]:
        rivals, ratios = [typical(times, job) for job in self.rivals], {}
        for job in self.ours:
            for case, ours in typical(times, job).items():
                own, other = self.cases or (case, case)
                theirs = [rival[other] for rival in rivals if other in rival] if rivals else [1.0]
                if theirs and case == own:
                    ratios[case] = self.factor * (ours / min(theirs) if self.is_cost else min(theirs) / ours)
        return ratios


@dataclass(frozen=True)
class Row:
    title: str
    comparisons: list[Comparison]
    note: str = ""
    unit: str = "Microseconds"

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(job for each in self.comparisons for job in each.ours + each.rivals))


def by(contenders: tuple[str, ...], *jobs: Job) -> list[Job]:
    """The same jobs, done by others."""
    return [replace(job, contender=contender) for job in jobs for contender in contenders]


def shaped(hosts: int, ranks_per_host: int = 1, size: int = 64 * MIB) -> Job:
    return Job("communicator", layout=Layout(hosts, ranks_per_host, "1gbit"), sizes=(size,), timed_rounds=3)


ONE_HOST = Job("communicator")
MODELS = [Job("coordinator", name) for name in WORKLOADS]
CROWDED = Job("communicator", layout=Layout(1, 8, cores=2), sizes=SIZES[:-1], timed_rounds=20)
TCP = Job("communicator", layout=Layout(2, 1, "unshaped"))
TWO_BY_TWO = shaped(2, 2, 16 * MIB)


def workloads() -> list[Comparison]:
    large = [job for job in MODELS if job.suite in ("resnet50", "maskrcnn")]
    return [
        Comparison("speed against the fastest MPI", MODELS, by(MPIS, *MODELS), mean=1.8, each=1.35),
        Comparison("time against one in-place pass", large, by(("pass",), *large), each=1.6, is_cost=True),
    ]


def tcp() -> list[Comparison]:
    return [
        Comparison("speed against the faster Open MPI", [TCP], by(("openmpi4", "openmpi5"), TCP), mean=1),
        Comparison("speed against gloo", [TCP], by(("gloo",), TCP), mean=5),
        Comparison("time against no encryption", [TCP], [replace(TCP, encryption="off")], is_cost=True),
    ]


def shaped_links(hosts: int) -> list[Comparison]:
    job, stream = shaped(hosts), by(("stream",), shaped(2))
    return [
        Comparison(f"{hosts} hosts: bus bandwidth / stream's", [job], stream, each=0.95, factor=job.layout.bus_factor),
        Comparison(
            f"{hosts} hosts: speed with f16 against without", [replace(job, compression="f16")], [job], each=1.8
        ),
    ]


def hierarchical() -> Comparison:
    ours, ring = replace(TWO_BY_TWO, algorithm="hierarchical"), replace(TWO_BY_TWO, algorithm="ring")
    return Comparison("speed against the flat ring", [ours], [ring], each=1.35)


def collective(op: str) -> Comparison:
    job = replace(ONE_HOST, op=op)
    return Comparison(f"{op}: speed against the fastest MPI", [job], by(MPIS, job), mean=1)


def cost_model(title: str, *jobs: Job) -> Comparison:
    # On one host the hierarchical schedule is the default, and with one rank on each host it is the ring.
    has_levels = jobs[0].layout.hosts > 1 and jobs[0].layout.ranks_per_host > 1
    algorithms = ["ring", "halving-doubling", *(["hierarchical"] if has_levels else [])]
    forced = [replace(job, algorithm=algorithm) for job in jobs for algorithm in algorithms]
    return Comparison(f"{title}: time against the best", list(jobs), forced, each=1.1, is_cost=True)


def connections() -> list[Comparison]:
    def on(hosts: int) -> list[Job]:
        # A size for each algorithm that the cost model may choose, and enough rounds for a small job to be seen.
        layout, sizes = Layout(hosts, 4, "unshaped"), (KIB, 256 * KIB, 8 * MIB)
        return [Job("coordinator", "connections", layout, sizes=sizes, timed_rounds=80 // hosts)]

    return [
        Comparison("16 processes against 4", on(4), on(1), is_cost=True),
        # The logarithm of the number of hosts doubles, where the number itself grows 4 times.
        Comparison("64 processes against 16", on(16), on(4), each=2, is_cost=True),
    ]


def tensors() -> Comparison:
    few, many = (Job("coordinator", suite, timed_rounds=5) for suite in GENERATED)
    return Comparison("time for 100,000 against 10,000", [many], [few], each=12, is_cost=True)


def shared(job: Job) -> Job:
    return replace(job, memory="shared")


def shared_tensors() -> list[Comparison]:
    short, long = replace(ONE_HOST, sizes=SIZES[:5]), replace(ONE_HOST, sizes=SIZES[5:])
    resnet = [job for job in MODELS if job.suite == "resnet50"]
    return [
        Comparison("from 1 MiB: speed against ordinary ones", [shared(long)], [long], mean=1.7),
        Comparison("from 1 MiB: time against a bare loop", [shared(long)], [Job("shared-sum")], 1.15, is_cost=True),
        Comparison("below 1 MiB: time against ordinary ones", [shared(short)], [short], each=1.05, is_cost=True),
        Comparison("ResNet-50: speed against the fastest MPI", [*map(shared, resnet)], by(MPIS, *resnet), each=2.6),
        Comparison(
            "ResNet-50: time against one pass", [*map(shared, resnet)], by(("pass",), *resnet), each=1.15, is_cost=True
        ),
        Comparison("models: speed against the fastest MPI", [*map(shared, MODELS)], by(MPIS, *MODELS), 2.5, 1.8),
    ]


def deepspeed() -> list[Comparison]:
    ours, theirs = Job("in-order"), [Job("deepspeed")]
    return [
        Comparison("speed against DeepSpeed", [ours], theirs, mean=3, each=1),
        Comparison("the same with shared tensors", [shared(ours)], theirs, mean=3, each=1),
    ]


def torch_distributed() -> list[Comparison]:
    calls, steps, recovery = (Job("backend-sirtaki", suite) for suite in ("collectives", "steps", "recovery"))
    remote, gloo = replace(calls, layout=TCP.layout), ("backend-gloo",)
    return [
        Comparison("collectives: speed against gloo", [calls], by(gloo, calls), mean=15, each=4),
        Comparison("DDP: speed against gloo", [steps], by(gloo, steps), each=1.4, cases=("ddp", "ddp")),
        Comparison("DDP: time against no exchange", [steps], [steps], each=1.2, is_cost=True, cases=("ddp", "alone")),
        Comparison("FSDP: speed against gloo", [steps], by(gloo, steps), each=2, cases=("fsdp", "fsdp")),
        Comparison("2 hosts: speed against gloo", [remote], by(gloo, remote), mean=2),
        Comparison("seconds from SIGKILL to a step", [recovery], [], each=0.5, is_cost=True, factor=1e-6),
        Comparison("the same: speed against torchrun's restart", [recovery], by(gloo, recovery)),
    ]


ROWS = {
    "sizes": Row(
        "One host, 2 ranks", [Comparison("speed against the fastest MPI", [ONE_HOST], by(MPIS, ONE_HOST), mean=2.5)]
    ),
    "workloads": Row("The model workloads through the coordinator", workloads()),
    "shared": Row("Shared tensors, 2 ranks", shared_tensors(), note="The MPIs have ordinary memory."),
    "deepspeed": Row("An in-order allreduce of a PyTorch tensor, 2 ranks", deepspeed()),
    "crowded": Row(
        "8 ranks on 2 cores, with the MPIs set to yield when idle",
        [Comparison("speed against the fastest MPI", [CROWDED], by(("openmpi4", "openmpi5", "intelmpi"), CROWDED), 3)],
        note="MPICH is left out: whatever its settings, its ch4 device spins through each time slice.",
    ),
    "tcp": Row("2 hosts over TCP", tcp()),
    "shaped": Row("2 and 4 hosts on links of 1 Gbit/s", shaped_links(2) + shaped_links(4)),
    "hierarchical": Row("2 hosts of 2 ranks on links of 1 Gbit/s", [hierarchical()]),
    "collectives": Row(
        "The other collectives", [collective(op) for op in ("broadcast", "allgather", "reducescatter", "alltoall")]
    ),
    "bf16": Row(
        "bf16 against f32 for the same elements",
        [Comparison("speed against f32", [replace(ONE_HOST, dtype="bf16")], [ONE_HOST], each=1)],
        note="The sizes are those of the elements as f32.",
    ),
    "cost-model": Row(
        "The cost model's choice against each forced algorithm",
        [
            cost_model("sizes", ONE_HOST),
            cost_model("workloads", *MODELS),
            cost_model("crowded", CROWDED),
            cost_model("tcp", TCP),
            cost_model("2 shaped hosts", shaped(2)),
            cost_model("4 shaped hosts", shaped(4)),
            cost_model("2 shaped hosts of 2", TWO_BY_TWO),
        ],
    ),
    "timeline": Row(
        "The cost of the timeline",
        [Comparison("time against none", [Job("on-gloos-torch", "timeline")], [], each=1.02, is_cost=True)],
        unit="Ratios",
    ),
    "connections": Row(
        "Up to 64 processes in 16 namespaces, with checked results",
        connections(),
        unit="The most TCP connections of any rank",
    ),
    "torch-distributed": Row("The back end for torch.distributed, 2 ranks", torch_distributed()),
    "tensors": Row("A step of many small tensors", [tensors()], note="The target is about 10; 12 allows for caches."),
}
