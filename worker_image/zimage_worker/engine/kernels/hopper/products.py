"""A matrix product whose epilogue applies the rows' scales, and SwiGLU or the heads' norm and rotation.

A tile takes 128 rows of the input, and 128 rows from each half of the weight. Smaller tiles would wait for
the cache. With SwiGLU, the halves are the gates and their values.
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from zimage_worker.engine import ops
from zimage_worker.engine.kernels import products as portable
from zimage_worker.engine.kernels.hopper import ring
from zimage_worker.engine.kernels.tiles import MANY_TOKENS, Tiling, corner
from zimage_worker.engine.rows import Rows

ROWS, COLUMNS = gl.constexpr(128), gl.constexpr(256)  # of a tile
GROUPS, HEIGHT = gl.constexpr(2), gl.constexpr(64)  # each group of warps sums this many of its rows
HALF = gl.constexpr(128)  # of its columns
SLOTS, STEP_BYTES = gl.constexpr(4), 128
RESULTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
LOG2_E = gl.constexpr(math.log2(math.e))
GROUP_REGISTERS, COPY_REGISTERS = gl.constexpr(232), gl.constexpr(40)
MEAN_REGISTERS = 168
STRIP = Tiling(64, 64, 256, warps=4, stages=4)


class Heads(NamedTuple):
    """The arguments of `ops.norm_rotate`. Half a tile is one head."""

    weights: Tensor
    rotation: Tensor
    heads: int
    key_heads: int
    eps: float


def multiply(x: Tensor, scales: Tensor | None, weight: Rows, dtype: torch.dtype) -> Tensor:
    if weight.scales is None or not _suits(weight):  # PyTorch's bfloat16 product is faster than ours
        return portable.multiply(x, scales, weight, dtype)
    out = x.new_empty(len(x), len(weight.values), dtype=dtype)
    _launch_with_strip(Rows(x, scales), weight, out)
    return out


def multiply_swiglu(x: Tensor, scales: Tensor | None, weight: Rows, dtype: torch.dtype) -> Rows:
    if not _suits(weight) or (scales is None and len(x) < MANY_TOKENS):
        return portable.multiply_swiglu(x, scales, weight, dtype)
    out = x.new_empty(len(x), len(weight.values) // 2, dtype=dtype)
    _launch(Rows(x, scales), weight, out, gated=True)
    if scales is None:
        return Rows(out)
    return ops.store(out, Rows.empty(out, out.shape[1], weight.fp8, weight.int8))


def multiply_heads(
    x: Tensor,
    scales: Tensor | None,
    weight: Rows,
    dtype: torch.dtype,
    norms: Tensor,
    rotation: Tensor,
    heads: int,
    key_heads: int,
    eps: float,
) -> Tensor:
    epilogue = Heads(norms, rotation, heads, key_heads, eps)
    if scales is None or not _suits(weight) or norms.shape[1] != HALF.value:
        return portable.multiply_heads(x, scales, weight, dtype, *epilogue)
    qkv = x.new_empty(len(x), heads + 2 * key_heads, HALF.value, dtype=dtype)
    _launch_with_strip(Rows(x, scales), weight, qkv.flatten(1), epilogue)
    return qkv


def token_counts(dim: int) -> tuple[int, ...]:
    """Numbers of tokens that, between them, take every path of Hopper's kernels."""
    with_strip = (count for count in range(96, 4096, ROWS.value) if _strip_start(count, dim))
    return next(with_strip, 600), MANY_TOKENS + 31


def _suits(weight: Rows) -> bool:
    width, depth = weight.values.shape
    return bool(width % COLUMNS.value == depth % STEP_BYTES == 0)


