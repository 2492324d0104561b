"""Reads Fashion-MNIST (Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, 2017; MIT licence)."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import io
import math
import struct
import sys
import urllib.request
import uuid
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.uint8]

SYSTEM_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SITE = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Each file with the SHA-256 hash of its unpacked contents.
FILES = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = 10
# The largest file is 47 MB when unpacked.
MAX_BYTES = 64 << 20
TIMEOUT_SECONDS = 60


def load(folder: Path | None) -> tuple[Array, Array, Array, Array]:
    """The training images and labels, then those of the test. Images have the shape (n, 28, 28).

    Without a folder, it reads Debian's package `dataset-fashion-mnist`, or else downloads to the user's cache. Raises
    OSError for a file that it cannot get, and ValueError for a damaged one.
    """
    if folder is None:
        folder = SYSTEM_FOLDER if SYSTEM_FOLDER.is_dir() else _filled_cache()
    return (*_read_split(folder, "train"), *_read_split(folder, "t10k"))


def _read_split(folder: Path, split: str) -> tuple[Array, Array]:
    images = _read(folder / f"{split}-images-idx3-ubyte.gz", (28, 28))
    labels = _read(folder / f"{split}-labels-idx1-ubyte.gz", ())
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {split} images, but {len(labels)} labels")
    if labels.max() >= CLASSES:
        raise ValueError(f"the {split} labels in {folder} go up to {labels.max()}, but there are {CLASSES} classes")
    return images, labels


def _read(path: Path, item_shape: tuple[int, ...]) -> Array:
    """An IDX file is a type code, its extents as big-endian words, and then the items."""
    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        data = _unpack(path.read_bytes())
        code, *shape = header.unpack_from(data)
        if code != 0x801 + len(item_shape) or tuple(shape[1:]) != item_shape:
            raise ValueError(f"it is not an IDX file of bytes in items of shape {item_shape}")
        if len(data) != header.size + math.prod(shape):
            raise ValueError("its length does not match its header")
        if shape[0] == 0:
            raise ValueError("it has no items")
    except (ValueError, struct.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    # PyTorch warns of arrays that are read-only, as a view of bytes is.
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(shape).copy()


def _unpack(packed: bytes) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MAX_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it cannot be unpacked ({error})") from None


def _filled_cache() -> Path:
    folder = Path.home() / ".cache/sirtaki/fashion-mnist"
    for name, sha256 in FILES.items():
        if not (folder / name).exists():
            url = f"{SITE}/{name}"
            print(f"downloading {url}", file=sys.stderr)
            try:
                _download(url, sha256, folder / name)
            except (OSError, ValueError, http.client.HTTPException) as error:
                advice = "install dataset-fashion-mnist, or give --data"
                raise OSError(f"could not download {url} to {folder}: {error}; {advice}") from None
    return folder


def _download(url: str, sha256: str, path: Path) -> None:
    """The file appears whole or not at all, even if ranks that share the folder fetch it at once."""
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        packed = response.read(MAX_BYTES)
    if hashlib.sha256(_unpack(packed)).hexdigest() != sha256:
        raise ValueError("it has other contents than it should")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(packed)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
