"""Runs and imports the programs of examples/python, and reads what they wrote."""

from __future__ import annotations

import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[4]
EXAMPLES = REPOSITORY / "examples/python"
RANKS = 2
DEADLINE_SECONDS = 300


def module(name: str) -> Any:
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    return importlib.import_module(name)


def run(script: str, *arguments: object, flags: Sequence[str] = ()) -> str:
    """The output of a job that succeeded."""
    launcher = Path(sys.executable).with_name("sirtaki")
    command = [launcher, "run", "-np", RANKS, *flags, "--", sys.executable, EXAMPLES / script, *arguments]
    # A host may have fewer GPUs than the job has ranks.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=environment, text=True, start_new_session=True, **pipes) as job:
        try:
            output, errors = job.communicate(timeout=DEADLINE_SECONDS)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert job.returncode == 0, f"{output}\n{errors}"
    return str(output)


def summaries(folder: Path) -> dict[str, dict[int, float]]:
    """Each tag's values by step, as TensorBoard would show them."""
    # Imported here, so that the tests of the data readers need no TensorBoard.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: {it.step: it.value for it in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