def _strip_start(count: int, width: int) -> int:
    """If the last column of tiles would need a round of its own, returns where it starts.

    Small tiles spread that strip over the whole card. An image of 512x512 has such a strip. They only
    pay if whole tiles would leave three quarters of the card idle.
    """
    down, programs = triton.cdiv(count, ROWS.value), ring.multiprocessors()
    rounds, left_over = divmod(down * (width // COLUMNS.value), programs)
    return int(width - COLUMNS.value) if rounds and 0 < left_over <= down <= programs // 4 else 0


def _launch_with_strip(x: Rows, weight: Rows, out: Tensor, heads: Heads | None = None) -> None:
    assert weight.scales is not None
    cut, rotated = _strip_start(*out.shape), (heads.heads + heads.key_heads) * HALF.value if heads else 0
    if cut > rotated:  # the strip's kernel cannot rotate heads
        _launch(x, Rows(weight.values[:cut], weight.scales[:cut]), out[:, :cut], heads=heads)
        portable.launch(x, Rows(weight.values[cut:], weight.scales[cut:]), out[:, cut:], STRIP)
    else:
        _launch(x, weight, out, heads=heads)


def _launch(x: Rows, weight: Rows, out: Tensor, gated: bool = False, heads: Heads | None = None) -> None:
    (count, depth), step = x.values.shape, STEP_BYTES // x.values.element_size()
    tiles = (
        ring.tiles_of(x.values, ROWS.value, step),
        ring.tiles_of(weight.values.view(2, -1, depth), 2, HALF.value, step),
        ring.tiles_of(out, HEIGHT.value, HALF.value),
    )
    across = len(weight.values) // COLUMNS.value
    grid = (min(triton.cdiv(count, ROWS.value) * across, ring.multiprocessors()),)
    scales = () if x.scales is None else (x.scales, weight.scales)
    shape = count, across, depth // step
    _multiply[grid](*tiles, scales, tuple(heads or ()), *shape, gated, maxnreg=MEAN_REGISTERS)


@gluon.jit(do_not_specialize=["count", "across", "steps"])
def _multiply(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    scales: gl.tuple,
    heads: gl.tuple,
    count: gl.tensor,
    across: gl.tensor,
    steps: gl.tensor,
    GATED: gl.constexpr,
) -> None:
    barriers = ring.barriers(SLOTS, 1), ring.barriers(SLOTS, GROUPS)
    shared = ring.buffers(x, SLOTS), ring.buffers(weight, SLOTS), barriers
    results, shape = ring.buffers(out, GROUPS), (count, across, steps)
    gl.warp_specialize(
        [
            (_sum, (out, scales, heads, shared, results, shape, GATED, 0)),
            (_sum, (out, scales, heads, shared, results, shape, GATED, 1)),
            (_copy, (x, weight, shared, shape)),
        ],
        [4, 1],
        [GROUP_REGISTERS, COPY_REGISTERS],
    )


@gluon.jit
def _copy(x: tma.tensor_descriptor, weight: tma.tensor_descriptor, shared: gl.tuple, shape: gl.tuple) -> None:
    inputs, weights, barriers = shared
    filled, freed = barriers
    count, across, steps = shape
    down, number = gl.cdiv(count, ROWS), 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        top, left = corner(tile, down, across, ROWS, HALF)
        for step in range(steps):
            start = step * x.block_shape[1]
            arrival = ring.claim(freed, filled, number, x.block_type.nbytes + weight.block_type.nbytes)
            ring.start_load(x, [top, start], arrival, ring.slot(inputs, number))
            ring.start_load(weight, [0, left, start], arrival, ring.slot(weights, number))
            number += 1


@gluon.jit
def _sum(
    out: tma.tensor_descriptor,
    scales: gl.tuple,
    heads: gl.tuple,
    shared: gl.tuple,
    results: gl.shared_memory_descriptor,
    shape: gl.tuple,
    GATED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    inputs, weights, barriers = shared
    filled, freed = barriers
    count, across, steps = shape
    INT8: gl.constexpr = inputs.dtype.is_int()  # Triton has no INT8 instruction that is 256 wide
    INSTRUCTION: gl.constexpr = [16, 128 if INT8 else 256, 256 // inputs.dtype.primitive_bitwidth]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION)
    down, number = gl.cdiv(count, ROWS), 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        top, left = corner(tile, down, across, ROWS, HALF)
        top += GROUP * HEIGHT
        sums = gl.zeros((HEIGHT, COLUMNS), gl.int32 if INT8 else gl.float32, SUMS)
        for _ in range(steps):  # while this group waits for its product, the other one's runs
            ring.wait(filled, number)
            x = ring.slot(inputs, number).slice(GROUP * HEIGHT, HEIGHT)
            weight = ring.slot(weights, number).reshape((COLUMNS, x.shape[1])).permute((1, 0))
            sums = warpgroup_mma_wait(0, (warpgroup_mma(x, weight, sums, is_async=True),))
            mbarrier.arrive(ring.slot(freed, number))
            number += 1

        result = sums.to(gl.float32)
        if len(scales) > 0:
            rows = _rows(top, count, SUMS)
            columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))[None, :]
            weight_rows = (columns // HALF * across) * HALF + left + columns % HALF
            result *= gl.load(scales[0] + rows) * gl.load(scales[1] + weight_rows)
        # A thread holds the same place in both halves, so this moves no data.
        halves = gl.split(result.reshape(HEIGHT, 2, HALF).permute(0, 2, 1))
        if GATED:
            halves = (_swiglu(halves[0], halves[1]),)
        for index in gl.static_range(len(halves)):
            half = gl.convert_layout(halves[index], RESULTS, assert_trivial=True)
            start = left + index * across * HALF
            if len(heads) > 0:
                half = _norm_rotate(half, top, count, start // HALF, heads)
            tma.store_wait(0)
            ring.write(out, top, start, half, results.index(GROUP))
    tma.store_wait(0)


@gluon.jit
def _swiglu(gate: gl.tensor, value: gl.tensor) -> gl.tensor:
    return gate * value * _reciprocal(1 + gl.exp2(gate * -LOG2_E))


@gluon.jit
def _reciprocal(x: gl.tensor) -> gl.tensor:
    """One instruction, with an error of one bit. A division takes about ten."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _rows(top: gl.tensor, count: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Rows past the end repeat the last one, and are never stored."""
    return gl.minimum(top + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), count - 1)[:, None]


@gluon.jit
def _norm_rotate(
    result: gl.tensor, top: gl.tensor, count: gl.tensor, head: gl.tensor, heads: gl.tuple
) -> gl.tensor:
    weights, rotation, query_heads, key_heads, eps = heads
    if head < query_heads + key_heads:
        rows, columns = _rows(top, count, RESULTS), gl.arange(0, HALF, gl.SliceLayout(0, RESULTS))[None, :]
        weight = gl.load(weights + gl.where(head < query_heads, 0, HALF) + columns).to(gl.float32)
        normed = result * gl.rsqrt(gl.sum(result * result, 1) / HALF + eps)[:, None] * weight
        even, odd = gl.split(normed.reshape(HEIGHT, HALF // 2, 2))
        angles = gl.load(rotation + rows * HALF + columns)
        cos, sin = gl.split(angles.reshape(HEIGHT, HALF // 2, 2))
        rotated = gl.join(even * cos - odd * sin, even * sin + odd * cos).reshape(HEIGHT, HALF)
        result = gl.convert_layout(rotated, RESULTS, assert_trivial=True)
    return result
