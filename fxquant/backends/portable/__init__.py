"""Every step in ordinary torch ops, on any device.

A uint8 value is held as whole numbers in a float32 tensor, so a NaN spreads just as it does in float.
"""

from fxquant.backends.portable import layers, moves, norms, pointwise, pools, transformer  # noqa: F401
from fxquant.backends.portable.frame import KERNELS, Frame, portable_kernel
from fxquant.backends.portable.runner import PortableSegment

__all__ = ["KERNELS", "Frame", "PortableSegment", "portable_kernel"]
