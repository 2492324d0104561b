"""Prints times and ratios as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator

from contenders import FAMILIES
from jobs import OTHER_SUITES, WORKLOADS, Job, Times, case_label, typical
from rows import Comparison, Row

# Numbers by column and case.
Columns = dict[str, dict[str, float]]


def time_text(value: float) -> str:
    return f"{value:,.{2 if value < 100 and value != int(value) else 0}f}"


def ratio_text(value: float) -> str:
    return f"{value:,.{3 if value < 2 else 2 if value < 20 else 0}f}"


def print_table(title: str, columns: Columns, ratios: Columns) -> None:
    cells = [(column, time_text) for column in columns.values()] + [(column, ratio_text) for column in ratios.values()]
    print(f"\n{title}\n\n| case | {' | '.join([*columns, *ratios])} |\n|---|{'--:|' * len(cells)}")
    for case in dict.fromkeys(case for column, _ in cells for case in column):
        texts = (text(column[case]) if case in column else "" for column, text in cells)
        print(f"| {case_label(case)} | {' | '.join(texts)} |")


def columns_of(jobs: list[Job], times: Times) -> Columns:
    """Jobs whose cases differ share a column."""
    names = ["dtype", "compression", "algorithm", "encryption", "memory"]
    names += ["layout"] if len({job.layout for job in jobs}) > 1 else []
    columns: Columns = {}
    for job in jobs:
        is_own_case = job.suite in ("sizes", *OTHER_SUITES, *WORKLOADS)
        name = job.described(*names) if is_own_case else job.described("suite", *names)
        columns.setdefault(name, {}).update(typical(times, job))
    return columns


def print_suites(jobs: list[Job], times: Times) -> None:
    """Each of Sirtaki's contenders against each family of peers, with no targets."""
    print_table("Microseconds (median round; Horovod's best)", columns_of(jobs, times), {})
    ratios: Columns = {}
    for ours in dict.fromkeys(job.contender for job in jobs if FAMILIES[job.contender] == "Sirtaki"):
        for family in dict.fromkeys(FAMILIES[job.contender] for job in jobs if FAMILIES[job.contender] != "Sirtaki"):
            rivals = [job for job in jobs if FAMILIES[job.contender] == family]
            column = Comparison(family, [job for job in jobs if job.contender == ours], rivals).ratios(times)
            for group, is_in in [("sizes", str.isdigit), ("workloads", WORKLOADS.__contains__)]:
                if members := [ratio for case, ratio in column.items() if is_in(case)]:
                    column[f"{group}, geometric mean"] = statistics.geometric_mean(members)
            ratios[f"{ours} / {family}"] = column
    if ratios:
        print_table("How many times as fast as the fastest of each family", {}, ratios)


def print_rows(rows: dict[str, Row], times: Times) -> None:
    for name, row in rows.items():
        print(f"\n## {name}: {row.title}" + (f"\n\n{row.note}" if row.note else ""))
        for comparison in row.comparisons:
            columns = columns_of(comparison.ours + comparison.rivals, times)
            print_table(f"{row.unit}; {comparison.title}", columns, {"ratio": comparison.ratios(times)})
    print("\n## Targets\n\n| Row | Ratio | Measured | Single rounds | Target | |\n|---|---|--:|--:|--:|---|")
    for name, row in rows.items():
        for comparison in row.comparisons:
            for line in verdicts(comparison, times):
                print(f"| {name} | {' | '.join(line)} |")


def verdicts(comparison: Comparison, times: Times) -> Iterator[list[str]]:
    ratios, jobs = comparison.ratios(times), comparison.ours + comparison.rivals
    if not ratios:
        yield [comparison.title, "", "", "", "**NOT MEASURED**"]
        return
    rounds = [times.get(str(job), []) for job in jobs]
    singles = [comparison.ratios({str(job): [one] for job, one in zip(jobs, each)}) for each in zip(*rounds)]

    def verdict(label: str, of: Callable[[list[float]], float], target: float | None) -> list[str]:
        value, spread = of(list(ratios.values())), sorted(of(list(single.values())) for single in singles)
        line = [label, ratio_text(value), f"{ratio_text(spread[0])} to {ratio_text(spread[-1])}" if spread[1:] else ""]
        if target is None:
            return [*line, "", ""]
        is_met = value <= target if comparison.is_cost else value >= target
        mark = "**INCOMPLETE**" if not all(rounds) else "met" if is_met else "**MISS**"
        return [*line, f"at {'most' if comparison.is_cost else 'least'} {target:g}", mark]

    if len(ratios) == 1:
        yield verdict(comparison.title, min, comparison.each or comparison.mean)
        return
    if comparison.mean:
        yield verdict(f"{comparison.title}, geometric mean", statistics.geometric_mean, comparison.mean)
    worst = max if comparison.is_cost else min
    case = worst(ratios, key=ratios.__getitem__)
    yield verdict(f"{comparison.title}, worst case ({case_label(case)})", worst, comparison.each)
