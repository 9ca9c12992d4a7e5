"""The kernels run on torch's own threads, whichever compiler built them."""

import ctypes
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import batchrules
from batchrules._build import cache, loader, units

PROBE = """
#include <ATen/Parallel.h>

#include <stdexcept>

#include "core/parallel.h"

extern "C" C10_EXPORT void threads_of(int* out, int count) {
  batchrules::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = at::get_thread_num();
  });
}

extern "C" C10_EXPORT bool carries_an_error() {
  try {
    batchrules::parallel_for(0, 2, 1, [](int64_t, int64_t end) {
      if (end == 2) throw std::out_of_range("from the last thread");
    });
  } catch (const std::out_of_range&) {
    return true;
  }
  return false;
}
"""
# Compiled in one unit with parallel.cpp, which has a `Work` of its own.
NEIGHBOUR = """
namespace batchrules {
namespace {
struct Work {};
}  // namespace
}  // namespace batchrules
"""


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def openmp_runtimes():
    return set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_loop_is_shared_with_no_new_runtime(compiler, tmp_path, monkeypatch, two_threads):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (tmp_path / "csrc/core").mkdir(parents=True)
    for name in ("parallel.h", "parallel.cpp"):
        shutil.copy(cache.CSRC / "core" / name, tmp_path / "csrc/core")
    (tmp_path / "csrc/probe.cpp").write_text(PROBE)
    (tmp_path / "csrc/core/neighbour.cpp").write_text(NEIGHBOUR)
    assert len(units.plan((tmp_path / "csrc/core").glob("*.cpp"))) == 1
    monkeypatch.setattr(cache, "CSRC", tmp_path / "csrc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("BATCHRULES_CXXFLAGS", "-Werror")
    before = openmp_runtimes()

    probe, threads = ctypes.CDLL(str(cache.library())), (ctypes.c_int * 4)()
    probe.threads_of(threads, 4)
    probe.carries_an_error.restype = ctypes.c_bool
    assert list(threads) == [0, 0, 1, 1]
    assert probe.carries_an_error()
    assert before and openmp_runtimes() == before


@pytest.mark.parametrize(
    ("name", "shape"), [("ctc_loss", (2000, 2, 3)), ("forced_align", (2, 2000, 3))]
)
def test_a_kernel_starts_the_thread_that_torch_then_uses(name, shape, two_threads):
    """OpenMP gives each calling thread a team of its own, at its first parallel loop.

    The tensors are too small for an op of torch's to start that team in the kernel's place.
    """
    log_probs, targets = -torch.rand(shape), torch.ones(2, 400, dtype=torch.long)
    lengths = torch.full((2,), 2000), torch.full((2,), 400)
    running = lambda: set(os.listdir("/proc/self/task"))

    def started():
        assert torch.get_num_threads() == 2
        before = running()
        getattr(batchrules, name)(log_probs, targets, *lengths)
        by_kernel = running() - before
        torch.ones(1 << 20).sum()
        return by_kernel, running() - before

    with ThreadPoolExecutor(1) as fresh:
        by_kernel, by_both = fresh.submit(started).result()
    assert len(by_kernel) == 1 and by_both == by_kernel


def test_the_library_asks_for_no_openmp_runtime():
    assert not re.search(rb"lib[gi]?omp|GOMP_|__kmpc_", loader.PATH.read_bytes())


def test_no_source_has_a_loop_that_would_be_serial_without_openmp():
    serial = re.compile(r"at::parallel_(for|reduce)\(|#pragma omp (?!simd)")
    assert [path for path in cache.CSRC.rglob("*.[ch]*") if serial.search(path.read_text())] == []
