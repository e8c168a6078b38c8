"""Kernels for the H100 and H200, in Gluon, Triton's lower-level language.

In attention and the products, one warp only copies tiles into a ring in shared memory, and groups of four
warps only compute. The groups do not run in step, so one group's element-wise work overlaps another's
products. Shapes that these kernels do not take go to the portable ones.
"""

from zimage_worker.engine.kernels.hopper.attention import attend
from zimage_worker.engine.kernels.hopper.products import (
    multiply,
    multiply_heads,
    multiply_swiglu,
    token_counts,
)
from zimage_worker.engine.kernels.hopper.tokens import add_norm, store

__all__ = ["add_norm", "attend", "multiply", "multiply_heads", "multiply_swiglu", "store", "token_counts"]
