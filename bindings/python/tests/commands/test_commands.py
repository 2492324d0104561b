"""Python programs under each launcher, horovodrun's flags, and `horovod.run`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import horovod
import sirtaki
from sirtaki._settings import translate

BIN = Path(sys.executable).parent
SUM = "import sirtaki as s; s.init(); print(f'sum {s.allreduce(s.rank() + 1, op=s.Sum)}\\n', end='')"


def run(*words, **variables):
    environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **variables}
    return subprocess.run(
        list(map(str, words)), env=environment, capture_output=True, text=True, timeout=120, check=False
    )


def horovodrun(flags, program, **variables):
    return run("horovodrun", *flags.split(), "python", "-c", program, **variables)


@pytest.mark.parametrize(
    "launcher",
    [
        "sirtaki run -np 3",
        "python -m sirtaki run -np 3",
        "horovodrun -np 3",
        "horovodrun -np 3 --gloo -H localhost:2,127.0.0.1:1",
        "horovodrun -np 3 --mpi --binding-args=--oversubscribe",
        "mpirun.openmpi -np 3",
        "sirtaki run -np 1 sirtaki run -np 3 --mpi --mpirun mpirun.openmpi",
        "torchrun --nproc-per-node 3 --standalone --local-addr 127.0.0.1 --no-python",
    ],
)
def test_every_launcher_starts_a_job(launcher):
    done = run(*launcher.split(), "python", "-c", SUM, *(["--log", "-np"] if "horovod" in launcher else []))
    assert (done.returncode, done.stdout.count("sum 6")) == (0, 3), done


@pytest.mark.parametrize("first", ["import mpi4py.MPI", "sirtaki.init(); sirtaki.shutdown()"])
def test_it_works_beside_mpi4py(first):
    program = f"""
import sirtaki
{first}
from mpi4py.MPI import COMM_WORLD as world
part = sirtaki.ProcessSet(world.Split(world.rank % 2))
sirtaki.init(world, [part])
assert sirtaki.mpi_built() and sirtaki.mpi_enabled() and sirtaki.mpi_threads_supported()
handle = sirtaki.allreduce_async(world.rank, op=sirtaki.Sum, process_set=part)
assert (world.allreduce(1), sirtaki.synchronize(handle)) == (3, [2, 1, 2][world.rank])
sirtaki.shutdown()
sirtaki.init(part.mpi_comm)
print(f"size {{sirtaki.size()}}\\n", end="")
"""
    done = run("mpirun.openmpi", "-np", 3, "python", "-c", program, SIRTAKI_TRANSPORT="mpi", MPI4PY_MPIABI="openmpi")
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["size 1", "size 2", "size 2"]), done


def test_ranks_get_horovods_variables_and_its_output(tmp_path):
    (tmp_path / "hosts").write_bytes(b"# two\r\nlocalhost slots=2\r\n\r\n127.0.0.1 slots=4\r\n")
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME"]
    program = f"import os; print(*[os.environ['HOROVOD_' + name] for name in {names}])"
    done = horovodrun(f"-np 3 -hostfile {tmp_path}/hosts --output-filename {tmp_path}", program)
    expected = ["0 3 0 2 0 2 localhost", "1 3 1 2 0 1 localhost", "2 3 0 1 1 2 127.0.0.1"]
    assert sorted(done.stdout.splitlines()) == [f"[{rank}]<stdout>:{line}" for rank, line in enumerate(expected)]
    assert (tmp_path / "rank.2/stdout").read_text() == expected[2] + "\n"


def test_flags_win_over_the_config_file_and_idle_ones_draw_one_notice(tmp_path):
    config = """controller: gloo
