"""Runs Sirtaki and its peers in turn, several rounds, and prints the ratios of their medians beside the targets.

PEERS is the folder that `install` filled, and BINARIES holds release builds of `sirtaki` and `sirtaki-bench`, and
the Python package in `python/`. Rows with several hosts need root. Nothing else should run on the machine meanwhile.
The exit status is 1 if a run failed; a missed target is only marked.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import FAMILIES, ON_PYTORCH, Commands, case_names
from jobs import HERE, WORKLOADS, Job, Layout, Times
from report import print_rows, print_suites
from rows import ROWS


def run(job: Job, commands: Commands, seconds: int) -> dict[str, float] | None:
    command = ["timeout", "--verbose", "--foreground", "--kill-after=5", str(seconds), *commands.of(job)]
    # Files, because a pipe would stay open for as long as any stray rank lived.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        output.seek(0)
        errors.seek(0)
        printed = output.read()
        if status == 0 and (cases := re.findall(r"(\w+)\t([\d.]+)$", printed, re.MULTILINE)):
            return {case_names(job).get(case, case): float(value) for case, value in cases}
        print(f"{job} failed with status {status}: {shlex.join(command)}\n{printed}{errors.read()}", file=sys.stderr)
    return None


def measure(jobs: list[Job], commands: Commands, rounds: int, seconds: int, file: Path) -> list[Job]:
    """Keeps the times in `file` as they come. Returns the jobs that failed, which are not tried again."""
    # Jobs that are compared with each other run close together, in a new order each round, since a run's speed can
    # depend on the one before it.
    groups: dict[object, list[Job]] = {}
    for job in dict.fromkeys(jobs):
        groups.setdefault((job.layout, job.suite, job.op), []).append(job)
    times: Times = {}
    failed, order = [], random.Random(0)
    file.write_text(json.dumps(times))
    for number in range(1, rounds + 1):
        for job in (job for group in groups.values() for job in order.sample(group, len(group))):
            # A count is not noisy.
            if job in failed or (job.suite == "connections" and number > 1):
                continue
            start = time.monotonic()
            if cases := run(job, commands, seconds):
                times.setdefault(str(job), []).append(cases)
                file.write_text(json.dumps(times, indent=1))
                print(f"round {number} of {rounds}: {time.monotonic() - start:4.1f} s, {job}", file=sys.stderr)
            else:
                failed.append(job)
    return failed


def add_names(group: argparse._ArgumentGroup, flag: str, known: list[str], purpose: str) -> None:
    def parse(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    group.add_argument(flag, type=parse, metavar="NAME,NAME", help=f"{purpose}: any of {', '.join(known)}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, metavar="PEERS")
    parser.add_argument("binaries", type=Path, metavar="BINARIES")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--timeout", type=positive, default=180, metavar="SECONDS", help="for each run")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw bus bandwidth against size")
    times = parser.add_mutually_exclusive_group()
    times.add_argument("--save", type=Path, metavar="FILE.json", help="keep every round's times")
    times.add_argument("--load", type=Path, metavar="FILE.json", help="report on saved times, and run nothing")
    add_names(parser.add_argument_group("the targets"), "--rows", list(ROWS), "by default all")
    suites = parser.add_argument_group("a table without targets, instead of the rows unless --rows is given too")
    add_names(suites, "--suites", ["sizes", "mlp", *WORKLOADS], "by default sizes,resnet50; mlp is a training step")
    add_names(suites, "--only", list(FAMILIES), "the contenders to run")
    suites.add_argument("--ranks", type=positive, help="by default 2")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    has_suites = options.suites or options.only or options.ranks
    rows = {name: ROWS[name] for name in options.rows or ([] if has_suites else ROWS)}
    suite_jobs = [
        Job(name, suite, Layout(1, options.ranks or 2))
        for suite in (options.suites or ["sizes", "resnet50"] if has_suites else [])
        for name in options.only or FAMILIES
        if suite != "mlp" or name in ON_PYTORCH
    ]
    with tempfile.TemporaryDirectory() as scratch:
        commands = Commands(options.peers.resolve(), options.binaries.resolve(), Path(scratch))
        file, failed = options.load or options.save or commands.scratch / "times.json", []
        try:
            if not options.load:
                jobs = [job for row in rows.values() for job in row.jobs] + suite_jobs
                failed = measure(jobs, commands, options.rounds, options.timeout, file)
            times = json.loads(file.read_text())
        except (OSError, json.JSONDecodeError) as error:
            parser.error(f"{file}: {error}")
        if suite_jobs:
            print_suites(suite_jobs, times)
        if rows:
            print_rows(rows, times)
        if options.plot and subprocess.call(
            [commands.peers / "torch/bin/python", HERE / "plot.py", file, options.plot]
        ):
            sys.exit(1)
    if failed:
        sys.exit("\n".join(f"failed: {job}" for job in failed))


if __name__ == "__main__":
    main()
