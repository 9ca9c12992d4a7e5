"""The benchmark's models, small and in float64."""

import runpy
from pathlib import Path

import pytest
import torch

import batchrules

WORKLOADS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/workloads.py"))["WORKLOADS"]


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_per_sample_gradients_equal_the_loops_with_no_fallback(name, dtype):
    if name == "wav2vec2":
        pytest.importorskip("transformers")
    work = WORKLOADS[name](small=True)

    def cast(dtype):
        work.model.to(dtype)
        work.batch = tuple(x.to(dtype) if x.is_floating_point() else x for x in work.batch)

    cast(dtype)
    with batchrules.audit(strict=True):
        actual = work.by_vmap()
    cast(torch.float64)
    with batchrules.disabled():
        expected = work.by_loop()
    largest = max(g.abs().max().item() for g in expected.values())
    tolerance = largest * (1e-11 if dtype == torch.float64 else 2e-5)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)
