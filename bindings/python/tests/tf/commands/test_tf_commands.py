"""Whole programs, started as their users start them."""

import contextlib
import gzip
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
EXAMPLE = HERE.parents[4] / "examples/python/fashion_mnist_keras.py"
DEADLINE_SECONDS = 240


@contextlib.contextmanager
def started(command, **variables):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process):
    output, errors = process.communicate(timeout=DEADLINE_SECONDS)
    assert process.returncode == 0, f"{output}\n{errors}"
    return output


@contextlib.contextmanager
def reserved_port():
    """A bound socket keeps the port from other tests, and still lets a listener with SO_REUSEADDR have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def write_data(folder):
    """A class is a bright row. Each rank trains on half of the classes, and is tested on the other half."""
    for split, labels in [("train", np.arange(200) % 10), ("t10k", np.arange(1, 21) % 10)]:
        images = np.zeros((len(labels), 28, 28))
        images[np.arange(len(labels)), labels] = 255
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def test_workers_with_only_tf_config_train_together(tmp_path):
    write_data(tmp_path)
    command = [sys.executable, EXAMPLE, "--epochs", "3", "--steps", "8", "--batch-size", "20", "--data", tmp_path]
    with reserved_port() as port, reserved_port() as second_port, contextlib.ExitStack() as stack:
        cluster = {"worker": [f"127.0.0.1:{port - 1}", f"127.0.0.1:{second_port}"]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
        workers = [stack.enter_context(started(command, TF_CONFIG=it, SIRTAKI_TOKEN="of this test")) for it in configs]
        first, second = map(output_of, workers)
    assert first.splitlines()[-1] == "test accuracy: 100.0%"
    assert second == ""
