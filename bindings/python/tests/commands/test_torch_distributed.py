"""Whole programs on the back end for `torch.distributed`, which import nothing of Sirtaki."""

import re
from pathlib import Path

import pytest
from test_commands import run

HERE = Path(__file__).parent
NOTICE = "sirtaki: taking the place of gloo"
TORCHRUN = "torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1"


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [("sirtaki run -np 3 --replace gloo python", {}), (TORCHRUN, {"SIRTAKI_REPLACE": " Gloo"})],
)
def test_a_script_for_gloo_trains_on_sirtaki_and_says_so_once(launcher, variables, tmp_path):
    done = run(*launcher.split(), HERE / "ddp_script.py", SIRTAKI_TIMELINE=tmp_path / "trace.json", **variables)
    assert done.returncode == 0 and "trained as 1 of" in done.stdout and done.stderr.count(NOTICE) == 1, done
    assert "allreduce" in (tmp_path / "trace.json").read_text()


def test_accelerate_trainer_and_lightning_give_the_weights_of_one_process(tmp_path):
    done = run("sirtaki", "run", "-np", 2, "--replace", "gloo", "python", HERE / "frameworks_script.py", tmp_path)
    expected = sorted(2 * [f"right with_{way} on sirtaki" for way in ("accelerate", "trainer", "lightning")])
    assert (done.returncode, sorted(re.findall("right with.*", done.stdout))) == (0, expected), done


def test_spawned_ranks_start_one_group_after_another_by_any_method(tmp_path):
    (tmp_path / "spawn.py").write_text("""
import sys, torch, torch.distributed as dist

def main(rank, port):
    store = dist.TCPStore("127.0.0.1", port)
    for backend, how in [
        ("sirtaki", {"store": store}),
        ("sirtaki", {"store": store}),
        ("cpu:sirtaki,cuda:gloo", {"init_method": f"file://{sys.argv[1]}"}),
        ("gloo", {"store": store}),
    ]:
        dist.init_process_group(backend, rank=rank, world_size=2, **how)
        for group in None, dist.new_group(backend="sirtaki"):
            dist.all_reduce(total := torch.tensor(rank + 1), group=group)
            print(f"sum {total}\\n", end="")
        dist.destroy_process_group()

if __name__ == "__main__":
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(main, (store.port,), 2)
""")
    done = run("python", tmp_path / "spawn.py", tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert (done.returncode, done.stdout.count("sum 3")) == (0, 16), done


def test_a_job_that_torchrun_restarts_meets_again(tmp_path):
    (tmp_path / "restart.py").write_text("""
import os, time, torch, torch.distributed as dist
dist.init_process_group("sirtaki")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    time.sleep(0.5)
    {}["label"]
dist.all_reduce(total := torch.tensor(1), group=dist.new_group())
print(f"sum {total}\\n", end="")
""")
    done = run(*TORCHRUN.split(), "--max-restarts", 1, tmp_path / "restart.py")
    assert (done.returncode, done.stdout.count("sum 2")) == (0, 2), done


def test_an_exception_reaches_the_other_ranks_and_the_launcher():
    program = """
import torch.distributed as dist
dist.init_process_group("sirtaki")
dist.barrier(async_op=True)
if dist.get_rank() == 1: {}['label']
dist.barrier()
"""
    done = run("sirtaki", "run", "-np", 2, "python", "-c", program)
    assert re.search(r"DistBackendError: .* rank 1 .* has failed with KeyError: 'label'", done.stderr), done
    assert done.stderr.endswith("KeyError: 'label'\nsirtaki: rank 1 exited with status 1\n"), done


def test_importing_pytorch_loads_nothing_of_sirtaki_and_a_wrong_setting_or_version_is_an_error():
    program = """
import os, sys, pytest, torch.distributed as dist, _sirtaki_plugin
assert not [name for name in sys.modules if name.startswith("sirtaki")] and "sirtaki" not in dist.Backend.backend_list
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
assert isinstance(dist.group.WORLD._get_backend(dist.distributed_c10d.torch.device("cpu")), dist.ProcessGroupGloo)
del dist.BackendBase
_sirtaki_plugin.on_import()
with pytest.raises(RuntimeError, match="needs PyTorch 2.16 or later.*allreduce_hook"):
    dist.new_group(backend="sirtaki")
os.environ["SIRTAKI_REPLACE"] = "nccl"
with pytest.raises(ValueError, match="SIRTAKI_REPLACE is 'nccl'"):
    _sirtaki_plugin.on_import()
"""
    done = run("python", "-c", program, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done


def test_a_newcomer_to_ddp_agrees_on_frozen_parameters_buffers_and_powersgd(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, time, torch, torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from sirtaki.torch import elastic

@elastic.run
def train(state):
    while state.step < 12:
        while dist.get_world_size() < 2:
            time.sleep(0.05)
            state.check_host_updates()
        module[0].requires_grad_(not 3 <= state.step <= 6)
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.randn(4, 16))
        state.step += 1
        state.commit()
        if (state.step, dist.get_rank()) == (5, 1):
            os._exit(1)
    dist.all_gather_object(weights := [None] * 2, list(module.parameters()))
    torch.testing.assert_close(*weights)
    print("the same weights")

torch.manual_seed(os.getpid())
module = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16))
optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
dist.init_process_group("sirtaki")
model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
train(elastic.TorchState(model, optimizer, step=0))
""")
    done = run("sirtaki", "run", "-np", 2, "--min-np", 1, "python", tmp_path / "train.py")
    assert (done.returncode, done.stdout.count("the same weights")) == (0, 2), done


def test_ddp_goes_on_in_the_same_process_through_losses_and_arrivals(tmp_path):
    done = run("sirtaki", "run", "-np", 2, "--min-np", 1, "python", HERE / "elastic_ddp_script.py", tmp_path)
    assert done.returncode == 0 and done.stdout.count("right weights") == 2 and "Traceback" not in done.stderr, done
    survivor = re.findall(r"process (\d+) starts at step 2 as one of 1", done.stdout)[0]
    assert f"process {survivor} has the right weights" in done.stdout, done
    assert f"process {survivor} starts at step 10 as one of 1" in done.stdout, done
