"""The portable `store` and `add_norm` for INT8, with a rotation that stays in registers.

The lanes of a warp load a tile of 256 channels in the order in which the tensor cores take an operand. A
product rotates 16 channels at a time and transposes the tile, so two rotate all of it and keep its order.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from zimage_worker.engine.kernels import tokens as portable
from zimage_worker.engine.kernels.rotation import TILE
from zimage_worker.engine.kernels.tokens import INT8_MAX, PART_COLUMNS, ROUNDER, SMALLEST_SCALE
from zimage_worker.engine.rows import Rows

WARPS, WIDE_WARPS = 4, 8
# Operands 0 to 7 are a lane's results, 8 to 11 its part of the matrix, and 12 to 15 its channels in pairs.
PRODUCT = gl.constexpr("""{
.reg .f32 z;
mov.f32 z, 0.0;
mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$4,$5}, {$8,$10,$9,$11}, {$12,$13}, {z,z,z,z};
mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$2,$3,$6,$7}, {$8,$10,$9,$11}, {$14,$15}, {z,z,z,z};
}""")
OPERANDS = gl.constexpr(",".join(["=&f"] * 8 + ["r"] * 8))


def store(x: Tensor, out: Rows) -> Rows:
    count, width = x.shape
    if not (out.int8 and _suits(x)):
        return portable.store(x, out)
    warps = WARPS if width <= 2 * PART_COLUMNS else WIDE_WARPS
    _store[(count,)](x, *out, width, PART_COLUMNS, _layout(PART_COLUMNS, warps), num_warps=warps)
    return out


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    eps: float,
    fp8: bool,
    int8: bool = False,
) -> Rows:
    count, width = x.shape
    if not (int8 and _suits(x)):
        return portable.add_norm(x, branch, gate, weight, eps, fp8, int8)
    out, block = Rows.empty(x, width, fp8, int8), max(triton.next_power_of_2(width), WARPS * TILE)
    shape = width, block, _layout(block, WARPS)
    _add_norm[(count,)](x, branch, gate, weight, *out, eps, *shape, num_warps=WARPS)
    return out


def _suits(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.shape[1] % TILE == 0


@cache
def _layout(block: int, warps: int) -> gl.DistributedLinearLayout:
    """Each list names the bits of a channel's number that a register, a lane or a warp stands for."""
    tiles = [[2**bit] for bit in range(8, block.bit_length() - 1)]
    shared = warps.bit_length() - 1
    registers, lanes = [[1], [2], [4], *tiles[shared:]], [[16], [32], [8], [64], [128]]
    return gl.DistributedLinearLayout(registers, lanes, tiles[:shared], [], [block])


@gluon.jit
def _store(
    x: gl.tensor,
    out: gl.tensor,
    scales: gl.tensor,
    WIDTH: gl.constexpr,
    BLOCK: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    row, columns = _row(), gl.arange(0, BLOCK, LAYOUT)
    parts = ()  # type: tuple[gl.tensor, ...]
    for start in gl.static_range(0, WIDTH, BLOCK):
        parts += (gl.load(x + row * WIDTH + start + columns, start + columns < WIDTH, 0.0),)
    _store_row(parts, out, scales, row, columns, WIDTH)


@gluon.jit
def _add_norm(
    x: gl.tensor,
    branch: gl.tensor,
    gate: gl.tensor,
    weight: gl.tensor,
    out: gl.tensor,
    scales: gl.tensor,
    eps: gl.tensor,
    WIDTH: gl.constexpr,
    BLOCK: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    row, columns = _row(), gl.arange(0, BLOCK, LAYOUT)
    offsets, inside = row * WIDTH + columns, columns < WIDTH
    total = gl.load(x + offsets, inside, 0.0).to(gl.float32)
    if branch is not None:
        addend = gl.load(branch + offsets, inside, 0.0).to(gl.float32)
        if gate is not None:
            addend = _rms_norm(addend, eps, WIDTH) * gl.load(gate + columns, inside, 0.0)
        total += addend
        gl.store(x + offsets, total, inside)
    normed = _rms_norm(total, eps, WIDTH) * gl.load(weight + columns, inside, 0.0)
    _store_row((normed,), out, scales, row, columns, WIDTH)


@gluon.jit
def _row() -> gl.tensor:
    """Backwards, because the last rows that the kernel before wrote are still in the cache."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _rms_norm(values: gl.tensor, eps: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    return values * gl.rsqrt(gl.sum(values * values, 0) / WIDTH + eps)


@gluon.jit
def _store_row(
    parts: gl.tuple,
    out: gl.tensor,
    scales: gl.tensor,
    row: gl.tensor,
    columns: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:
    parts = [_rotate(part, columns) for part in parts]
    sizes = gl.abs(parts[0])
    for index in gl.static_range(1, len(parts)):
        sizes = _larger(sizes, gl.abs(parts[index]))
    scale = _larger(gl.reduce(sizes, 0, _larger) / INT8_MAX, SMALLEST_SCALE)
    gl.store(scales + row, scale)
    for index in gl.static_range(len(parts)):
        own = columns + index * columns.shape[0]
        values = (parts[index] * (1 / scale) + ROUNDER).to(gl.int32, bitcast=True).to(gl.int8)
        gl.store(out + row * WIDTH + own, values, own < WIDTH)


@gluon.jit
def _larger(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """INT8 has no NaN, so the scale must carry it."""
    return gl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _rotate(values: gl.tensor, columns: gl.tensor) -> gl.tensor:
    # In the 16x16 matrix, a channel's bits 0, 1, 4 and 5 give the column, and 3, 2, 6 and 7 the row.
    # Each base-4 digit in which the two are opposite flips the sign.
    low = (columns ^ columns >> 3) & (columns >> 1 ^ columns >> 2) & 1 == 1
    high = (columns >> 4 ^ columns >> 6) & 3 == 3
    matrix = gl.where(low != high, -0.25, 0.25).to(gl.bfloat16)
    for _ in gl.static_range(2):
        operands = [matrix, values.to(gl.bfloat16)]
        values = gl.inline_asm_elementwise(PRODUCT, OPERANDS, operands, gl.float32, True, 8)
    return values
