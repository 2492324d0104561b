"""How tensors travel."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor"]


class Compressor:
    """Leaves tensors as they are. Any class with these two methods is a compression."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """The tensor to send, and what `decompress` needs to know."""
        return tensor, None

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        """Undoes `compress`."""
        return tensor


class FP16Compressor(Compressor):
    """Floats travel as float16."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tf.cast(tensor, ctx)


class BF16Compressor(FP16Compressor):
    """Floats travel as bfloat16, which has the range of float32."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.cast(tensor, tf.bfloat16) if tensor.dtype.is_floating else tensor, tensor.dtype


class Compression:
    none = Compressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


# The library does these itself while it moves the data, with no copy. The values are its numbers for them.
_BUILT_IN: dict[Any, int] = {Compression.none: 0, Compression.fp16: 1, Compression.bf16: 2}
