"""From horovodrun's options to the flags of `sirtaki run`."""

from __future__ import annotations

import argparse
import os
import re
import sys

import sirtaki
from horovod.runner._flags import SETTINGS

# Horovod passes on all variables but those that describe this host, its session, or a place in a job.
_STAYS = re.compile(
    r"BASH_FUNC_.*|(OLD)?PWD|.*CUDA_VISIBLE_DEVICES|HOSTNAME|SSH_.*|SIRTAKI_.*|OMPI_.*|_|.*[^A-Za-z0-9_].*", re.DOTALL
)
_ELASTIC = ["host_discovery_script", "min_num_proc"]


def flags_for(options: argparse.Namespace) -> list[str]:
    if options.use_jsrun:
        raise ValueError("--jsrun is not supported; start the ranks with mpirun")
    is_elastic = any(getattr(options, name) is not None for name in _ELASTIC)
    if is_elastic and options.use_mpi:
        raise ValueError("an elastic job cannot use --mpi, since MPI does not survive the loss of a rank")
    if options.num_proc is None:
        raise ValueError("-np is required")
    # Kubeflow's older operators give mpirun its only way into the pods.
    wants_mpi = sirtaki.mpi_built() or "OMPI_MCA_plm_rsh_agent" in os.environ
    has_own_output = options.output_filename or options.timestamps
    uses_mpi = options.use_mpi or (wants_mpi and not options.use_gloo and not has_own_output and not is_elastic)

    values = {
        "np": options.num_proc,
        "hosts": options.hosts,
        "hostfile": options.hostfile,
        "interface": ",".join(options.network_interfaces or []) or None,
        "ssh-port": options.ssh_port,
        "ssh-identity": options.ssh_identity_file,
    }
    for_mpirun = " ".join(filter(None, [options.binding_args, options.mpi_args])) or None
    values.update({"mpi-args": for_mpirun} if uses_mpi else {"output-dir": options.output_filename})
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    flags += ["--mpi"] if uses_mpi else ["--like-horovod", *(["--timestamps"] if options.timestamps else [])]
    flags += _elastic_flags(options) if is_elastic else []
    if has_own_output if uses_mpi else for_mpirun:
        idle = (
            "--output-filename and timestamps have no effect with"
            if uses_mpi
            else "flags for mpirun have no effect without"
        )
        print(f"horovodrun: {idle} --mpi", file=sys.stderr)

    if options.hosts or options.hostfile or options.host_discovery_script:
        flags += [f"--env={name}" for name in sorted(os.environ) if not _STAYS.fullmatch(name)]
    return flags + [f"--env={name}={value}" for name, value in _variables(options).items()]


def _elastic_flags(options: argparse.Namespace) -> list[str]:
    timeout = options.elastic_timeout
    values = {
        "min-np": options.num_proc if options.min_num_proc is None else options.min_num_proc,
        "max-np": options.max_num_proc,
        "host-discovery-script": options.host_discovery_script,
        "slots": options.slots if options.host_discovery_script else None,
        "elastic-timeout": os.environ.get("HOROVOD_ELASTIC_TIMEOUT") or None if timeout is None else timeout,
        "reset-limit": options.reset_limit,
    }
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    if options.cooldown_range:
        shortest, longest = options.cooldown_range
        flags += ["--cooldown", str(shortest), str(longest)]
    return flags


def _variables(options: argparse.Namespace) -> dict[str, object]:
    variables: dict[str, object] = {"NCCL_IB_DISABLE": 1} if options.tcp else {}
    if options.use_gloo:
        variables["HOROVOD_CONTROLLER"] = "gloo"
    for setting in SETTINGS:
        value = getattr(options, setting.name)
        if value is None:
            continue
        if setting.variable == "FUSION_THRESHOLD":
            value = int(value * 2**20)
        elif setting.kind is bool:
            value = int(value != setting.variable.endswith("CHECK_DISABLE"))
        variables[f"HOROVOD_{setting.variable}"] = value
    return variables
