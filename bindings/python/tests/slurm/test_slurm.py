"""Jobs under a real Slurm of two nodes, a and b. `make test-slurm` runs these, as root."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TOKEN = "SIRTAKI_TOKEN=secret"
ON_A = f"{TOKEN} SIRTAKI_RENDEZVOUS=a:29400"
TORCHRUN = "torchrun --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_PROCID --master-addr a --no-python"


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    """Runs a line of shell on the login host, where the command `places` is `places.py`."""
    folder, programs = tmp_path_factory.mktemp("slurm"), Path(sys.executable).parent
    (folder / "places").write_text(f'#!/bin/sh\nexec python "{HERE.parent}/commands/places.py" "$@"\n')
    (folder / "places").chmod(0o755)
    path = f"{folder}:{programs}:{os.environ['PATH']}:/usr/sbin"
    variables = dict(os.environ, PATH=path, HOME=str(folder), SHELL="/bin/sh", SLURM_CONF=str(folder / "slurm.conf"))
    private = ["--net", "--mount", "--uts"]
    start = ["unshare", *private, "--pid", "--fork", "--kill-child", "--mount-proc", "bash", HERE / "nodes.sh", folder]

    def run(line, typed=""):
        enter = ["nsenter", f"--target={init.pid}", *private, f"--pid=/proc/{init.pid}/ns/pid_for_children"]
        words = [*enter, f"--wd={folder}", "timeout", "--kill-after=10", "240", "sh", "-c", line]
        return subprocess.run(
            words, env=variables, input=typed, capture_output=True, text=True, timeout=300, check=False
        )

    with subprocess.Popen(start, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as init:
        assert init.stdout.readline() == "ready\n"
        yield run


def assert_jobs(done, sizes):
    expected = sorted(f"<{rank}/{size}>" for size in sizes for rank in range(size))
    assert (done.returncode, sorted(re.findall(r"<\d+/\d+>", done.stdout))) == (0, expected), done


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("srun -N1 -n2 places", [2]),
        (f"{TOKEN} srun -N2 -n3 places", [3]),
        ("sbatch --wait -N2 -n4 -o alone --wrap places && cat alone", [1]),
        (f"{TOKEN} sbatch --wait -N2 -n2 -o step --wrap 'srun places' && cat step", [2]),
        # Copied and stale variables.
        ("srun -N1 -n2 sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS places; exit'", [2]),
        (f"{TOKEN} srun -N2 sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec places'", [2]),
        (f"{TOKEN} RANK=0 WORLD_SIZE=2 srun -N2 places", [2]),
        # Launchers inside a step.
        ("srun -n1 places 2 --torch", [2]),
        (f"{TOKEN} srun -N2 places 2 --master a", [4]),
        ("srun -N2 places 2", [2, 2]),
        ("srun -N1 -n2 places 2", [2, 2]),
        (f"{TOKEN} srun -N2 sh -c '{TORCHRUN} places'", [4]),
        ("srun -N2 sirtaki run -np 2 places", [2, 2]),
        (f"{ON_A} srun -N2 sh -c 'sirtaki run -np 4 --part $SLURM_PROCID/2 places'", [4]),
        ("srun -n1 -c2 mpirun.openmpi -np 2 places", [2]),
        # And inside an allocation, where mpirun has srun start its daemons.
        ("salloc -N2 sirtaki run -np 2 places", [2]),
        (f"{ON_A} salloc -N2 --ntasks-per-node 2 mpirun.openmpi places", [4]),
    ],
)
def test_the_innermost_launcher_makes_the_job(login, line, sizes):
    assert_jobs(login(line), sizes)


@pytest.mark.parametrize(
    ("line", "typed", "sizes"),
    [
        ("srun -N2 -n4 --pty bash", "places", [1]),
        ("srun -N2 -n4 --job-name debug --mpi pmi2 --pty bash -i", "sh -c 'places; exit'", [1]),
        ("srun -n4 --pty bash", "sirtaki run -np 2 places", [2]),
        ("srun -N1 -n2 --pty bash", "srun --overlap places", [2]),
        ("srun -n4 --job-name debug --pty bash", "SLURM_OVERLAP=1 mpirun.mpich -np 1 places", [1]),
        ("srun -n4 --pty bash", "sbatch --wait -o inner --wrap 'exec places' && cat inner", [1]),
        ("salloc -N1 -n2", "places && srun places", [1, 2]),
    ],
)
def test_a_program_that_is_typed_runs_alone_unless_a_launcher_is_typed_too(login, line, typed, sizes):
    assert_jobs(login(f"script -qec '{line}' /dev/null", f"{typed}; exit\n"), sizes)


def test_all_tasks_run_the_command_of_a_step_with_a_terminal(login):
    done = login("""script -qec "srun -N1 -n2 --pty bash -c 'places >>pty; exit'" /dev/null && cat pty""")
    assert_jobs(done, [2])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("srun -N2 places", "Slurm started 2 ranks that may be on several hosts; set SIRTAKI_TOKEN"),
        ("RANK=0 WORLD_SIZE=8 srun -n2 places", "unset the variables that are stale"),
    ],
)
def test_all_tasks_say_what_to_set(login, line, cause):
    done = login(line)
    assert done.returncode != 0 and done.stderr.count(cause) == 2, done


def test_a_script_for_gloo_trains_on_sirtaki_across_nodes(login):
    place = "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 GROUP_RANK=$SLURM_NODEID"
    script = f"{place} python {HERE.parent}/commands/ddp_script.py"
    done = login(f"SIRTAKI_REPLACE=gloo MASTER_ADDR=a MASTER_PORT=29500 srun -N2 sh -c '{script}'")
    assert (done.returncode, done.stdout.count("trained as"), done.stderr.count("the place of gloo")) == (0, 2, 1), done