params: {fusion_threshold_mb: 32, cycle_time_ms: 10, hierarchical_allreduce: true}
autotune: {enabled: true, log_file: }
stall_check: {enabled: false}
"""
    (tmp_path / "config").write_bytes(("\ufeff" + config.replace("\n", "\r\n")).encode())
    program = f"{SUM}; s.shutdown(); s.init(); import os; print(s._settings.translate(os.environ))"
    done = horovodrun(f"-np 2 --config-file {tmp_path}/config --fusion-threshold-mb 0.5 --cache-capacity 0", program)
    for setting in ["FUSION_BYTES': '524288", "ALGORITHM': 'hierarchical", "STALL_WARNING': '365d"]:
        assert done.stdout.count(setting) == 2, done
    assert done.stderr.count("no effect") == 1
    assert "HOROVOD_AUTOTUNE, HOROVOD_CACHE_CAPACITY, HOROVOD_CYCLE_TIME\n" in done.stderr


def test_sirtakis_own_variables_win():
    theirs = {"HOROVOD_FUSION_THRESHOLD": "0", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0", "HOROVOD_GLOO_IFACE": "Eth0"}
    assert translate(theirs) == {"SIRTAKI_FUSION_BYTES": "0", "SIRTAKI_INTERFACE": "Eth0"}
    assert translate({**theirs, "SIRTAKI_FUSION_BYTES": "1MiB"}) == {"SIRTAKI_INTERFACE": "Eth0"}


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("", "", "-np is required"),
        ("-np 1 --min-np 1 --mpi", "", "an elastic job cannot use --mpi"),
        ("-np 1 --host localhost", "", "--host could be --hosts, --hostfile, --host-discovery-script"),
        ("-np 2 -H localhost:1", "", "the hosts have 1 slots"),
        ("-np 1", "params: {cycle_time: 1}", "there is no setting params.cycle_time"),
        ("-np 1", "params: {cache_capacity: many}", "params.cache_capacity is 'many'"),
        ("-np 1", "params: [", "line 1"),
        pytest.param("-np 1", "#" * (2 << 20), "limit of 1 MiB", id="large"),
    ],
)
def test_bad_flags_name_the_cause(tmp_path, flags, config, cause):
    (tmp_path / "config").write_text(config)
    done = horovodrun(f"{flags} --config-file {tmp_path}/config", "pass")
    assert done.returncode != 0 and cause in done.stderr and "Traceback" not in done.stderr, done


def test_flags_may_be_abbreviated_and_the_commands_stay_as_they_are():
    script = ["--host-disc", "echo localhost", "--slots", 3, "--network-int=lo", "-p22", "--no-stall", "--verb"]
    flags = "--num-p 1 --blacklist 2 9 --min-n 1 --max 1"
    done = run("horovodrun", *script, *flags.split(), "echo", "--slots", "--log")
    assert (done.returncode, done.stdout) == (0, "[0]<stdout>:--slots --log\n"), done
    for flag in ["--interface=lo", "--ssh-port=22", "--min-np=1 --max-np=1", "--slots=3 --cooldown 2 9", "DISABLE=1"]:
        assert flag in done.stderr, done


def test_version_and_build():
    assert run("horovodrun", "-v").stdout == "0.28.1\n"
    assert "[X] PyTorch" in run("horovodrun", "--check-build").stdout


@pytest.mark.parametrize("controller", ["use_gloo", "use_mpi"])
def test_run_returns_the_results_by_rank(controller, capsys):
    def work(size, *, times):
        sirtaki.init()
        print("no end of line", end="")
        return bytes([sirtaki.rank()]) * size * times

    results = horovod.run(work, (300_000,), {"times": 2}, np=3, **{controller: True})
    assert results == [bytes([rank]) * 600_000 for rank in range(3)]
    assert capsys.readouterr().out.count("no end of line") == 3
    with pytest.raises(RuntimeError, match="failed"):
        horovod.run(lambda: 1 / 0, num_proc=2, **{controller: True})


def test_elastic_flags_reach_the_launcher():
    script = ["--host-discovery-script", "echo localhost", "--slots-per-host", 3, "--network-interface", "lo"]
    flags = "-np 2 --min-np 1 --max-np 2 --reset-limit 0 --blacklist-cooldown-range 2 9 --verbose"
    show = "echo $HOROVOD_ELASTIC $HOROVOD_HOSTNAME $HOROVOD_RANK/$HOROVOD_SIZE"
    show += " $HOROVOD_LOCAL_RANK/$HOROVOD_LOCAL_SIZE $HOROVOD_CROSS_RANK/$HOROVOD_CROSS_SIZE"
    done = run("horovodrun", *script, *flags.split(), "sh", "-c", show, HOROVOD_ELASTIC_TIMEOUT="77")
    assert sorted(done.stdout.splitlines()) == [f"[{it}]<stdout>:1 localhost {it}/2 {it}/2 0/1" for it in (0, 1)], done
    assert done.returncode == 0 and "--slots=3 --elastic-timeout=77 --reset-limit=0 --cooldown 2 9" in done.stderr


def test_an_elastic_run_returns_the_results_of_the_last_generation():
    def work(size):
        sirtaki.init()
        return sirtaki.rank(), sirtaki.allreduce(1, op=sirtaki.Sum), bytes(size)

    assert horovod.run(work, (300_000,), num_proc=2, min_num_proc=2) == [(rank, 2, bytes(300_000)) for rank in range(2)]
    with pytest.raises(RuntimeError, match="failed"):
        horovod.run(lambda: 1 / 0, num_proc=1, min_num_proc=1)


def test_a_dead_rank_is_another_error_than_a_mismatch():
    program = """
import os, sirtaki
sirtaki.init()
sirtaki.barrier()
if sirtaki.allreduce(0) + sirtaki.rank() == 1:
    os.kill(os.getpid(), 9)
sirtaki.barrier()
"""
    done = run("sirtaki", "run", "-np", 2, "python", "-c", program)
    assert "sirtaki.errors.PeerLostError" in done.stderr and "rank 1" in done.stderr, done


def test_ctrl_c_ends_the_wait_for_the_other_ranks():
    program = """
import os, signal, sirtaki, threading
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
sirtaki.init()
"""
    meeting = {"SIRTAKI_RENDEZVOUS": "127.0.0.1:0", "SIRTAKI_TOKEN": "secret"}
    done = run("python", "-c", program, SIRTAKI_RANK="0", SIRTAKI_SIZE="2", **meeting)
    assert done.returncode == -signal.SIGINT and "KeyboardInterrupt" in done.stderr, done
