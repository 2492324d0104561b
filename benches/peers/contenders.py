"""The command that runs a job, for Sirtaki and for each peer."""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jobs import GENERATED, HERE, WORKLOADS, Job

# In the order in which they take turns, with their families.
FAMILIES = {
    "communicator": "Sirtaki",
    "openmpi4": "MPI",
    "openmpi5": "MPI",
    "coordinator": "Sirtaki",
    "mpich": "MPI",
    "intelmpi": "MPI",
    "horovod": "Horovod",
    "on-horovods-torch": "Sirtaki",
    "gloo": "gloo",
    "on-gloos-torch": "Sirtaki",
}
ON_PYTORCH = ("horovod", "on-horovods-torch", "gloo", "on-gloos-torch")
SMALL_TENSOR_LEN = 16


@dataclass(frozen=True)
class Commands:
    peers: Path
    binaries: Path
    scratch: Path

    def of(self, job: Job) -> list[str]:
        command, layout = self._launch(job), job.layout
        if job.suite == "connections":
            command = [sys.executable, f"{HERE}/connections.py", str(layout.ranks), *command]
        if layout.cores:
            command = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[: layout.cores])), *command]
        if layout.link:
            command = [f"{HERE}/network/hosts", str(layout.hosts), layout.link, *command]
        # The launcher looks for `sirtaki` on each host's path.
        return ["env", f"PATH={self.binaries}:{os.environ['PATH']}", *command]

    def _launch(self, job: Job) -> list[str]:
        peers, name, count = self.peers, job.contender, ["-np", str(job.layout.ranks)]
        mpich = [f"{peers}/hvd/bin/mpirun", *count]
        if name in ("communicator", "coordinator"):
            bench = [f"{self.binaries}/sirtaki-bench", "--format=tsv", f"--api={name}", *self._bench_flags(job)]
            return self._sirtaki_run(job) + bench
        if name in ("on-horovods-torch", "on-gloos-torch"):
            python = f"{peers}/{'hvd' if name == 'on-horovods-torch' else 'torch'}/bin/python"
            run = self._sirtaki_run(job, f"PYTHONPATH={self.binaries}/python")
            return [*run, python, *self._torch_script(job, "sirtaki.torch")]
        if name in ("in-order", "deepspeed"):
            variables = [f"PYTHONPATH={self.binaries}/python", f"PATH={peers}/torch/bin:{os.environ['PATH']}"]
            variables += ["DS_ACCELERATOR=cpu", f"LOCAL_SIZE={job.layout.ranks}", "GLOO_SOCKET_IFNAME=lo"]
            script = self._torch_script(job, name + "-shared" * (job.memory == "shared"))
            return [*self._sirtaki_run(job, *variables), f"{peers}/torch/bin/python", *script]
        if name == "shared-sum":
            return [f"{peers}/shared_sum"]
        if name == "openmpi4":
            return [*open_mpi("mpirun.openmpi", job), f"{peers}/b_ompi4", *self._mpi_flags(job)]
        if name == "openmpi5":
            return [*open_mpi(f"{peers}/ompi5/bin/mpirun", job), f"{peers}/b_ompi5", *self._mpi_flags(job)]
        if name == "pass":
            return [*open_mpi("mpirun.openmpi", job), f"{peers}/b_ompi4", "--op=pass", *self._workload(job)]
        if name == "mpich":
            return [*mpich, f"{peers}/b_mpich", *self._mpi_flags(job)]
        if name == "intelmpi":
            intel = [f"I_MPI_ROOT={peers}/impi", "I_MPI_FABRICS=shm", f"PATH={peers}/impi/bin:{os.environ['PATH']}"]
            intel += ["I_MPI_WAIT_MODE=1"] if job.layout.cores else []
            return ["env", *intel, "mpiexec.hydra", *count, f"{peers}/b_impi", *self._mpi_flags(job)]
        if name == "horovod":
            return [*mpich, f"{peers}/hvd/bin/python", *self._torch_script(job, "horovod.torch")]
        if name == "gloo" and job.layout.link:
            return [*self._sirtaki_run(job), f"{peers}/torch/bin/python", *self._torch_script(job, "gloo")]
        if name == "gloo":
            run = [f"{peers}/torch/bin/torchrun", "--master-addr=127.0.0.1", f"--nproc-per-node={job.layout.ranks}"]
            return ["env", "GLOO_SOCKET_IFNAME=lo", *run, *self._torch_script(job, "gloo")]
        if name.startswith("backend-"):
            return self._on_backend(job, name.removeprefix("backend-"))
        if name == "stream":
            script = [f"{HERE}/tcp_stream.py", "host0", str(job.sizes[0]), str(job.timed_rounds)]
            return [*self._sirtaki_run(job), sys.executable, *script]
        raise ValueError(f"no contender is called {name!r}")

    def _on_backend(self, job: Job, backend: str) -> list[str]:
        python, variables = f"{self.peers}/backend/bin/python", [f"PYTHONPATH={self.binaries}/python"]
        variables += [f"GLOO_SOCKET_IFNAME={'eth0' if job.layout.link else 'lo'}"]
        if job.suite != "recovery":
            return [*self._sirtaki_run(job, *variables), python, f"{HERE}/torch_distributed.py", backend, job.suite]
        script = [f"{HERE}/torch_recovery.py", backend, tempfile.mkdtemp(dir=self.scratch)]
        if backend == "sirtaki":
            run = [f"{self.binaries}/sirtaki", "run", "-np", "2", "--min-np=1", "--cooldown", "10ms", "10ms", python]
        else:
            run = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            run += ["--nproc-per-node=2", "--max-restarts=9"]
        return ["env", *variables, *run, *script]

    def _sirtaki_run(self, job: Job, *variables: str) -> list[str]:
        variables += (f"SIRTAKI_ALGORITHM={job.algorithm}", f"SIRTAKI_ENCRYPTION={job.encryption}")
        run = [f"{self.binaries}/sirtaki", "run", *placement(job)]
        return [*run, *(f"--env={variable}" for variable in variables), "--"]

    def _bench_flags(self, job: Job) -> list[str]:
        flags = [
            f"--dtype={job.dtype}",
            f"--compression={job.compression}",
            f"--memory={job.memory}",
            *shared_flags(job),
        ]
        return flags + [f"--workload={path}" for path in self._workload(job)]

    def _mpi_flags(self, job: Job) -> list[str]:
        return shared_flags(job) + self._workload(job)

    def _torch_script(self, job: Job, library: str) -> list[str]:
        if job.suite == "timeline":
            return [f"{HERE}/timeline_cost.py", str(WORKLOADS["resnet50"]), f"{self.scratch}/timeline.json"]
        return [f"{HERE}/torch_{'training' if job.suite == 'mlp' else 'allreduce'}.py", library, *self._workload(job)]

    def _workload(self, job: Job) -> list[str]:
        if job.suite in GENERATED:
            path = self.scratch / "generated.tsv"
            path.write_text("".join(f"tensor.{index}\t{SMALL_TENSOR_LEN}\n" for index in range(GENERATED[job.suite])))
            return [str(path)]
        return [str(WORKLOADS[job.suite])] if job.suite in WORKLOADS else []


