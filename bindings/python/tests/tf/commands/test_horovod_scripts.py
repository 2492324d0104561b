"""Programs as Horovod's users have them, for whichever Keras `tf.keras` is."""

import re
import sys
from pathlib import Path

from test_tf_commands import HERE, output_of, started


def test_a_script_for_horovod_runs_under_horovodrun():
    command = [Path(sys.executable).with_name("horovodrun"), "-np", "2", sys.executable, HERE / "horovod_script.py"]
    with started(command) as job:
        lines = re.findall(r"(?:tape|fit) on rank \d: y = \S+x \+ -?\d+\.\d\d", output_of(job))
    assert sorted(lines) == [
        f"{title} on rank {rank}: y = 2.00x + 1.00" for title in ("fit", "tape") for rank in (0, 1)
    ]


def test_an_elastic_script_survives_rank_0_and_takes_in_its_successor(tmp_path):
    launcher = [Path(sys.executable).with_name("horovodrun"), "-np", "2", "--min-np", "1"]
    with started([*launcher, sys.executable, HERE / "elastic_keras_script.py", tmp_path / "died"]) as job:
        output = output_of(job)
    assert re.search(r"rank 0 of \d starts at batch 2 of epoch 0", output), output
    assert output.count("of 2 has the right weights") == 2, output
