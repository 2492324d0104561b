"""Reading and downloading Fashion-MNIST, and training on it with PyTorch."""

from __future__ import annotations

import functools
import gzip
import hashlib
import http.server
import re
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import example_jobs
import numpy as np
import pytest

data = example_jobs.module("fashion_mnist_data")
IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def idx(array: Any) -> bytes:
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + bytes(array.astype(np.uint8))


def split(count: int) -> list[Any]:
    """Noise, with two bright rows whose place is the label."""
    random = np.random.default_rng(count)
    images, labels = random.integers(0, 32, (count, 28, 28)), np.arange(count) % 10
    images[np.arange(count), 2 * labels] = images[np.arange(count), 2 * labels + 1] = 255
    return [images, labels]


ARRAYS = [*split(660), *split(25)]
# A model that has learned the rule gets all right but these two.
ARRAYS[3][[3, 24]] = 9


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    (tmp_path / "data").mkdir()
    for name, array in zip(data.FILES, ARRAYS):
        (tmp_path / "data" / name).write_bytes(gzip.compress(idx(array)))
    return tmp_path / "data"


@pytest.fixture
def cache(folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """Where a host without Debian's copy downloads to, from a site on loopback that serves `folder`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hashes = {name: hashlib.sha256(idx(array)).hexdigest() for name, array in zip(data.FILES, ARRAYS)}
        monkeypatch.setattr(data, "FILES", hashes)
        monkeypatch.setattr(data, "SITE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(data, "SYSTEM_FOLDER", tmp_path / "absent")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "*")
        yield tmp_path / ".cache/sirtaki/fashion-mnist"
        server.shutdown()


def assert_is_the_data(arrays: Any) -> None:
    assert [array.dtype for array in arrays] == [np.uint8] * 4
    assert all(map(np.array_equal, arrays, ARRAYS))


def test_two_ranks_learn_and_count_each_test_image_once(folder: Path) -> None:
    output = example_jobs.run("fashion_mnist_torch.py", "--data", folder, "--epochs=3", "--batch-size=33", "--steps=15")
    assert re.findall(r"epoch (\d): loss [\d.]+, \d+ samples/s", output) == ["1", "2", "3"]
    assert output.endswith("test accuracy: 92.0%\n")


def test_the_elastic_example_learns_and_leaves_a_checkpoint(folder: Path, tmp_path: Path) -> None:
    flags = ["--data", folder, "--epochs=3", "--batch-size=37", "--checkpoint-dir", tmp_path / "checkpoints"]
    output = example_jobs.run("elastic_fashion_mnist.py", *flags)
    assert re.findall(r"epoch (\d): test accuracy", output) == ["1", "2", "3"]
    assert output.endswith("test accuracy 92.0%\n") and any(tmp_path.glob("checkpoints/*/tensors.safetensors"))


def test_the_elastic_ddp_example_learns(folder: Path) -> None:
    output = example_jobs.run("elastic_ddp.py", "--data", folder, "--epochs=3", "--batch-size=37", flags=["--min-np=2"])
    assert "epoch 3: test accuracy 92.0%" in output


def test_with_parameter_servers_each_evaluation_and_the_result_come_once(folder: Path) -> None:
    arguments = ["--strategy=parameter-server", "--data", folder, "--epochs=3", "--batch-size=20"]
    output = example_jobs.run("fashion_mnist_torch.py", *arguments, flags=["--servers=2", "--evaluate-every=40"])
    assert re.search(r"step \d+: loss \d\.\d{3}$", output, re.MULTILINE)
    assert re.findall(r"step (\d+): accuracy", output) == ["40", "80", "99"]
    assert re.findall(r"test accuracy: (.*)", output) == ["92.0%"]


def test_system_copy_is_preferred_to_a_download(folder: Path, cache: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(data, "SYSTEM_FOLDER", folder)
    assert_is_the_data(data.load(None))
    assert not cache.exists()


def test_simultaneous_downloads_leave_whole_files_for_next_time(folder: Path, cache: Path) -> None:
    with ThreadPoolExecutor(4) as pool:
        for arrays in pool.map(data.load, [None] * 4):
            assert_is_the_data(arrays)
    assert {path.name for path in cache.iterdir()} == set(data.FILES)
    folder.rename(folder.with_name("gone"))
    assert_is_the_data(data.load(None))


@pytest.mark.parametrize(
    ("served", "cause"),
    [(None, "404"), (b"<html>", "cannot be unpacked"), (gzip.compress(b"x"), "other contents")],
    ids=["absent", "not packed", "changed"],
)
def test_bad_download_is_not_kept(folder: Path, cache: Path, served: bytes | None, cause: str) -> None:
    (folder / LABELS).unlink()
    if served is not None:
        (folder / LABELS).write_bytes(served)
    with pytest.raises(OSError, match=f"could not download .*{LABELS}.*{cause}"):
        data.load(None)
    assert [path.name for path in cache.iterdir()] == [IMAGES]


DAMAGE = {
    f"{LABELS} is damaged: it cannot be unpacked": gzip.compress(idx(ARRAYS[1]))[:-10],
    f"{LABELS} is damaged: it is not an IDX file": gzip.compress(idx(ARRAYS[2])),
    f"{LABELS} is damaged: its length does not match": gzip.compress(idx(ARRAYS[1])[:-1]),
    f"{LABELS} is damaged: it has no items": gzip.compress(idx(ARRAYS[1][:0])),
    "660 train images, but 659 labels": gzip.compress(idx(ARRAYS[1][1:])),
    "go up to 10, but there are 10 classes": gzip.compress(idx(ARRAYS[1] + 1)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder: Path, message: str) -> None:
    (folder / LABELS).write_bytes(DAMAGE[message])
    with pytest.raises(ValueError, match=message):
        data.load(folder)
