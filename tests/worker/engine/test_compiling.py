"""The full model's kernels compile with each Triton for each generation of card, and fit its shared memory.

This needs no GPU. Each card is compiled for in a process of its own, away from Triton's interpreter.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parents[3]
OLDEST, NEWEST = re.findall(r"\.tools/triton-([\d.]+)", (ROOT / "Makefile").read_text())
# By compute capability: the KiB of shared memory that one program may have.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MATRIX_KERNELS = {"_attend", "_multiply", "_restore", "_add_product"}


def launch_all(tier, precisions):
    """Every case of a worker's own check, on tensors that hold nothing."""
    import torch

    from zimage_worker.engine import ops
    from zimage_worker.engine.rows import Rows
    from zimage_worker.engine.tiers.cases import Cases
    from zimage_worker.engine.tiers.check import MODULES
    from zimage_worker.engine.tiers.trial import Workload

    class Empty(Cases):
        def _random(self, *shape, dtype=None):
            return torch.empty(shape, dtype=dtype or torch.bfloat16, device="meta")

        def _operand(self, count, width, form, size=1):
            return Rows.empty(self._random(count, width), width, form == "fp8", form == "int8")

    module = importlib.import_module(MODULES[tier])
    for precision in precisions:
        workload = Workload(kernels="auto", precision=precision, vae_precision="float32")
        cases = Empty(workload, torch.device("cpu"), torch.bfloat16, module.token_counts(3840))
        for name in set(ops.NAMES) & set(module.__all__):
            for arguments in getattr(cases, name)():
                getattr(module, name)(*arguments)


def compiled_for(capability, launch):
    """Runs our own launchers against a driver that only names the card, and returns what they compile."""
    import triton
    from triton.backends.compiler import GPUTarget

    compiled, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )

    def only_compile(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    triton.runtime.driver.set_active(driver)
    with (
        patch.object(triton.JITFunction, "run", only_compile),
        patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=132)),
    ):
        launch()
    return compiled


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("version", "tier", "capability", "precisions"),
    [
        *((version, "hopper", 90, "int8 fp8") for version in (OLDEST, NEWEST)),
        ("locked", "hopper", 90, "int8"),
        *((version, "portable", 89, "int8 fp8") for version in (OLDEST, NEWEST)),
        *(("locked", "portable", capability, "int8") for capability in (80, 86, 100, 120)),
    ],
)
def test_the_kernels_fit_the_card_and_use_its_tensor_cores(version, tier, capability, precisions, tmp_path):
    pytest.importorskip("triton", reason="Triton runs only on Linux")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    if version != "locked":
        if not (folder := ROOT / f".tools/triton-{version}").exists():
            pytest.skip(f"needs `make .tools/triton-{version}`")
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    command = [sys.executable, __file__, tier, str(capability), *precisions.split()]
    used, kernels = json.loads(subprocess.check_output(command, env=environment))
    assert version in (used, "locked")
    assert {name for name, *_ in kernels} >= (
        MATRIX_KERNELS if tier == "portable" else {"_attend", "_multiply", "_store", "_add_norm"}
    )
    for name, shared_bytes, instructions in kernels:
        assert shared_bytes <= SHARED_KIB[capability] * 1024, name
        assert instructions or name not in MATRIX_KERNELS, name
        if name == "_multiply":
            assert all(each.startswith("wgmma") == (capability == 90) for each in instructions)
    products = [each for name, _, instructions in kernels if name == "_multiply" for each in instructions]
    assert any(re.search(r"s8|i8", each) for each in products)


if __name__ == "__main__":
    import triton

    tier, capability, *precisions = sys.argv[1:]
    matrix_instruction = re.compile(r"(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S*")
    found = [
        (kernel.name, kernel.metadata.shared, sorted(set(matrix_instruction.findall(kernel.asm["ptx"]))))
        for kernel in compiled_for(int(capability), lambda: launch_all(tier, precisions))
    ]
    print(json.dumps([triton.__version__, found]))
