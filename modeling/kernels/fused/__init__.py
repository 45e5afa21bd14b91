"""The decoder block for training on a CPU, with its backward pass written out."""

from inkgpt.modeling.kernels.fused.block import PACKED_BYTES, FusedBlocks, can_fuse

__all__ = ["PACKED_BYTES", "FusedBlocks", "can_fuse"]
