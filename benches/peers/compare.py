"""Runs Sirtaki and its peers in turn, several rounds, and prints the ratios of their medians.

    compare.py PEERS BINARIES [--rounds N] [--ranks N] [--suites sizes,resnet50] [--only NAME,NAME]

PEERS is the folder that `install` filled, and BINARIES holds release builds of `sirtaki` and `sirtaki-bench`, and
the Python package in `python/`. The suite `mlp` is a step of training, for the contenders that work on PyTorch.
Nothing else should run on the machine meanwhile.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKLOADS = {path.stem: path for path in sorted((HERE.parent / "workloads").glob("*.tsv"))}
TORCH_SCRIPT = str(HERE / "torch_allreduce.py")
RUN_SECONDS = 600

# Microseconds by contender and case, one for each round.
Times = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Contender:
    name: str
    family: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    workload_flag: tuple[str, ...] = ()

    def run(self, suite: str) -> dict[str, float]:
        workload = WORKLOADS.get(suite)
        command = [*self.command, *([*self.workload_flag, str(workload)] if workload else [])]
        if suite == "mlp":
            if TORCH_SCRIPT not in command:
                return {}
            command[command.index(TORCH_SCRIPT)] = str(HERE / "torch_training.py")
        done = subprocess.run(
            command, env=os.environ | self.variables, capture_output=True, text=True, timeout=RUN_SECONDS, check=False
        )
        rows = re.findall(r"(\w+)\t([\d.]+)$", done.stdout, re.MULTILINE)
        if done.returncode != 0 or not rows:
            sys.exit(f"{self.name} failed: {' '.join(command)}\n{done.stdout}{done.stderr}")
        return {workload.stem if workload else case: float(time) for case, time in rows}


def contenders(peers: Path, binaries: Path, ranks: int) -> list[Contender]:
    count = ["-np", str(ranks)]
    run = [f"{binaries}/sirtaki", "run", *count]
    ours = [*run, f"{binaries}/sirtaki-bench", "--format", "tsv", "--api"]
    open_mpi = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    intel = {"I_MPI_ROOT": f"{peers}/impi", "I_MPI_FABRICS": "shm", "PATH": f"{peers}/impi/bin:{os.environ['PATH']}"}
    script, package = TORCH_SCRIPT, {"PYTHONPATH": f"{binaries}/python"}
    mpich = [f"{peers}/hvd/bin/mpirun", *count]
    torchrun = [f"{peers}/torch/bin/torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    return [
        Contender("communicator", "Sirtaki", [*ours, "communicator"], workload_flag=("--workload",)),
        Contender("openmpi4", "MPI", ["mpirun.openmpi", "--oversubscribe", *count, f"{peers}/b_ompi4"], open_mpi),
        Contender(
            "openmpi5", "MPI", [f"{peers}/ompi5/bin/mpirun", "--oversubscribe", *count, f"{peers}/b_ompi5"], open_mpi
        ),
        Contender("coordinator", "Sirtaki", [*ours, "coordinator"], workload_flag=("--workload",)),
        Contender("mpich", "MPI", [*mpich, f"{peers}/b_mpich"]),
        Contender("intelmpi", "MPI", [f"{peers}/impi/bin/mpiexec.hydra", *count, f"{peers}/b_impi"], intel),
        Contender("horovod", "Horovod", [*mpich, f"{peers}/hvd/bin/python", script, "horovod.torch"]),
        Contender("on-horovods-torch", "Sirtaki", [*run, f"{peers}/hvd/bin/python", script, "sirtaki.torch"], package),
        Contender("gloo", "gloo", [*torchrun, script, "gloo"], {"GLOO_SOCKET_IFNAME": "lo"}),
        Contender("on-gloos-torch", "Sirtaki", [*run, f"{peers}/torch/bin/python", script, "sirtaki.torch"], package),
    ]


def print_table(title: str, columns: dict[str, dict[str, float]], digits: Callable[[float], int]) -> None:
    print(f"\n{title}\n\n| case | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for case in dict.fromkeys(case for column in columns.values() for case in column):
        cells = (f"{column[case]:,.{digits(column[case])}f}" if case in column else "" for column in columns.values())
        print(f"| {case} | {' | '.join(cells)} |")


def report(entrants: list[Contender], times: Times) -> None:
    def typical(contender: Contender, rounds: list[float]) -> float:
        # Horovod's spinning threads make its time vary several times over, so it is given its best round.
        return min(rounds) if contender.family == "Horovod" else statistics.median(rounds)

    medians = {it.name: {case: typical(it, rounds) for case, rounds in times[it.name].items()} for it in entrants}
    print_table("Microseconds (median round; Horovod's best)", medians, lambda value: 2 if value < 100 else 0)

    ratios: dict[str, dict[str, float]] = {}
    for ours in (it.name for it in entrants if it.family == "Sirtaki"):
        for family in dict.fromkeys(it.family for it in entrants if it.family != "Sirtaki"):
            rivals = [medians[it.name] for it in entrants if it.family == family]
            cases = [case for case in medians[ours] if case in rivals[0]]
            column = {case: min(rival[case] for rival in rivals) / medians[ours][case] for case in cases}
            for group, is_in in [("sizes", str.isdigit), ("workloads", WORKLOADS.__contains__)]:
                if members := [column[case] for case in cases if is_in(case)]:
                    column[f"{group}, geometric mean"] = statistics.geometric_mean(members)
            ratios[f"{ours} / {family}"] = column
    if ratios:
        print_table(
            "How many times as fast as the fastest of each family", ratios, lambda value: 2 if value < 10 else 0
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--suites", default="sizes,resnet50", help=f"any of sizes, mlp, {', '.join(WORKLOADS)}")
    parser.add_argument("--only", help="the contenders to run")
    options = parser.parse_args()

    everyone = {it.name: it for it in contenders(options.peers.resolve(), options.binaries.resolve(), options.ranks)}
    names, suites = options.only.split(",") if options.only else list(everyone), options.suites.split(",")
    for chosen, known in [(names, list(everyone)), (suites, ["sizes", "mlp", *WORKLOADS])]:
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")

    times: Times = defaultdict(lambda: defaultdict(list))
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for suite in suites:
            for name in names:
                for case, time in everyone[name].run(suite).items():
                    times[name][case].append(time)
    report([everyone[name] for name in names], times)


if __name__ == "__main__":
    main()
