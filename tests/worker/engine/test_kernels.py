"""Each Triton kernel computes what its plain twin does: on a GPU, or else in Triton's interpreter."""

import importlib

import pytest
import torch

from benchmarks.support.models import ATTENTION_KINDS, attention_inputs
from zimage_worker.engine import ops
from zimage_worker.engine.rows import Rows
from zimage_worker.engine.tiers.check import HOPPER_CAPABILITY, MODULES

kernels = pytest.importorskip("zimage_worker.engine.kernels", reason="Triton runs only on Linux")

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter computes in NumPy's types
ROUNDING = 4e-3 if ON_GPU else 1e-5
FP8_ROUNDING = 0.04
BOTH_PRECISIONS = [False, pytest.param(True, marks=pytest.mark.gpu)]


@pytest.fixture(params=["portable", pytest.param("hopper", marks=pytest.mark.gpu)])
def tier(request, monkeypatch):
    """Triton's interpreter cannot run Hopper's own kernels."""
    if request.param == "hopper" and torch.cuda.get_device_capability() != HOPPER_CAPABILITY:
        pytest.skip("needs an H100 or H200")
    monkeypatch.setattr(ops, "kernels", {name: getattr(kernels, name) for name in ops.NAMES})
    return importlib.import_module(MODULES[request.param])


def random(*shape):
    return torch.randn(shape).to(DTYPE)