def sizes_in_bytes(job: Job) -> list[int]:
    return [size // 2 if job.dtype == "bf16" else size for size in job.sizes]


def case_names(job: Job) -> dict[str, str]:
    """Ours for the cases that a program prints, where they differ."""
    sizes = {str(printed): str(size) for printed, size in zip(sizes_in_bytes(job), job.sizes)}
    return {"step": job.suite} if job.suite in WORKLOADS else sizes


def shared_flags(job: Job) -> list[str]:
    """Those that mean the same to sirtaki-bench and to mpi_allreduce.c."""
    flags = [f"--op={job.op}"]
    if job.suite in ("sizes", "connections"):
        flags.append(f"--sizes={','.join(map(str, sizes_in_bytes(job)))}")
    return flags + ([f"--rounds={job.timed_rounds}"] if job.timed_rounds else [])


def placement(job: Job) -> list[str]:
    layout = job.layout
    hosts = ",".join(f"host{index}:{layout.ranks_per_host}" for index in range(layout.hosts))
    return ["-np", str(layout.ranks), *(["-H", hosts] if layout.link else [])]


def open_mpi(mpirun: str, job: Job) -> list[str]:
    command = [mpirun, "--allow-run-as-root", "--oversubscribe", *placement(job)]
    if job.layout.cores:
        command += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    if job.layout.link:
        # Each host would bind its first rank to the same core.
        command += ["--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
    return command
