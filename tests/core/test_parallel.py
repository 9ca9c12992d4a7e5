"""The kernels run on torch's own threads, whichever compiler built them."""

import ctypes
import re
import shutil
from pathlib import Path

import pytest
import torch

from batchrules._build import cache, loader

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
    monkeypatch.setattr(cache, "CSRC", tmp_path / "csrc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    before = openmp_runtimes()

    probe, threads = ctypes.CDLL(str(cache.library())), (ctypes.c_int * 4)()
    probe.threads_of(threads, 4)
    probe.carries_an_error.restype = ctypes.c_bool
    assert list(threads) == [0, 0, 1, 1]
    assert probe.carries_an_error()
    assert before and openmp_runtimes() == before


def test_the_library_asks_for_no_openmp_runtime():
    assert not re.search(rb"lib[gi]?omp|GOMP_|__kmpc_", loader.PATH.read_bytes())


def test_no_source_has_a_loop_that_would_be_serial_without_openmp():
    serial = re.compile(r"at::parallel_(for|reduce)\(|#pragma omp (?!simd)")
    assert [path for path in cache.CSRC.rglob("*.[ch]*") if serial.search(path.read_text())] == []