def assert_twins(name, *arguments, tolerance=ROUNDING, summarise=lambda result: result, tier=kernels):
    """Compares what they return, and what they leave in their arguments."""
    plain = [value.float().clone() if torch.is_tensor(value) else value for value in arguments]
    fused = [value.to(DEVICE, copy=True) if torch.is_tensor(value) else value for value in arguments]
    if name in ("add_norm", "swiglu"):
        plain[-1] = False  # the reference is not quantised
    wanted, got = getattr(ops, name)(*plain), getattr(tier, name)(*fused)
    if isinstance(got, Rows):
        wanted, got = wanted.values, got.values.float() * (1 if got.scales is None else got.scales)
    results = [] if got is None else [(summarise(wanted), summarise(got))]
    for reference, value in [*results, *zip(plain, fused, strict=True)]:
        if torch.is_tensor(reference):
            assert (value.cpu().float() - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize("fp8", BOTH_PRECISIONS)
@pytest.mark.parametrize("width", [96, 3840])
@pytest.mark.parametrize(("added", "gated"), [(False, False), (True, False), (True, True)])
def test_add_norm(width, added, gated, fp8):
    branch, gate = 5 * random(3, width) if added else None, torch.randn(width) if gated else None
    tolerance = FP8_ROUNDING if fp8 else ROUNDING
    assert_twins(
        "add_norm", random(3, width), branch, gate, torch.randn(width), 1e-5, fp8, tolerance=tolerance
    )


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(30, 30, 128), (32, 8, 128), (6, 6, 24)])
def test_norm_rotate(heads, key_heads, width):
    qkv, rotation = random(5, heads + 2 * key_heads, width), torch.randn(5, width // 2, 2)
    assert_twins("norm_rotate", qkv, random(2, width), rotation, heads, key_heads, 1e-5)


@pytest.mark.parametrize(
    "spread", [1, 25, 100], ids=["mild scores", "sharp scores", "scores past float32's range"]
)
@pytest.mark.parametrize(
    ("count", "length", "heads", "key_heads", "width", "causal"),
    [
        (256, 256, 2, 2, 128, False),
        (384, 288, 2, 2, 128, False),
        (160, 160, 2, 2, 128, False),
        (32, 32, 2, 2, 128, False),
        (32, 32, 3, 3, 24, False),
        (160, 130, 4, 2, 32, False),
        (150, 150, 4, 2, 16, True),
        pytest.param(2080, 2016, 30, 30, 128, False, marks=pytest.mark.gpu),  # several tasks for a program
    ],
)
def test_attend(count, length, heads, key_heads, width, causal, spread, tier):
    qkv = random(count, heads + 2 * key_heads, width)
    qkv[length - 5 :, heads : heads + key_heads] *= spread
    assert_twins(
        "attend",
        qkv,
        torch.tensor([length], dtype=torch.int32),
        heads,
        key_heads,
        causal,
        tolerance=2 * ROUNDING,
        tier=tier,
    )


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
def test_sharp_attention(kind, tier):
    qkv = attention_inputs(kind, tokens=384, heads=1).to(DTYPE)
    assert_twins(
        "attend", qkv, torch.tensor([384], dtype=torch.int32), 1, 1, False, tolerance=2 * ROUNDING, tier=tier
    )


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_attention_has_room_for_small_and_large_values(size, tier):
    qkv = attention_inputs("self-attending", tokens=128, heads=1).to(DTYPE)
    qkv[:, 2] *= size
    assert_twins(
        "attend", qkv, torch.tensor([128], dtype=torch.int32), 1, 1, False, tolerance=2 * ROUNDING, tier=tier
    )


def quantised(x, **form):
    return ops.store(x, Rows.empty(x, x.shape[1], **{"fp8": False} | form))


def on_device(rows):
    return Rows(*(None if part is None else part.to(DEVICE) for part in rows))


def assert_same_int8(got, wanted):
    """A GPU rotates in bfloat16, so some values round the other way."""
    torch.testing.assert_close(got.scales.cpu(), wanted.scales, rtol=3 * ROUNDING, atol=0)
    levels = (got.values.cpu().float() - wanted.values).abs()
    assert levels.max() <= (2 if ON_GPU else 1)
    assert levels.mean() < (0.25 if ON_GPU else 0.001)


# Their rotation groups have 1, 4, 16, 64 and then 256 channels.
@pytest.mark.parametrize("width", [106, 40, 144, 384, 256, 3840, 10240])
def test_store_and_restore_in_int8(width, tier):
    x = random(4, width) * torch.tensor([[0], [1e-6], [1], [1e6]], dtype=DTYPE)
    wanted, like = quantised(x, int8=True), x.to(DEVICE)
    assert_same_int8(tier.store(like, Rows.empty(like, width, False, int8=True)), wanted)
    restored, plain = kernels.restore(*on_device(wanted), DTYPE).cpu(), ops.restore(*wanted, torch.float32)
    assert ((restored - plain).norm(dim=1) <= max(ROUNDING, 5e-4) * plain.norm(dim=1)).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_int8_does_not_hide_an_overflow(tier):
    x = random(3, 512).to(DEVICE)
    x[0, 300], x[1, 7] = torch.nan, torch.inf
    for store in (ops.store.__wrapped__, tier.store):
        scales = store(x, Rows.empty(x, 512, False, int8=True)).scales
        assert scales.isfinite().flatten().tolist() == [False, False, True]


@pytest.mark.parametrize("width", [96, 256, 3840])
@pytest.mark.parametrize(("added", "gated"), [(False, False), (True, False), (True, True)])
def test_add_norm_in_int8(width, added, gated, tier):
    branch, gate = 5 * random(3, width) if added else None, torch.randn(width) if gated else None
    plain = random(3, width), branch, gate, torch.randn(width)
    fused = [None if each is None else each.to(DEVICE, copy=True) for each in plain]
    got = tier.add_norm(*fused, 1e-5, False, int8=True)
    assert_same_int8(got, ops.add_norm(*plain, 1e-5, False, int8=True))
    assert_close(fused[0].float(), plain[0].float(), ROUNDING)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


PRODUCTS = pytest.mark.parametrize(
    ("form", "count", "width", "depth"),
    [
        ("int8", 128, 256, 256),
        ("int8", 2200, 300, 72),  # ragged on every side, with a last group of two tiles down
        ("int8", 5, 212, 106),
        on_gpu("int8", 4200, 7680, 3840),
        on_gpu("int8", 1120, 3840, 1280),  # its last strip has a kernel of its own
        on_gpu("fp8", 1120, 3840, 1280),
        on_gpu("fp8", 300, 512, 256),
        on_gpu("plain", 2100, 5120, 384),
    ],
)


def operands(form, count, width, depth):
    x, weight = (
        on_device(
            quantised(random(rows, depth) * random(rows, 1) / 4, fp8=form == "fp8", int8=form == "int8")
        )
        for rows in (count, width)
    )
    return (*x, weight, DTYPE), (x.values.float(), x.scales, Rows(weight.values.float(), weight.scales))


def exact_product(x, scales, weight):
    return ops.multiply.__wrapped__(x, scales, weight, torch.float32).cpu()


def assert_close(got, wanted, tolerance):
    assert got.shape == wanted.shape
    assert (got.cpu() - wanted).norm() <= tolerance * wanted.norm()


@PRODUCTS
def test_multiply(form, count, width, depth, tier):
    given, exact = operands(form, count, width, depth)
    assert_close(tier.multiply(*given), exact_product(*exact), ROUNDING)


@PRODUCTS
def test_multiply_swiglu(form, count, width, depth, tier, monkeypatch):
    given, exact = operands(form, count, width, depth)
    wanted = ops.swiglu(exact_product(*exact), False).values
    monkeypatch.setattr(ops, "store", lambda hidden, out: Rows(hidden))  # it has its own tests
    values, scales = tier.multiply_swiglu(*given)
    got, tolerance = (values, 2 * ROUNDING) if scales is None else (values.float() * scales, FP8_ROUNDING)
    assert_close(got, wanted, tolerance)


@pytest.mark.parametrize("count", [130, on_gpu(2100)])
def test_swiglu_is_fused_on_cards_without_better_libraries(count, monkeypatch):
    monkeypatch.setattr(kernels.products, "prefers_libraries", lambda: False)
    monkeypatch.setattr(kernels.products, "MANY_TOKENS", 1)
    given, exact = operands("plain", count, 320, 96)
    wanted = ops.swiglu(exact_product(*exact), False).values
    monkeypatch.setattr(ops, "swiglu", None)
    assert_close(kernels.multiply_swiglu(*given).values, wanted, 2 * ROUNDING)


@pytest.mark.parametrize("name", ["multiply", "multiply_swiglu"])
@pytest.mark.parametrize("count", [20, on_gpu(1000)])
def test_every_candidate_of_an_int8_product_gives_the_same_bits(name, count):
    given, _ = operands("int8", count, 320, 256)
    wanted = getattr(kernels, name)(*given)
    for candidate in kernels.candidates(name, "int8").values():
        torch.testing.assert_close(candidate(*given), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["int8", on_gpu("fp8"), "plain"])
@pytest.mark.parametrize(
    ("count", "heads", "key_heads"),
    [
        (7, 2, 1),
        on_gpu(1000, 30, 30),
        on_gpu(1120, 30, 30),  # its last two heads of values are a strip
        on_gpu(1120, 28, 1),  # here the strip would hold a head of keys
    ],
)
def test_multiply_heads(form, count, heads, key_heads, tier):
    given, exact = operands(form, count, (heads + 2 * key_heads) * 128, 256)
    norms, rotation = random(2, 128), torch.randn(count, 64, 2)
    wanted = exact_product(*exact).unflatten(1, (-1, 128))
    ops.norm_rotate(wanted, norms, rotation, heads, key_heads, 1e-5)
    got = tier.multiply_heads(*given, norms.to(DEVICE), rotation.to(DEVICE), heads, key_heads, 1e-5)
    assert_close(got, wanted, 2 * ROUNDING)


@pytest.mark.parametrize("fp8", BOTH_PRECISIONS)
@pytest.mark.parametrize("width", [80, 9728, 10240])
def test_swiglu(width, fp8):
    assert_twins("swiglu", 3 * random(3, 2 * width), fp8, tolerance=FP8_ROUNDING if fp8 else ROUNDING)


@pytest.mark.parametrize(("rows", "columns", "rank"), [(64, 128, 32), (100, 272, 1), (130, 64, 75)])
def test_add_product(rows, columns, rank):
    out = torch.full((rows, columns), torch.nan, dtype=DTYPE)
    assert_twins("add_product", random(rows, columns), random(rows, rank), random(rank, columns), -0.7, out)


@pytest.mark.parametrize("shape", [(1, 5, 3), (40, 33, 128), (9, 31, 24)])
def test_channel_sums(shape):
    assert_twins("channel_sums", random(*shape) + 1, summarise=lambda parts: parts.sum(0))


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("shape", [(1, 5, 3), (40, 33, 128)])
def test_scale_shift(shape, silu):
    out = torch.full(shape, torch.nan, dtype=DTYPE)
    assert_twins("scale_shift", random(*shape), torch.randn(shape[-1]), torch.randn(shape[-1]), silu, out)


@pytest.mark.gpu
def test_each_row_gets_its_own_fp8_scale():
    x = (random(4, 3840) * torch.tensor([[0], [1e-6], [1], [1e6]])).to("cuda", DTYPE)
    values, scales = kernels.store(x, Rows.empty(x, 3840, fp8=True))
    assert ((values.float() * scales - x).norm(dim=1) <= FP8_ROUNDING * x.float().norm(dim=1)).all()
